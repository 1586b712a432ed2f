"""NstanceMachinePool: a MachinePool's replicas, spread over one NstanceShardGroup for each shard."""

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.bootstrap import ensure_cluster
from cnpg_nstance.clusterapi.context import RESYNC, RETRY, Context, Known, on_any, on_intent
from cnpg_nstance.clusterapi.kinds import MACHINE_POOLS, POOL_FINALIZER, POOLS, SHARD_GROUPS
from cnpg_nstance.clusterapi.objects import (
    Condition,
    finalizers_of,
    infrastructure_name,
    is_deleting,
    not_ready,
    oldest,
    owner_of,
    reference_to,
    status_of,
    uid_of,
)
from cnpg_nstance.clusterapi.plan.groups import SETTINGS, cover_for, describe, moves_vms, spread
from cnpg_nstance.clusterapi.shardgroups import delete_group
from cnpg_nstance.clusterapi.sync import SyncManager
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.merge_patch import merge_patch
from cnpg_nstance.kube.meta import condition, holds, key_of
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.nstance.errors import ShardError

WORKERS = 8


class _Held(Exception):
    """Its arguments are the reason and the message of the pool's Ready condition."""


class PoolController:
    """Keyed by group, so that two pools of one group are never handled at once."""

    def __init__(self, context: Context, sync: SyncManager) -> None:
        self._context = context
        self._sync = sync
        self._queue = WorkQueue[str]()
        on_intent(context.pools, lambda known: self._queue.add(known.group))
        on_any(context.shard_groups, lambda known: self._queue.add(known.group))
        on_intent(context.machine_pools, self._machine_pool_changed)
        context.on_node_of(context.shard_groups, lambda known, _: self._queue.add(known.group))

    async def run(self) -> None:
        await self._queue.run(self._reconcile, WORKERS)

    def _machine_pool_changed(self, known: Known) -> None:
        if pool := self._context.pools.get(known.meta.namespace, known.target):
            self._queue.add(pool.group)

    async def _reconcile(self, group: str) -> float | None:
        context = self._context
        found = await context.read(POOLS, context.pools.by("group", group))
        if not (rivals := [each for each in found if each["spec"]["group"] == group]):
            return None
        pool = await context.in_charge(POOLS, rivals, POOL_FINALIZER, ready=False)
        if context.is_paused(pool):
            return RETRY
        try:
            if kinds.is_database_group(group):
                await context.let_go(POOLS, pool, POOL_FINALIZER)
                raise _Held("Invalid", kinds.RESERVED)
            if is_deleting(pool):
                return await self._delete(pool)
            if unknown := [shard for shard in pool["spec"]["shards"] if shard not in context.shards]:
                raise _Held("Invalid", context.unconfigured(unknown[0]))
            pool = await context.hold(POOLS, pool, POOL_FINALIZER)
            await self._distribute(pool)
        except _Held as held:
            await context.set_status(POOLS, pool, not_ready(*held.args), ready=False)
            return RETRY
        except Refused as error:
            await context.set_status(POOLS, pool, not_ready("Invalid", str(error)), ready=False)
        return RESYNC

    async def _members(self, pool: Json) -> dict[str, Json]:
        """The group's NstanceShardGroups in the pool's namespace, by shard."""
        context, namespace, group = self._context, key_of(pool)[0], pool["spec"]["group"]
        names = {f"{group}--{shard}" for shard in pool["spec"]["shards"]}
        names |= {k.meta.name for k in context.shard_groups.by("group", group) if k.key[0] == namespace}
        found = [await context.api.get(SHARD_GROUPS, namespace, name) for name in sorted(names)]
        ours = [each for each in found if each and each["spec"]["group"] == group]
        return {
            shard: oldest((e for e in ours if e["spec"]["shard"] == shard), kinds.SHARD_GROUP_FINALIZER)
            for shard in sorted({each["spec"]["shard"] for each in ours})
        }

    async def _distribute(self, pool: Json) -> None:
        context, shards = self._context, sorted(set(pool["spec"]["shards"]))
        members = await self._members(pool)
        current = await self._current_sizes(pool, members)
        machine_pool = await self._machine_pool(pool, sum(current.get(shard, 0) for shard in shards))
        replicas = None if is_deleting(machine_pool) else machine_pool["spec"].get("replicas")
        newcomers = [
            shard
            for shard in shards
            if not context.inventory.group(shard, pool["spec"]["group"])
            and "observedGeneration" not in status_of(members.get(shard, {}))
        ]
        if replicas is not None:
            sizes = spread(max(replicas, 0), shards, current)
            if not members.keys() >= set(shards) and moves_vms(current, sizes):
                message = f"From {describe(current)} to {describe(sizes)}. The shards delete VMs undrained."
                context.tell(POOLS, pool, "Rebalancing", message, warning=True)
            with self._sync.paused():
                for shard, size in cover_for(newcomers, sizes, current).items():
                    members[shard] = await self._ensure_member(pool, shard, size, members.get(shard))
        listed = [members[shard] for shard in shards if shard in members]
        # Not before the group exists where it is going.
        if any(map(_is_synced, listed)) and not newcomers:
            for shard, member in members.items():
                if shard not in shards and owner_of(member, POOLS).get("uid") == uid_of(pool):
                    await context.delete(SHARD_GROUPS, member)
        await self._publish(pool, machine_pool, members, _readiness(machine_pool, replicas, listed))

    async def _current_sizes(self, pool: Json, members: dict[str, Json]) -> dict[str, int]:
        """A shard without an NstanceShardGroup yet may run the group all the same."""
        inventory, group = self._context.inventory, pool["spec"]["group"]
        sizes, silent = {shard: member["spec"]["size"] for shard, member in members.items()}, []
        for shard in sorted(set(pool["spec"]["shards"]) - members.keys()):
            try:
                if found := (await inventory.refresh(shard)).get(group):
                    sizes[shard] = max(found.size, 0)
            except ShardError as error:
                silent.append(error)
                if last := inventory.group(shard, group):
                    sizes[shard] = max(last.size, 0)
        if unheard := [error for error in silent if error.shard not in inventory.groups]:
            raise _Held("Reconciling", f"The group's present size is unknown. {unheard[0]}")
        return sizes

    async def _machine_pool(self, pool: Json, size: int) -> Json:
        context, (namespace, name) = self._context, key_of(pool)
        present = await context.read(MACHINE_POOLS, context.machine_pools.by("target", (namespace, name)))
        if not any(infrastructure_name(each, POOLS) == name for each in present):
            present = await context.api.list(MACHINE_POOLS, namespace)
        found = [each for each in present if infrastructure_name(each, POOLS) == name]
        if len(found) > 1:
            rivals = ", ".join(sorted(key_of(each)[1] for each in found))
            raise _Held(
                "Invalid", f"Nothing changes while several MachinePools refer to this pool: {rivals}."
            )
        if found:
            return found[0]
        if any(key_of(each)[1] == name for each in present):
            raise _Held("Invalid", f"MachinePool {name} refers to something else, and no other to this pool.")
        await ensure_cluster(context, namespace)
        body = kinds.machine_pool(context.cluster, namespace, name, size, {})
        return await context.api.create(MACHINE_POOLS, body)

    async def _ensure_member(self, pool: Json, shard: str, size: int, member: Json | None) -> Json:
        group = pool["spec"]["group"]
        spec = {"group": group, "shard": shard, "size": size}
        spec |= {name: pool["spec"][name] for name in SETTINGS if pool["spec"].get(name)}
        owners = [reference_to(POOLS, pool) | {"controller": True}]
        if member is None:
            metadata = {
                "namespace": key_of(pool)[0],
                "name": f"{group}--{shard}",
                "labels": {kinds.GROUP_LABEL: group, kinds.SHARD_LABEL: shard},
                "ownerReferences": owners,
            }
            return await self._context.api.create(SHARD_GROUPS, {"metadata": metadata, "spec": spec})
        changes = merge_patch({"spec": member["spec"]}, {"spec": spec})
        if owner_of(member, POOLS).get("uid") != uid_of(pool):
            changes["metadata"] = {"ownerReferences": owners}
        if changes and not is_deleting(member):
            return await self._context.patch(SHARD_GROUPS, member, changes)
        return member

    async def _publish(
        self, pool: Json, machine_pool: Json, members: dict[str, Json], ready: Condition
    ) -> None:
        context, statuses = self._context, [status_of(member) for member in members.values()]
        fields: Json = {
            "ready": ready.holds,
            "observedOwnerGeneration": machine_pool["metadata"].get("generation"),
        }
        if ready.holds:
            fields["initialization"] = {"provisioned": True}
        # Cluster API deletes the Nodes that leave the list, so it shrinks only when every shard has a say.
        heard = [set(status.get("providerIDs", ())) for status in statuses]
        vm_ids = set[str]().union(*heard)
        nodes = {node.provider_id for vm_id in vm_ids for node in context.cached_nodes("", vm_id)} - {""}
        published = pool["spec"].get("providerIDList", [])
        if members.keys() >= set(pool["spec"]["shards"]) and all("lastSyncTime" in s for s in statuses):
            fields["isStatic"] = any(status.get("isStatic") for status in statuses)
        else:
            nodes.update(published)
        fields["replicas"] = max(sum(map(len, heard)), len(nodes))
        if sorted(nodes) != published:
            pool = await context.patch(POOLS, pool, {"spec": {"providerIDList": sorted(nodes)}})
        generation = pool["metadata"].get("generation")
        await context.set_status(POOLS, pool, ready, observedGeneration=generation, **fields)

    async def _delete(self, pool: Json) -> float | None:
        context, group = self._context, pool["spec"]["group"]
        if POOL_FINALIZER not in finalizers_of(pool):
            return None
        if uid_of(oldest([pool, *await context.of_group(POOLS, group)], POOL_FINALIZER)) == uid_of(pool):
            members = await self._members(pool)
            for member in members.values():
                await context.delete(SHARD_GROUPS, member)
            if members:
                raise _Held("Deleting", f"Waiting for the group to be deleted on {', '.join(members)}.")
            # A shard may have had the group before it had an NstanceShardGroup. One that is not
            # configured has neither, or we would be waiting above.
            shards = sorted(set(pool["spec"]["shards"]) & context.shards.keys())
            if failures := [why for shard in shards if (why := await delete_group(context, shard, group))]:
                raise _Held("DeleteFailed", failures[0])
        await context.let_go(POOLS, pool, POOL_FINALIZER)
        return None


def _is_synced(member: Json) -> bool:
    current = status_of(member).get("observedGeneration") == member["metadata"].get("generation")
    return current and holds(member, "Ready") and not is_deleting(member)


def _readiness(machine_pool: Json, replicas: int | None, members: list[Json]) -> Condition:
    if replicas is None:
        state = "is being deleted" if is_deleting(machine_pool) else "sets no replicas"
        return not_ready("Reconciling", f"MachinePool {key_of(machine_pool)[1]} {state}, so nothing changes.")
    if late := next((member for member in members if not _is_synced(member)), None):
        why = condition(late, "Ready").get("message", "")
        return not_ready("Reconciling", f"Waiting for {key_of(late)[1]}. {why}".strip())
    sizes = {member["spec"]["shard"]: member["spec"]["size"] for member in members}
    return Condition("Ready", True, "Reconciled", describe(sizes))
