"""A surge: a new replica takes an instance's place, so that no write waits for the instance to restart.

1. A VM is bought as a spare. Only once the pod would fit its Node is `instances` raised by one.
2. CloudNativePG clones the extra replica there.
3. The old instance leaves as in a rebuild: cordon, switchover, eviction, and then its claims are deleted.
4. `instances` is lowered while the old instance's Pending pod keeps CloudNativePG from making another.

A synchronous Cluster on network volumes needs only its primary's surge. Between steps 2 and 3 its replicas
make ordinary moves, while the extra one keeps the quorum.

`scaling.py` makes the writes to the Cluster.
"""

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves import evacuation, holds, steps, stop
from cnpg_nstance.postgres.plan.moves.move import PLANNED, Cause, Move, Stage, Step, Strategy
from cnpg_nstance.postgres.plan.observe import copies, extra
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.notices import is_guess
from cnpg_nstance.postgres.plan.observe.view import View

# Under a notice, a switchover that has not begun by then is not counted on.
REFUSED_SECONDS = 10


def shape(view: View, move: Move) -> Move:
    """The move as a surge, where it is one."""
    instance, surge = move.instance, extra.raised(view)
    if surge is None or surge.leaving != instance.name:
        # A move that has its VM is finished as it began. Two instances elsewhere are not ours to remove.
        # The spare of a relocation serves a surge as well.
        unbegun = move.stage is Stage.NEED_VM or move.strategy is Strategy.RELOCATE
        fresh = move.cause in PLANNED and unbegun and not move.down
        primary = extra.due_primary(view)
        helps = instance is primary if primary else extra.would_help(view) and not extra.lag_is_unseen(view)
        if move.strategy is Strategy.RELOCATE and evacuation.needs_a_surge(view, instance):
            helps = not evacuation.refusal(view, instance)
        if not (fresh and helps) or (instance.elsewhere and view.cluster.instances > 1):
            return move
        spare = evacuation.spare(view) if move.cause is Cause.EVACUATED else extra.spare(view)
        target = None if surge else spare
        stage = Stage.PREPARE if target else Stage.NEED_VM
        return replace(move, strategy=Strategy.SURGE, target=target, stage=stage)

    replaced = extra.has_replaced(view, instance)
    if move.cause is Cause.NOTICE:
        goes = _is_sure_to_end(move) and (bool(instance.hosts) or (replaced and not _needs_a_vm(view, move)))
    else:
        goes = move.cause in PLANNED and (not move.down or (replaced and not copies.why_keep(view, instance)))
    return _as_leaving(view, move) if goes else move


def goes_first(view: View, move: Move) -> bool:
    """A surge does, except that a primary lets the replicas move once the extra one is there."""
    if move.instance is extra.due_primary(view) and move.strategy is Strategy.SURGE:
        surge = extra.raised(view)
        return move.stage <= Stage.PREPARE and (surge is None or surge.leaving == move.instance.name)
    return move.instance is extra.leaving(view)


def _needs_a_vm(view: View, move: Move) -> bool:
    """For a primary under notice, in case no one takes over. A VM that it has stays until someone has."""
    return view.is_primary(move.instance) and (bool(move.target) or is_refused(view, move, REFUSED_SECONDS))


def is_refused(view: View, move: Move, seconds: float) -> bool:
    """CloudNativePG switches over to no replica that does not stream, however Ready it is."""
    leads = move.instance is view.primary
    return leads and move.source is not None and view.clock.waited(move.source, "switchover", seconds)


def _as_leaving(view: View, move: Move) -> Move:
    instance = move.instance
    if stop.is_stopping(view, instance):
        stage = Stage.SHUTDOWN
    elif not extra.has_arrived(view):
        stage = Stage.PREPARE
    elif not instance.running:
        stage = Stage.DISCARD
    elif not steps.is_cordoned(Step(move)):
        stage = Stage.CORDON
    else:
        stage = Stage.SWITCHOVER if view.is_primary(instance) else Stage.STOP
    return replace(move, strategy=Strategy.SURGE, target=None, stage=stage)


def homeless_leaver(view: View, instance: Instance) -> Move | None:
    """The old instance gets no other VM if its own has gone, and the Cluster is whole without it."""
    if not extra.raised(view) or instance is not extra.leaving(view) or instance.vm or instance.running:
        return None
    if not extra.has_replaced(view, instance) or copies.why_keep(view, instance):
        return None
    why = "the extra replica has taken its place"
    return Move(instance, Cause.OUTDATED, Strategy.SURGE, Stage.DISCARD, why, down=True)


def prepare(view: View, step: Step) -> Step:
    """Gets the extra replica's VM. Its pod must never wait for one, as that would hold up every repair."""
    if (spared := steps.prepare_spare(view, replace(step, wait=None))).wait:
        return spared
    wait = Wait(Reason.SURGING, f"Adding a replica to take the place of {step.move.instance.name}")
    return replace(step, surges=True, wait=wait)


def rescue(view: View, step: Step) -> Step:
    """For a move under notice. A clone in time is all that can save the only copy on a local volume."""
    move, cluster = step.move, view.cluster
    alone = cluster.instances == 1 and bool(move.instance.hosts) and not view.others(move.instance)
    if not (alone and view.wanted.surge and move.instance.ready and _is_sure_to_end(move)):
        return step
    if extra.was_reset(view) or holds.stopped_rollout(view):
        return step
    if cluster.hibernating or cluster.hibernation_waits or cluster.reconciliation_disabled:
        return step
    spared = replace(step, move=replace(move, target=extra.spare(view)), keeps_target=True)
    return replace(prepare(view, spared), wait=step.wait)


def _is_sure_to_end(move: Move) -> bool:
    """A cordon that we only take for a notice may be a person's."""
    notice = move.source.spec.notice if move.source else None
    return notice is not None and not is_guess(notice)
