"""The sync manager: imports the shards' groups as pools, and collects imports whose group is gone."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.context import RESYNC, RETRY, Context, loop_time, on_intent
from cnpg_nstance.clusterapi.kinds import MACHINE_POOLS, POOLS, SHARD_GROUPS
from cnpg_nstance.clusterapi.objects import (
    infrastructure_name,
    is_deleting,
    is_imported,
    owner_of,
    title_of,
    uid_of,
)
from cnpg_nstance.clusterapi.plan.groups import describe, imported_spec
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.meta import key_of
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import Json, Resource
from cnpg_nstance.nstance.sighting import Seen, Sighting

log = logging.getLogger(__name__)

# A group is made shard by shard. It is imported once it has been the same for this long.
SETTLE = 2.0
_PASS = "the sync pass"


class SyncManager:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._namespace = context.config.environment.namespace
        self._queue = WorkQueue[str]()
        self._pauses = 0
        self._missed = False
        self._newcomers: dict[str, tuple[dict[str, int], float]] = {}
        self._orphans: dict[str, Sighting] = {}
        context.inventory.on_change(lambda shard, keys: self._prompt())
        for cache in (context.pools, context.shard_groups, context.machine_pools):
            on_intent(cache, lambda known: self._prompt())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Events start no pass meanwhile. One pass makes up for them when the last pause ends."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if self._missed:
                self._prompt()

    async def run(self) -> None:
        self._queue.add(_PASS)
        await self._queue.run(self._pass, 1)

    def _prompt(self) -> None:
        self._missed = self._pauses > 0
        if not self._missed:
            self._queue.add(_PASS)

    async def _pass(self, _: str) -> float:
        context, inventory = self._context, self._context.inventory
        if not all(map(inventory.answers, context.shards)):
            self._orphans.clear()
            return RESYNC
        # Kubernetes first: a pool that is gone by now has had its group deleted, and the listing shows it.
        pools, members = await context.api.list(POOLS), await context.api.list(SHARD_GROUPS)
        machine_pools = await context.api.list(MACHINE_POOLS, self._namespace)
        taken = {obj["spec"]["group"] for obj in (*pools, *members)}
        if not (self._unclaimed(taken) or self._orphaned(pools, members, machine_pools)):
            self._newcomers.clear()
            self._orphans.clear()
            return RESYNC
        if not await inventory.refresh_all():
            self._orphans.clear()
            return RETRY
        await self._collect(self._orphaned(pools, members, machine_pools))
        for key in self._settled(self._unclaimed(taken)):
            try:
                await self._import(key, pools, machine_pools)
            except Refused as error:
                log.warning("Cannot import group %s: %s", key, error)
        waiting = any(loop_time() - since < 2 * SETTLE for _, since in self._newcomers.values())
        return SETTLE if waiting else RETRY if self._orphans else RESYNC

    def _unclaimed(self, taken: set[str]) -> list[str]:
        return sorted({key for groups in self._context.inventory.groups.values() for key in groups} - taken)

    def _sizes(self, key: str) -> dict[str, int]:
        return {shard: max(group.size, 0) for shard, group in self._context.inventory.everywhere(key).items()}

    def _settled(self, keys: list[str]) -> list[str]:
        before, now = self._newcomers, loop_time()
        self._newcomers = {
            key: before[key]
            if key in before and before[key][0] == self._sizes(key)
            else (self._sizes(key), now)
            for key in keys
        }
        return [key for key, (_, since) in self._newcomers.items() if now - since >= SETTLE]

    async def _import(self, key: str, pools: list[Json], machine_pools: list[Json]) -> None:
        context, sizes = self._context, self._sizes(key)
        if not sizes:
            return
        total, spec = sum(sizes.values()), imported_spec(key, context.inventory.everywhere(key))
        related = [m for m in machine_pools if key in (key_of(m)[1], infrastructure_name(m, POOLS))]
        usable = all(infrastructure_name(m, POOLS) == key and not is_deleting(m) for m in related)
        if not usable or any(key_of(pool) == (self._namespace, key) for pool in pools):
            log.warning("Cannot import group %s: another pool in %s has its name", key, self._namespace)
            return
        # The MachinePool comes first and has the present size, so that the pool never sees another.
        if not related:
            body = kinds.machine_pool(context.cluster, self._namespace, key, total, kinds.MANAGED)
            await context.api.create(MACHINE_POOLS, body)
        elif related[0]["spec"].get("replicas") != total:
            if not is_imported(related[0]):
                log.warning("Cannot import group %s: its size is %d, unlike its MachinePool's", key, total)
                return
            await context.patch(MACHINE_POOLS, related[0], {"spec": {"replicas": total}})
        metadata = {"namespace": self._namespace, "name": key, "annotations": kinds.MANAGED}
        pool = await context.api.create(POOLS, {"metadata": metadata, "spec": spec})
        log.info("Imported group %s: %s", key, describe(sizes))
        context.tell(POOLS, pool, "Imported", f"Kept as it runs: {describe(sizes)}.")

    def _orphaned(
        self, pools: list[Json], members: list[Json], machine_pools: list[Json]
    ) -> list[tuple[Resource, Json]]:
        context = self._context
        pool_names = {key_of(pool) for pool in pools}
        candidates = [(POOLS, pool, pool["spec"]["group"], pool["spec"]["shards"]) for pool in pools]
        candidates += [
            (SHARD_GROUPS, member, member["spec"]["group"], [member["spec"]["shard"]])
            for member in members
            if not owner_of(member, POOLS)
        ]
        candidates += [
            (MACHINE_POOLS, each, name, [])
            for each in machine_pools
            if (name := infrastructure_name(each, POOLS)) and (self._namespace, name) not in pool_names
        ]
        return [
            (kind, obj)
            for kind, obj, group, shards in candidates
            if key_of(obj)[0] == self._namespace
            and is_imported(obj)
            and not (is_deleting(obj) or context.is_paused(obj) or context.inventory.everywhere(group))
            and context.shards.keys() >= set(shards)
        ]

    async def _collect(self, orphans: list[tuple[Resource, Json]]) -> None:
        """Only after several listings, spread over time, in which no shard had the group."""
        context, absent = self._context, Sighting(Seen.ABSENT)
        self._orphans = {
            uid_of(obj): self._orphans.get(uid_of(obj), Sighting()).then(absent, loop_time())
            for _, obj in orphans
        }
        for kind, obj in orphans:
            if not self._orphans[uid_of(obj)].proves_gone:
                continue
            # Cluster API deletes a MachinePool's pool with it, and one may have been made just now.
            name = infrastructure_name(obj, POOLS)
            if name and await context.api.get(POOLS, self._namespace, name):
                continue
            log.info("Deleting %s %s: no shard has its group", kind.kind, title_of(obj))
            await context.delete(kind, obj)
            if kind is POOLS:
                known = context.machine_pools.by("target", key_of(obj))
                for each in filter(is_imported, await context.read(MACHINE_POOLS, known)):
                    await context.delete(MACHINE_POOLS, each)
