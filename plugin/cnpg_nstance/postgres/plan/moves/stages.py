"""The stages that every move runs through, whatever its cause. The table is at the end of this file.

NEED_VM     A VM is created, in the zone of the instance's volumes.
PREPARE     It boots. If the pod would fit there, its Node is labelled for the instance.
CORDON      The old Node is cordoned, so that the next pod can only go to the new one.
SWITCHOVER  For a primary, the cordon makes CloudNativePG promote a replica.
STOP        The instance is stopped, in the way that its policy says.
SHUTDOWN    PostgreSQL shuts down.
DISCARD     Volumes that cannot follow are deleted, and CloudNativePG clones a new replica.
START       The pod starts on the new VM. The old one is kept for a rollback until the instance is Ready.

No stage is stored. Each plan derives it from the facts, so a move can also fall back to an earlier one.
"""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.model.actions import Edit, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import discard, stop, switchover, target
from cnpg_nstance.postgres.plan.moves.move import Held, Keeps, Move, Stage, Step, Strategy
from cnpg_nstance.postgres.plan.observe import fit, starts
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Failed, Failure, Phase
from cnpg_nstance.text.values import format_time

NO_POD = "CloudNativePG has made no pod for it. Its log says whether a quota or a policy refuses that"


def stage_of(view: View, move: Move) -> Stage:
    """How far the move has come. START is for `causes/planned.py` to find, as the old VM is left by then."""
    instance, vm, hurried = move.instance, move.target, move.policy.hurried
    if move.newcomer and not hurried:
        if vm is None:
            return Stage.NEED_VM
        # A clone's VM gets its label only once CloudNativePG has named that replica.
        if not vm.ready or (move.newcomer is instance and not fit.is_labelled(vm, instance)):
            return Stage.PREPARE
    cordoned = move.cordoned or (hurried and not view.snapshot.can_cordon)
    # Without a cordon, a pod that stops would start again where it is. Only these moves go on all the same.
    if cordoned or hurried or move.strategy is Strategy.SURGE:
        if move.discards and not instance.running:
            return Stage.DISCARD
        if stop.is_stopping(view, instance):
            return Stage.SHUTDOWN
    if not cordoned:
        return Stage.CORDON
    return Stage.SWITCHOVER if view.is_primary(instance) and view.others(instance) else Stage.STOP


def staged(view: View, move: Move) -> Move:
    return replace(move, stage=stage_of(view, move))


def advance(view: View, step: Step) -> Step:
    """Fills in what the step's move needs now."""
    move, policy = step.move, step.move.policy
    if move.held:
        return _within_its_time(view, _hold(view, step, move.held))

    # The new VM is checked in every stage. If it no longer fits, the move falls back and its cordon goes.
    step = target.request(view, step)
    if step.no_vm and move.stage > Stage.PREPARE and not policy.hurried:
        step = replace(step, move=replace(move, stage=Stage.PREPARE))
    step, stage = policy.begin(view, step), step.move.stage

    unmet = (check.unmet(view, step) for check in policy.checks if stage in check.stages)
    step = replace(next(filter(None, unmet), None) or STAGES[stage].run(view, step), move=move)
    return _within_its_time(view, replace(step, uses_slot=not step.stalled)) if policy.planned else step


def _hold(view: View, step: Step, held: Held) -> Step:
    move, rule = step.move, held.by
    if held.lasts or not move.policy.planned:
        phase = rule.phase if move.policy.planned else None
        return replace(step, wait=held.wait, keeps_target=not held.lasts, phase=phase)
    # Any other hold lifts the cordon. That matters under a notice: this instance may have to take over.
    if rule.keeps is Keeps.CORDON and move.stage >= Stage.CORDON:
        step = target.request(view, step)
        ours = move.source is not None and move.source.cordoned_by_us
        step = replace(step, cordons_source=ours and not step.no_vm)
    return replace(
        step,
        wait=held.wait,
        phase=Phase.MOVING if move.stage > Stage.NEED_VM and not rule.scheduled else None,
        uses_slot=rule.keeps >= Keeps.SLOT and view.snapshot.holds_move_slot,
    )


