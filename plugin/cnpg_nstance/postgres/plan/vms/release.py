"""Giving a VM back. In order: the record's deletion, the Node's label and guests, VM, Node, group, record."""

from collections.abc import Iterator, Mapping

from cnpg_nstance import names
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import (
    Call,
    CreateVm,
    Edit,
    Effect,
    EvictGuests,
    Forget,
    Release,
    Stop,
    StopPod,
    Why,
)
from cnpg_nstance.postgres.plan.model.calls import LONGEST_POLL, ask
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import vm_deletion
from cnpg_nstance.postgres.plan.observe import liveness
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.vms import failures, loss
from cnpg_nstance.postgres.plan.vms.roles import Role
from cnpg_nstance.postgres.plan.vms.supply import Supply

ACKNOWLEDGE_AGAIN_SECONDS = 30
EVICT_AGAIN_SECONDS = 2


def retire(
    view: View, machine: Machine, roles: Mapping[str, Role], supply: Supply
) -> Iterator[Effect | Wait]:
    """For a machine whose role is not one of those in use."""
    spec = machine.spec
    cleared = (yield from loss.clear_away(view, machine)) if machine.lost else False
    match roles[machine.name]:
        case Role.PLACEHOLDER:
            yield from _drop_idle_group(view, machine, supply)
        case Role.BACKOFF:
            assert spec.failure is not None
            yield Wait(spec.failure.reason, spec.failure.message)
            yield from failures.reconsider(view, machine)
            if not (spec.gone or machine.pods or machine.holds_data):
                yield from _delete_vm(view, machine, roles)
            yield from _drop_idle_group(view, machine, supply)
        case Role.FROZEN:
            yield Wait(Reason.PLUGIN_DISABLED, "Nothing is released while the stanza has enabled: false")
        case Role.OCCUPIED:
            yield Wait(Reason.PODS_RUNNING, f"Pod {min(machine.pods)} is still on the VM")
            yield from _abandoned_pods(view, machine)
        case Role.KEEPS_DATA:
            yield vm_deletion.storage_on(view, machine) or vm_deletion.volume_on(view, machine)
            # The instance may have to come back, if its volume cannot follow it after all.
            if view.exists and not (machine.deleting or machine.unsure_volumes or machine.notes.damaged):
                yield Edit(machine.name, {"instance": ""})
        case Role.SURPLUS if spec.gone:
            if cleared:
                yield from _remove_record(view, machine)
        case Role.SURPLUS if machine.deleting:
            yield from _delete_vm(view, machine, roles)
        case Role.SURPLUS:
            yield Release(machine.record, why=Why("Releasing", f"Releasing {machine.name}"))


def _abandoned_pods(view: View, machine: Machine) -> list[StopPod]:
    """A hung VM never confirms that a pod has ended. Once its claims are deleted too, nothing is at stake."""
    kept = {claim.instance for claim in view.snapshot.claims if not claim.meta.deleting}
    pods = [
        pod
        for pod in view.snapshot.pods
        if pod.node == machine.node_name and pod.meta.deleting and pod.instance not in kept
    ]
    overdue = (
        pods and machine.silent and view.clock.waited(machine, Timer.ABANDONED, view.config.timeouts.drain)
    )
    return [StopPod(pod, Stop.FORCE) for pod in pods] if overdue else []


def is_being_drained(machine: Machine) -> bool:
    return bool(machine.guests) and machine.ready


