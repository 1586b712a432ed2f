"""Stopping an instance.

Deleting a pod starts a smart shutdown: open connections go on committing for minutes while new ones, a
replica's too, are refused. So a primary, and any instance in a hurry, is fenced first. That is a fast
shutdown, and CloudNativePG promotes no replica while its primary is fenced.
"""

from msgspec.structs import replace

from cnpg_nstance.cnpg.fences import OwnFence
from cnpg_nstance.postgres.plan.model.actions import Stop, StopPod, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves.move import Move, Step
from cnpg_nstance.postgres.plan.observe import wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

EVICTION_RETRY_SECONDS = 2
# For the instance to see its fence. Once its pod is deleted, it heeds none.
FENCE_LEAD_SECONDS = 2
# A VM with less time left than this cannot wait for the instances' answers.
SURVEY_SECONDS = 15
# A pod is killed this long before its VM's deadline, so that its volumes can detach.
DETACH_SECONDS = 10


def is_stopping(view: View, instance: Instance) -> bool:
    pod = instance.pod
    return pod is not None and (pod.meta.deleting or own_fence(view, instance) is not None)


def evict(view: View, step: Step) -> Step:
    """For a replica with time to spare: its readers may finish, and its disruption budget holds."""
    instance, pod = step.move.instance, step.move.instance.pod
    if pod is None or is_stopping(view, instance):
        return fence_and_delete(view, step)
    view.clock.look_again(EVICTION_RETRY_SECONDS)
    why = Why("Moving", f"Stopping {instance.name}: {step.move.why}")
    wait = Wait(Reason.STOPPING, f"Waiting for pod {instance.name} to be evicted and to shut down")
    return replace(step, wait=wait, stopping=True, effects=(*step.effects, StopPod(pod, Stop.EVICT, why=why)))


def fence_and_delete(view: View, step: Step, *, overdue: bool = False) -> Step:
    move, instance, pod = step.move, step.move.instance, step.move.instance.pod
    waiting = Wait(Reason.STOPPING, f"Waiting for pod {instance.name} to shut down")
    step = replace(step, wait=waiting, stopping=True)
    if pod is None or pod.meta.deleting or not pod.node:
        return step
    fence = own_fence(view, instance)
    if not _is_failing_over(view, instance) and (fence or _can_fence(view, move)):
        if fence is None and _awaits_survey(view, move):
            return step
        step = replace(step, fences=True)
        if fence is None or not view.clock.elapsed(FENCE_LEAD_SECONDS, fence.since):
            return step
    why = Why("Deadline" if overdue else "Moving", f"Stopping {instance.name}: {move.why}", warning=overdue)
    grace = None if move.deadline is None else max(int(move.deadline - view.clock.now) - DETACH_SECONDS, 1)
    if grace is not None and grace > view.cluster.smart_shutdown_seconds + DETACH_SECONDS:
        grace = None
    return replace(step, effects=(*step.effects, StopPod(pod, Stop.DELETE, grace, why=why)))


def own_fence(view: View, instance: Instance) -> OwnFence | None:
    """On the instance's present pod."""
    fence = view.cluster.fences.standing(instance.name)
    return fence if fence and instance.pod and instance.pod.meta.uid == fence.pod else None


def _can_fence(view: View, move: Move) -> bool:
    """An ended pod runs nothing, and a person's fence does what ours would."""
    name, pod = move.instance.name, move.instance.pod
    if not view.snapshot.can_fence or pod is None or pod.finished or view.cluster.fences.cover(name):
        return False
    # One that has never started on its VM has no commit to finish, and a new fence would hold up a failover.
    if not move.instance.ready and move.instance.vm and move.instance.vm.notes.untried:
        return False
    # A write that fails is tried again for as long as a fence could still be seen in time.
    return move.deadline is None or not view.clock.reached(move.deadline - FENCE_LEAD_SECONDS)


def _awaits_survey(view: View, move: Move) -> bool:
    """A primary's fence notes how far it had written, by which `fencing.py` knows its last WAL later."""
    if move.instance is not view.primary or not view.others(move.instance) or wal.why_primary_is_silent(view):
        return False
    has_time = move.deadline is None or not view.clock.reached(move.deadline - SURVEY_SECONDS)
    return has_time and not wal.have_answered(view, within=wal.FRESH_SECONDS)


def _is_failing_over(view: View, instance: Instance) -> bool:
    """Or about to be. A fence would hold that up, and stops no PostgreSQL that cannot be reached.

    A primary that only gives CloudNativePG no status does not count: none is replaced while it is Ready.
    """
    cluster = view.cluster
    if instance.name != cluster.current_primary:
        return False
    silent = instance.home is not None and not instance.home.ready
    return cluster.switching or (silent and any(each.ready for each in view.others(instance)))
