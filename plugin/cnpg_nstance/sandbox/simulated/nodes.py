"""What Kubernetes, and a cloud controller, do with the Node of a VM that has gone silent."""

from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import deleting, name_of, ready, taint_keys
from cnpg_nstance.sandbox.world import Delays, World

_UNREACHABLE = "node.kubernetes.io/unreachable"


class NodeLifecycle:
    def __init__(self, world: World, *, deletes_dead_nodes: bool) -> None:
        self._world = world
        self._deletes_dead_nodes = deletes_dead_nodes
        self._queue = WorkQueue[str]()
        self._delays = Delays()
        # Only these turn Ready again. A Node that a person set to NotReady stays so.
        self._missed: set[str] = set()
        world.on_node(self._queue.add)

    async def run(self) -> None:
        await self._queue.run(self._sync, self._world.workers)

    async def _sync(self, name: str) -> float | None:
        world = self._world
        node = world.nodes.get("", name)
        if not node or name not in world.silent:
            if node and name in self._missed:
                await self._mark_ready(node)
            self._missed.discard(name)
            self._delays.forget(name)
            return None
        if ready(node) and (left := self._delays.left(name, "silence", world.timings.node_not_ready)):
            return left
        node = await self._mark_unreachable(node)
        if self._deletes_dead_nodes and name in world.ended and not deleting(node):
            if left := self._delays.left(name, "deletion", world.timings.node_deletion):
                return left
            await world.delete(world.nodes, node)
        return None

    async def _mark_unreachable(self, node: Json) -> Json:
        world = self._world
        self._missed.add(name_of(node))
        if ready(node):
            node = await world.patch(world.nodes, node, {"status": readiness(world, is_ready=False)})
        if _UNREACHABLE not in taint_keys(node):
            added = [{"key": _UNREACHABLE, "effect": effect} for effect in ("NoSchedule", "NoExecute")]
            taints = node["spec"].get("taints", []) + added
            node = await world.patch(world.nodes, node, {"spec": {"taints": taints}})
        return node

    async def _mark_ready(self, node: Json) -> None:
        world = self._world
        if not ready(node):
            node = await world.patch(world.nodes, node, {"status": readiness(world, is_ready=True)})
        if _UNREACHABLE in taint_keys(node):
            others = [taint for taint in node["spec"]["taints"] if taint["key"] != _UNREACHABLE]
            await world.patch(world.nodes, node, {"spec": {"taints": others}})


def readiness(world: World, *, is_ready: bool) -> Json:
    """The part of a Node's status that says whether it is Ready."""
    status, reason = ("True", "KubeletReady") if is_ready else ("Unknown", "NodeStatusUnknown")
    times = dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), world.timestamp())
    # Cluster API calls a Node healthy only if it has these too.
    calm = {"status": "False" if is_ready else "Unknown", **times}
    pressures = [{"type": f"{kind}Pressure", **calm} for kind in ("Memory", "Disk", "PID")]
    return {"conditions": [{"type": "Ready", "status": status, "reason": reason, **times}, *pressures]}
