"""A cloud whose VMs are Node objects. It remembers every VM that it ever launched."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from cnpg_nstance import names
from cnpg_nstance.kube.errors import Conflict
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import CSI_NODES, STORAGE_CLASSES, Json
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import HOSTNAME_LABEL, LVM_NODE_LABEL, ZONE_LABEL
from cnpg_nstance.sandbox.simulated.nodes import readiness
from cnpg_nstance.sandbox.simulated.providers import habits_of
from cnpg_nstance.sandbox.world import World
from cnpg_nstance.shardserver.provider import Launch, Launched, ProviderError, VmMissing

ZONES = ("zone-a", "zone-b", "zone-c")
# CPUs and GiB.
INSTANCE_TYPES = {"small": (2, 8), "large": (8, 32)}
_ORDINARY_SIZE = (16, 64)
# Each template's instance type. In a cloud without types, that is what all of its VMs are.
TEMPLATES = {"postgres": "small", "postgres-large": "large"}
ZONAL_DRIVER = "zonal.sandbox.cnpg.nstance.dev"
MAYASTOR_DRIVER, MAYASTOR_LABEL = "io.openebs.csi-mayastor", "openebs.io/csi-node"
LVM_DRIVER = "topolvm.io"

# By its shard; suddenly; or because its notice ran out.
Ending = Literal["terminated", "killed", "deadline"]


@dataclass
class Vm:
    shard: str
    provider_id: str
    hostname: str
    launched_at: float
    number: int
    node_provider_id: str
    # The rest of this block is empty for an ordinary Node's VM, which no shard knows.
    instance_id: str = ""
    group: str = ""
    template: str = ""
    instance_type: str = ""
    on_demand: bool = False
    tainted: bool = False
    subnet_pool: str = ""
    vars: dict[str, str] = field(default_factory=dict)

    joins: bool = True
    bad_image: bool = False
    joined_at: float | None = None
    deadline: float | None = None
    ended_at: float | None = None
    ended_by: Ending | None = None
    ended_state: str = ""  # what the cloud has called it since, if it still knows it
    has_driver: bool = False
    off: bool = False  # stopped, with its disks intact, until it is started again
    # Kubernetes' resourceVersion just then, which places the end among the changes to its objects.
    ended_version: int | None = None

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

    def __init__(self, world: World, boot_seconds: float, kind: str | None = None) -> None:
        self.boot_seconds = boot_seconds
        self.habits = habits_of(kind)
        self.faults = world.faults
        self.on_loss: Callable[[Vm], None] = lambda vm: None
        """Called for a VM that ended without its shard's asking."""
        self.endpoints: Callable[[Vm], Json] = lambda vm: {}
        """The part of its Node's status that says where its kubelet listens."""
        self._world = world
        self._vms: dict[int, Vm] = {}
        # The latest VM of each provider id, and the ids whose VM no shard has deleted yet.
        self._by_id: dict[str, Vm] = {}
        self._taken: set[str] = set()
        self._by_node: dict[str, Vm] = {}
        self._boots_at: dict[int, float] = {}
        self._queue = WorkQueue[int]()
        world.faults.on_change(self._faults_changed)

    async def run(self) -> None:
        await self._queue.run(self._sync, self._world.workers)

    def ledger(self) -> list[Vm]:
        return [vm for vm in self._vms.values() if vm.instance_id]

    def live(self) -> list[Vm]:
        return [vm for vm in self.ledger() if not vm.ended_by]

    def undeleted(self) -> list[Vm]:
        """Those that still cost money, running or not."""
        gone = ("", self.habits.deleted_state)
        return [vm for vm in self.ledger() if not vm.ended_by or vm.ended_state not in gone]

    def nodes(self) -> list[str]:
        """Of the live VMs, ordinary ones included."""
        return list(self._by_node)

    def behind(self, node: str) -> Vm | None:
        return self._by_node.get(node)

    def find(self, provider_id: str) -> Vm | None:
        return self._by_id.get(provider_id)

    async def add_ordinary_nodes(self) -> None:
        for zone in ZONES:
            vm = self._new_vm(zone, f"worker-{zone}")
            vm.hostname = f"worker-{zone}"
            self._add(vm)
            await self._join(vm)
            await self._register_driver(vm)

    async def launch(self, request: Launch) -> Launched:
        kind = request.instance_type
        if self.habits.has_instance_types and kind not in INSTANCE_TYPES:
            raise ProviderError(f"InvalidParameterValue: the instance type {kind!r} does not exist")
        vm = self._new_vm(request.shard, request.instance_id)
        vm.instance_id, vm.group, vm.template = request.instance_id, request.group, request.template
        vm.instance_type, vm.on_demand = kind, request.on_demand
        vm.subnet_pool, vm.vars = request.subnet_pool, dict(request.vars)
        if self.faults.hits(Fault.SOLD_OUT, vm.scopes):
            if self.habits.sold_out_leaves_a_vm:
                self._add(vm)
                self._end(vm, "killed", "stopped")
            raise ProviderError(self.habits.sold_out.format(zone=request.shard, kind=kind))
        if vm.provider_id in self._taken:
            raise ProviderError(f"alreadyExists: there is a VM named {vm.provider_id}")
        vm.tainted = bool(request.vars.get(names.TAINT_VARIABLE))
        vm.joins = not self.faults.hits(Fault.NEVER_JOIN, vm.scopes)
        vm.bad_image = self.faults.hits(Fault.BAD_IMAGE, vm.scopes)
        self._add(vm)
        self._boots_at[vm.number] = asyncio.get_running_loop().time() + self.boot_seconds
        self._queue.add(vm.number)
        return Launched(vm.provider_id)

    async def status(self, provider_id: str) -> str:
        vm = self._known(provider_id)
        failing = self.faults.hits(Fault.STATUS_ERROR, vm.scopes)
        if failing and not self.habits.calls_any_error_not_found:
            raise ProviderError("instance not found: 503 backend unavailable")
        if failing or (vm.ended_by and not vm.ended_state):
            raise VmMissing(f"instance not found: {provider_id}")
        if vm.off and not vm.ended_by:
            return "stopped"
        return vm.ended_state or ("pending" if vm.number in self._boots_at else "running")

    async def terminate(self, provider_id: str) -> None:
        vm = self._known(provider_id)
        overdue = vm.deadline is not None and vm.deadline <= self._world.clock()
        self._end(vm, "deadline" if overdue else "terminated", self.habits.deleted_state)
        self._taken.discard(provider_id)

    def kill(self, vm: Vm, why: Ending = "killed", state: str | None = None) -> None:
        """`state` is what the cloud then calls it, in place of its habit. Empty is that it has vanished."""
        self._end(vm, why, self.habits.killed_state if state is None else state)
        self.on_loss(vm)

    def power(self, vm: Vm, *, on: bool) -> None:
        """Stops the VM without a shutdown, or starts it again."""
        vm.off = not on
        self._faults_changed()

    def reclaim_in(self, vm: Vm, seconds: float) -> None:
        """Takes the VM away by then, whatever its shard does. A second notice cannot buy time."""
        deadline = self._world.clock() + min(seconds, self.habits.spot_seconds)
        vm.deadline = min(deadline, vm.deadline or deadline)
        self._queue.add(vm.number)

    def _new_vm(self, zone: str, name: str) -> Vm:
        number = len(self._vms) + 1
        known_as = self.habits.identify(number, zone, name, self._taken)
        return Vm(
            zone,
            known_as.provider_id,
            known_as.hostname,
            self._world.clock(),
            number,
            known_as.node_provider_id,
        )

    def _add(self, vm: Vm) -> None:
        self._vms[vm.number] = self._by_id[vm.provider_id] = vm
        self._taken.add(vm.provider_id)

    def _known(self, provider_id: str) -> Vm:
        if not (vm := self.find(provider_id)):
            raise VmMissing
        return vm

    def _end(self, vm: Vm, why: Ending, state: str) -> None:
        vm.ended_state = state
        if not vm.ended_by:
            vm.ended_by, vm.ended_at = why, self._world.clock()
            self._boots_at.pop(vm.number, None)
            self._queue.add(vm.number)
            if self._by_node.pop(vm.node, None):
                self._world.set_vm_state(vm.node, silent=True, ended=True)

    def _hangs(self, vm: Vm) -> bool:
        return vm.off or self.faults.hits(Fault.HANG, [vm.hostname])

    def _faults_changed(self) -> None:
        for number in self._boots_at:
            self._queue.add(number)
        for node, vm in self._by_node.items():
            self._world.set_vm_state(node, silent=self._hangs(vm))
            if not vm.has_driver:
                self._queue.add(vm.number)

    async def _sync(self, number: int) -> float | None:
        vm = self._vms[number]
        if vm.ended_by:
            if vm.ended_version is None:
                async for page in self._world.api.pages(STORAGE_CLASSES):  # any short list will do
                    vm.ended_version = int(page.metadata["resourceVersion"])
            return None
        if number in self._boots_at:
            if (left := self._boots_at[number] - asyncio.get_running_loop().time()) > 0.001:
                return left
            if self.faults.hits(Fault.HOLD_BOOT, vm.scopes) or self._hangs(vm):
                return None
            if vm.joins:
                await self._join(vm)
            self._boots_at.pop(number, None)
        await self._register_driver(vm)
        if vm.deadline is not None and not vm.ended_by:
            if (left := vm.deadline - self._world.clock()) > 0.001:
                return left
            self.kill(vm, "deadline")
        return None

    async def _join(self, vm: Vm) -> None:
        labels = {ZONE_LABEL: vm.shard, HOSTNAME_LABEL: vm.hostname, "kubernetes.io/os": "linux"}
        labels |= {MAYASTOR_LABEL: "mayastor", LVM_NODE_LABEL: vm.hostname}
        kind = vm.instance_type
        if self.habits.has_instance_types:
            labels["node.kubernetes.io/instance-type"] = kind or "ordinary"
        elif vm.instance_id:
            kind = TEMPLATES.get(vm.template, "small")
        cpus, gib = INSTANCE_TYPES.get(kind, _ORDINARY_SIZE)
        fixed = {"pods": "110", "ephemeral-storage": "100Gi"}
        node = {
            "metadata": {"name": vm.hostname, "labels": labels},
            "spec": {
                **({"providerID": vm.node_provider_id} if vm.node_provider_id else {}),
                "taints": [{"key": names.TAINT, "effect": "NoSchedule"}] if vm.tainted else [],
            },
            "status": {
                "capacity": {"cpu": str(cpus), "memory": f"{gib}Gi", **fixed},
                "allocatable": {"cpu": f"{cpus * 1000 - 100}m", "memory": f"{gib * 1024 - 512}Mi", **fixed},
                **readiness(self._world, is_ready=True),
                **self.endpoints(vm),
            },
        }
        # Set first: whoever sees the Node must find its VM.
        vm.joined_at = self._world.clock()
        self._by_node[vm.node] = vm
        if vm.bad_image:
            self._world.bad_images.add(vm.node)
        self._world.set_vm_state(vm.node, silent=False)
        self._world.driverless.add(vm.node)
        with suppress(Conflict):  # an earlier try got through
            await self._world.create(self._world.nodes, node)

    async def _register_driver(self, vm: Vm) -> None:
        """As the kubelet does once the storage driver's pod runs there."""
        node = self._world.nodes.get("", vm.node)
        if vm.has_driver or not node or self.faults.hits(Fault.HOLD_DRIVER, vm.scopes):
            return
        owner = {"apiVersion": "v1", "kind": "Node", "name": vm.node, "uid": node["metadata"]["uid"]}
        drivers = [
            {"name": ZONAL_DRIVER, "nodeID": vm.provider_id},
            {"name": MAYASTOR_DRIVER, "nodeID": vm.node, "topologyKeys": [MAYASTOR_LABEL]},
            {"name": LVM_DRIVER, "nodeID": vm.node, "topologyKeys": [LVM_NODE_LABEL]},
        ]
        body = {"metadata": {"name": vm.node, "ownerReferences": [owner]}, "spec": {"drivers": drivers}}
        with suppress(Conflict):
            await self._world.api.create(CSI_NODES, body)
        vm.has_driver = True
        self._world.add_driver(vm.node)
