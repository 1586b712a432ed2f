"""A shard without its network: each RPC as a method on plain values, raising Refusal.

`run()` must be running for groups to scale and drains to end.
"""

import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace

import msgspec

from cnpg_nstance.errors import UserError
from cnpg_nstance.nstance.types import ConfigRefresh, ConfigStatus, Group, GroupSettings
from cnpg_nstance.shardserver.events import DrainEvent, ErrorEvent, GroupEvent, Slot
from cnpg_nstance.shardserver.groups import Groups, etag
from cnpg_nstance.shardserver.instances import InstanceRequest, Instances
from cnpg_nstance.shardserver.provider import Provider, ProviderError
from cnpg_nstance.shardserver.reconciler import Reconciler
from cnpg_nstance.shardserver.refusal import Failure, Refusal
from cnpg_nstance.shardserver.settings import ShardSettings, key_problem
from cnpg_nstance.shardserver.store import Instance, Store


@dataclass(frozen=True)
class Call:
    rpc: str
    # The instance id or group key, where the RPC has one.
    subject: str
    time: float
    tenant: str


class ShardCore:
    def __init__(
        self,
        settings: ShardSettings,
        provider: Provider,
        store: Store | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.store = store or Store()
        self.clock = clock
        self.old = settings.generation == "old"
        self.cluster_leader = settings.cluster_leader
        # Where RefreshConfig reads from.
        self.read_settings: Callable[[], ShardSettings] = lambda: self.settings
        self.calls: deque[Call] = deque(maxlen=100_000)
        self.on_call: Callable[[Call], None] = lambda call: None
        self._groups = Groups(settings, self.store)
        self._instances = Instances(self._groups, provider, self.store, clock)
        self._reconciler = Reconciler(self._groups, self._instances, self.store, clock)
        self.group_events: Slot[GroupEvent] = Slot(per_tenant=not self.old)
        self.drain_events = self._reconciler.drains
        self.error_events = self._reconciler.errors
        self._settings_read_at = clock()
        self._lost: list[Instance] = []

    @property
    def settings(self) -> ShardSettings:
        return self._groups.settings

    async def run(self) -> None:
        await self._reconciler.run()

    def log_call(self, rpc: str, tenant: str, subject: str = "") -> None:
        call = Call(rpc, subject, self.clock(), tenant)
        self.calls.append(call)
        self.on_call(call)

    # Configuration

    def config_status(self) -> ConfigStatus:
        size = len(msgspec.json.encode(self.settings))
        return ConfigStatus(etag(self.settings), size, None if self.old else self._settings_read_at)

    def refresh_config(self) -> ConfigRefresh:
        before = etag(self.settings)
        try:
            settings = self.read_settings()
            self._groups.check_loadable()
        except (Failure, UserError) as error:
            raise Refusal("INTERNAL", f"failed to refresh config: {error}") from None
        for fixed in ("shard", "cluster_id", "generation"):
            if getattr(settings, fixed) != getattr(self.settings, fixed):
                raise Refusal("INTERNAL", f"failed to refresh config: {fixed} changes only at a restart")
        if settings.cluster_leader != self.settings.cluster_leader:
            self.cluster_leader = settings.cluster_leader
        self._groups.settings = settings
        if updated := etag(settings) != before:
            self._settings_read_at = self.clock()
        for tenant, key in self._groups.names():
            if not self.old or self._groups.static(tenant, key):
                self._reconciler.queue_group(tenant, key)
        return ConfigRefresh(updated, before, etag(settings))

    # Groups

    def list_groups(self, tenant: str) -> list[Group]:
        return [self._describe(owner, key) for owner, key in self._groups.names() if owner == tenant]

    def upsert_group(self, tenant: str, key: str, change: GroupSettings | None) -> Group:
        _check_group_name(tenant, key)
        if change is None:
            raise Refusal("INVALID_ARGUMENT", "group config is required")
        try:
            self._groups.upsert(tenant, key, change)
        except Failure as error:
            raise Refusal("INTERNAL", f"failed to upsert group: {error}") from None
        self._reconciler.queue_group(tenant, key)
        group = self._describe(tenant, key)
        self.group_events.publish(tenant, GroupEvent(tenant, group))
        return replace(group, is_static=False) if self.old else group

    def delete_group(self, tenant: str, key: str) -> None:
        _check_group_name(tenant, key)
        try:
            self._groups.delete(tenant, key)
        except Failure as error:
            raise Refusal("INTERNAL", f"failed to delete group: {error}") from None
        self._reconciler.queue_group(tenant, key)
        if self._groups.static(tenant, key) and not self.old:
            self.group_events.publish(tenant, GroupEvent(tenant, self._describe(tenant, key)))
        else:
            self.group_events.publish(tenant, GroupEvent(tenant, Group(key), deleted=True))

    def _describe(self, tenant: str, key: str) -> Group:
        group = self._groups.get(tenant, key) or GroupSettings()
        provider_ids = sorted(row.provider_id for row in self._instances.managed(tenant, key))
        return Group(
            key=key,
            template=group.template,
            size=group.size,
            instance_type=group.instance_type,
            subnet_pool=group.subnet_pool,
            vars=group.vars,
            is_static=self._groups.static(tenant, key) is not None,
            etag=etag(group),
            actual_size=len(provider_ids),
            provider_ids=tuple(provider_ids),
        )

    # Instances

    async def create_instance(self, tenant: str, request: InstanceRequest | None) -> tuple[str, str]:
        """Return the instance id and its status."""
        if request is None:
            raise Refusal("INVALID_ARGUMENT", "instance config is required")
        if not request.group:
            raise Refusal("INVALID_ARGUMENT", "group is required")
        if self.old:
            raise Refusal("INTERNAL", "failed to create instance: tenant is required")
        try:
            return await self._instances.create(tenant, request, on_demand=True)
        except Failure as error:
            raise Refusal("INTERNAL", f"failed to create instance: {error}") from None

    async def instance_status(self, tenant: str, instance_id: str) -> tuple[Instance, str]:
        row = self._find(tenant, instance_id)
        if row is None and not self.old:
            raise Refusal("NOT_FOUND", "instance not found")
        if row is None:
            cause = "instance not found in local DB: sql: no rows in result set"
        elif not row.provider_id:
            cause = "instance has no provider ID yet"
        else:
            try:
                return row, await self._instances.state(row)
            except ProviderError as error:
                cause = f"failed to get instance status from provider: {error}"
        raise Refusal("INTERNAL", f"failed to get instance status: {cause}")

    async def delete_instance(self, tenant: str, instance_id: str) -> str:
        try:
            row, status = await self.instance_status(tenant, instance_id)
        except Refusal as refusal:
            if refusal.code in ("INTERNAL", "NOT_FOUND"):
                return "unknown"
            raise
        if status in ("deleting", "deleted"):
            return status
        try:
            await self._instances.delete(row)
        except ProviderError as error:
            raise Refusal("INTERNAL", f"failed to delete instance: {error}") from None
        return "deleting"

    def acknowledge_drained(self, tenant: str, instance_id: str) -> None:
        if self._find(tenant, instance_id):
            self._reconciler.queue_deletion(instance_id)
        elif not self.old:
            raise Refusal("NOT_FOUND", "instance not found")

    def _find(self, tenant: str, instance_id: str) -> Instance | None:
        if not instance_id:
            raise Refusal("INVALID_ARGUMENT", "instance_id is required")
        row = self.store.instance(instance_id)
        if row and row.tenant != tenant and not self.old:
            raise Refusal("PERMISSION_DENIED", "instance belongs to another tenant")
        return row

    # Streams

    def watch_groups(self, tenant: str) -> AsyncGenerator[GroupEvent, None]:
        return self.group_events.subscribe(
            tenant, lambda: [GroupEvent(tenant, group) for group in self.list_groups(tenant)]
        )

    def watch_instances(self, tenant: str) -> AsyncGenerator[DrainEvent, None]:
        def draining() -> list[DrainEvent]:
            rows = self.store.instances()
            return [
                DrainEvent(r, "unhealthy") for r in rows if r.tenant == tenant and r.delete_at is not None
            ]

        return self.drain_events.subscribe(tenant, draining)

    def watch_errors(self, tenant: str) -> AsyncGenerator[ErrorEvent, None]:
        return self.error_events.subscribe(tenant, list)

    # What a real shard learns from its agents. A deadline is in seconds from now, and defaults to the
    # group's drain timeout.

    async def spot_notice(self, instance_id: str, deadline: float | None = None) -> None:
        await self._reconciler.spot_notice(self._known(instance_id), deadline)

    async def agent_disconnected(self, instance_id: str) -> bool:
        return await self._reconciler.check_health(self._known(instance_id).id, silent=False, deadline=None)

    def lose_instances(self) -> None:
        """Drop the row of every VM, as a leader does that cannot read its storage. The VMs run on."""
        for row in self.store.instances():
            self._lost.append(row)
            self.store.purge(row.id)

    def recover_instances(self) -> None:
        """Bring back the lost rows, but for those whose id has been used again."""
        lost, self._lost = self._lost, []
        for row in lost:
            if self.store.insert(row):
                self._reconciler.take_up(row)

    def all_groups(self) -> list[Group]:
        return [self._describe(tenant, key) for tenant, key in self._groups.names()]

    def _known(self, instance_id: str) -> Instance:
        if (row := self.store.instance(instance_id)) is None:
            raise KeyError(instance_id)
        return row


def _check_group_name(tenant: str, key: str) -> None:
    if not key:
        raise Refusal("INVALID_ARGUMENT", "group key is required")
    for what, name in (("group key", key), ("tenant", tenant)):
        if problem := key_problem(name):
            raise Refusal("INVALID_ARGUMENT", f'invalid {what} "{name[:64]}": {problem}')
