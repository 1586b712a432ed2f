"""All that would hold a move. The planner stops at the first hold, which can hide one that lasts."""

from collections.abc import Iterator, Sequence

from cnpg_nstance.commands.preview.model import Hold
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves import holds, maintenance
from cnpg_nstance.postgres.plan.moves.move import PLANNED, Move
from cnpg_nstance.postgres.plan.observe.view import View

# These end by themselves.
_PASSING = frozenset(
    {
        Reason.CLUSTER_UNHEALTHY,
        Reason.JOB_RUNNING,
        Reason.BACKUP_RUNNING,
        Reason.MAJOR_UPGRADE,
        Reason.TOO_MANY_MOVES,
        Reason.NO_SPARE_COPY,
        Reason.CREATE_FAILED,
        Reason.NEVER_JOINED,
    }
)
# The order of the moves says as much.
_OF_TURNS = (Reason.NOT_ITS_TURN, Reason.SURGING)


def as_hold(wait: Wait) -> Hold:
    return Hold(str(wait.reason), wait.message, wait.reason not in _PASSING)


def waits_of(view: View, move: Move, before: Sequence[Move], stuck: Sequence[Move]) -> Iterator[Wait]:
    """`stuck` are those of the earlier moves that something holds for long."""
    rules = [rule for rule in holds.HOLDS if rule.applies_to(move)]
    for rule in rules:
        if (wait := rule.check(view, move, before)) and wait.reason not in _OF_TURNS:
            yield wait
    # The table leaves the window out under a pause, and just before it opens.
    can_wait = move.cause in PLANNED and move.stage in holds.BEFORE_THE_STOP and not move.down
    if can_wait and (wait := maintenance.wait_for_window(view, move)):
        yield wait
    for rule in rules:
        if not rule.keeps_slot and (wait := rule.check(view, move, stuck)) and wait.reason in _OF_TURNS:
            yield wait


def promotion(view: View, move: Move) -> Wait:
    """For a primary that is being adopted. The planner says this only once the new VM is there."""
    meta = view.cluster.meta
    heir = next((other.name for other in view.others(move.instance)), f"{meta.name}-2")
    return Wait(
        Reason.NEEDS_PROMOTION,
        f"The primary is on Node {move.instance.elsewhere}, which is not ours to cordon. Once its new VM is "
        f"Ready, run `kubectl cnpg promote {meta.name} {heir} -n {meta.namespace}`",
    )
