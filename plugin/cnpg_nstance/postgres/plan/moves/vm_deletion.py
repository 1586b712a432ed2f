"""Having a shard delete a VM, and what on the VM forbids that."""

from cnpg_nstance import names
from cnpg_nstance.kube.volumes import SHARED_ANNOTATION
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import Call, Effect, Why
from cnpg_nstance.postgres.plan.model.calls import ask
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe import liveness, records
from cnpg_nstance.postgres.plan.observe.view import View

# Nothing tells us when a storage system's last volume goes.
STORAGE_POLL_SECONDS = 30


def end_vm(view: View, machine: Machine, call: Call, why: Why | None = None) -> tuple[Effect, ...]:
    """The first call goes at once. One that changed nothing is repeated at the usual pace."""
    asking = ask(view.clock, machine, call, at_once=not machine.contact.disposal_began, why=why)
    # Stored first, so that the not-found that follows is believed after a crash too.
    in_reach = machine.ready or machine.contact.sighting.seen in (Seen.ALIVE, Seen.OFF)
    return (*liveness.note_ending(machine, view.clock.now), *asking) if asking and in_reach else asking


def shares_its_group(view: View, machine: Machine) -> bool:
    """In groups mode a VM is deleted with its group, which would take another live VM there too."""
    mates = (each for each in view.machines if each.spec.group == machine.spec.group and each is not machine)
    return machine.spec.mode == "groups" and any(not each.spec.gone for each in mates)


def volume_on(view: View, machine: Machine) -> Wait:
    """For a VM that is kept for its `local_volumes`."""
    if certain := set(machine.local_volumes) - set(machine.unsure_volumes):
        message = f"The VM holds the node-local volume {min(certain)}, and goes when that is deleted"
        return Wait(Reason.VOLUME_RETAINED, message)
    view.clock.look_again(STORAGE_POLL_SECONDS)
    volume = min(machine.unsure_volumes)
    return Wait(
        Reason.VOLUME_RETAINED,
        f"Volume {volume} admits no other Node, so its data may be on this VM. If it is a network volume, "
        f"run `kubectl annotate pv {volume} {SHARED_ANNOTATION}=true`",
    )


def storage_on(view: View, machine: Machine) -> Wait | None:
    if not machine.storage_systems:
        return records.unreadable_notes(view.snapshot, machine)
    view.clock.look_again(STORAGE_POLL_SECONDS)
    driver = machine.storage_systems[0]
    if machine.stores:
        return Wait(
            Reason.STORAGE_ON_VM,
            f"{driver} has data on this VM, in {min(machine.stores)}. Have it move its replicas off Node "
            f"{machine.spec.node_name}. The VM goes once none is left",
        )
    return Wait(
        Reason.STORAGE_ON_VM,
        f"{driver} may keep the only copy of a volume on this VM. If our VMs carry none of its storage, "
        f"list it under storage.not_on_vms in the plugin's config. Else move its data off Node "
        f"{machine.spec.node_name}, and annotate that with {names.NODE_NO_STORAGE_ANNOTATION}=true",
    )
