"""Every move that is due, in the order of their turns, each with its stage and what holds it."""

from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves import evacuation, holds, soldout, surge
from cnpg_nstance.postgres.plan.moves.move import PLANNED, Cause, Move, Stage, Strategy
from cnpg_nstance.postgres.plan.moves.stop import is_stopping
from cnpg_nstance.postgres.plan.observe import copies, extra, fit, starts
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import UNSTARTABLE, View


def find_moves(view: View) -> list[Move]:
    starts.remember_bad_vms(view)
    due = [
        move for instance in view.instances if not instance.departing and (move := _move_of(view, instance))
    ]

    def turn(move: Move) -> tuple[bool, float, bool, bool, bool, bool]:
        """Deadlines, what is under way, what a person waits for; then replicas, first those with a VM."""
        leads, begun = view.is_primary(move.instance), move.stage >= Stage.SHUTDOWN or move.down
        begun |= surge.goes_first(view, move)
        awaited = move.urged or move.cause is Cause.DRAINED
        return move.cause in PLANNED, move.deadline or 0, not begun, not awaited, leads, move.target is None

    moves: list[Move] = []
    for move in sorted(due, key=turn):
        moves.append(replace(move, held=holds.first_hold(view, move, moves)))
    return moves


def _move_of(view: View, instance: Instance) -> Move | None:
    strategy = Strategy.REBUILD if instance.hosts else Strategy.REATTACH
    vm = instance.vm
    if (
        vm
        and not instance.ready
        and view.wants_vms
        and not vm.spec.notice
        and starts.is_arriving(view, instance)
    ):
        source = next((m for m in view.machines if m.spec.instance_id == vm.notes.fallback_vm), None)
        cause = Cause.ADOPTION if vm.notes.fallback_node else Cause.OUTDATED
        return Move(
            instance,
            cause,
            strategy,
            Stage.START,
            "",
            source if source in view.assigned(instance) else None,
            vm,
        )

    if instance is not extra.replica(view):  # that one is removed instead
        starts.watch_for_a_bad_vm(view, instance)
    if relocation := soldout.find(view, instance):
        return relocation
    found = _cause_of(view, instance)
    if found is None:
        return surge.homeless_leaver(view, instance)
    cause, why = found
    if cause is Cause.ROLLBACK and instance is extra.replica(view) and not view.is_primary(instance):
        return None  # it has nowhere to go back to, and is removed
    source = instance.stranded_on or vm
    own = [machine for machine in view.assigned(instance) if machine is not source]
    # With time to spare, only an up-to-date VM will do.
    fresh = [machine for machine in own if not view.why_leave(machine)]
    if cause is Cause.EVACUATED:
        if not evacuation.can_take_volumes(view, instance):
            strategy, fresh = Strategy.RELOCATE, list(filter(None, [evacuation.spare(view)]))
        fresh = [machine for machine in fresh if not view.in_evacuated_zone(machine)]
    evicted = cause is Cause.DRAINED and not (instance.running or instance.hosts)
    can_wait = cause in PLANNED and not evicted and cause is not Cause.UNSTARTABLE
    target = next(iter(fresh if can_wait else fresh or own), None)
    stage = _stage(view, instance, strategy, source, target)
    down = _is_down(view, instance, stage) or (cause is Cause.UNSTARTABLE and not instance.ready)
    move = Move(instance, cause, strategy, stage, why, source, target, copies.deadline(instance), down)
    return surge.shape(view, move)


def _cause_of(view: View, instance: Instance) -> tuple[Cause, str] | None:
    vm = instance.vm
    if instance.stranded_on:
        return Cause.LOST, "its node-local volume went with its VM"
    if vm and vm.spec.notice:
        return None if view.cluster.stanza is Stanza.DISABLED else (Cause.NOTICE, view.why_leave(vm))
    if not view.wants_vms:
        return None
    if instance.elsewhere and (view.wanted.from_parameters or view.assigned(instance)):
        return Cause.ADOPTION, f"Node {instance.elsewhere} is not a VM of its own"
    if vm is None:
        return None
    asked = vm.spec.replace or vm.deleting
    if vm.silent and instance.home and (asked or vm.spec.failure or _has_hung(view, vm)):
        return Cause.HUNG, f"its Node {vm.spec.node_name} does not answer"
    if vm.spec.failure:
        return Cause.ROLLBACK, view.why_leave(vm)
    if evacuation.is_due(view, instance, vm):
        return Cause.EVACUATED, f"zone {view.zone(vm)} is being evacuated"
    if why := view.why_leave(vm):
        return _planned_cause(view, vm), why
    if view.wanted.problem and len(view.assigned(instance)) > 1:
        return Cause.OUTDATED, "its move had begun"  # parameters that cannot be read cancel nothing
    return None


def _planned_cause(view: View, vm: Machine) -> Cause:
    if view.is_drained(vm):
        return Cause.DRAINED
    if UNSTARTABLE in vm.notes.timers:
        return Cause.UNSTARTABLE
    if vm.spec.replace or vm.deleting:
        return Cause.REQUESTED
    return Cause.PATCH if view.wanted.accepts(vm.spec) and view.why_renew(vm) else Cause.OUTDATED


def _has_hung(view: View, vm: Machine) -> bool:
    """For a silent VM. Only one that the cloud calls running is hung: any other is dealt with as a loss."""
    limit = view.config.timeouts.node_hung
    if limit is None or not view.clock.waited(vm, "silent", limit):
        return False
    return vm.contact.sighting.seen is Seen.ALIVE or "hung" in vm.notes.timers


def _stage(
    view: View, instance: Instance, strategy: Strategy, source: Machine | None, target: Machine | None
) -> Stage:
    cordoned = source is None or source.node is None or source.node.cordoned
    if target is None:
        return Stage.NEED_VM
    # A spare is labelled only for the replica that is yet to come.
    if not target.ready or not (strategy is Strategy.RELOCATE or fit.is_labelled(target, instance)):
        return Stage.PREPARE
    if not cordoned:
        return Stage.CORDON
    if is_stopping(view, instance):
        return Stage.SHUTDOWN
    if not instance.running and strategy is not Strategy.REATTACH:
        return Stage.DISCARD
    return Stage.SWITCHOVER if view.is_primary(instance) and view.others(instance) else Stage.STOP


def _is_down(view: View, instance: Instance, stage: Stage) -> bool:
    vm = instance.vm
    if instance.running:
        # A stopgap is of a kind that has worked, so a late start there is more likely a long recovery.
        recovering = vm is not None and vm.notes.stopgap and not vm.spec.replace
        late = starts.is_late(view, instance) and not recovering
        return late or (stage is Stage.SHUTDOWN and bool(vm and vm.notes.untried))
    return (
        vm is None
        or view.is_drained(vm)
        or any(pod.unschedulable or fit.obstacle(view, instance, vm) for pod in instance.pending)
    )
