"""Proving that a VM is gone, and freeing what it held."""

from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.kube.nodes import OUT_OF_SERVICE
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan import steps
from cnpg_nstance.postgres.plan.actions import Call, DeleteNode, EditNode, Stop, StopPod, Why
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.reasons import Reason
from cnpg_nstance.postgres.plan.snapshot import Machine


def is_proved_gone(draft: Draft, machine: Machine) -> bool:
    sighting = machine.contact.sighting
    if sighting.seen is Seen.ABSENT and (machine.ready or not sighting.is_recent(draft.now)):
        return False
    unseen = machine.spec.mode == "instances" and not (machine.spec.provider_id or machine.contact.launched)
    return sighting.proves_gone and not (unseen and sighting.may_yet_start)


def watch(draft: Draft, machine: Machine) -> None:
    """A Ready Node is proof of life, so only the others cost a call to the cloud."""
    if not machine.joined or machine.ready or draft.spec(machine).gone:
        return
    sighting = machine.contact.sighting
    if is_proved_gone(draft, machine):
        message = f"The VM of {machine.name} is gone: shard {machine.spec.shard} no longer has it"
        draft.amend(machine, Why("VMLost", message, warning=True), gone=True)
        return
    draft.ask(machine, Call.OBSERVE)
    message = f"Node {machine.spec.node_name} is not Ready, and its VM is not proved gone"
    if sighting.seen in (Seen.UNREACHABLE, Seen.UNCLEAR):
        message += f". {sighting.detail}. If you know that it is off, use `replace --assume-lost`"
    draft.wait(machine, Reason.NODE_NOT_READY, message)


def fence(draft: Draft, machine: Machine) -> bool:
    """Clear away the Node and the pods of a VM that is gone. True once nothing is left."""
    node = machine.node
    pods = [pod for pod in draft.snapshot.pods if pod.node and pod.node == machine.node_name]
    unplanned = not machine.deleting and not machine.spec.failure
    if node and (unplanned or machine.pods or node.attached_volumes) and not node.has_taint(OUT_OF_SERVICE):
        draft.do(EditNode(node, taints=(*node.taints, OUT_OF_SERVICE), disturbs=True))
        return False
    # CloudNativePG makes no new pod while the old one is Terminating.
    running = [pod for pod in pods if not (pod.of_job and pod.finished)]
    draft.do(*(StopPod(pod, Stop.FORCE) for pod in running))
    # Kubernetes reads the taint from the Node, so the Node stays until the volumes are free.
    if node and detached(draft, machine):
        draft.do(DeleteNode(node))
    return node is None and not running


def detached(draft: Draft, machine: Machine) -> bool:
    if not (machine.node and machine.node.attached_volumes):
        return True
    draft.wait(machine, Reason.VOLUME_ATTACHED, f"A volume is still attached to Node {machine.node_name}")
    return draft.has_waited(machine, Reason.VOLUME_ATTACHED, draft.config.timeouts.volume_detach)


def rebuild_stranded(draft: Draft, cluster: Cluster) -> None:
    """Instances whose local volume went with their VM."""
    for instance in draft.instances:
        if instance.stranded_on is None:
            continue
        if all(other.stranded_on for other in draft.others(instance)):
            draft.wait(
                instance,
                Reason.DATA_LOST,
                f"The node-local volume of {instance.name} went with its VM, and no instance has a copy. "
                "Its claims are untouched. Restore the Cluster from a backup",
            )
        elif draft.stanza is Stanza.ENABLED and not cluster.hibernated:
            steps.prepare(draft, instance, planned=False)
            # On a new VM with the lost one's host name, a pod finds no data and only holds the rebuild up.
            astray = [pod for pod in instance.running if pod.node != instance.stranded_on.node_name]
            draft.do(*(StopPod(pod, Stop.DELETE) for pod in astray if not (pod.ready or pod.meta.deleting)))
            if wait := steps.rebuild(draft, instance, "its node-local volume went with its VM"):
                draft.wait(instance, wait.reason, wait.message)
