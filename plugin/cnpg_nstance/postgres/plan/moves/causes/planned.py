"""Planned moves, such as one instance's part of a resize. `holds.py` has all that they wait for."""

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.model.actions import Edit
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import discard, evacuation, holds, stages, stop, target
from cnpg_nstance.postgres.plan.moves.move import Cause, Check, Move, Policy, Stage, Step, Strategy, between
from cnpg_nstance.postgres.plan.observe import copies, fit, restarts, starts, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance, successor_of
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Phase

# A former primary is a Ready replica well within this time.
DEMOTION_SECONDS = 60


def find(view: View, instance: Instance) -> Move | None:
    if not view.wants_vms or (found := _cause_of(view, instance)) is None:
        return None
    cause, why = found
    evicted = cause is Cause.DRAINED and not (instance.running or instance.hosts)
    move = target.to_own_vm(
        view, instance, cause, POLICY, why, any_kind=evicted or cause is Cause.UNSTARTABLE
    )
    if cause is Cause.EVACUATED:
        move = _out_of_its_zone(view, move)
    move = stages.staged(view, move)
    return replace(move, down=_is_down(view, move), evacuates_now=evacuation.is_urged(view, instance))


def find_arrival(view: View, instance: Instance) -> Move | None:
    """The last stage: the instance has left its old VM, and is not Ready on the new one yet."""
    vm = instance.vm
    if vm is None or instance.ready or not view.wants_vms or vm.spec.notice:
        return None
    if not starts.is_arriving(view, instance):
        return None
    old = next((m for m in view.assigned(instance) if m.spec.instance_id == vm.notes.fallback_vm), None)
    cause = Cause.ADOPTION if vm.notes.fallback_node else Cause.OUTDATED
    strategy = Strategy.REBUILD if instance.hosts else Strategy.REATTACH
    why = "it is starting on its new VM"
    return Move(instance, cause, POLICY, why, strategy, source=old, target=vm, stage=Stage.START)


def _cause_of(view: View, instance: Instance) -> tuple[Cause, str] | None:
    vm = instance.vm
    if instance.elsewhere and (view.wanted.from_parameters or view.assigned(instance)):
        return Cause.ADOPTION, f"Node {instance.elsewhere} is not a VM of its own"
    if vm is None or vm.spec.failure:
        return None
    if evacuation.is_due(view, instance, vm):
        return Cause.EVACUATED, f"zone {view.zone(vm)} is being evacuated"
    if why := view.why_leave(vm):
        return _cause_to_leave(view, vm), why
    if view.wanted.problem and len(view.assigned(instance)) > 1:
        return Cause.OUTDATED, "its move had begun"  # parameters that cannot be read cancel nothing
    return None


def _cause_to_leave(view: View, vm: Machine) -> Cause:
    if view.is_drained(vm):
        return Cause.DRAINED
    if Timer.UNSTARTABLE in vm.notes.timers:
        return Cause.UNSTARTABLE
    if vm.spec.replace or vm.deleting:
        return Cause.REQUESTED
    return Cause.PATCH if view.wanted.accepts(vm.spec) and view.why_renew(vm) else Cause.OUTDATED


def _out_of_its_zone(view: View, move: Move) -> Move:
    instance = move.instance
    if not evacuation.can_take_volumes(view, instance):
        clone = successor_of(view.snapshot, instance)
        return replace(move, strategy=Strategy.RELOCATE, newcomer=clone, target=evacuation.spare(view))
    own = target.candidates(view, instance, any_kind=False)
    return replace(move, target=next((each for each in own if not view.in_evacuated_zone(each)), None))


def _is_down(view: View, move: Move) -> bool:
    instance, vm = move.instance, move.instance.vm
    if move.cause is Cause.UNSTARTABLE and not instance.ready:
        return True
    if instance.running:
        # A stopgap is of a kind that has worked, so a late start there is more likely a long recovery.
        recovering = vm is not None and vm.notes.stopgap and not vm.spec.replace
        late = starts.is_late(view, instance) and not recovering
        return (
            late
            or _is_stuck_as_a_replica(view, instance)
            or (move.stage is Stage.SHUTDOWN and bool(vm and vm.notes.untried))
        )
    return (
        vm is None
        or view.is_drained(vm)
        or any(pod.unschedulable or fit.obstacle(view, instance, vm) for pod in instance.pending)
    )


