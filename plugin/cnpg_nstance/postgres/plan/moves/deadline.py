"""Moves under a notice. They wait for nothing but the database's own safety.

The primary serves until another instance has taken over, and no replica that could take over is stopped
before then. Shortly before its VM's deadline an instance is stopped whatever else holds.
"""

from msgspec.structs import replace

from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import Stop, StopPod, Why
from cnpg_nstance.postgres.plan.model.clock import ROUNDING_SECONDS
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves import steps, stop
from cnpg_nstance.postgres.plan.moves.move import Move, Step
from cnpg_nstance.postgres.plan.observe import copies, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.notices import deadline_of, is_guess
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Phase, StoredNotice
from cnpg_nstance.text.values import parse_time

# For a fast shutdown, and for the volumes to detach.
MARGIN_SECONDS = 30
# For a replica that first receives the last WAL of a primary with the same deadline.
HEIR_MARGIN_SECONDS = 20
# For a fence to be seen.
LAST_MARGIN_SECONDS = 3
# What is left to a replica whose smart shutdown is in the way of a deadline.
HURRY_SECONDS = 5


def advance(view: View, move: Move, before: list[Step]) -> Step:
    """`before` are the steps of the instances whose turn comes first."""
    instance = move.instance
    assert move.source is not None
    notice = move.source.spec.notice
    assert notice is not None
    local = move.discards
    block = copies.only_copy(view, instance) if local else None
    # The cordon starts a primary's switchover, and keeps a replica from being chosen for one.
    takes_over = any(each.name == instance.name for each in copies.takers(view))
    no_heir = _why_no_switchover(view, move)
    cordons = not (takes_over or no_heir)
    step = Step(move, cordons_source=cordons, phase=Phase.BLOCKED if block else Phase.DRAINING)
    needs_vm = view.wants_vms and (not block or bool(copies.intact_others(view, instance)))
    step = steps.prepare_target(view, step) if needs_vm else replace(step, keeps_target=False)
    no_vm, step = step.wait, replace(step, wait=None)

    # Stopping such a primary would cost the commits that its replicas lack, for a guessed deadline.
    stays = local and is_guess(notice) and view.is_primary(instance)
    overdue = not stays and view.clock.reached(_last_moment(notice, _margin(view, instance)))
    if local and not instance.running:
        step = _discard(view, step)
        step = replace(step, cordons_source=step.cordons_source or overdue)
    elif overdue and not _is_being_promoted(view, instance):
        # Without an heir the fence comes first, since the cordon would start a switchover.
        step = _stop_now(view, replace(step, cordons_source=not no_heir, wait=block))
    elif stop.is_stopping(view, instance):
        step = stop.fence_and_delete(view, step)
    elif no_heir:
        # Whether CloudNativePG still reaches a silent primary tells its fence whether that has hung.
        in_doubt = wal.why_primary_is_silent(view) and copies.answers(view, instance)
        step = replace(steps.nudge(view, step) if in_doubt else step, wait=no_heir)
    elif not block:
        step = _drain(view, step, no_vm, before)
    return replace(step, wait=block or step.wait)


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
    since = 0 if cordoned else view.clock.started(move.source, "heir") - ROUNDING_SECONDS
    if not wal.have_answered(view, since=since):
        return None if cordoned else Wait(Reason.STOPPING, "Asking the replicas where their WAL is")
    heirs = copies.takers(view) or ready
    if any(not wal.has_stalled(view, each) if move.discards else wal.is_near(view, each) for each in heirs):
        return None
    wal.survey(view, wal.HURRIED_SECONDS)
    return wal.why_others_are_behind(view, instance)


def hurry_replicas(view: View) -> list[StopPod]:
    """Cuts short the smart shutdown of a replica that we evicted before a notice or a loss came.

    It would outlast the replica's VM, or the primary's: CloudNativePG refuses a switchover beside a
    Terminating pod, and cannot fail over to one. A killed replica loses nothing: it replays its WAL.
    """
    primary = view.primary
    ends = copies.deadline(primary) if primary else None
    # For the primary's sake it has to be gone a whole smart shutdown earlier, to start and take over.
    lead = MARGIN_SECONDS + (view.cluster.smart_shutdown_seconds if ends else 0)
    hurried = []
    for instance in view.instances:
        pod, home = instance.pod, instance.home
        ours = home is not None and home.cordoned_by_us and instance.name not in view.cluster.fences.own
        if pod and pod.grace > HURRY_SECONDS and ours and not view.is_primary(instance):
            deadline = min(filter(None, (ends, copies.deadline(instance))), default=None)
            if _needs_a_failover(view) or (deadline and view.clock.reached(deadline - lead)):
                hurried.append(StopPod(pod, Stop.DELETE, HURRY_SECONDS))
    return hurried


def _needs_a_failover(view: View) -> bool:
    """The primary is down. But one whose VM has died returns with the commits that a replica would lose."""
    primary = view.primary
    if primary is None or primary.ready:
        return primary is None
    home = primary.home
    # Without a pod it is the first to get one, so no replica can overtake it.
    if primary.hosts or primary.pod is None or view.cluster.synchronous_replicas or not home or home.ready:
        return True
    # No new VM is coming while the cloud calls the old one running, or cannot be asked.
    sighting, silent_since = home.contact.sighting, view.clock.started(home, "silent")
    return sighting.at >= silent_since and sighting.seen in (Seen.ALIVE, Seen.UNCLEAR, Seen.UNREACHABLE)