def _within_its_time(view: View, step: Step) -> Step:
    """A stage that overruns its time limit goes on, but lets another Cluster have the slot."""
    move = step.move
    # An instance that is down does not wait for a slot, so it takes none.
    if not step.uses_slot or (move.down and not view.snapshot.holds_move_slot):
        return replace(step, uses_slot=False)
    limit = STAGES[move.stage].limit
    if move.held and move.stage <= Stage.PREPARE:
        limit = _CLONING if move.strategy is Strategy.SURGE else _HANDING_OVER
    anchor = move.source or move.target
    overrun = anchor is not None and view.clock.waited(anchor, limit.timer, limit.seconds(view, move))
    return replace(step, uses_slot=not overrun)


def _await_vm(view: View, step: Step) -> Step:
    """A VM that is ready in this stage is a surge's, and waits for CloudNativePG to add its replica."""
    adding = Wait(Reason.SURGING, f"Adding a replica to take the place of {step.move.instance.name}")
    return replace(step, wait=step.no_vm or (adding if step.move.strategy is Strategy.SURGE else None))


def _cordon(view: View, step: Step) -> Step:
    return replace(step, wait=Wait(Reason.STOPPING, f"Cordoning the Node of {step.move.instance.name}"))


def _switch_over(view: View, step: Step) -> Step:
    policy = step.move.policy
    return policy.stop(view, step) if policy.skips_switchover(view, step) else switchover.wait(view, step)


def _stop(view: View, step: Step) -> Step:
    """A replica whose volumes will be deleted stops only beside a primary that is safe."""
    waiting = discard.await_safe_primary(view, step) if step.move.discards else None
    return waiting or step.move.policy.stop(view, step)


def _shut_down(view: View, step: Step) -> Step:
    return step.move.policy.stop(view, step)


def _start(view: View, step: Step) -> Step:
    """Records a failure if the instance is late. That makes the next plan a rollback, and sets the brake."""
    instance, old, new = step.move.instance, step.move.source, step.move.target
    assert new is not None
    if not starts.is_late(view, instance) or (old and not old.ready):
        return step
    said = instance.pod.scheduler_says if instance.pod else NO_POD
    message = f"{instance.name} did not become Ready on {new.name}" + (f": {said}" if said else " in time")
    failure = Failure(format_time(view.clock.now), Failed.NEVER_READY, message)
    why = Why("RollingBack", f"{message}. It goes back to where it ran", warning=True)
    notes = {"earlier": (old.spec.settings, old.spec.requested)} if old else {}
    return replace(step, effects=(Edit(new.name, {"failure": failure}, notes, why=why),))


@dataclass(frozen=True)
class Limit:
    """How long a planned move may keep its slot. Stages that share a limit share its time."""

    timer: Timer
    seconds: Callable[[View, Move], float]


_BOOTING = Limit(Timer.NEW_VM, lambda view, move: 2 * view.config.timeouts.node_join)
_CLONING = Limit(Timer.EXTRA_REPLICA, lambda view, move: 2 * view.config.timeouts.instance_start)
_HANDING_OVER = Limit(
    Timer.HAND_OVER,
    lambda view, move: view.config.timeouts.instance_start + view.cluster.smart_shutdown_seconds,
)
_STARTING = Limit(
    Timer.NEW_POD,
    lambda view, move: view.config.timeouts.instance_start + starts.time_to_start(view, move.instance),
)


@dataclass(frozen=True)
class Row:
    run: Callable[[View, Step], Step]
    limit: Limit


STAGES = {
    Stage.NEED_VM: Row(_await_vm, _BOOTING),
    Stage.PREPARE: Row(_await_vm, _BOOTING),
    Stage.CORDON: Row(_cordon, _HANDING_OVER),
    Stage.SWITCHOVER: Row(_switch_over, _HANDING_OVER),
    Stage.STOP: Row(_stop, _HANDING_OVER),
    Stage.SHUTDOWN: Row(_shut_down, _HANDING_OVER),
    Stage.DISCARD: Row(discard.delete_volumes, _HANDING_OVER),
    Stage.START: Row(_start, _STARTING),
}
