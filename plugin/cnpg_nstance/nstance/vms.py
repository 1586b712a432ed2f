"""Starting, checking and deleting one VM. Every operation is safe to repeat, and none raises."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from cnpg_nstance.config.model import ShardMode
from cnpg_nstance.nstance.clouds import Cloud, cloud_of
from cnpg_nstance.nstance.errors import (
    GroupNotFound,
    IdInUse,
    InstanceNotFound,
    NoProviderId,
    NothingMade,
    OnDemandUnsupported,
    ProviderFailed,
    ShardError,
    ShardRefused,
    ShardUnavailable,
    VmNotInCloud,
)
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.sighting import DELETED, MISSING, STOPPED, Seen, Sighting
from cnpg_nstance.nstance.types import Group, GroupSettings

_NOT_RUNNING = frozenset({"stopping", "stopped", "suspending", "suspended", "repairing", "deleting"})


@dataclass(frozen=True)
class Vm:
    instance_id: str
    group: str
    template: str = ""
    instance_type: str = ""
    subnet_pool: str = ""
    vars: Mapping[str, str] = field(default_factory=dict)
    provider_id: str = ""
    # If set, the group is ours, and is made with these settings before the VM.
    own_group: GroupSettings | None = None


class Vms(Protocol):
    async def launch(self, vm: Vm) -> Sighting: ...

    async def observe(self, vm: Vm) -> Sighting: ...

    async def destroy(self, vm: Vm) -> Sighting: ...


def vms_of(shard: Shard, mode: ShardMode) -> Vms:
    return GroupVms(shard) if mode == "groups" else OnDemandVms(shard)


class OnDemandVms:
    """VMs that the shard neither scales down nor rotates."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    async def launch(self, vm: Vm) -> Sighting:
        try:
            if vm.own_group:
                # Asked first, since a bad upsert can break every group of an old shard.
                if await self._shard.generation() == "old":
                    raise OnDemandUnsupported(self._shard.name, "old generation")
                await self._shard.upsert_group(vm.group, vm.own_group)
            await self._shard.create_instance(
                vm.instance_id, vm.group, vm.template, vm.instance_type, vm.subnet_pool, vm.vars
            )
        except IdInUse:
            pass
        except ShardRefused as refusal:
            if vm.own_group and isinstance(refusal, GroupNotFound):
                return _trouble(refusal)  # deleted under us: the next try makes it again
            # An earlier try, whose reply we lost, may have made the VM all the same.
            found = await self.observe(vm)
            in_cloud = isinstance(refusal, ProviderFailed)
            if found.seen is not Seen.ABSENT and not (in_cloud and found.seen is Seen.STARTING):
                return found
            unknown = in_cloud and not isinstance(refusal, NothingMade)
            return Sighting(Seen.FAILED if unknown else Seen.REFUSED, str(refusal))
        except ShardError as error:
            return _trouble(error)
        found = await self.observe(vm)
        if vm.own_group and vm.instance_type and found.provider_ids:
            # A shard deals with a sick VM only after launching one of its group's type. So the group gets
            # the type, but only now that it is known to work.
            typed = replace(vm.own_group, instance_type=vm.instance_type)
            return await attempt(self._shard.upsert_group(vm.group, typed)) or found
        return found

    async def observe(self, vm: Vm) -> Sighting:
        try:
            status = await self._shard.instance_status(vm.instance_id)
        except InstanceNotFound:
            return Sighting(Seen.ABSENT)
        except NoProviderId as error:
            return Sighting(Seen.STARTING, str(error))
        except VmNotInCloud:
            return Sighting(Seen.OFF, MISSING)
        except ShardError as error:
            return _trouble(error)
        state = status.status
        if state == DELETED:
            if cloud_of(status.provider_id) is not Cloud.GCP:
                return Sighting(Seen.ABSENT, DELETED)
            state = STOPPED  # there it is only powered off, and keeps its disks
        seen = Seen.OFF if state in _NOT_RUNNING else Seen.ALIVE
        return Sighting(seen, state, (status.provider_id,) if status.provider_id else ())

    async def destroy(self, vm: Vm) -> Sighting:
        try:
            if await self._shard.delete_instance(vm.instance_id) == "deleting":
                return Sighting(Seen.DESTROYED)
        except InstanceNotFound:
            return Sighting(Seen.ABSENT)
        except ShardError as error:
            return _trouble(error)
        # Nothing was deleted: the VM is gone already, or is off or missing, or the cloud has failed.
        found = await self.observe(vm)
        if found.seen is not Seen.OFF:
            return Sighting(Seen.DESTROYED) if found.detail == DELETED else found
        # This deletes it without looking it up first. Only a later not-found confirms that.
        return await attempt(self._shard.acknowledge_drained(vm.instance_id)) or await self.observe(vm)


class GroupVms:
    """For old shards: each VM is the only member of a managed group."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    async def launch(self, vm: Vm) -> Sighting:
        try:
            group = await self._group(vm)
            # Never upsert a live group: while the shard replaces its VM, that deletes the old one.
            if group is None or group.size == 0:
                if group is None:
                    await self.check_template(vm)
                settings = GroupSettings(vm.template, 1, vm.instance_type, vm.subnet_pool, vm.vars)
                await self._shard.upsert_group(vm.group, settings)
        except ShardRefused as refusal:
            found = await self.observe(vm)
            return Sighting(Seen.REFUSED, str(refusal)) if found.seen is Seen.ABSENT else found
        except ShardError as error:
            return _trouble(error)
        return await self.observe(vm)

    async def observe(self, vm: Vm) -> Sighting:
        try:
            group = await self._group(vm)
        except ShardError as error:
            return _trouble(error)
        if group is None or group.size == 0 or (vm.provider_id and vm.provider_id not in group.provider_ids):
            return Sighting(Seen.ABSENT)
        if not group.provider_ids:
            return Sighting(Seen.STARTING, f"Shard {self._shard.name} has yet to start the group's VM")
        return Sighting(Seen.ALIVE, "", group.provider_ids)

    async def destroy(self, vm: Vm) -> Sighting:
        return await attempt(self._shard.delete_group(vm.group)) or Sighting(Seen.DESTROYED)

    async def shrink(self, vm: Vm) -> Sighting:
        """Deletes the older of a group's two VMs, which `vm` must be: any upsert restores the size of 1."""
        found = await self.observe(vm)
        if found.seen is not Seen.ALIVE or len(found.provider_ids) != 2:
            return found
        return await attempt(self._shard.upsert_group(vm.group, GroupSettings("", 1))) or found

    async def _group(self, vm: Vm) -> Group | None:
        return next((group for group in await self._shard.list_groups() if group.key == vm.group), None)

    async def check_template(self, vm: Vm) -> None:
        """An old shard stores an unknown template that comes with a subnet pool, and then fails for all."""
        if not vm.subnet_pool:
            return
        try:
            await self._shard.upsert_group(vm.group, GroupSettings(vm.template))
        except ShardRefused as refusal:
            if "has no subnet pool configured" not in refusal.message:
                raise


async def attempt(call: Awaitable[object]) -> Sighting | None:
    """None if the call succeeded, else what its failure tells us."""
    try:
        await call
    except InstanceNotFound:
        return Sighting(Seen.ABSENT)
    except ShardError as error:
        return _trouble(error)
    return None


def _trouble(error: ShardError) -> Sighting:
    return Sighting(Seen.UNREACHABLE if isinstance(error, ShardUnavailable) else Seen.UNCLEAR, str(error))
