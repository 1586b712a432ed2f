"""Whether the scheduler would put a pod on a VM's Node."""

from cnpg_nstance import names
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.kube.scheduling import admits
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.snapshot import Machine

# Our own taint is tolerated by the patch, and the cordon's has a check of its own.
_CHECKED_ELSEWHERE = (names.TAINT, "node.kubernetes.io/unschedulable")


def obstacle(instance: Instance, machine: Machine, pod: Pod | None) -> Wait | None:
    """What keeps the pod off the Node, apart from our own labels and cordon."""
    node = machine.node
    if node is None or not node.ready or not machine.joined:
        if machine.joined:
            return Wait(Reason.NODE_NOT_READY, f"Node {machine.spec.node_name} is not Ready")
        return Wait(Reason.NEW_VM, f"Waiting for {machine.name} to join")
    name = node.meta.name
    if node.cordoned and not node.cordoned_by_us:
        return Wait(Reason.NODE_CORDONED, f"Someone cordoned Node {name}. Uncordon it, or use `replace`")
    if not all(admits(terms, name, node.labels) for terms in instance.network_terms):
        return Wait(Reason.DOES_NOT_FIT, f"The volumes of {instance.name} cannot be used on Node {name}")
    if pod is None:
        return None
    for resource, amount in pod.needs.requests:
        free = node.allocatable.get(resource, 0) - machine.reserved.get(resource, 0)
        if amount > free:
            kind = machine.spec.settings.instance_type or "the template's"
            return Wait(
                Reason.DOES_NOT_FIT,
                f"{instance.name} requests {_amount(resource, amount)} of {resource}, but Node {name} "
                f"(instance type {kind}) offers {_amount(resource, free)}. Choose a larger instanceType",
            )
    if not admits(pod.needs.terms, name, node.labels):
        return Wait(Reason.DOES_NOT_FIT, f"The selector or affinity of {instance.name} excludes Node {name}")
    for taint in node.taints:
        binding = taint.effect != "PreferNoSchedule" and taint.key not in _CHECKED_ELSEWHERE
        if binding and not any(toleration.tolerates(taint) for toleration in pod.needs.tolerations):
            # Kubernetes and cloud controllers lift theirs once the Node is fully up.
            passing = taint.key.startswith(("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"))
            reason = Reason.NEW_VM if passing else Reason.DOES_NOT_FIT
            return Wait(reason, f"{instance.name} does not tolerate the taint {taint.key} of Node {name}")
    return None


def next_pod(instance: Instance) -> Pod | None:
    """The best guide to what the instance's next pod will ask for."""
    return next(iter(instance.pending or instance.pods), None)


def is_labelled(machine: Machine, instance: Instance) -> bool:
    return machine.node is not None and machine.node.labels.get(names.NODE_INSTANCE_LABEL) == instance.name


def _amount(resource: str, thousandths: int) -> str:
    return f"{thousandths // (1000 * 2**20)}Mi" if resource == "memory" else f"{thousandths / 1000:g}"
