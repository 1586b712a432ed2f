"""What the controllers share. Caches only say what to look at: decisions rest on fresh reads."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, structs

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.inventory import Inventory
from cnpg_nstance.clusterapi.objects import (
    Condition,
    finalizers_of,
    infrastructure_name,
    is_deleting,
    not_ready,
    oldest,
    status_changes,
    status_of,
    title_of,
    uid_of,
)
from cnpg_nstance.clusterapi.plan.pods import pod_of
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache, Key
from cnpg_nstance.kube.errors import NotFound
from cnpg_nstance.kube.events import Events
from cnpg_nstance.kube.meta import Meta, annotations_of, key_of, labels_of, read_meta
from cnpg_nstance.kube.nodes import Node, read_node
from cnpg_nstance.kube.resources import NODES, Json, Resource
from cnpg_nstance.nstance.nodes import node_keys, nodes_of
from cnpg_nstance.nstance.shard import Shard

# In seconds: how often a settled object is looked at again, and one that waits.
RESYNC = 30.0
RETRY = 5.0


class Known(Struct, frozen=True, gc=False):
    meta: Meta
    # Changes with what the user asks for, and not with status.
    intent: int
    group: str = ""
    shard: str = ""
    # The name of the pool, NstanceMachine or Pod that this object is for.
    target: str = ""
    vm_ids: tuple[str, ...] = ()

    @property
    def key(self) -> Key:
        return self.meta.namespace, self.meta.name


def _known(obj: Json) -> Known:
    spec, status, meta = obj.get("spec", {}), status_of(obj), read_meta(obj)
    paused = kinds.PAUSED_ANNOTATION in annotations_of(obj)
    return Known(
        meta,
        intent=hash((meta.uid, meta.deleting, paused, msgspec.json.encode(spec))),
        group=spec.get("group", ""),
        shard=spec.get("shard", ""),
        target=infrastructure_name(obj, kinds.POOLS)
        or infrastructure_name(obj, kinds.NSTANCE_MACHINES)
        or pod_of(obj)[0],
        vm_ids=(*filter(None, map(status.get, ("instanceID", "providerID"))), *status.get("providerIDs", ())),
    )


def _slim_node(obj: Json) -> Node:
    """Without its version, so that a heartbeat wakes nobody."""
    node = read_node(obj)
    return Node(structs.replace(node.meta, version=""), node.provider_id, node.ready)


_INDEXES: Mapping[str, Callable[[Known], Iterable[Hashable]]] = {
    "group": lambda known: [known.group],
    "target": lambda known: [(known.meta.namespace, known.target)],
    "vm": lambda known: known.vm_ids,
}


def on_any(cache: Cache[Any], listener: Callable[[Any], object]) -> None:
    """Call the listener with the old and the new view of whatever changes."""

    def changed(*views: Any) -> None:
        for view in filter(None, views):
            listener(view)

    cache.on_change(changed)


def on_intent(cache: Cache[Known], listener: Callable[[Known], object]) -> None:
    """As `on_any`, but deaf to status, so that a controller does not wake itself."""

    def changed(old: Known | None, new: Known | None) -> None:
        if not (old and new and old.intent == new.intent):
            for view in filter(None, (old, new)):
                listener(view)

    cache.on_change(changed)


class Context:
    def __init__(
        self, api: KubeApi, config: Config, shards: Mapping[str, Shard], clock: Callable[[], float]
    ) -> None:
        self.api = api
        self.config = config
        self.shards = shards
        self.clock = clock
        self.cluster = kinds.cluster_name(config)
        self.events = Events(api, clock)
        self.inventory = Inventory(shards)
        self.nodes = Cache(api, NODES, _slim_node, indexes={"vm": node_keys})
        self._paused = Cache(api, kinds.CAPI_CLUSTERS, lambda obj: obj.get("spec", {}).get("paused") or None)
        self.caches: list[Cache[Any]] = [self.nodes, self._paused]
        self.clusters = self._cache(kinds.NSTANCE_CLUSTERS)
        self.pools = self._cache(kinds.POOLS)
        self.shard_groups = self._cache(kinds.SHARD_GROUPS)
        self.machine_pools = self._cache(kinds.MACHINE_POOLS)
        self.nstance_machines = self._cache(kinds.NSTANCE_MACHINES)
        self.machines = self._cache(kinds.MACHINES)

    def _cache(self, kind: Resource) -> Cache[Known]:
        cache = Cache(self.api, kind, _known, indexes=_INDEXES)
        self.caches.append(cache)
        return cache

    def is_paused(self, obj: Json) -> bool:
        cluster = labels_of(obj).get(kinds.CLUSTER_LABEL, self.cluster)
        return kinds.PAUSED_ANNOTATION in annotations_of(obj) or bool(
            self._paused.get(key_of(obj)[0], cluster)
        )

    def on_node_of(self, cache: Cache[Known], listener: Callable[[Known, Node], object]) -> None:
        """When a Node changes, call the listener with each object that has its VM."""

        def changed(node: Node) -> None:
            for vm_id in node_keys(node):
                for known in cache.by("vm", vm_id):
                    listener(known, node)

        on_any(self.nodes, changed)

    def cached_nodes(self, instance_id: str, provider_id: str) -> list[Node]:
        near = {
            node.meta.name: node for key in (instance_id, provider_id) for node in self.nodes.by("vm", key)
        }
        return nodes_of(near.values(), instance_id, provider_id)

    async def fresh_nodes(self, instance_id: str, provider_id: str) -> list[Node]:
        """Only a list of all Nodes shows that a VM has none."""
        for_sure = [
            await self.api.get(NODES, "", n.meta.name) for n in self.cached_nodes(instance_id, provider_id)
        ]
        if found := nodes_of(map(read_node, filter(None, for_sure)), instance_id, provider_id):
            return found
        async for page in self.api.pages(NODES):
            found += nodes_of(map(read_node, page), instance_id, provider_id)
        return nodes_of(found, instance_id, provider_id)

    async def read(self, kind: Resource, known: Iterable[Known]) -> list[Json]:
        found = [await self.api.get(kind, *each.key) for each in known]
        return [obj for obj in found if obj]

    async def of_group(self, kind: Resource, group: str) -> list[Json]:
        """From a fresh list of every namespace, for steps that must not overlook a rival."""
        return [obj for obj in await self.api.list(kind) if obj["spec"]["group"] == group]

    async def patch(self, kind: Resource, obj: Json, changes: Json, subresource: str = "") -> Json:
        """Raises Conflict unless the object is still as we read it."""
        version = obj["metadata"]["resourceVersion"]
        return await self.api.patch(kind, *key_of(obj), changes, subresource=subresource, version=version)

    async def set_status(self, kind: Resource, obj: Json, *conditions: Condition, **fields: object) -> Json:
        changes = status_changes(obj, fields, conditions, self.clock())
        return await self.patch(kind, obj, {"status": changes}, "status") if changes else obj

    async def hold(self, kind: Resource, obj: Json, finalizer: str) -> Json:
        if finalizer in finalizers_of(obj):
            return obj
        return await self.patch(kind, obj, {"metadata": {"finalizers": [*finalizers_of(obj), finalizer]}})

    async def let_go(self, kind: Resource, obj: Json, finalizer: str) -> None:
        if finalizer in finalizers_of(obj):
            rest = [each for each in finalizers_of(obj) if each != finalizer]
            with suppress(NotFound):
                await self.patch(kind, obj, {"metadata": {"finalizers": rest}})

    async def in_charge(self, kind: Resource, rivals: list[Json], finalizer: str, **demoted: object) -> Json:
        """The oldest of one group's objects. The others are told so, and may go without deleting it."""
        winner = oldest(rivals, finalizer)
        duplicate = not_ready("DuplicateGroup", f"{title_of(winner)} is older, and has this group.")
        for other in (each for each in rivals if each is not winner):
            if is_deleting(other):
                await self.let_go(kind, other, finalizer)
            else:
                await self.set_status(kind, other, duplicate, **demoted)
        return winner

    async def delete(self, kind: Resource, obj: Json) -> None:
        if not is_deleting(obj):
            version = obj["metadata"]["resourceVersion"]
            await self.api.delete(kind, *key_of(obj), uid=uid_of(obj), version=version)

    def tell(self, kind: Resource, obj: Json, reason: str, message: str, *, warning: bool = False) -> None:
        self.events.emit(kind, read_meta(obj), reason, message, warning=warning)

    def unconfigured(self, shard: str) -> str:
        return f"Shard {shard} is not in the config, which has {', '.join(sorted(self.shards))}."


def loop_time() -> float:
    return asyncio.get_running_loop().time()
