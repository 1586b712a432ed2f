"""Shard calls about single VMs. They run in the background, so that a slow shard holds up no Cluster."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from msgspec import structs

from cnpg_nstance import names
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.sighting import Seen, Sighting
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.nstance.vms import GroupVms, Vm, attempt, vms_of
from cnpg_nstance.postgres.controller.caches import Key
from cnpg_nstance.postgres.controller.probes import Lateness
from cnpg_nstance.postgres.plan.model.actions import DELETING_CALLS, Call
from cnpg_nstance.postgres.plan.model.snapshot import Contact, Machine
from cnpg_nstance.postgres.plan.observe.notices import supersedes
from cnpg_nstance.postgres.record import Record, StoredNotice
from cnpg_nstance.telemetry.logs import about_vm

log = logging.getLogger(__name__)

TAINT_VARS = {names.TAINT_VARIABLE: f"{names.TAINT}=:NoSchedule"}
_NO_CONTACT = Contact()


class Contacts:
    def __init__(
        self, shards: Mapping[str, Shard], clock: Callable[[], float], answered: Callable[[Key], None]
    ) -> None:
        self._shards = shards
        self._clock = clock
        self._answered = answered
        self._contacts: dict[str, Contact] = {}
        self._calls: set[asyncio.Task[None]] = set()
        self._group_drops: dict[tuple[str, str], asyncio.Task[None]] = {}

    def of(self, record: Record) -> Contact:
        return self._contacts.get(record.spec.instance_id, _NO_CONTACT)

    def hear(self, record: Record, notice: StoredNotice) -> None:
        if supersedes(notice, self.of(record).notice, self._clock()):
            self._update(record, notice=notice)

    def note_replacement(self, records: list[Record]) -> None:
        """The shard has set out to replace one of these. Without a notice, it has found a VM dead."""
        if not any(record.spec.notice or self.of(record).notice for record in records):
            for record in records:
                self._update(record, replaced_at=self._clock())
                self._answered((record.meta.namespace, record.cluster))

    def suspect(self, key: Key, instance_id: str, late: Lateness | None) -> None:
        now = self._clock()
        self._contacts[instance_id] = structs.replace(
            self._contacts.get(instance_id, _NO_CONTACT),
            suspected_at=now if late else 0,
            probed_since=now - late.probed_for if late else 0,
            late_since=now - late.seconds if late else 0,
            stepped_down=late is not None and late.stepped_down,
        )
        self._answered(key)

    def keep_only(self, has_record: Callable[[str], bool]) -> None:
        self._contacts = {id_: c for id_, c in self._contacts.items() if c.busy or has_record(id_)}

    def start(self, record: Record, call: Call) -> None:
        if self.of(record).busy and call is Call.OBSERVE:
            return  # two Clusters' plans can ask about the same canary
        self._update(record, busy=True)
        if call is Call.LAUNCH:
            self._update(record, launched=True)
        if call in DELETING_CALLS:
            self._update(record, disposal_began=self._clock())
        with about_vm(record.spec.instance_id):  # the task's log lines inherit it
            task = asyncio.create_task(self._run(record, call))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        if call is Call.DROP_GROUP:
            place = (record.spec.shard, record.spec.group)
            self._group_drops[place] = task
            task.add_done_callback(
                lambda _: self._group_drops.get(place) is task and self._group_drops.pop(place)
            )

    async def cancel_all(self) -> None:
        """A create in flight goes on all the same: the shard client shields it."""
        for task in self._calls:
            task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    async def _run(self, record: Record, call: Call) -> None:
        try:
            sighting = await self._call(record, call)
        except Exception as error:
            log.exception("unexpected error in a call about %s", record.meta.name)
            sighting = Sighting(Seen.UNCLEAR, f"Unexpected error: {error!r}")
        if sighting.seen is Seen.ABSENT and record.spec.provider_id:
            self._update(record, denied=True)
        elif sighting.seen is Seen.ALIVE and self.of(record).denied:
            self._update(record, denied=False, recanted_at=self._clock())
        self._update(record, busy=False, sighting=self.of(record).sighting.then(sighting, self._clock()))
        self._answered((record.meta.namespace, record.cluster))

    async def _call(self, record: Record, call: Call) -> Sighting:
        spec = record.spec
        shard = self._shards.get(spec.shard)
        if shard is None:
            return Sighting(
                Seen.UNREACHABLE, f"Shard {spec.shard} is not in the plugin's config: put it back"
            )
        vms, vm = vms_of(shard, spec.mode), _vm(record)
        match call:
            case Call.LAUNCH:
                if drop := self._group_drops.get((spec.shard, spec.group)):
                    await asyncio.wait([drop])  # or it could take the group from under the new VM
                return await vms.launch(vm)
            case Call.OBSERVE:
                return await vms.observe(vm)
            case Call.DESTROY:
                return await vms.destroy(vm)
            case Call.ACKNOWLEDGE:
                drain_id = Machine(record, self.of(record)).drain_id
                if (trouble := await attempt(shard.acknowledge_drained(drain_id))) is None:
                    return await vms.observe(vm)
                return trouble
            case Call.SHRINK_GROUP:
                return await GroupVms(shard).shrink(vm)
            case Call.DROP_GROUP:
                trouble = await attempt(shard.delete_group(spec.group))
                self._update(record, group_dropped=trouble is None)
                # Success says nothing of the VM: one that the shard has forgotten runs on.
                return trouble or Sighting()

    def _update(self, record: Record, **changes: object) -> None:
        self._contacts[record.spec.instance_id] = structs.replace(self.of(record), **changes)


def _vm(record: Record) -> Vm:
    spec, settings = record.spec, record.spec.settings
    owner = {names.NAMESPACE_VARIABLE: record.meta.namespace, names.CLUSTER_VARIABLE: record.cluster}
    return Vm(
        spec.instance_id,
        spec.group,
        settings.template,
        settings.instance_type,
        settings.subnet_pool,
        {**owner, names.ROLE_VARIABLE: record.notes.role, **settings.vars, **TAINT_VARS},
        spec.provider_id,
        # A group's values can never be unset, so it gets only those that all of its VMs share.
        own_group=GroupSettings(settings.template, 0, "", settings.subnet_pool, owner | TAINT_VARS),
    )
