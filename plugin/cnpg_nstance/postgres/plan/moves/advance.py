"""The next step of every move, and what they add up to."""

from msgspec import Struct

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.postgres.plan.model.actions import Effect
from cnpg_nstance.postgres.plan.moves import (
    deadline,
    evacuation,
    fencing,
    holds,
    planned,
    poolers,
    recovery,
    scaling,
    soldout,
    surge,
)
from cnpg_nstance.postgres.plan.moves.move import Cause, Demand, Move, Step, Strategy
from cnpg_nstance.postgres.plan.observe import extra
from cnpg_nstance.postgres.plan.observe.build import has_pinned_job, needs_a_vm
from cnpg_nstance.postgres.plan.observe.view import View


class Steps(Struct, frozen=True):
    each: tuple[Step, ...]
    demands: tuple[Demand, ...]
    effects: tuple[Effect, ...]
    keeps_slot: bool  # for the end of a move that no step stands for
    scaling: scaling.Scaling


def advance(view: View, moves: list[Move]) -> Steps:
    steps: list[Step] = []
    for move in moves:
        steps.append(_next_step(view, move, steps))
    steps, pauses = poolers.pause_around(view, steps)
    fences, scaled = fencing.settle(view, steps), scaling.settle(view, steps)
    going = {scaled.unwanted} | {
        step.move.instance.name
        for step in steps
        if step.move.strategy is Strategy.SURGE and step.cordons_source
    }
    enabled = view.cluster.stanza is Stanza.ENABLED
    # An instance without a VM has nothing to leave, so it needs no move.
    homeless = [
        # An extra replica on a stopgap would only be discarded.
        Demand(instance, planned=instance is extra.replica(view) and not instance.complete)
        for instance in view.instances
        if needs_a_vm(view, instance) and instance.placeable and (enabled or has_pinned_job(instance))
        if instance.name not in going
    ]
    return Steps(
        tuple(steps),
        (
            *homeless,
            *(step.demand for step in steps if step.demand and step.demand.instance.name not in going),
        ),
        (
            *fences,
            *pauses,
            *(e for step in steps for e in step.effects),
            *(() if view.cluster.surge else recovery.finish_discards(view, steps)),
            *deadline.hurry_replicas(view),
            # Only one write to the Cluster can succeed.
            *(() if fences else scaled.effects or evacuation.finish(view)),
        ),
        keeps_slot=view.snapshot.holds_move_slot and _is_finishing(view, moves),
        scaling=scaled,
    )


def _next_step(view: View, move: Move, before: list[Step]) -> Step:
    match move.cause:
        case Cause.NOTICE:
            return surge.rescue(view, deadline.advance(view, move, before))
        case Cause.LOST:
            return recovery.rebuild_stranded(view, move)
        case Cause.SOLD_OUT:
            return soldout.advance(view, move)
        case Cause.HUNG:
            return recovery.end_hung_vm(view, move)
        case Cause.ROLLBACK:
            return recovery.roll_back(view, move)
    return planned.advance(view, move)


def _is_finishing(view: View, moves: list[Move]) -> bool:
    """A rebuilt replica is not Ready yet, or the last old VM is still there."""
    targets = [move.target for move in moves]
    arriving = next(
        (m for m in view.usable if m.notes.planned and m not in targets and not view.why_leave(m)), None
    )
    clones = (pod for each in view.instances for pod in (each.pods if each.joining else each.job_pods))
    if arriving and any(pod.node for pod in clones):
        return True  # a clone takes as long as it takes
    last = arriving or holds.old_vm_going(view)
    return last is not None and not view.clock.waited(
        last, "finishing", 2 * view.config.timeouts.instance_start
    )
