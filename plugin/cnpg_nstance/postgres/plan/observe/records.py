"""Which records are ours to act on, brought up to date with what has been heard of their VMs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.postgres.plan.model.actions import Edit, Effect, Forget, Why
from cnpg_nstance.postgres.plan.model.clock import Clock
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.plan.observe import liveness, notices, suspects
from cnpg_nstance.postgres.record import Record
from cnpg_nstance.text.wording import listed


def own_machines(snapshot: Snapshot, clock: Clock) -> tuple[list[Machine], list[Effect]]:
    """The machines as they will be once the effects are stored, so that no later stage reads an old fact."""
    machines: list[Machine] = []
    effects: list[Effect] = []
    genuine = [machine for machine in snapshot.machines if machine.record.genuine]
    live_ids = {machine.spec.instance_id for machine in genuine if not machine.deleting}
    provider_ids = {(machine.spec.group, machine.spec.provider_id) for machine in genuine}
    for machine in snapshot.machines:
        record = machine.record
        if machine.deleting and not record.finalized:
            continue
        if machine.deleting and (not record.genuine or machine.spec.instance_id in live_ids):
            effects.append(Forget(record))
        elif record.genuine:
            edits = [edit for edit in _edits(snapshot, clock, machine, provider_ids) if edit]
            machines.append(replace(machine, record=edited(record, edits)) if edits else machine)
            provider_ids.add((machine.spec.group, machines[-1].spec.provider_id))
            effects += edits
    return machines, effects


def edited(record: Record, edits: Iterable[Edit]) -> Record:
    for edit in edits:
        spec, notes = replace(record.spec, **edit.spec), replace(record.notes, **edit.notes)
        record = replace(record, spec=spec, notes=notes)
    return record


def unreadable_notes(snapshot: Snapshot, machine: Machine) -> Wait | None:
    if not machine.notes.damaged:
        return None
    fields = listed(f'"{name}"' for name in machine.notes.damaged)
    return Wait(
        Reason.UNREADABLE_NOTES,
        f"The annotation {names.NOTES_ANNOTATION} of {machine.name} cannot be read at {fields}, so its VM "
        "and its instance's claims are kept. Correct or remove that with "
        f"`kubectl edit postgresmachine {machine.name} -n {snapshot.namespace}`",
    )


def why_keep_claims(snapshot: Snapshot, instance: str) -> Wait | None:
    """Notes that cannot be read may have said that the instance's volumes hold the last commits."""
    own = (m for m in snapshot.machines if m.record.genuine and m.spec.instance == instance)
    return next(filter(None, (unreadable_notes(snapshot, machine) for machine in own)), None)


def free_names(cluster: str, machines: Sequence[Machine]) -> Iterator[str]:
    """The lowest first, so that repeating a plan collides with its own record and creates no VM."""
    taken = {machine.name for machine in machines}
    return (name for serial in count(1) if (name := f"{cluster}-vm{serial}") not in taken)


def _edits(
    snapshot: Snapshot, clock: Clock, machine: Machine, provider_ids: set[tuple[str, str]]
) -> Iterator[Edit | None]:
    spec = machine.spec
    if not machine.record.finalized:
        yield Edit(machine.name)  # every amendment restores the finalizer
    if spec.assume_lost and not machine.lost:
        # If `assumeLost` stayed set, this live VM would be given up the next time that its Node is not Ready.
        why = Why("NodeReturned", f"The VM of {machine.name} is not lost, and is left in good order")
        yield Edit(machine.name, {"assume_lost": False, "replace": True}, why=why)
    if not spec.provider_id and not spec.gone:
        # Only a group's answer can name another record's VM. Elsewhere the cloud has reused the id.
        offered = machine.contact.sighting.provider_ids
        if free := [p for p in offered if spec.mode != "groups" or (spec.group, p) not in provider_ids]:
            yield Edit(machine.name, {"provider_id": free[0]})
    yield notices.track(snapshot, clock, machine)
    yield liveness.track(snapshot, machine)
    yield suspects.track(snapshot, machine)
    yield from liveness.note_ending(machine, liveness.latest_sign_of_ending(snapshot, machine))
    yield _note_storage(snapshot, machine)
    yield _note_volumes(snapshot, machine)


def _note_volumes(snapshot: Snapshot, machine: Machine) -> Edit | None:
    """Once its pod has gone, nothing else tells where such a volume is."""
    # A claim outlives a PersistentVolume that is deleted to be created again with other settings.
    awaited = {claim.volume for claim in snapshot.claims} - snapshot.volumes.keys()
    volumes = tuple(sorted({*machine.inferred_volumes, *awaited.intersection(machine.notes.volumes)}))
    # The VM that showed this is released again, and a second try would only show the same.
    confined = tuple(name for name in volumes if name not in machine.unsure_volumes)
    if (volumes, confined) == (machine.notes.volumes, machine.notes.confined):
        return None
    return Edit(machine.name, notes={"volumes": volumes, "confined": confined})


def _note_storage(snapshot: Snapshot, machine: Machine) -> Edit | None:
    """A driver leaves the Node's list while it restarts, and its data stays."""
    node, notes = machine.node, machine.notes
    if node is None or machine.drivers is None:
        return None
    present = filter(snapshot.config.storage.is_on_vms, (*machine.drivers, *machine.storage_systems))
    storage = tuple(sorted({*notes.storage, *present}))
    if (storage, node.carries_no_storage) == (notes.storage, notes.no_storage):
        return None
    return Edit(machine.name, notes={"storage": storage, "no_storage": node.carries_no_storage})
