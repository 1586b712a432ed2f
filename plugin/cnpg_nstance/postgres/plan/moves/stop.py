"""Stopping an instance.

Deleting a pod starts a smart shutdown: open connections go on committing for minutes while new ones, a
replica's too, are refused. So a primary, and any instance in a hurry, is fenced first. That is a fast
shutdown, and CloudNativePG promotes no replica while its primary is fenced.
"""

from msgspec.structs import replace

from cnpg_nstance.cnpg.fences import OwnFence
from cnpg_nstance.postgres.plan.model.actions import SetFences, Stop, StopPod, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves.move import Move, Step
from cnpg_nstance.postgres.plan.observe import copies, extra
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

EVICTION_RETRY_SECONDS = 2
# For the instance to see its fence. Once its pod is deleted, it heeds none.
FENCE_LEAD_SECONDS = 2
# The longest that a fence holds off a failover while no VM is on its way for the primary.
FENCE_WITHOUT_VM_SECONDS = 90
# The longest that a fence stands on a pod that cannot be deleted, or holds off a failover to a replica
# that was up all along.
STUCK_SECONDS = 40
# A pod is killed this long before its VM's deadline, so that its volumes can detach.
DETACH_SECONDS = 10


def is_stopping(view: View, instance: Instance) -> bool:
    pod = instance.pod
    return pod is not None and (pod.meta.deleting or _own_fence(view, instance) is not None)


def evict(view: View, step: Step) -> Step:
    """For a replica with time to spare: its readers may finish, and its disruption budget holds."""
    instance, pod = step.move.instance, step.move.instance.pod
    if pod is None or is_stopping(view, instance):
        return fence_and_delete(view, step)
    view.clock.look_again(EVICTION_RETRY_SECONDS)
    why = Why("Moving", f"Stopping {instance.name}: {step.move.why}")
    wait = Wait(Reason.STOPPING, f"Waiting for pod {instance.name} to be evicted and to shut down")
    return replace(step, wait=wait, effects=(*step.effects, StopPod(pod, Stop.EVICT, why=why)))


def fence_and_delete(view: View, step: Step, *, overdue: bool = False) -> Step:
    move, instance, pod = step.move, step.move.instance, step.move.instance.pod
    waiting = Wait(Reason.STOPPING, f"Waiting for pod {instance.name} to shut down")
    step = replace(step, wait=step.wait or waiting)
    if pod is None or pod.meta.deleting or not pod.node:
        return step
    fence = _own_fence(view, instance)
    if not _is_failing_over(view, instance) and (fence or _can_fence(view, move)):
        step = replace(step, fences=True)
        if fence is None or not view.clock.elapsed(FENCE_LEAD_SECONDS, fence.since):
            return step
    why = Why("Deadline" if overdue else "Moving", f"Stopping {instance.name}: {move.why}", warning=overdue)
    grace = None if move.deadline is None else max(int(move.deadline - view.clock.now) - DETACH_SECONDS, 1)
    if grace is not None and grace > view.cluster.smart_shutdown_seconds + DETACH_SECONDS:
        grace = None
    return replace(step, effects=(*step.effects, StopPod(pod, Stop.DELETE, grace, why=why)))


def settle_fences(view: View, steps: list[Step]) -> list[SetFences]:
    """Sets the fences that the steps ask for, and lifts every other one of ours that has done its work."""
    fences = view.cluster.fences
    asked = {step.move.instance.name for step in steps if step.fences}
    own, why = {}, None
    for instance in view.instances:
        name, pod = instance.name, instance.pod
        fence = fences.own.get(name) if name in fences.instances else None
        if name in asked and pod and not _own_fence(view, instance):
            # An extra replica that streamed would have taken over.
            others = (each for each in view.others(instance) if each is not extra.replica(view))
            standbys = tuple(each.pod.meta.uid for each in others if each.ready and each.pod)
            own[name] = OwnFence(pod.meta.uid, round(view.clock.now, 3), standbys)
        elif fence and (name in asked or _is_needed(view, instance, fence)):
            if view.clock.elapsed(_patience(view, instance, fence), fence.since):
                message = f"{name} has not moved in time, so what happens to it is up to CloudNativePG again"
                why = Why("FenceLifted", message, warning=True)
            else:
                own[name] = fence
    if own == fences.own and all(name in fences.instances for name in own):
        return []
    return [SetFences(view.cluster, fences.with_own(own), why=why)]


def _own_fence(view: View, instance: Instance) -> OwnFence | None:
    """On the instance's present pod."""
    fences = view.cluster.fences
    fence = fences.own.get(instance.name) if instance.name in fences.instances else None
    return fence if fence and instance.pod and instance.pod.meta.uid == fence.pod else None


def _can_fence(view: View, move: Move) -> bool:
    """An ended pod runs nothing, and a person's fence does what ours would."""
    name, pod = move.instance.name, move.instance.pod
    if not view.snapshot.can_fence or pod is None or pod.finished or view.cluster.fences.cover(name):
        return False
    # A write that fails is tried again for as long as a fence could still be seen in time.
    return move.deadline is None or not view.clock.reached(move.deadline - FENCE_LEAD_SECONDS)


def _is_failing_over(view: View, instance: Instance) -> bool:
    """Or about to be. A fence would hold that up, and stops no PostgreSQL that cannot be reached."""
    cluster = view.cluster
    if instance.name != cluster.current_primary:
        return False
    silent = instance.home is not None and not instance.home.ready
    # A fenced primary is out of touch for a moment by our own doing.
    unheard = not _own_fence(view, instance) and instance.ready and not copies.answers(view, instance)
    return cluster.switching or ((silent or unheard) and any(each.ready for each in view.others(instance)))


def _is_needed(view: View, instance: Instance, fence: OwnFence) -> bool:
    pod, cluster = instance.pod, view.cluster
    if pod and pod.meta.uid == fence.pod:
        return pod.meta.deleting  # if not, the stop was called off
    # A replica may lack the last commits. So the primary stays fenced until CloudNativePG has found it again.
    returns = instance.name == cluster.current_primary and not cluster.switching and not instance.hosts
    found = pod is not None and bool(pod.ip) and copies.answers(view, instance)
    return returns and not found and bool(view.others(instance)) and not cluster.hibernating


def _patience(view: View, instance: Instance, fence: OwnFence) -> float:
    """How long the fence may stand."""
    pod, limit = instance.pod, view.config.timeouts.instance_start
    old_pod = pod if pod and pod.meta.uid == fence.pod else None
    # Without its fence a pod that cannot be deleted serves again, unless its VM goes by then.
    ends = copies.deadline(instance)
    outlives = instance.home is not None and (ends is None or ends > fence.since + STUCK_SECONDS)
    if old_pod and not old_pod.meta.deleting and (outlives or instance.elsewhere):
        return STUCK_SECONDS
    # A fast shutdown sends all WAL to such a replica, so there is little to wait for.
    if any(each.ready and each.pod and each.pod.meta.uid in fence.standbys for each in view.others(instance)):
        return 0 if old_pod and instance.home and not instance.home.ready else STUCK_SECONDS
    vm_is_coming = any(machine.spec.provider_id for machine in view.assigned(instance))
    return limit if vm_is_coming else min(FENCE_WITHOUT_VM_SECONDS, limit)
