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
from cnpg_nstance.postgres.plan.moves import evacuation, steps, stop
from cnpg_nstance.postgres.plan.moves.move import PLANNED, Cause, Move, Stage, Step, Strategy
from cnpg_nstance.postgres.plan.observe import copies, extra, fit
from cnpg_nstance.postgres.plan.observe.instances import Instance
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
        helps = instance is primary if primary else extra.would_help(view, instance)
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
        goes = bool(instance.hosts) or (replaced and not _needs_a_vm(view, move))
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
    """For a move under notice. A clone is all that can save a local primary that nobody can take over from.

    It is a repair: it needs no `moveStrategy`, nothing brakes it, and any VM that fits will do.
    """
    move, cluster, instance = step.move, view.cluster, step.move.instance
    if instance is not view.primary or not copies.ends_with_its_vm(instance) or extra.raised(view):
        return step
    if not view.wants_vms or cluster.hibernating or cluster.reconciliation_disabled:
        return step
    # After someone has set `instances` back, the extra replica may still be there, and the old instance then
    # needs no VM. Once that one is down there is nothing to clone, and CloudNativePG removes no replica.
    if (new := extra.replica(view)) and extra.is_rescue(view):
        return replace(step, surges=bool(new.vm) and instance.ready, demand=None)
    # CloudNativePG adds an instance only while all the others are up.
    present = extra.members(view)
    if copies.takers(view) or len(present) != cluster.instances or not all(each.ready for each in present):
        return step
    spare = extra.spare(view)
    # A pending resize may have left one that is too small. Another of the present kind would fit no better.
    other_kind = spare and move.source and spare.spec.settings != move.source.spec.settings
    if (
        spare
        and other_kind
        and not spare.notes.stopgap
        and fit.misfits(view, extra.like(view, instance), spare)
    ):
        spare = None
    spared = replace(
        step, move=replace(move, target=spare), keeps_target=True, opens_target=False, demand=None
    )
    return replace(prepare(view, spared), wait=step.wait)
