"""A cloud whose VMs are Node objects. It remembers every VM that it ever launched."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from cnpg_nstance import names
from cnpg_nstance.kube.errors import Conflict
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import HOSTNAME_LABEL, ZONE_LABEL, ready, taint_keys
from cnpg_nstance.sandbox.world import WORKERS, World
from cnpg_nstance.shardserver.provider import Launch, Launched, ProviderError, VmMissing

ZONES = ("zone-a", "zone-b", "zone-c")
# CPUs and GiB.
INSTANCE_TYPES = {"small": (2, 8), "large": (8, 32)}
_ORDINARY_SIZE = (16, 64)
_UNREACHABLE = "node.kubernetes.io/unreachable"

# By its shard; suddenly; or because its notice ran out.
Ending = Literal["terminated", "killed", "deadline"]


@dataclass
class Vm:
    shard: str
    provider_id: str
    hostname: str
    launched_at: float
    # The rest of this block is empty for an ordinary Node's VM, which no shard knows.
    instance_id: str = ""
    group: str = ""
    template: str = ""
    instance_type: str = ""
    on_demand: bool = False
    tainted: bool = False

    joins: bool = True
    joined_at: float | None = None
    deadline: float | None = None
    ended_at: float | None = None
    ended_by: Ending | None = None

    @property
    def node(self) -> str:
        return "" if self.joined_at is None else self.hostname

    @property
    def scopes(self) -> tuple[str, ...]:
        return (
            self.shard,
            self.instance_type,
            f"{self.shard}/{self.instance_type}",
            self.group,
            self.instance_id,
        )


class Cloud:
    """The provider of every shard. A shard's name is its zone."""

    def __init__(self, world: World, boot_seconds: float) -> None:
        self.boot_seconds = boot_seconds
        self.on_loss: Callable[[Vm], None] = lambda vm: None
        """Called for a VM that ended without its shard's asking."""
        self._world = world
        self._vms: dict[str, Vm] = {}
        self._boots_at: dict[str, float] = {}
        self._queue = WorkQueue[str]()
        world.faults.on_change(self._wake_booting)

    async def run(self) -> None:
        await self._queue.run(self._sync, WORKERS)

    def ledger(self) -> list[Vm]:
        return [vm for vm in self._vms.values() if vm.instance_id]

    def live(self) -> list[Vm]:
        return [vm for vm in self.ledger() if not vm.ended_by]

    def behind(self, node: str) -> Vm | None:
        return next((vm for vm in self._vms.values() if node and vm.node == node and not vm.ended_by), None)

    async def add_ordinary_nodes(self) -> None:
        for zone in ZONES:
            vm = self._new_vm(zone)
            vm.hostname = f"worker-{zone}"
            await self._join(vm)

    async def launch(self, request: Launch) -> Launched:
        kind, faults = request.instance_type, self._world.faults
        if kind not in INSTANCE_TYPES:
            raise ProviderError(f"InvalidParameterValue: the instance type {kind!r} does not exist")
        vm = self._new_vm(request.shard)
        vm.instance_id, vm.group, vm.template = request.instance_id, request.group, request.template
        vm.instance_type, vm.on_demand = kind, request.on_demand
        if faults.hits(Fault.SOLD_OUT, vm.scopes):
            del self._vms[vm.provider_id]
            raise ProviderError(f"InsufficientInstanceCapacity: {request.shard} has no {kind} left")
        vm.tainted = bool(request.vars.get(names.TAINT_VARIABLE))
        vm.joins = not faults.hits(Fault.NEVER_JOIN, vm.scopes)
        self._boots_at[vm.provider_id] = asyncio.get_running_loop().time() + self.boot_seconds
        self._queue.add(vm.provider_id)
        return Launched(vm.provider_id)

    async def status(self, provider_id: str) -> str:
        vm = self._known(provider_id)
        if self._world.faults.hits(Fault.STATUS_ERROR, vm.scopes):
            # As misleading as a real provider's words for any failed call.
            raise ProviderError("instance not found: 503 backend unavailable")
        return "deleted" if vm.ended_by else "pending" if provider_id in self._boots_at else "running"

    async def terminate(self, provider_id: str) -> None:
        vm = self._known(provider_id)
        overdue = vm.deadline is not None and vm.deadline <= self._world.clock()
        self._end(vm, "deadline" if overdue else "terminated")

    def kill(self, vm: Vm, why: Ending = "killed") -> None:
        self._end(vm, why)
        self.on_loss(vm)

    def reclaim_in(self, vm: Vm, seconds: float) -> None:
        """Takes the VM away then, whatever its shard does. A second notice cannot buy time."""
        deadline = self._world.clock() + seconds
        vm.deadline = min(deadline, vm.deadline or deadline)
        self._queue.add(vm.provider_id)

    def _new_vm(self, zone: str) -> Vm:
        number = len(self._vms) + 1
        hostname = f"ip-10-{number >> 16}-{number >> 8 & 255}-{number & 255}"
        vm = Vm(zone, f"i-{number * 0x9E3779B97F4A7C15F % 16**17:017x}", hostname, self._world.clock())
        self._vms[vm.provider_id] = vm
        return vm

    def _known(self, provider_id: str) -> Vm:
        if provider_id not in self._vms:
            raise VmMissing
        return self._vms[provider_id]

    def _end(self, vm: Vm, why: Ending) -> None:
        if not vm.ended_by:
            vm.ended_by, vm.ended_at = why, self._world.clock()
            self._boots_at.pop(vm.provider_id, None)
            self._queue.add(vm.provider_id)

    def _wake_booting(self) -> None:
        for provider_id in self._boots_at:
            self._queue.add(provider_id)

    async def _sync(self, provider_id: str) -> float | None:
        vm = self._vms[provider_id]
        if vm.ended_by:
            await self._go_dark(vm)
            return None
        if provider_id in self._boots_at:
            if (left := self._boots_at[provider_id] - asyncio.get_running_loop().time()) > 0.001:
                return left
            if self._world.faults.hits(Fault.HOLD_BOOT, vm.scopes):
                return None
            if vm.joins:
                await self._join(vm)
            self._boots_at.pop(provider_id, None)
        if vm.deadline is not None and not vm.ended_by:
            if (left := vm.deadline - self._world.clock()) > 0.001:
                return left
            self.kill(vm, "deadline")
        return None

    async def _join(self, vm: Vm) -> None:
        cpus, gib = INSTANCE_TYPES.get(vm.instance_type, _ORDINARY_SIZE)
        labels = {
            ZONE_LABEL: vm.shard,
            HOSTNAME_LABEL: vm.hostname,
            "kubernetes.io/os": "linux",
            "node.kubernetes.io/instance-type": vm.instance_type or "ordinary",
        }
        fixed = {"pods": "110", "ephemeral-storage": "100Gi"}
        node = {
            "metadata": {"name": vm.hostname, "labels": labels},
            "spec": {
                "providerID": f"aws:///{vm.shard}/{vm.provider_id}",
                "taints": [{"key": names.TAINT, "effect": "NoSchedule"}] if vm.tainted else [],
            },
            "status": {
                "capacity": {"cpu": str(cpus), "memory": f"{gib}Gi", **fixed},
                "allocatable": {"cpu": f"{cpus * 1000 - 100}m", "memory": f"{gib * 1024 - 512}Mi", **fixed},
                "conditions": [self._readiness("True", "KubeletReady")],
            },
        }
        # Set first: whoever sees the Node must find its VM.
        vm.joined_at = self._world.clock()
        try:
            await self._world.create(self._world.nodes, node)
        except Conflict:
            return  # an earlier try got through

    async def _go_dark(self, vm: Vm) -> None:
        """As the node controller would, without its 50 s of patience. Nothing deletes the Node."""
        world = self._world
        node = await world.api.get(world.nodes.resource, "", vm.hostname)
        if node and ready(node):
            conditions = [self._readiness("Unknown", "NodeStatusUnknown")]
            node = await world.patch(world.nodes, node, {"status": {"conditions": conditions}})
        if node and _UNREACHABLE not in taint_keys(node):
            added = [{"key": _UNREACHABLE, "effect": effect} for effect in ("NoSchedule", "NoExecute")]
            await world.patch(world.nodes, node, {"spec": {"taints": node["spec"].get("taints", []) + added}})

    def _readiness(self, status: str, reason: str) -> Json:
        now = self._world.timestamp()
        return {
            "type": "Ready",
            "status": status,
            "reason": reason,
            "lastHeartbeatTime": now,
            "lastTransitionTime": now,
        }
