"""What the Cluster needs now: the next step of each move, the surge's next write, and the VMs for both."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.postgres.plan.model.actions import Effect
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import (
    carrying,
    deadlines,
    discard,
    evacuation,
    fencing,
    holds,
    poolers,
    stages,
)
from cnpg_nstance.postgres.plan.moves.causes import find_moves
from cnpg_nstance.postgres.plan.moves.move import Demand, Move, Step
from cnpg_nstance.postgres.plan.moves.turns import in_turn
from cnpg_nstance.postgres.plan.observe.build import has_pinned_job, needs_a_vm
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.surge import machine, shaping
from cnpg_nstance.postgres.plan.surge.sizing import Sizing


class Agenda(Struct, frozen=True):
    sizing: Sizing
    steps: tuple[Step, ...] = ()
    demands: tuple[Demand, ...] = ()
    effects: tuple[Effect, ...] = ()
    keeps_slot: bool = False  # for the end of a move that no step stands for


def due_moves(view: View) -> list[Move]:
    return in_turn(view, shaping.shape(view, find_moves(view)))


def make_agenda(view: View, moves: Sequence[Move]) -> Agenda:
    steps: list[Step] = []
    for move in moves:
        stopping = frozenset(step.move.instance.name for step in steps if step.stopping)
        steps.append(stages.advance(view, Step(move, stopping)))
    steps, pauses = poolers.pause_around(view, steps)
    fences, sizing = fencing.settle(view, steps), machine.settle(view, steps)
    effects = (
        *fences,
        *pauses,
        *(effect for step in steps for effect in step.effects),
        *(() if view.cluster.surge else discard.finish(view, steps)),
        *deadlines.hurry_replicas(view),
        *carrying.settle(view, steps),
        # Only one write to the Cluster can succeed, since each names the version that it read.
        *(() if fences else carrying.allow_failover(view) or sizing.effects or evacuation.finish(view)),
    )
    demands = tuple(each for each in _demands(view, steps) if each.instance.name not in sizing.leaving)
    return Agenda(
        sizing, tuple(steps), demands, effects, view.snapshot.holds_move_slot and _is_finishing(view, moves)
    )


def _demands(view: View, steps: Sequence[Step]) -> Iterator[Demand]:
    # An instance without a VM has nothing to leave, so it gets one without a move.
    enabled = view.cluster.stanza is Stanza.ENABLED
    for instance in view.instances:
        if needs_a_vm(view, instance) and instance.placeable and (enabled or has_pinned_job(instance)):
            # An extra replica on a VM of the earlier settings would only be discarded.
            yield Demand(instance, planned=instance.extra and not instance.complete)
    yield from (step.demand for step in steps if step.demand)


def _is_finishing(view: View, moves: Sequence[Move]) -> bool:
    """A rebuilt replica is not Ready yet, or the last old VM is still there."""
    targets = [move.target for move in moves]
    arriving = next(
        (m for m in view.usable if m.notes.planned and m not in targets and not view.why_leave(m)), None
    )
    clones = (pod for each in view.instances for pod in (each.pods if each.joining else each.job_pods))
    if arriving and any(pod.node for pod in clones):
        return True  # a clone takes as long as it takes
    last, limit = arriving or holds.old_vm_going(view), 2 * view.config.timeouts.instance_start
    return last is not None and not view.clock.waited(last, Timer.FINISHING, limit)
