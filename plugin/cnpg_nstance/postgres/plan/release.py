"""Giving a VM back: the record's deletion, the Node's label, the VM, the Node, the group, the record."""

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan import loss
from cnpg_nstance.postgres.plan.actions import Buy, Call, Forget, Release, Why
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.reasons import Reason
from cnpg_nstance.postgres.plan.snapshot import Machine
from cnpg_nstance.postgres.record import Phase

ACKNOWLEDGE_AGAIN_SECONDS = 30


def release(draft: Draft, machine: Machine) -> None:
    """For a machine that is neither an instance's nor a spare."""
    spec = machine.spec
    cleared = loss.fence(draft, machine) if machine.lost else False
    draft.phases[machine.name] = Phase.LOST if machine.lost and not machine.deleting else Phase.RELEASING
    if any(instance.stranded_on is machine for instance in draft.instances):
        draft.phases[machine.name] = Phase.LOST  # the record is how we know what became of the volume
        _drop_idle_group(draft, machine)
    elif spec.failure and not machine.deleting and _holds_backoff(draft, machine):
        draft.phases[machine.name] = Phase.FAILED
        draft.wait(machine, Reason(spec.failure.reason), spec.failure.message)
        if not spec.gone and not _is_held(draft, machine):
            _delete_vm(draft, machine)
        _drop_idle_group(draft, machine)
    elif spec.gone:
        if cleared:
            _remove_record(draft, machine)
    elif draft.stanza is Stanza.DISABLED:
        draft.phases[machine.name] = Phase.RETAINED
        draft.wait(machine, Reason.PLUGIN_DISABLED, "Nothing is released while the stanza has enabled: false")
    elif not _is_held(draft, machine):
        if machine.deleting:
            _delete_vm(draft, machine)
        elif machine.name not in draft.amendments:
            draft.do(Release(machine.record, why=Why("Releasing", f"Releasing {machine.name}")))


def _is_held(draft: Draft, machine: Machine) -> bool:
    if machine.pods:
        draft.wait(machine, Reason.PODS_RUNNING, f"Pod {min(machine.pods)} is still on the VM")
    elif machine.local_volumes:
        draft.phases[machine.name] = Phase.RETAINED
        draft.wait(
            machine,
            Reason.VOLUME_RETAINED,
            f"The VM holds the node-local volume {min(machine.local_volumes)}, and goes when that is deleted",
        )
        if draft.cluster and machine.spec.instance and not machine.deleting:
            draft.amend(machine, instance="")
    return bool(machine.pods or machine.local_volumes)


def _holds_backoff(draft: Draft, failed: Machine) -> bool:
    """A failure is remembered for as long as such a VM is still wanted."""
    spec = failed.spec
    if not draft.unmet and all(machine.joined for machine in draft.usable):
        return False
    if draft.wanted.outdates(spec) and not any(
        m.joined and m.spec.settings == spec.settings for m in draft.machines
    ):
        return False
    if spec.failure and spec.failure.reason == Reason.NEVER_JOINED:
        return True  # these add up to the cap
    return not any(
        (other.spec.shard, other.spec.settings) == (spec.shard, spec.settings)
        and other.spec.attempt > spec.attempt
        for other in draft.machines
    )


def _delete_vm(draft: Draft, machine: Machine) -> None:
    spec, contact = machine.spec, machine.contact
    seen = contact.sighting.seen
    if loss.is_proved_gone(draft, machine):
        draft.amend(machine, gone=True)
        return
    # The label goes first, so that no pod can arrive between our check and the deletion.
    labelled = machine.node is not None and names.NODE_INSTANCE_LABEL in machine.node.labels
    if (
        (labelled and not machine.lost)
        or machine.name in draft.amendments
        or not loss.detached(draft, machine)
    ):
        return

    if seen in (Seen.UNREACHABLE, Seen.UNCLEAR):
        draft.wait(machine, Reason.SHARD_UNAVAILABLE, contact.sighting.detail)
    else:
        draft.wait(
            machine, Reason.UNCONFIRMED, f"Waiting for shard {spec.shard} to confirm that the VM is gone"
        )
    # Once: a call that changed nothing is repeated at the usual pace.
    first = not contact.disposal_began
    if seen is Seen.ABSENT or (spec.mode == "instances" and not spec.provider_id and seen is not Seen.ALIVE):
        draft.ask(machine, Call.OBSERVE)
    elif spec.notice and spec.notice.instance_id:
        if first or draft.reached(contact.disposal_began + ACKNOWLEDGE_AGAIN_SECONDS):
            why = Why("Drained", f"Telling shard {spec.shard} that {machine.name} is drained")
            draft.ask(machine, Call.ACKNOWLEDGE, at_once=first, why=why)
        else:
            draft.ask(machine, Call.OBSERVE)
    elif spec.mode == "groups" and _shares_group(draft, machine):
        draft.ask(machine, Call.OBSERVE)  # deleting the group would take the other VM too
    else:
        draft.ask(machine, Call.DESTROY, at_once=first)


def _remove_record(draft: Draft, machine: Machine) -> None:
    if not machine.deleting:
        if machine.name not in draft.amendments:
            draft.do(Release(machine.record))
    elif _is_last_of_group(draft, machine):
        _drop_group(draft, machine)
    else:
        draft.do(Forget(machine.record, why=Why("Released", f"The VM of {machine.name} is gone")))


def _drop_idle_group(draft: Draft, machine: Machine) -> None:
    """For a record that stays. Its shard would keep a VM running in a size-1 group all that time."""
    spec = machine.spec
    inherited = any(isinstance(action, Buy) and action.spec.group == spec.group for action in draft.actions)
    if spec.mode == "groups" and spec.gone and not inherited and _is_last_of_group(draft, machine):
        _drop_group(draft, machine)


def _is_last_of_group(draft: Draft, machine: Machine) -> bool:
    return not machine.contact.group_dropped and all(m.spec.gone for m in _group_mates(draft, machine))


def _drop_group(draft: Draft, machine: Machine) -> None:
    sighting = machine.contact.sighting
    failing = sighting.seen in (Seen.UNREACHABLE, Seen.UNCLEAR)
    if failing:
        draft.wait(machine, Reason.SHARD_UNAVAILABLE, sighting.detail)
    draft.ask(machine, Call.DROP_GROUP, at_once=not failing)


def _group_mates(draft: Draft, machine: Machine) -> list[Machine]:
    place = (machine.spec.shard, machine.spec.group)
    return [m for m in draft.machines if m is not machine and (m.spec.shard, m.spec.group) == place]


def _shares_group(draft: Draft, machine: Machine) -> bool:
    """With a VM that is in use, or that is not yet free to go."""
    return any(
        not other.spec.gone and not (other.deleting and not other.pods and not other.local_volumes)
        for other in _group_mates(draft, machine)
    )