def _is_stuck_as_a_replica(view: View, instance: Instance) -> bool:
    """A demoted primary starts with the new settings on its old VM, which may be too small for them."""
    vm, found = instance.home, restarts.due_of(view, instance)
    if instance.ready or not (vm and vm.cordoned_by_us and found.settings):
        return False
    if copies.why_keep(view, instance):
        return False
    # Local volumes are deleted, with any WAL that it has yet to archive, so then it gets longer.
    patience = view.config.timeouts.instance_start if instance.hosts else DEMOTION_SECONDS
    hopeless = restarts.why_too_small(view.cluster, vm, {})
    return view.clock.waited(vm, Timer.DEMOTED, 0 if hopeless else patience)


def _begin(view: View, step: Step) -> Step:
    move = step.move
    leaving = move.stage in between(Stage.CORDON, Stage.DISCARD)
    return replace(
        step,
        phase=Phase.MOVING if move.stage > Stage.NEED_VM else None,
        cordons_source=move.stage >= Stage.CORDON,
        effects=(*_note_rollback(move), *_count_drains(view, move)) if leaving else (),
    )


def _note_rollback(move: Move) -> tuple[Edit, ...]:
    """Notes where the instance came from. Only a place where it is Ready is worth rolling back to."""
    if move.target is None or move.strategy is not Strategy.REATTACH or not move.instance.ready:
        return ()
    origin = {
        "fallback_vm": move.source.spec.instance_id if move.source else "",
        "fallback_node": move.instance.elsewhere,
    }
    return (Edit(move.target.name, notes={"planned": True, **origin}),)


def _count_drains(view: View, move: Move) -> tuple[Edit, ...]:
    if move.cause is not Cause.DRAINED or move.source is None or move.target is None:
        return ()
    return (Edit(move.target.name, notes={"drains": view.recent_drains(move.source) + 1}),)


def _await_any_survey(view: View, step: Step) -> Step | None:
    """No VM is created before the holds have seen the instances' answers."""
    known = _is_surveyed(view, step.move, wal.KNOWN_SECONDS)
    return None if known else replace(step, demand=None, wait=step.no_vm)


def _await_fresh_survey(view: View, step: Step) -> Step | None:
    move = step.move
    if _is_surveyed(view, move, wal.FRESH_SECONDS):
        return None
    asking = Wait(Reason.STOPPING, f"Checking that {move.instance.name} can be stopped")
    return replace(step, cordons_source=move.stage > Stage.CORDON, wait=asking)


def _is_surveyed(view: View, move: Move, within: float) -> bool:
    if move.down and not move.discards:
        return True
    # Only answers from after its stop show that the others have every commit that it has acknowledged.
    since = discard.stopped_at(view, move) if move.stage is Stage.DISCARD else 0
    # A switchover cannot be called off, so it begins only on answers that were asked for just before it.
    if move.stage is Stage.CORDON and move.source and move.switches_over:
        since = view.clock.started(move.source, Timer.HEIR)
    return wal.is_cleared_to_go(view, move.instance, within=within, since=since)


def _await_proof(view: View, step: Step) -> Step | None:
    """Also before the cordon, where the replica has stopped by itself."""
    move = step.move
    if not move.discards or move.instance.running or not (waiting := discard.await_proof(view, step)):
        return None
    # A pod that is to return to a Node that is not ours must not be pinned, so no VM may wait for it.
    return replace(waiting, keeps_target=waiting.cordons_source or move.source is not None)


def _nobody_will_take_over(view: View, step: Step) -> bool:
    """From a primary that is down: the others are down too, or `failoverQuorum` keeps them back."""
    instance = step.move.instance
    alone = starts.is_late(view, instance) or not any(other.ready for other in view.others(instance))
    return step.move.down and alone and not view.cluster.switching and not instance.hosts


def _stop(view: View, step: Step) -> Step:
    """A disruption budget refuses to evict a single instance, and may refuse one that is not Ready."""
    evictable = view.others(step.move.instance) and not step.move.down
    return stop.evict(view, step) if evictable else stop.fence_and_delete(view, step)


POLICY = Policy(
    planned=True,
    holds=holds.OF_PLANNED_MOVES,
    begin=_begin,
    checks=(
        Check(_await_any_survey, frozenset({Stage.NEED_VM})),
        Check(_await_fresh_survey, frozenset({Stage.CORDON, Stage.STOP, Stage.DISCARD})),
        Check(_await_proof, frozenset({Stage.CORDON, Stage.DISCARD})),
    ),
    skips_switchover=_nobody_will_take_over,
    stop=_stop,
)
