"""The surge's state machine. The Cluster's annotation and its `instances` together say which state it is in.

    NONE -> ANNOUNCED -> RAISED -> RUNNING -> REPLACED -> LOWERED -> NONE

RUNNING can be given up, which also leads to LOWERED. Someone else's write to `instances` leads to RESET or
OVERRIDDEN. Each state makes at most one write to the Cluster, as each names the version that it read.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto

from msgspec.structs import replace

from cnpg_nstance.cnpg.surge_record import Progress, Surge
from cnpg_nstance.postgres.plan.model.actions import Scale, SetSurge, Why
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import discard, holds
from cnpg_nstance.postgres.plan.moves.move import Cause, Move, Step, Strategy
from cnpg_nstance.postgres.plan.observe import copies
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.surge import facts, failure, removal
from cnpg_nstance.postgres.plan.surge.sizing import Sizing

# Between the tries of a rescue, so that a sync which reverts each at once does not flood the API server.
RAISE_AGAIN_SECONDS = 1


class State(Enum):
    ANNOUNCED = auto()  # the annotation is written, and `instances` is not raised yet
    RAISED = auto()  # it is, and the annotation does not say so yet
    RUNNING = auto()  # the extra replica is cloned, and then the old instance leaves
    HALF_DISCARDED = auto()  # a crash has left some of the old instance's claims
    REPLACED = auto()  # the old instance is gone
    LOWERED = auto()  # `instances` is the Cluster's own number again
    RESET = auto()  # someone else has set it back to that number
    OVERRIDDEN = auto()  # someone else has set it to another


def state_of(view: View, surge: Surge, steps: Sequence[Step]) -> State:
    cluster, old = view.cluster, facts.leaving(view)
    if old and facts.is_half_discarded(old):
        waits = holds.admin_hold(view) or copies.why_keep(view, old)
        if not (waits or discard.is_under_way(old, steps)):
            return State.HALF_DISCARDED
    if facts.raised(view):
        if old is None and len(view.members) <= surge.instances:
            return State.REPLACED
        return State.RAISED if surge.progress is Progress.RAISING else State.RUNNING
    if cluster.instances != surge.instances:
        return State.OVERRIDDEN
    if facts.was_reset(view):
        return State.RESET
    untouched = (surge.progress, surge.generation) == (Progress.RAISING, cluster.generation)
    return State.ANNOUNCED if untouched else State.LOWERED


def settle(view: View, steps: Sequence[Step]) -> Sizing:
    cluster, surge = view.cluster, view.cluster.surge
    if surge is None:
        ready = _ready_to_raise(view, steps)
        return Sizing(cluster.instances, (_announcement(view, ready),) if ready else (), _replaced(steps))
    sizing = TRANSITIONS[state_of(view, surge, steps)](view, surge, steps)
    return replace(
        sizing,
        leaving=sizing.leaving | _replaced(steps),
        spares=facts.vacated(view),
        placeholder=facts.placeholder(view),
    )


def _replaced(steps: Sequence[Step]) -> frozenset[str]:
    leavers = (step for step in steps if step.move.strategy is Strategy.SURGE and not step.move.newcomer)
    return frozenset(step.move.instance.name for step in leavers if step.cordons_source)


def _ready_to_raise(view: View, steps: Sequence[Step]) -> Move | None:
    """The move whose extra replica has a VM. A pod that waited for one would hold up every repair."""
    for step in steps:
        move, new = step.move, facts.replica(view)
        if move.strategy is not Strategy.SURGE or move.held:
            continue
        if move.newcomer:
            if move.target and not step.no_vm:
                return move
        # A rescue that was reset has its replica. But once the primary is down, there is nothing to clone.
        elif move.cause is Cause.NOTICE and new and new.vm and move.instance.ready:
            return move
    return None


def _announcement(view: View, move: Move, staying: tuple[str, ...] | None = None) -> SetSurge:
    cluster, others = view.cluster, tuple(other.name for other in view.others(move.instance))
    surge = Surge(cluster.instances, move.instance.name, others if staying is None else staying)
    noted = replace(
        surge, generation=cluster.generation, uid=cluster.meta.uid, owners=cluster.instances_owners
    )
    return SetSurge(cluster, noted)


def _raise(view: View, surge: Surge, steps: Sequence[Step]) -> Sizing:
    ready = _ready_to_raise(view, steps)
    if ready is None and view.snapshot.missing_permissions and any(s.move.terms.outgoing for s in steps):
        return Sizing(surge.instances)  # or it would be announced and ended again at every retry
    if ready is None or ready.instance.name != surge.leaving:
        return _end(view, surge, steps)
    why = Why("SurgeStarted", f"Raising `instances` by one to replace {surge.leaving}: {ready.why}")
    return Sizing(surge.instances, (Scale(view.cluster, surge.instances + 1, why=why),))


def _note_raised(view: View, surge: Surge, steps: Sequence[Step]) -> Sizing:
    return Sizing(view.cluster.instances, (SetSurge(view.cluster, replace(surge, progress=Progress.RAISED)),))


def _carry_on(view: View, surge: Surge, steps: Sequence[Step]) -> Sizing:
    cluster, old, new = view.cluster, facts.leaving(view), facts.replica(view)
    moves = (step.move for step in steps)
    due = {
        move.instance.name for move in moves if move.strategy is Strategy.SURGE or move.cause is Cause.NOTICE
    }
    over = surge.leaving not in due and not view.wanted.problem
    both_up = old and new and new is not old and old.ready and new.ready
    if over and both_up and new and new.name in due and view.wanted.surge:
        # The change was reverted, so now the extra replica is the outdated one, and the two change places.
        swapped = replace(surge, leaving=new.name, progress=Progress.RAISED)
        return Sizing(cluster.instances, (SetSurge(cluster, swapped),))
    if cause := facts.why_give_up(view) or ("its move is no longer due" if over else ""):
        return removal.give_up(view, surge, cause)
    return Sizing(cluster.instances, failure.of_the_extra_replica(view))


def _finish_discard(view: View, surge: Surge, steps: Sequence[Step]) -> Sizing:
    old = facts.leaving(view)
    assert old is not None
    size = surge.instances if facts.raised(view) else view.cluster.instances
    return Sizing(size, discard.deletions(old, discard.HALF_DONE))


def _lower(view: View, surge: Surge, steps: Sequence[Step]) -> Sizing:
    why = Why("SurgeEnded", f"{surge.leaving} is replaced, so `instances` is {surge.instances} again")
    return Sizing(surge.instances, (Scale(view.cluster, surge.instances, why=why),))


def _end(view: View, surge: Surge, steps: Sequence[Step]) -> Sizing:
    return removal.clear_away(view, surge, forget=True)


def _after_reset(view: View, surge: Surge, steps: Sequence[Step]) -> Sizing:
    """A rescue begins again, whoever keeps undoing it. Any other surge waits for a person while it is due."""
    ready = _ready_to_raise(view, steps)
    if ready and ready.cause is Cause.NOTICE:
        if ready.source and not view.clock.waited(ready.source, Timer.RAISE_AGAIN, RAISE_AGAIN_SECONDS):
            return Sizing(surge.instances + 1)
        staying = surge.staying if surge.leaving == ready.instance.name else None
        return Sizing(surge.instances + 1, (_announcement(view, ready, staying),))
    moves = (step.move for step in steps)
    due = any((m.strategy is Strategy.SURGE and m.policy.planned) or m.terms.outgoing for m in moves)
    lasts = bool(view.wanted.problem) or (due and view.wanted.surge)
    if lasts and surge.progress is not Progress.RESET:
        return Sizing(surge.instances, (SetSurge(view.cluster, replace(surge, progress=Progress.RESET)),))
    return removal.clear_away(view, surge, forget=not lasts)


def _step_aside(view: View, surge: Surge, steps: Sequence[Step]) -> Sizing:
    cluster = view.cluster
    why = Why(
        "SurgeEnded", f"Someone else has changed the Cluster, so it keeps {cluster.instances} instances"
    )
    return Sizing(cluster.instances, (SetSurge(cluster, None, why=why),))


TRANSITIONS: dict[State, Callable[[View, Surge, Sequence[Step]], Sizing]] = {
    State.ANNOUNCED: _raise,
    State.RAISED: _note_raised,
    State.RUNNING: _carry_on,
    State.HALF_DISCARDED: _finish_discard,
    State.REPLACED: _lower,
    State.LOWERED: _end,
    State.RESET: _after_reset,
    State.OVERRIDDEN: _step_aside,
}
