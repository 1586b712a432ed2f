"""NstanceShardGroup: one group on one shard, compared with the shard on every pass."""

import asyncio
from dataclasses import replace

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.context import RESYNC, RETRY, Context, Known, loop_time, on_intent
from cnpg_nstance.clusterapi.kinds import POOL_FINALIZER, POOLS, SHARD_GROUP_FINALIZER, SHARD_GROUPS
from cnpg_nstance.clusterapi.objects import (
    Condition,
    finalizers_of,
    is_deleting,
    is_imported,
    not_ready,
    oldest,
    owner_of,
    status_changes,
    status_of,
    uid_of,
)
from cnpg_nstance.clusterapi.plan.groups import fixed_settings, needed_upsert, settings_of
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.nstance.errors import ShardError, ShardRefused, ShardUnavailable
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.sighting import PROOF_SECONDS
from cnpg_nstance.nstance.types import Group, GroupSettings, ShardFault
from cnpg_nstance.nstance.vms import GroupVms, Vm
from cnpg_nstance.text.values import format_time

WORKERS_PER_SHARD = 4
CONNECTED = Condition("ShardReachable", True, "Connected")


class ShardGroupController:
    """Each shard has a queue of its own, keyed by group, so that a dead one holds up no other."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._queues = {name: WorkQueue[tuple[str, str]]() for name in (*context.shards, "")}
        self._missing_since: dict[tuple[str, str], float] = {}
        self._swept_at: dict[tuple[str, str], float] = {}
        on_intent(context.shard_groups, lambda known: self._add(known.shard, known.group))
        context.on_node_of(context.shard_groups, self._node_changed)
        context.inventory.on_change(self._shard_changed)

    def heard(self, fault: ShardFault) -> None:
        for known in self._context.shard_groups.by("group", fault.group):
            if known.shard == fault.shard:
                self._context.events.emit(
                    SHARD_GROUPS, known.meta, "ProviderError", fault.error, warning=True
                )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for queue in self._queues.values():
                group.create_task(queue.run(self._reconcile, WORKERS_PER_SHARD))

    def _add(self, shard: str, group: str) -> None:
        self._queues.get(shard, self._queues[""]).add((shard, group))

    def _shard_changed(self, shard: str, keys: set[str] | None) -> None:
        for known in self._context.shard_groups.values():
            if known.shard == shard and (keys is None or known.group in keys):
                self._add(shard, known.group)

    def _node_changed(self, known: Known, node: Node) -> None:
        """A VM that its shard replaced shows only here, or in the next listing."""
        if not node.ready and known.shard in self._context.shards:
            self._context.inventory.wake(known.shard)

    async def _reconcile(self, key: tuple[str, str]) -> float | None:
        context, (shard, group) = self._context, key
        known = [each for each in context.shard_groups.by("group", group) if each.shard == shard]
        rivals = [obj for obj in await context.read(SHARD_GROUPS, known) if _key(obj) == key]
        if not rivals:
            self._missing_since.pop(key, None)
            self._swept_at.pop(key, None)
            return None
        obj = await context.in_charge(SHARD_GROUPS, rivals, SHARD_GROUP_FINALIZER)
        pools = await context.read(POOLS, context.pools.by("group", group))
        pool = oldest(pools, POOL_FINALIZER) if pools else None
        if context.is_paused(obj) or (pool and context.is_paused(pool)):
            return RETRY
        if kinds.is_database_group(group):
            await context.set_status(SHARD_GROUPS, obj, not_ready("Invalid", kinds.RESERVED))
            await context.let_go(SHARD_GROUPS, obj, SHARD_GROUP_FINALIZER)
            return None
        if is_deleting(obj):
            return await self._delete(obj)
        obj = await context.hold(SHARD_GROUPS, obj, SHARD_GROUP_FINALIZER)
        if shard not in context.shards:
            return await self._unreachable(obj, context.unconfigured(shard))
        try:
            return await self._sync(obj, context.shards[shard], is_imported(pool or obj))
        except ShardUnavailable as error:
            return await self._unreachable(obj, str(error))
        except ShardError as error:
            context.tell(SHARD_GROUPS, obj, "ProviderError", str(error), warning=True)
            await self._report(obj, not_ready("ProviderError", str(error)))
            return RESYNC

    async def _sync(self, obj: Json, shard: Shard, imported: bool) -> float:
        context, inventory, spec, key = self._context, self._context.inventory, obj["spec"], _key(obj)
        group = inventory.group(*key)
        observed = status_of(obj).get("observedGeneration")
        edited = observed != obj["metadata"].get("generation")
        if edited or not inventory.answers(shard.name) or self._change(obj, group):
            group = (await inventory.refresh(shard.name)).get(spec["group"])
        if group is None and imported and self._may_be_on_its_way_out(key, bool(observed)):
            await self._report(obj, not_ready("GroupGone", "The imported group was deleted on the shard."))
            return RETRY
        self._missing_since.pop(key, None)
        if change := self._change(obj, group):
            await self._check_template(shard, spec["group"], change, group)
            reply = await shard.upsert_group(spec["group"], change)
            self._swept_at[key] = loop_time()
            # Only a listing tells truly whether a group is static, and which VMs it has.
            group = replace(group, **_settings_in(reply)) if group else replace(reply, is_static=False)
            inventory.update(*key, group)
            context.tell(
                SHARD_GROUPS, obj, "SyncSucceeded", f"Shard {shard.name} accepted size {change.size}."
            )
        valid, ready = Condition("ConfigValid", True, "Valid"), Condition("Ready", True, "SyncSucceeded")
        if fixed := fixed_settings(spec, group):
            why = f"The group is static: only the shard's config can change {' and '.join(fixed)}."
            valid, ready = Condition("ConfigValid", False, "StaticGroup", why), not_ready("Invalid", why)
            context.tell(SHARD_GROUPS, obj, "ConfigValidationFailed", why, warning=True)
        await self._report(obj, ready, valid, observedGeneration=obj["metadata"].get("generation"))
        return RESYNC

    def _change(self, obj: Json, group: Group | None) -> GroupSettings | None:
        # A shard replaces even an on-demand VM with a managed one, which stays until the next upsert.
        stray = group and group.size == 0 < group.actual_size
        due = loop_time() - self._swept_at.get(_key(obj), float("-inf")) >= RESYNC
        return needed_upsert(obj["spec"], group) or (GroupSettings() if stray and due else None)

    def _may_be_on_its_way_out(self, key: tuple[str, str], synced_before: bool) -> bool:
        """Whoever deletes an imported group does so shard by shard. Making it again would fight them."""
        missing_for = loop_time() - self._missing_since.setdefault(key, loop_time())
        return not self._context.inventory.everywhere(key[1]) or (
            synced_before and missing_for < PROOF_SECONDS
        )

    async def _check_template(
        self, shard: Shard, key: str, change: GroupSettings, group: Group | None
    ) -> None:
        """An old shard stores an unknown template before it fails, and then fails for every group."""
        in_use = {each.template for each in self._context.inventory.groups[shard.name].values()}
        if change.template in ("", *in_use) or await shard.generation() == "new":
            return
        if group:
            advice = "Try it in a new group first."
            raise ShardRefused(
                shard.name, f"it is too old to check template {change.template} safely. {advice}"
            )
        await GroupVms(shard).check_template(Vm("", key, change.template, subnet_pool=change.subnet_pool))

    async def _report(self, obj: Json, *conditions: Condition, **fields: object) -> None:
        context = self._context
        group = context.inventory.group(*_key(obj))
        fields |= {
            "replicas": group.actual_size if group else 0,
            "providerIDs": sorted(group.provider_ids) if group else [],
        }
        if group:
            fields |= {"isStatic": group.is_static, "config": settings_of(group)}
        if status_changes(obj, fields, (CONNECTED, *conditions), context.clock()):
            fields["lastSyncTime"] = format_time(context.clock())
            await context.set_status(SHARD_GROUPS, obj, CONNECTED, *conditions, **fields)

    async def _unreachable(self, obj: Json, why: str) -> float:
        """The last known VMs stay: Cluster API deletes the Nodes of those that leave the list."""
        self._context.tell(SHARD_GROUPS, obj, "ShardUnreachable", why, warning=True)
        unreachable = Condition("ShardReachable", False, "ShardUnreachable", why)
        await self._context.set_status(SHARD_GROUPS, obj, unreachable, not_ready("ShardUnreachable", why))
        return RETRY

    async def _delete(self, obj: Json) -> float | None:
        context, (shard, group) = self._context, _key(obj)
        if SHARD_GROUP_FINALIZER not in finalizers_of(obj):
            return None
        pools = await context.of_group(POOLS, group)
        pool = oldest(pools, POOL_FINALIZER) if pools else None
        owner = owner_of(obj, POOLS).get("uid")
        # A pool that still wants the shard makes this object again, and its VMs need not die meanwhile.
        # Nor does a duplicate pool, whose objects go with it, have a say.
        spared = (
            pool
            and not is_deleting(pool)
            and (shard in pool["spec"]["shards"] or owner not in (None, uid_of(pool)))
        )
        if not spared:
            if why := await delete_group(context, shard, group):
                context.tell(SHARD_GROUPS, obj, "DeleteFailed", why, warning=True)
                await context.set_status(SHARD_GROUPS, obj, not_ready("DeleteFailed", why))
                return RETRY
            context.tell(SHARD_GROUPS, obj, "DeleteSucceeded", f"Group {group} is deleted on shard {shard}.")
        await context.let_go(SHARD_GROUPS, obj, SHARD_GROUP_FINALIZER)
        return None


async def delete_group(context: Context, shard: str, group: str) -> str:
    """Why it failed, or nothing."""
    if shard not in context.shards:
        return f"{context.unconfigured(shard)} Add it, or its VMs cannot be deleted."
    try:
        await context.shards[shard].delete_group(group)
    except ShardError as error:
        return str(error)
    context.inventory.wake(shard)
    return ""


def _key(obj: Json) -> tuple[str, str]:
    return obj["spec"]["shard"], obj["spec"]["group"]


def _settings_in(group: Group) -> Json:
    names = ("template", "size", "instance_type", "subnet_pool", "vars", "etag")
    return {name: getattr(group, name) for name in names}
