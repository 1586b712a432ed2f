"""Under `sizing: auto`: what a pod may request on each VM. Our requests never keep a pod from starting."""

from collections.abc import Iterator

from cnpg_nstance.cnpg.cluster import PRIMARY_RESTART
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.cnpg.sizing import Share, share_of
from cnpg_nstance.postgres.plan.model.actions import Edit, Effect, Stop, StopPod, Why
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe import starts
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# The scheduler may only have tried before the Node was open.
REFUSED_SECONDS = 3
# CloudNativePG has created a pod by then, unless Kubernetes refuses it.
NO_POD_SECONDS = 15
# A pod that could start is deleted for its requests no more often than this.
REMAKE_SECONDS = 120
DAY = 24 * 3600


def measure(view: View, machine: Machine) -> Iterator[Edit]:
    """Once for each VM, so that a settled Cluster writes nothing. And a day after it was dropped."""
    notes = machine.notes
    if not (view.wanted.auto_sizing and machine.node and machine.ready):
        return
    if notes.share is None or (
        notes.share == Share() and notes.dropped and view.clock.elapsed(DAY, notes.dropped)
    ):
        yield Edit(
            machine.name, notes={"share": share_of(machine.node.allocatable, machine.reserved), "dropped": 0}
        )


def resize(view: View, instance: Instance, pod: Pod, vm: Machine) -> list[Effect] | None:
    """For a waiting pod whose VM is open to it. None if it may go there as it is."""
    share, sized = vm.notes.share, pod.sized
    if sized is None or vm.node is None or view.cluster.reconciliation_disabled:
        return None
    if share is None:
        if view.wanted.auto_sizing:
            return []  # this plan measures the VM
        return _remake(view, vm, pod) if _is_refused(view, vm, pod) else None
    if share == Share() and sized.requests and not pod.unschedulable:
        return [Edit(vm.name, notes={"share": sized.share})]  # it was only late, and has been admitted
    if sized.share != share:
        just_remade = not view.clock.elapsed(REMAKE_SECONDS, vm.notes.remade)
        return _remake(view, vm, pod) if not just_remade or _is_refused(view, vm, pod) else None
    if not _is_refused(view, vm, pod):
        return None
    # A DaemonSet may have taken the room since. If none has, the pod does without our requests.
    left = share_of(vm.node.allocatable, vm.reserved)
    shrunk = left.millicores < share.millicores or left.mebibytes < share.mebibytes
    return [Edit(vm.name, notes={"share": left}) if shrunk else _drop(view, instance, vm, "the scheduler")]


def drop_if_not_admitted(view: View, instance: Instance, vm: Machine | None) -> Iterator[Edit]:
    """Only CloudNativePG is told when a ResourceQuota or a LimitRange refuses the pod."""
    if vm is None or not view.wanted.auto_sizing or vm.notes.share in (None, Share()):
        return
    # To CloudNativePG a pod is Pending until its containers run, and it creates no other meanwhile.
    starting = any(other.pod and other.pod.initialising for other in view.others(instance))
    if starting or not (instance.lacks_a_pod and starts.is_next_to_get_a_pod(view, instance)):
        return
    # Nor does it create the primary's while it waits to fail over.
    cluster = view.cluster
    may_elect = cluster.phase != PRIMARY_RESTART and instance.name not in cluster.fences.own
    elects = may_elect and view.is_primary(instance) and any(each.ready for each in view.others(instance))
    if view.clock.waited(vm, Timer.UNSIZED, starts.NO_POD_SECONDS if elects else NO_POD_SECONDS):
        yield _drop(view, instance, vm, "a ResourceQuota or a LimitRange")


def _is_refused(view: View, vm: Machine, pod: Pod) -> bool:
    ours = pod.sized is not None and bool(pod.sized.requests)
    return ours and pod.unschedulable and view.clock.waited(vm, Timer.REFUSED, REFUSED_SECONDS)


def _remake(view: View, vm: Machine, pod: Pod) -> list[Effect]:
    """A pod's requests cannot be changed, but CloudNativePG creates a deleted one again."""
    why = Why("Sizing", f"Deleting waiting pod {pod.meta.name}, so that the next is sized for {vm.name}")
    return [Edit(vm.name, notes={"remade": round(view.clock.now)}), StopPod(pod, Stop.DELETE, why=why)]


def _drop(view: View, instance: Instance, vm: Machine, culprit: str) -> Edit:
    message = f"{instance.name} does without our requests on {vm.name}, since {culprit} may be refusing them"
    return Edit(
        vm.name,
        notes={"share": Share(), "dropped": round(view.clock.now)},
        why=Why("Sizing", message, warning=True),
    )
