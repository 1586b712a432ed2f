"""Moves under a notice. They wait for nothing but the database's own safety.

The primary serves until another instance has taken over, and no replica that could take over is stopped
before then. Shortly before its VM's deadline an instance is stopped whatever else holds.
"""

from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.postgres.plan.model.actions import Stop, StopPod, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import deadlines, discard, stages, stop, switchover, target
from cnpg_nstance.postgres.plan.moves.move import Cause, Check, Move, Policy, Stage, Step, between
from cnpg_nstance.postgres.plan.observe import copies, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Phase

_ASKING = Wait(Reason.STOPPING, "Asking the replicas where their WAL is")


def find(view: View, instance: Instance) -> Move | None:
    vm = instance.vm
    if vm is None or vm.spec.notice is None or view.cluster.stanza is Stanza.DISABLED:
        return None
    move = target.to_own_vm(view, instance, Cause.NOTICE, POLICY, view.why_leave(vm))
    nothing_to_clone = move.discards and not copies.intact_others(view, instance)
    return stages.staged(view, target.without_vm(move) if nothing_to_clone or not view.wants_vms else move)


def _begin(view: View, step: Step) -> Step:
    """The cordon starts a primary's switchover, and keeps a replica from being chosen for one."""
    move = step.move
    risk = copies.only_copy(view, move.instance) if move.discards else None
    takes_over = any(each.name == move.instance.name for each in copies.takers(view))
    cordons = not (_why_no_switchover(view, move) or takes_over)
    return replace(step, risk=risk, cordons_source=cordons, phase=Phase.BLOCKED if risk else Phase.DRAINING)


def _why_no_switchover(view: View, move: Move) -> Wait | None:
    """A switchover to a replica that is not known to be near may not end before the primary's VM does.

    CloudNativePG would then promote it without the last commits. The primary keeps those if it moves itself.
    One that cannot take its volumes along passes over only a replica that has just been cut off.
    """
    instance = move.instance
    ready = [each for each in view.others(instance) if each.ready]
    if instance is not view.primary or not (instance.ready and ready) or stop.is_stopping(view, instance):
        return None
    assert move.source is not None
    cordoned = move.source.cordoned_by_us
    # Answers from before the notice may also be from before a replica was cut off.
    since = 0 if cordoned else view.clock.started(move.source, Timer.HEIR)
    if not wal.have_answered(view, since=since):
        return None if cordoned else _ASKING
    heirs = copies.takers(view) or ready
    if any(not wal.has_stalled(view, each) if move.discards else wal.is_near(view, each) for each in heirs):
        return None
    wal.survey(view, wal.HURRIED_SECONDS)
    return wal.why_others_are_behind(view, instance)


def _await_proof(view: View, step: Step) -> Step | None:
    """Network volumes outlast the VM, so they go only once the replica in their place has just caught up."""
    move = step.move
    overdue, since = deadlines.is_overdue(view, move), discard.stopped_at(view, move)
    if not (move.instance.hosts or wal.have_answered(view, within=wal.FRESH_SECONDS, since=since)):
        return replace(step, wait=_ASKING)
    waiting = discard.await_proof(view, step)
    return waiting and replace(waiting, cordons_source=waiting.cordons_source or overdue)


def _stop_if_overdue(view: View, step: Step) -> Step | None:
    move, instance, cluster = step.move, step.move.instance, view.cluster
    # Stopping the next primary would leave the Cluster with none, and none on its way.
    is_promoted = cluster.switching and cluster.target_primary == instance.name and instance.pod is not None
    if not deadlines.is_overdue(view, move) or is_promoted:
        return None
    # If no replica may take over, the fence comes first: the cordon would start a switchover.
    step = replace(step, cordons_source=not _why_no_switchover(view, move))
    # Otherwise the cordon does. But a fence that stands has to be asked for again, or it would be lifted.
    awaits_cordon = step.cordons_source and view.snapshot.can_cordon and not move.cordoned
    if awaits_cordon and not stop.own_fence(view, instance):
        return step
    why = Why("Deadline", f"Stopping {instance.name}: {move.why}", warning=True)
    jobs = [
        StopPod(pod, Stop.DELETE, why=why) for pod in instance.job_pods if pod.node and not pod.meta.deleting
    ]
    return stop.fence_and_delete(view, replace(step, effects=(*step.effects, *jobs)), overdue=True)


