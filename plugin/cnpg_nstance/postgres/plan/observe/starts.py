"""An instance's first start on a VM: whether it is under way, and whether it has taken too long."""

from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe import copies
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# The scheduler has given its answer by then, and seldom changes it.
UNSCHEDULABLE_SECONDS = 30
# A container that has crashed before, but has now run for this long, is not in a crash loop.
STEADY_SECONDS = 60
LONGEST_RETRY_SECONDS = 1800
# Far more than CloudNativePG takes to create a pod.
NO_POD_SECONDS = 60


def is_arriving(view: View, instance: Instance) -> bool:
    """A planned move has brought it to its VM, and the place that it came from can still take it back."""
    vm = instance.vm
    if vm is None or vm.spec.failure or (vm.silent and (vm.spec.replace or vm.deleting)):
        return False
    back = next((m for m in view.assigned(instance) if m.spec.instance_id == vm.notes.fallback_vm), None)
    if back is None:
        return bool(vm.notes.fallback_node)
    # An old VM whose Node is not Ready for a while can still be rolled back to.
    return back.ready or not view.clock.waited(back, Timer.OLD_VM_DOWN, view.config.timeouts.instance_start)


def is_late(view: View, instance: Instance) -> bool:
    """It has had its time to become Ready on an untried VM, and nothing else is to blame."""
    vm, pod, cluster = instance.vm, instance.pod, view.cluster
    if vm is None or instance.ready or not vm.joined or instance.joining or (pod and pod.meta.deleting):
        return False
    arriving = is_arriving(view, instance)
    if not arriving and (pod is None or pod.gated or not vm.notes.untried):
        return False
    # CloudNativePG makes one pod at a time.
    if pod is None and any(other.pending or other.unfinished_jobs for other in view.others(instance)):
        return False
    if (
        cluster.hibernating
        or cluster.upgrading
        or cluster.reconciliation_disabled
        or cluster.fences.by_others
    ):
        return False
    # A replica may only be waiting for its primary, but not one that crashes and can be rolled back.
    crashes = arriving and pod is not None and pod.restarts > 0
    if not (view.is_primary(instance) or copies.healthy_primary(view, instance) or crashes):
        return False
    limit = min(UNSCHEDULABLE_SECONDS, view.config.timeouts.instance_start)
    refused = pod is not None and pod.unschedulable and view.clock.waited(vm, Timer.UNSCHEDULABLE, limit)
    return view.clock.waited(vm, Timer.START, time_to_start(view, instance)) or refused


def missing_pod(view: View, instance: Instance) -> Wait | None:
    """For the instance whose pod should have come by now. Only its creator is told why one is refused."""
    cluster, anchor = view.cluster, instance.vm or instance.stranded_on
    if anchor is None or not is_next_to_get_a_pod(view, instance):
        return None
    if not view.clock.waited(anchor, Timer.NO_POD, NO_POD_SECONDS):
        return None
    where = "CloudNativePG's log"
    if jobs := instance.unfinished_jobs:
        where = f"`kubectl describe job {jobs[0].meta.name} -n {cluster.meta.namespace}`"
    message = (
        f"No pod is being created for {instance.name}. See {where} for a quota or policy that refuses it"
    )
    return Wait(Reason.NO_POD, message)


def is_next_to_get_a_pod(view: View, instance: Instance) -> bool:
    cluster = view.cluster
    busy = cluster.switching or cluster.hibernating or cluster.upgrading or cluster.reconciliation_disabled
    return not busy and instance is _next_to_get_a_pod(view)


def _next_to_get_a_pod(view: View) -> Instance | None:
    """Kubernetes creates a Job's pod at once. CloudNativePG creates one only while all the others run."""
    if jobs := [each for each in view.instances if each.unfinished_jobs]:
        return next((each for each in jobs if not each.job_pods), None)
    if any(
        each.pod and not each.ready and (each.pending or each.pod.meta.deleting) for each in view.instances
    ):
        return None
    lacking = (each for each in view.instances if each.lacks_a_pod)
    return min(lacking, key=lambda each: not view.is_primary(each), default=None)


def watch_for_a_bad_vm(view: View, instance: Instance) -> None:
    """Marks the VM for replacement if the instance has never started on it, and has no VM to go back to.

    The fault may as well be the database's. So each VM gets as long as the Cluster had been down before it.
    """
    vm = instance.vm
    if vm is None or instance.ready or not vm.notes.untried or vm.spec.failure or is_arriving(view, instance):
        return
    if instance.running and is_late(view, instance):
        view.clock.started(vm, Timer.LATE)  # the brake counts this as a failed move
    if instance.extra or (instance.hosts and not copies.healthy_primary(view, instance)):
        return
    down_before = vm.record.meta.created - (view.cluster.unready_since or view.clock.now)
    patience = max(time_to_start(view, instance), min(down_before, LONGEST_RETRY_SECONDS))
    if Timer.UNSTARTABLE in vm.notes.timers or (
        is_late(view, instance) and view.clock.waited(vm, Timer.START, patience)
    ):
        view.clock.started(vm, Timer.UNSTARTABLE)


def remember_bad_vms(view: View) -> None:
    """Keeps the mark once its instance is discarded, so that the next one of that name goes elsewhere."""
    in_use = {each.vm.name for each in view.instances if each.vm and each.complete}
    for machine in view.usable:
        if Timer.UNSTARTABLE in machine.notes.timers and machine.name not in in_use:
            view.clock.started(machine, Timer.UNSTARTABLE)


def time_to_start(view: View, instance: Instance | None) -> float:
    """PostgreSQL that runs without crashing is replaying its WAL, and gets the Cluster's `startDelay`."""
    limit, pod = view.config.timeouts.instance_start, instance.pod if instance else None
    if pod is None or not pod.started_at:
        return limit
    steady = not pod.restarts or view.clock.now - pod.started_at >= STEADY_SECONDS
    return max(limit, view.cluster.start_delay) if steady else limit
