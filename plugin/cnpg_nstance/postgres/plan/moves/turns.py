"""The order in which a Cluster's moves take their turns, what holds each, and what clients will see of it."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.moves.move import Cause, Held, Hold, Keeps, Move, Stage, Strategy
from cnpg_nstance.postgres.plan.observe import quorum
from cnpg_nstance.postgres.plan.observe.view import View


def in_turn(view: View, due: Sequence[Move]) -> list[Move]:
    covered = any(move.terms.covers_others for move in due)
    moves: list[Move] = []
    for move in sorted(due, key=lambda move: _turn(view, move)):
        held = next(_holds_on(view, move, moves, move.policy.holds), None)
        stops_writes = not covered and _stops_writes(view, move)
        moves.append(
            replace(move, held=held, switches_over=_switches_over(view, move), stops_writes=stops_writes)
        )
    return moves


def holds_ahead(view: View, move: Move, before: Sequence[Move], stuck: Sequence[Move]) -> Iterator[Held]:
    """For a preview: every hold, since one that passes can hide one that lasts.

    Turns are left out, except behind the earlier moves that are `stuck` for long.
    """
    rules = move.policy.holds
    yield from _holds_on(view, move, before, [rule for rule in rules if not rule.of_turns])
    # The VM is created ahead of a window, and the move then waits for it.
    if move.stage is Stage.NEED_VM and not move.down:
        yield from (Held(r, wait) for r in rules if r.scheduled and (wait := r.check(view, move, before)))
    yield from _holds_on(view, move, stuck, [r for r in rules if r.of_turns and r.keeps < Keeps.SLOT])


def _holds_on(view: View, move: Move, before: Sequence[Move], rules: Sequence[Hold]) -> Iterator[Held]:
    for rule in rules:
        if rule.applies_to(move) and (wait := rule.check(view, move, before)):
            yield Held(rule, wait)


def _turn(view: View, move: Move) -> tuple[bool, float, bool, bool, bool, bool]:
    """Repairs, deadlines, what is under way, what a person waits for; then replicas, first with a VM."""
    begun = move.stage >= Stage.SHUTDOWN or move.down or move.terms.goes_first
    awaited = move.urged or move.cause is Cause.DRAINED
    leads = view.is_primary(move.instance)
    return move.policy.planned, move.deadline or 0, not begun, not awaited, leads, move.target is None


def _switches_over(view: View, move: Move) -> bool:
    leads = move.instance.name == view.cluster.current_primary and move.stage < Stage.SHUTDOWN
    in_good_order = move.policy.planned or move.cause is Cause.NOTICE
    return leads and in_good_order and (move.strategy is Strategy.SURGE or bool(view.others(move.instance)))


def _stops_writes(view: View, move: Move) -> bool:
    needed = not view.others(move.instance) or quorum.is_needed(view, move.instance)
    return needed and move.strategy is not Strategy.SURGE