def _drain(view: View, step: Step, no_vm: Wait | None, before: list[Step]) -> Step:
    instance = step.move.instance
    others = view.others(instance)
    if not step.cordons_source:
        return replace(
            step, wait=Wait(Reason.NOT_ITS_TURN, f"{instance.name} takes over first, as its VM goes later")
        )
    if _awaits_cordon(view, step):
        return step
    if view.is_primary(instance) and others:
        # With no cordon there is no switchover. A replica then takes over once it has the last WAL.
        # A primary on a local volume cannot return, so it stops only for a replica that has caught up.
        stays = instance.hosts and not any(wal.has_caught_up(view, each) for each in copies.takers(view))
        if steps.is_cordoned(step) or no_vm or view.cluster.switching or stays:
            return steps.await_switchover(view, step)
        return stop.fence_and_delete(view, step)
    if wait := no_vm or _turn(view, step.move, before):
        return replace(step, wait=wait)
    if step.move.discards and (waiting := steps.await_safe_primary(view, step)):
        return waiting
    return (
        stop.evict(view, step) if others and _has_time_to_spare(view) else stop.fence_and_delete(view, step)
    )


def _turn(view: View, move: Move, before: list[Step]) -> Wait | None:
    instance = move.instance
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
    stopping = {
        step.move.instance.name for step in before if step.wait and step.wait.reason == Reason.STOPPING
    }
    if down := [o.name for o in others if not o.ready or o.name in stopping or stop.is_stopping(view, o)]:
        return Wait(Reason.NOT_ITS_TURN, f"{instance.name} stops once {down[0]} is Ready")
    if not wal.is_cleared_to_go(view, instance, within=wal.KNOWN_SECONDS):
        return Wait(Reason.NOT_ITS_TURN, f"Checking that {instance.name} can be stopped")
    # A primary that does not answer may be dead, and then this replica is wanted for the failover.
    silent = wal.why_primary_is_silent(view) if wal.tells_its_position(view, instance) else None
    if behind := silent or wal.why_others_are_behind(view, instance):
        wal.survey(view, wal.HURRIED_SECONDS)
        return Wait(Reason.NOT_ITS_TURN, f"{instance.name} stays as long as it can. {behind.message}")
    return None if move.discards else wal.refusal(view, instance)


def _awaits_cordon(view: View, step: Step) -> bool:
    """If Kubernetes refuses it, the rest goes on without."""
    return step.cordons_source and view.snapshot.can_cordon and not steps.is_cordoned(step)


def _discard(view: View, step: Step) -> Step:
    """Network volumes outlast the VM, so they go only once the surge's replica has just caught up."""
    move = step.move
    since = steps.discard_began(view, move)
    if move.instance.hosts or wal.have_answered(view, within=wal.FRESH_SECONDS, since=since):
        return steps.discard_when_safe(view, step)
    return replace(step, wait=Wait(Reason.STOPPING, "Asking the replicas where their WAL is"))


def _stop_now(view: View, step: Step) -> Step:
    instance = step.move.instance
    # A fence that is not asked for again would be lifted.
    if _awaits_cordon(view, step) and not stop.own_fence(view, instance):
        return step
    why = Why("Deadline", f"Stopping {instance.name}: {step.move.why}", warning=True)
    jobs = [
        StopPod(pod, Stop.DELETE, why=why) for pod in instance.job_pods if pod.node and not pod.meta.deleting
    ]
    step = replace(step, effects=(*step.effects, *jobs))
    return stop.fence_and_delete(view, step, overdue=True)


def _has_time_to_spare(view: View) -> bool:
    """For a smart shutdown, which also holds up every other instance's move."""
    deadlines = [deadline for each in view.instances if (deadline := copies.deadline(each))]
    left = min(deadlines) - view.clock.now - MARGIN_SECONDS
    return len(deadlines) == 1 and left > view.cluster.smart_shutdown_seconds


def _is_being_promoted(view: View, instance: Instance) -> bool:
    """Stopping it now would leave the Cluster with no primary and none on its way."""
    return (
        view.cluster.switching and view.cluster.target_primary == instance.name and instance.pod is not None
    )


def _margin(view: View, instance: Instance) -> float:
    """How long before its deadline the instance is stopped."""
    primary = view.primary
    if instance is primary:
        # Stopping it would end a clone or a start that could save its data, and it has no volume to detach.
        coming = any(each.running and not each.ready for each in view.others(instance))
        is_awaited = instance.hosts and coming and not copies.takers(view)
        return LAST_MARGIN_SECONDS if is_awaited else MARGIN_SECONDS
    # A replica that outlives the primary's shutdown has its last WAL, and can take over on its next VM.
    ends, own_end = copies.deadline(primary) if primary and primary.ready else None, copies.deadline(instance)
    stop_together = ends and own_end and ends - own_end < MARGIN_SECONDS - HEIR_MARGIN_SECONDS
    return HEIR_MARGIN_SECONDS if stop_together else MARGIN_SECONDS


def _last_moment(notice: StoredNotice, margin: float) -> float:
    deadline = deadline_of(notice)
    return max(deadline - margin, ((parse_time(notice.received) or 0) + deadline) / 2)