def _delete_vm(view: View, machine: Machine, roles: Mapping[str, Role]) -> Iterator[Effect | Wait]:
    spec, contact, clock = machine.spec, machine.contact, view.clock
    seen = contact.sighting.seen
    if liveness.is_proved_gone(view.snapshot, machine):
        yield Edit(machine.name, {"gone": True})
        return
    # The label goes first, so that no pod can arrive between our check and the deletion.
    if machine.node and names.NODE_INSTANCE_LABEL in machine.node.labels and not machine.lost:
        return
    if wait := _awaited_drain(view, machine):
        assert machine.node is not None
        clock.look_again(EVICT_AGAIN_SECONDS)
        # Only from a cordoned Node, or they would come back.
        yield from (wait, EvictGuests(machine.node)) if machine.node.cordoned else (wait,)
        return
    if wait := loss.awaited_detach(view, machine):
        yield wait
        return

    if seen in (Seen.UNREACHABLE, Seen.UNCLEAR):
        yield Wait(Reason.SHARD_UNAVAILABLE, contact.sighting.detail)
    else:
        yield Wait(Reason.UNCONFIRMED, f"Waiting for shard {spec.shard} to confirm that the VM is gone")
    exists = spec.provider_id or seen in (Seen.ALIVE, Seen.OFF)
    if seen is Seen.ABSENT or (spec.mode == "instances" and not exists):
        yield from ask(clock, machine, Call.OBSERVE)
    elif machine.drain_id:
        if not contact.disposal_began or clock.reached(contact.disposal_began + ACKNOWLEDGE_AGAIN_SECONDS):
            why = Why("Drained", f"Telling shard {spec.shard} that {machine.name} is drained")
            yield from vm_deletion.end_vm(view, machine, Call.ACKNOWLEDGE, why)
        else:
            yield from ask(clock, machine, Call.OBSERVE)
    elif spec.mode == "groups" and not all(_may_end(view, m, roles) for m in _group_mates(view, machine)):
        # Deleting the group would take the other VM too. Shrinking it takes only the older one.
        older = all(_is_replaced_by(machine, m) for m in _group_mates(view, machine) if not m.spec.gone)
        yield from ask(clock, machine, Call.SHRINK_GROUP if older else Call.OBSERVE)
    elif spec.mode == "groups" and spec.provider_id and not _was_just_listed(view, machine):
        # Deleting a group succeeds even if the shard has forgotten its VM, which then runs on.
        yield from ask(clock, machine, Call.OBSERVE, at_once=seen in (Seen.UNASKED, Seen.ALIVE))
    else:
        yield from vm_deletion.end_vm(view, machine, Call.DESTROY)


def _is_replaced_by(machine: Machine, mate: Machine) -> bool:
    both_known = machine.spec.provider_id and mate.spec.provider_id
    return bool(both_known) and machine.record.meta.created < mate.record.meta.created


def _was_just_listed(view: View, machine: Machine) -> bool:
    sighting = machine.contact.sighting
    return sighting.seen is Seen.ALIVE and view.clock.now - sighting.at <= LONGEST_POLL


def _awaited_drain(view: View, machine: Machine) -> Wait | None:
    # A cached read shows no guests, so the timer is kept running until the VM is gone.
    if not (is_being_drained(machine) or Timer.DRAIN in machine.notes.timers):
        return None
    if view.clock.waited(machine, Timer.DRAIN, view.config.timeouts.drain) or not is_being_drained(machine):
        return None
    return Wait(
        Reason.PODS_RUNNING,
        f"Pod {min(machine.guests)} is being evicted from the VM, within its disruption budget. "
        "The VM goes after timeouts.drain at the latest",
    )


def _may_end(view: View, machine: Machine, roles: Mapping[str, Role]) -> bool:
    if machine.spec.gone:
        return True
    released = roles[machine.name] is Role.SURPLUS and machine.deleting
    return released and not _awaited_drain(view, machine) and not loss.awaited_detach(view, machine)


def _remove_record(view: View, machine: Machine) -> Iterator[Effect | Wait]:
    if not machine.deleting:
        yield Release(machine.record)
    elif _is_last_of_group(view, machine):
        yield from _drop_group(view, machine)
    else:
        yield Forget(machine.record, why=Why("Released", f"The VM of {machine.name} is gone"))


def _drop_idle_group(view: View, machine: Machine, supply: Supply) -> Iterator[Effect | Wait]:
    """For a record that stays. A size-1 group would keep a VM running, and any group pins its template."""
    spec = machine.spec
    inherited = any(isinstance(each, CreateVm) and each.spec.group == spec.group for each in supply.effects)
    if spec.gone and not inherited and _is_last_of_group(view, machine):
        yield from _drop_group(view, machine)


def _is_last_of_group(view: View, machine: Machine) -> bool:
    return not machine.contact.group_dropped and all(m.spec.gone for m in _group_mates(view, machine))


def _drop_group(view: View, machine: Machine) -> Iterator[Effect | Wait]:
    sighting = machine.contact.sighting
    failing = sighting.seen in (Seen.UNREACHABLE, Seen.UNCLEAR)
    if failing:
        yield Wait(Reason.SHARD_UNAVAILABLE, sighting.detail)
    yield from ask(view.clock, machine, Call.DROP_GROUP, at_once=not failing)


def _group_mates(view: View, machine: Machine) -> list[Machine]:
    place = (machine.spec.shard, machine.spec.group)
    return [m for m in view.machines if m is not machine and (m.spec.shard, m.spec.group) == place]
