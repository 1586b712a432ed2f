"""What a shard does of its own accord: scale, rotate, replace, drain and collect, one job at a time."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Literal

from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.shardserver.events import DrainEvent, ErrorEvent, Slot
from cnpg_nstance.shardserver.groups import Groups
from cnpg_nstance.shardserver.instances import InstanceRequest, Instances
from cnpg_nstance.shardserver.provider import NOT_RUNNING, ProviderError, VmMissing
from cnpg_nstance.shardserver.refusal import Failure
from cnpg_nstance.shardserver.store import Instance, Store

log = logging.getLogger(__name__)

RETRY_AFTER = 5.0

# ("group", tenant, key), ("delete", "", instance id) or ("collect", "", "").
_Job = tuple[Literal["group", "delete", "collect"], str, str]


class Reconciler:
    def __init__(
        self, groups: Groups, instances: Instances, store: Store, clock: Callable[[], float]
    ) -> None:
        self._groups = groups
        self._instances = instances
        self._store = store
        self._clock = clock
        per_tenant = groups.settings.generation == "new"
        self.drains: Slot[DrainEvent] = Slot(per_tenant=per_tenant)
        self.errors: Slot[ErrorEvent] = Slot(per_tenant=per_tenant)
        self._due: dict[_Job, float] = {}
        self._changed = asyncio.Event()
        self._busy = asyncio.Lock()
        # VMs that still await a replacement: whether each is silent, and its deadline.
        self._troubled: dict[str, tuple[bool, float | None]] = {}

    def queue_group(self, tenant: str, key: str) -> None:
        self._schedule(("group", tenant, key), 0)

    def queue_deletion(self, instance_id: str, delay: float = 0) -> None:
        self._schedule(("delete", "", instance_id), delay)

    def take_up(self, row: Instance) -> None:
        """For a row that we have not been following. Its VM may have died, or its group gone, meanwhile."""
        self._troubled[row.id] = (False, None)
        self._resume(row)

    async def run(self) -> None:
        try:
            async with self._busy:
                await self._take_over()
            while True:
                await self._next_job()
        finally:
            self._due.clear()

    async def spot_notice(self, instance: Instance, deadline: float | None) -> None:
        async with self._busy:
            if self._drain(instance.id, "spot-terminating", deadline):
                await self._replace(instance)

    async def check_health(self, instance_id: str, *, silent: bool, deadline: float | None) -> bool:
        async with self._busy:
            return await self._check_health(instance_id, silent, deadline)

    def _schedule(self, job: _Job, delay: float) -> None:
        due = asyncio.get_running_loop().time() + delay
        self._due[job] = min(due, self._due.get(job, due))
        self._changed.set()

    async def _next_job(self) -> None:
        job = min(self._due, key=self._due.__getitem__)
        self._changed.clear()
        if self._due[job] > asyncio.get_running_loop().time():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._due[job]):
                    await self._changed.wait()
                    return
        del self._due[job]
        kind, tenant, name = job
        async with self._busy:
            try:
                if kind == "group":
                    done = await self._reconcile(tenant, name)
                elif kind == "delete":
                    done = await self._finish_drain(name)
                else:
                    done = await self._collect()
            except Exception:
                log.exception("The shard's job %s failed", job)
                done = False
        if not done:
            self._schedule(job, RETRY_AFTER)

    async def _take_over(self) -> None:
        settings, rows = self._groups.settings, self._store.instances()
        self._schedule(("collect", "", ""), settings.collect_every)
        for tenant, key in self._groups.names():
            self.queue_group(tenant, key)
        for row in rows:
            self._resume(row)
        oldest = next((row for row in rows if row.on_demand and row.provider_id), None)
        if oldest and oldest.delete_at is None and self._older(oldest, settings.ondemand_age):
            await self._rotate(oldest, "ondemand-expiry")

    def _resume(self, row: Instance) -> None:
        if row.delete_at is not None:
            self.queue_deletion(row.id, row.delete_at - self._clock())
        if not row.on_demand and self._groups.get(row.tenant, row.group) is None:
            self.queue_group(row.tenant, row.group)

    async def _reconcile(self, tenant: str, key: str) -> bool:
        group = self._groups.get(tenant, key)
        size = max(group.size, 0) if group else 0
        managed = self._instances.managed(tenant, key)
        # No drain and no notice. A VM and its replacement both count, so this can cut a drain short.
        for surplus in managed[: max(len(managed) - size, 0)]:
            if not await self._delete(surplus):
                return False
        for _ in range(size - len(managed)):
            if not await self._create(tenant, key):
                return False
        if group and (stale := self._next_to_rotate(group, self._instances.managed(tenant, key))):
            return await self._rotate(*stale)
        return True

    def _next_to_rotate(self, group: GroupSettings, managed: list[Instance]) -> tuple[Instance, str] | None:
        settings, wanted = self._groups.settings, self._groups.launch_hash(group)
        draining = any(row.delete_at is not None for row in managed)
        for row in managed:
            if row.delete_at is not None:
                continue
            if self._older(row, settings.forced_age):
                return row, "forced-expiry"
            if not draining and row.launch_hash != wanted:
                return row, "config-drift"
            if not draining and self._older(row, settings.eligible_age):
                return row, "eligible-expiry"
        return None

    async def _rotate(self, instance: Instance, reason: str, deadline: float | None = None) -> bool:
        if replaced := await self._replace(instance):
            self._drain(instance.id, reason, deadline)
        return replaced

    async def _replace(self, instance: Instance) -> bool:
        """Start a managed VM, whatever the old one was, and do not wait for it to boot."""
        if (group := self._groups.get(instance.tenant, instance.group)) is None:
            return False
        if len(self._instances.managed(instance.tenant, instance.group)) > group.size:
            self._report(instance, "Failed to create replacement: group is already above its size")
            return False
        return await self._create(instance.tenant, instance.group)

    def _drain(self, instance_id: str, reason: str, deadline: float | None) -> bool:
        row = self._store.instance(instance_id)
        if row is None or row.delete_at is not None or self._groups.get(row.tenant, row.group) is None:
            return False
        timeout = self._groups.drain_timeout(row.tenant, row.group) if deadline is None else deadline
        now = self._clock()
        if draining := self._store.update(row.id, drain_started_at=now, delete_at=now + timeout):
            self.drains.publish(row.tenant, DrainEvent(draining, reason))
        self._schedule(("delete", "", row.id), timeout)
        return True

    async def _finish_drain(self, instance_id: str) -> bool:
        if (row := self._store.instance(instance_id)) is None:
            return True
        if not await self._delete(row):
            return False
        group = self._groups.get(row.tenant, row.group)
        if group and self._next_to_rotate(group, self._instances.managed(row.tenant, row.group)):
            self.queue_group(row.tenant, row.group)
        return True

    async def _check_health(self, instance_id: str, silent: bool, deadline: float | None) -> bool:
        self._troubled.pop(instance_id, None)
        if (row := self._store.instance(instance_id)) is None:
            return True
        if not row.provider_id or self._groups.get(row.tenant, row.group) is None:
            return False
        handled = False
        try:
            state = await self._instances.state(row)
        except VmMissing:
            state = "missing"
        except ProviderError as error:
            self._report(row, f"Failed to get instance status: {error}")
            state = ""
        if state == "missing" or state in NOT_RUNNING:
            self._store.update(row.id, state=state)
            handled = (row.delete_at is not None or await self._replace(row)) and await self._delete(row)
        elif state:
            handled = (
                not silent or row.delete_at is not None or await self._rotate(row, "unhealthy", deadline)
            )
        if not handled:
            self._troubled[instance_id] = (silent, deadline)
        return handled

    async def _collect(self) -> bool:
        """Sees only rows: a VM that has none, or whose row has no provider id, runs for ever."""
        settings, now = self._groups.settings, self._clock()
        self._schedule(("collect", "", ""), settings.collect_every)
        for instance_id, (silent, deadline) in list(self._troubled.items()):
            await self._check_health(instance_id, silent, deadline)
        for row in self._store.instances():
            never_joined = not row.agent_registered and self._older(row, settings.registration_timeout)
            if never_joined or row.state in NOT_RUNNING:
                await self._delete(row)
            elif not row.on_demand and any(
                self._older(row, age) for age in (settings.eligible_age, settings.forced_age)
            ):
                self.queue_group(row.tenant, row.group)
        for row in self._store.deleted_instances():
            if row.deleted_at is not None and now - row.deleted_at >= settings.purge_after:
                self._store.purge(row.id)
        return True

    async def _create(self, tenant: str, key: str) -> bool:
        try:
            await self._instances.create(tenant, InstanceRequest(key), on_demand=False)
        except Failure as error:
            event = ErrorEvent(key, "", f"Failed to create instance: {error}", self._clock())
            self.errors.publish(tenant, event)
            return False
        return True

    async def _delete(self, instance: Instance) -> bool:
        try:
            await self._instances.delete(instance)
        except ProviderError as error:
            self._report(instance, f"Failed to delete instance: {error}")
            return False
        return True

    def _report(self, instance: Instance, error: str) -> None:
        self.errors.publish(instance.tenant, ErrorEvent(instance.group, instance.id, error, self._clock()))

    def _older(self, instance: Instance, age: float | None) -> bool:
        return age is not None and self._clock() - instance.created_at >= age
