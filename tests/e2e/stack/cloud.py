"""The provider of the three embedded shards. Its VMs are real enough to run a kubelet."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager, suppress

from cnpg_nstance import names
from cnpg_nstance.shardserver.embedded import EmbeddedShard
from cnpg_nstance.shardserver.pki import Authority
from cnpg_nstance.shardserver.provider import Launched, ProviderError, VmMissing
from cnpg_nstance.shardserver.settings import ShardSettings
from tests.e2e.stack import csi
from tests.e2e.stack.vm import INSTANCE_TYPES, Vm

ZONES = ("zone-a", "zone-b", "zone-c")
CLUSTER_ID = "e2e"
# How long a shard takes to miss the agent of a VM that went silent.
_DISCONNECT_SECONDS = 30
# How long a guest waits for a process to end, by systemd's default.
GUEST_PATIENCE_SECONDS = 90
# For a VM's `state`: the cloud answers every call about it with an error, as Proxmox does of a dead host.
ERROR = "error"


class Cloud:
    def __init__(self, site, watches, timeline, spawn, boot_seconds):
        """`spawn(coroutine)` runs it in the background."""
        self.site = site
        # By Node name, and ended ones too.
        self.vms = {}
        self.authority = Authority.create(CLUSTER_ID)
        self.shards = {
            zone: EmbeddedShard(
                ShardSettings(shard=zone, cluster_id=CLUSTER_ID, cluster_leader=zone == ZONES[0]),
                self,
                self.authority,
                host=site.network.address,
            )
            for zone in ZONES
        }
        self._watches, self._timeline, self._spawn = watches, timeline, spawn
        self.boot_seconds = boot_seconds
        # The zones in which no VM can be launched.
        self.sold_out = set()
        # How long a VM runs on after its termination was accepted, as on AWS.
        self.termination_seconds = 0
        self._drivers = {}
        # What is still to happen. None of it may reach a shard that has closed.
        self._timers = []
        self._switches = defaultdict(asyncio.Lock)
        site.volumes.mkdir()

    @asynccontextmanager
    async def running(self):
        try:
            for shard in self.shards.values():
                await shard.start()
            yield
        finally:
            for timer in self._timers:
                timer.cancel()
            for shard in self.shards.values():
                await shard.close()
            await asyncio.gather(*(self._end(vm, "the end of the test") for vm in self.vms.values()))

    def live(self):
        """The shards' VMs that still cost money: booting, stopped and dead ones too."""
        return [vm for vm in list(self.vms.values()) if vm.instance_id and (vm.state or not vm.ended_by)]

    async def groups(self):
        return [group for shard in self.shards.values() for group in shard.core.all_groups()]

    async def add_worker(self, zone):
        vm = self._new_vm("worker", zone, "large")
        await self._boot(vm, 0)
        return vm

    async def launch(self, request):
        if request.instance_type not in INSTANCE_TYPES:
            raise ProviderError(f"the instance type {request.instance_type!r} does not exist")
        if request.shard in self.sold_out:
            raise ProviderError(f"InsufficientInstanceCapacity: {request.shard} has no VM left")
        vm = self._new_vm("vm", request.shard, request.instance_type)
        vm.instance_id, vm.taint = request.instance_id, request.vars.get(names.TAINT_VARIABLE, "")
        asker = "the plugin" if request.on_demand else "its shard"
        self._timeline.note("cloud", f"{vm.name} ({vm.instance_type}, {vm.zone}) is ordered by {asker}")
        self._spawn(self._boot(vm, self.boot_seconds))
        return Launched(vm.provider_id)

    async def status(self, provider_id):
        vm = self._known(provider_id)
        return vm.state or ("deleted" if vm.ended_by else "running" if vm.powered else "pending")

    async def terminate(self, provider_id):
        async def linger():
            await asyncio.sleep(self.termination_seconds)
            self._spawn(end())

        async def end():
            await self._end(vm, "its shard")
            vm.state = ""

        vm = self._known(provider_id)
        self._timeline.note("cloud", f"{vm.name} is to be deleted")
        if self.termination_seconds:
            vm.state = "deleting"
            self._timers.append(self._spawn(linger()))
        else:
            await asyncio.shield(self._spawn(end()))

    def may_write_to(self, volume):
        """A VM that is being deleted keeps its volumes until it is off, whatever Kubernetes has detached."""
        going = (vm for vm in self.vms.values() if vm.state == "deleting" and vm.powered)
        return any(any(vm.var.glob(f"lib/kubelet/pods/*/volumes/*/{volume}")) for vm in going)

    async def stop(self, vm, patience=GUEST_PATIENCE_SECONDS):
        """In good order."""
        self._timeline.note("cloud", f"{vm.name} is stopping")
        vm.state = "stopping"
        await vm.shut_down(patience)
        await self.power_off(vm, "its owner", says="stopped")

    async def give_notice(self, vm, seconds):
        """The cloud takes the VM at the deadline, whatever its shard does."""

        async def reclaim():
            await asyncio.sleep(seconds)
            await asyncio.shield(self._spawn(self.power_off(vm, "its deadline")))

        self._timeline.note("cloud", f"{vm.name} gets a notice of {seconds} s")
        self._timers.append(self._spawn(reclaim()))
        await self.shards[vm.zone].core.spot_notice(vm.instance_id, seconds)

    async def power_off(self, vm, cause="a power loss", says=""):
        """`says` is what the cloud calls it until it is deleted. When its host dies, that is "running"."""

        async def miss_agent():
            await asyncio.sleep(_DISCONNECT_SECONDS)
            with suppress(KeyError):  # the shard has deleted it, or never had it
                await self.shards[vm.zone].core.agent_disconnected(vm.instance_id)

        self._timers.append(self._spawn(miss_agent()))
        vm.state = says
        await self._end(vm, cause)

    def _new_vm(self, prefix, zone, instance_type):
        serial = len(self.vms) + 1
        vm = self.vms[f"{prefix}-{serial}"] = Vm(self.site, serial, f"{prefix}-{serial}", zone, instance_type)
        return vm

    def _known(self, provider_id):
        for vm in self.vms.values():
            if vm.provider_id == provider_id:
                if vm.state == ERROR:
                    raise ProviderError("595 no route to host")
                return vm
        raise VmMissing

    async def _boot(self, vm, seconds):
        await asyncio.sleep(seconds)
        async with self._switches[vm.name]:
            if not vm.ended_by:
                self._drivers[vm.name] = await csi.serve(vm, self._watches.is_attached)
                await vm.power_on()

    async def _end(self, vm, cause):
        if not vm.ended_by:
            vm.ended_by, vm.pods_at_end = cause, self._watches.database_pods_on(vm.name)
            under = f", under {', '.join(vm.pods_at_end)}" if vm.pods_at_end else ""
            self._timeline.note("cloud", f"{vm.name} is ended by {cause}{under}")
        async with self._switches[vm.name]:
            await vm.power_off()
            if driver := self._drivers.pop(vm.name, None):
                await driver.stop(None)