def _await_a_near_replica(view: View, step: Step) -> Step | None:
    if not (wait := _why_no_switchover(view, step.move)):
        return None
    # If the primary gives no status, the nudge has CloudNativePG check it too. Its fence needs that result.
    in_doubt = wal.why_primary_is_silent(view) and copies.answers(view, step.move.instance)
    return replace(switchover.nudge(view, step) if in_doubt else step, wait=wait, stopping=wait is _ASKING)


def _keep_the_only_copy(view: View, step: Step) -> Step | None:
    return step if step.risk else None


def _take_over_first(view: View, step: Step) -> Step | None:
    message = f"{step.move.instance.name} takes over first, as its VM goes later"
    return None if step.cordons_source else replace(step, wait=Wait(Reason.NOT_ITS_TURN, message))


def _await_vm_and_turn(view: View, step: Step) -> Step | None:
    wait = step.no_vm or _turn(view, step)
    return replace(step, wait=wait) if wait else None


def _turn(view: View, step: Step) -> Wait | None:
    move, instance = step.move, step.move.instance
    others = view.others(instance)
    if instance.unfinished_jobs:
        return Wait(Reason.JOB_RUNNING, f"Job {instance.unfinished_jobs[0].meta.name} is not finished")
    if instance.joining and instance.running:
        return Wait(Reason.JOB_RUNNING, f"{instance.name} has not finished joining")
    if others and not copies.healthy_primary(view, instance):
        return Wait(Reason.NO_HEALTHY_PRIMARY, f"{instance.name} stops once another is a healthy primary")
    if not instance.ready:
        unarchived = Wait(
            Reason.CLUSTER_UNHEALTHY, f"{instance.name} may hold WAL that it has yet to archive"
        )
        return unarchived if move.discards else None
    # CloudNativePG refuses a switchover while a replica is down.
    if copies.takers(view):
        return Wait(Reason.NOT_ITS_TURN, f"{instance.name} stops after the switchover")
    for other in others:
        if not other.ready or other.name in step.others_stopping or stop.is_stopping(view, other):
            return Wait(Reason.NOT_ITS_TURN, f"{instance.name} stops once {other.name} is Ready")
    if not wal.is_cleared_to_go(view, instance, within=wal.KNOWN_SECONDS):
        return Wait(Reason.NOT_ITS_TURN, f"Checking that {instance.name} can be stopped")
    # A primary that does not answer may be dead, and then this replica is wanted for the failover.
    silent = wal.why_primary_is_silent(view) if wal.tells_its_position(view, instance) else None
    if behind := silent or wal.why_others_are_behind(view, instance):
        wal.survey(view, wal.HURRIED_SECONDS)
        return Wait(Reason.NOT_ITS_TURN, f"{instance.name} stays as long as it can. {behind.message}")
    return None if move.discards else wal.refusal(view, instance)


def _cordon_is_refused(view: View, step: Step) -> bool:
    """Then no switchover comes. The primary is fenced, and a replica takes over once it has the last WAL."""
    # A primary on a local volume cannot return, so it stops only for a replica that has caught up.
    stays = step.move.instance.hosts and not any(
        wal.has_caught_up(view, each) for each in copies.takers(view)
    )
    return not (step.move.cordoned or step.no_vm or view.cluster.switching or stays)


def _stop(view: View, step: Step) -> Step:
    instance = step.move.instance
    is_replica = view.others(instance) and not view.is_primary(instance)
    in_no_hurry = is_replica and deadlines.has_time_for_a_smart_shutdown(view)
    return stop.evict(view, step) if in_no_hurry else stop.fence_and_delete(view, step)


_WHILE_IT_SERVES = between(Stage.CORDON, Stage.STOP)

POLICY = Policy(
    hurried=True,
    begin=_begin,
    checks=(
        Check(_await_proof, frozenset({Stage.DISCARD})),
        Check(_stop_if_overdue, between(Stage.CORDON, Stage.SHUTDOWN)),
        Check(_await_a_near_replica, _WHILE_IT_SERVES),
        Check(_keep_the_only_copy, _WHILE_IT_SERVES),
        Check(_take_over_first, _WHILE_IT_SERVES),
        Check(_await_vm_and_turn, frozenset({Stage.STOP})),
    ),
    skips_switchover=_cordon_is_refused,
    stop=_stop,
)
