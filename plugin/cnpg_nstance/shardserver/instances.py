"""Starting and ending single VMs, in Nstance's order, with what each failure leaves behind."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cnpg_nstance.nstance.ids import is_instance_id, new_instance_id
from cnpg_nstance.shardserver.groups import Groups
from cnpg_nstance.shardserver.provider import Launch, Launched, Provider, ProviderError, VmMissing
from cnpg_nstance.shardserver.refusal import Failure
from cnpg_nstance.shardserver.store import Instance, Store


@dataclass(frozen=True)
class InstanceRequest:
    group: str
    instance_id: str = ""
    template: str = ""
    instance_type: str = ""
    subnet_pool: str = ""
    vars: Mapping[str, str] = field(default_factory=dict)


class Instances:
    def __init__(self, groups: Groups, provider: Provider, store: Store, clock: Callable[[], float]) -> None:
        self._groups = groups
        self._provider = provider
        self._store = store
        self._clock = clock
        self._one_create = asyncio.Lock()
        self._launches: set[asyncio.Task[Launched]] = set()

    async def create(self, tenant: str, request: InstanceRequest, *, on_demand: bool) -> tuple[str, str]:
        """Return the instance id and the provider's status."""
        serial = self._groups.settings.generation == "new"
        async with self._one_create if serial else contextlib.nullcontext():
            launch, launch_hash = self._resolve(tenant, request, on_demand)
            row = Instance(
                id=launch.instance_id,
                tenant=tenant,
                group=request.group,
                on_demand=on_demand,
                created_at=self._clock(),
                launch_hash=launch_hash,
            )
            if not self._store.insert(row):
                raise Failure("failed to pre-insert instance record: UNIQUE constraint failed: instances.id")
            if not is_instance_id(row.id):
                raise Failure(
                    "failed to store pending instance record: "
                    f"failed to generate storage key: invalid instance ID {row.id}"
                )
            try:
                # A cloud goes on with a launch that its caller gave up on. Nobody records that VM.
                launched = await asyncio.shield(self._launch(launch))
            except ProviderError as error:
                raise Failure(f"failed to create instance: {error}") from None
            self._store.update(
                row.id, provider_id=launched.provider_id, agent_registered=launched.agent_registers
            )
            return row.id, launched.status

    async def delete(self, instance: Instance) -> None:
        if instance.provider_id:
            if self._groups.settings.generation == "new" and instance.delete_at is None:
                # Until the cloud has answered, a subscriber hears of this as a notice.
                now, timeout = self._clock(), self._groups.drain_timeout(instance.tenant, instance.group)
                self._store.update(instance.id, drain_started_at=now, delete_at=now + timeout)
            with contextlib.suppress(VmMissing):
                await self._provider.terminate(instance.provider_id)
        self._store.update(instance.id, deleted_at=self._clock())

    async def state(self, instance: Instance) -> str:
        return await self._provider.status(instance.provider_id)

    def managed(self, tenant: str, key: str) -> list[Instance]:
        """The VMs that count towards a group's size, oldest first. Old shards ignore the tenant."""
        shared = self._groups.settings.generation == "old"
        return [
            row
            for row in self._store.instances(key)
            if not row.on_demand and row.provider_id and not row.state and (shared or row.tenant == tenant)
        ]

    def _launch(self, launch: Launch) -> asyncio.Task[Launched]:
        task = asyncio.create_task(self._provider.launch(launch))
        self._launches.add(task)
        task.add_done_callback(self._launches.discard)
        return task

    def _resolve(self, tenant: str, request: InstanceRequest, on_demand: bool) -> tuple[Launch, str]:
        settings = self._groups.settings
        if (group := self._groups.get(tenant, request.group)) is None:
            raise Failure(f"group not found: {request.group}")
        name = request.template or group.template
        if (template := settings.templates.get(name)) is None:
            raise Failure(f"template not found: {name}")
        if not (pool := request.subnet_pool or group.subnet_pool or template.subnet_pool):
            raise Failure("no subnet pool specified for instance")
        if pool not in (*settings.subnet_pools, *settings.reserved_subnet_pools):
            raise Failure(f'failed to select subnet: unknown subnet pool ID "{pool}"')
        launch = Launch(
            shard=settings.shard,
            instance_id=request.instance_id or new_instance_id(template.kind, self._clock()),
            tenant=tenant,
            group=request.group,
            template=name,
            instance_type=request.instance_type or group.instance_type or template.instance_type,
            subnet_pool=pool,
            vars={**settings.vars, **template.vars, **group.vars, **request.vars},
            on_demand=on_demand,
        )
        return launch, self._groups.launch_hash(group)
