"""Removing the managed VM that a shard starts by itself to replace one of our on-demand VMs, and its Node."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress

from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.nodes import Node, provider_keys
from cnpg_nstance.kube.resources import NODES
from cnpg_nstance.nstance.errors import InstanceNotFound, ShardError
from cnpg_nstance.nstance.ids import named_after
from cnpg_nstance.nstance.nodes import node_keys
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.postgres.controller.caches import Caches
from cnpg_nstance.postgres.plan.vms import strays
from cnpg_nstance.postgres.record import Record
from cnpg_nstance.telemetry.logs import about_cluster, about_vm
from cnpg_nstance.text.wording import listed

log = logging.getLogger(__name__)

LOOK_SECONDS = 60
# After a notice or a loss, since the replacement can come before or after it; and while the shard is down.
ALERT_LOOK_SECONDS = 2
ALERT_SECONDS = 20
# How long after its removal a stray's Node may still turn up.
REMEMBER_SECONDS = 600


class Strays:
    """Its regular ListGroups also tells whether each shard answers, and costs no call to the cloud."""

    def __init__(
        self,
        api: KubeApi,
        shards: Mapping[str, Shard],
        caches: Caches,
        zone_of: Callable[[str], str],
        on_replacement: Callable[[list[Record]], None],
    ) -> None:
        """`on_replacement` gets the records of a group in which the shard has replaced a VM."""
        self._api, self._shards, self._caches, self._on_replacement = api, shards, caches, on_replacement
        self._zone_of = zone_of
        self._alerted = {name: asyncio.Event() for name in shards}
        self._alert_until = dict.fromkeys(shards, 0.0)
        self._tried = {name: asyncio.Event() for name in shards}
        # Provider ids: the managed VMs of each shard that answered last, and strays with when we saw them.
        self._managed: dict[str, set[str]] = {}
        self._seen: dict[str, float] = {}
        self._silent_since: dict[str, float] = {}  # by Node UID

    def alert(self, shard: str) -> None:
        if shard in self._shards:
            if _now() >= self._alert_until[shard]:
                self._alerted[shard].set()
            self._alert_until[shard] = _now() + ALERT_SECONDS

    async def each_shard_tried(self) -> None:
        for tried in self._tried.values():
            await tried.wait()

    async def run(self) -> None:
        await asyncio.gather(*map(self._follow, self._shards.values()))

    async def _follow(self, shard: Shard) -> None:
        alerted = self._alerted[shard.name]
        while True:
            alerted.clear()
            try:
                await self._remove_vms(shard)
                await self._remove_nodes()
            except (ShardError, KubeError) as error:
                log.debug("cannot look for stray VMs: %s", error)
            self._tried[shard.name].set()
            due = _now() + LOOK_SECONDS
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(alerted.wait(), ALERT_LOOK_SECONDS)
                if _now() >= due or _now() < self._alert_until[shard.name] or not shard.reachable:
                    break
                nodes = self._caches.nodes.by("stray", True)
                if any(not node.ready and node.meta.uid not in self._silent_since for node in nodes):
                    due = 0  # one has just gone silent

    async def _remove_vms(self, shard: Shard) -> None:
        self._managed.pop(shard.name, None)
        managed: set[str] = set()
        for group in await shard.list_groups():
            records = self._caches.records.by("group", (shard.name, group.key))
            if group.size == 0 and any(
                record.genuine and record.spec.mode == "instances" for record in records
            ):
                self._seen |= dict.fromkeys(group.provider_ids, _now())
            if strays.has_strays(group, records):
                # No shard lists a managed VM's instance id, so the cloud's has to do.
                what = f"{listed(group.provider_ids)}, that shard {shard.name} started in {group.key}"
                with about_cluster(records[0].meta.namespace, records[0].cluster):
                    log.info("removing the replacement, %s", what)
                self._on_replacement(records)
                await shard.upsert_group(group.key, GroupSettings())
                self.alert(shard.name)  # its Node goes once the group no longer lists it
            managed.update(group.provider_ids)
        self._managed[shard.name] = managed

    async def _remove_nodes(self) -> None:
        """Nothing else would: no record names them, and they would stay, NotReady."""
        now, nodes = _now(), self._caches.nodes.by("stray", True)
        self._seen = {each: at for each, at in self._seen.items() if now - at < REMEMBER_SECONDS}
        self._silent_since = {
            n.meta.uid: self._silent_since.get(n.meta.uid, now) for n in nodes if not n.ready
        }
        for node in nodes:
            claimed = any(self._caches.records.count("vm", each) for each in node_keys(node))
            if not claimed and await self._is_dead(node, now):
                with about_vm(named_after(node.meta.name) or node.provider_id):
                    log.info("deleting Node %s, whose VM no record names", node.meta.name)
                await self._api.delete(NODES, "", node.meta.name, uid=node.meta.uid)

    async def _is_dead(self, node: Node, now: float) -> bool:
        ids = provider_keys(node)
        if any(ids & managed for managed in self._managed.values()):
            return False
        # For a Node that we know nothing of, every shard that could have its VM has to have answered.
        shards = [name for name in self._shards if self._zone_of(name) == node.zone] or list(self._shards)
        all_answered = all(name in self._managed for name in shards)
        silent = now - self._silent_since.get(node.meta.uid, now) if all_answered else 0
        if ids:
            return strays.is_dead(node, was_stray=not ids.isdisjoint(self._seen), silent_seconds=silent)
        # On Proxmox only its name tells whose it is, and no group lists those.
        name, was_ready = named_after(node.meta.name), node.unready_since > node.meta.created
        dead = strays.is_dead(node, was_stray=was_ready and bool(self._seen), silent_seconds=silent)
        return bool(name) and dead and await self._is_unknown(name, shards)

    async def _is_unknown(self, instance_id: str, shards: list[str]) -> bool:
        asking = (self._shards[name].instance_status(instance_id) for name in shards)
        answers = await asyncio.gather(*asking, return_exceptions=True)
        return all(isinstance(answer, InstanceNotFound) for answer in answers)


def _now() -> float:
    return asyncio.get_running_loop().time()
