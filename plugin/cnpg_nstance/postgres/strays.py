"""Removing the managed VM that a shard starts by itself to replace one of our on-demand VMs."""

import asyncio
import logging
from contextlib import suppress

from cnpg_nstance import names
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.nodes import DEDICATED, provider_keys, read_node
from cnpg_nstance.kube.resources import NODES
from cnpg_nstance.nstance.errors import ShardError
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.postgres.caches import Caches

log = logging.getLogger(__name__)

SWEEP_SECONDS = 60
# After a notice or a loss, since the replacement can come before or after it; and while the shard is down.
ALERT_SWEEP_SECONDS = 2
ALERT_SECONDS = 20


class StraySweeper:
    """Its regular ListGroups also tells whether the shard answers, and costs no call to the cloud."""

    def __init__(self, api: KubeApi, shard: Shard, caches: Caches) -> None:
        self._api = api
        self._shard = shard
        self._caches = caches
        self._alerted = asyncio.Event()
        self._alert_until = 0.0
        self.tried = asyncio.Event()

    def alert(self) -> None:
        now = asyncio.get_running_loop().time()
        if now >= self._alert_until:
            self._alerted.set()
        self._alert_until = now + ALERT_SECONDS

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._alerted.clear()
            try:
                await self._sweep()
            except (ShardError, KubeError) as error:
                log.debug("no sweep for stray VMs: %s", error)
            self.tried.set()
            due = loop.time() + SWEEP_SECONDS
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._alerted.wait(), ALERT_SWEEP_SECONDS)
                now = loop.time()
                if now >= due or now < self._alert_until or not self._shard.reachable:
                    break

    async def _sweep(self) -> None:
        for group in await self._shard.list_groups():
            records = self._caches.records.by("group", (self._shard.name, group.key))
            # Only while a VM of ours is in it: an upsert could bring back a group that we are dropping.
            ours = any(r.genuine and r.spec.mode == "instances" and not r.spec.gone for r in records)
            if ours and group.actual_size and not group.size:
                log.info("removing the replacement that shard %s started in %s", self._shard.name, group.key)
                await self._delete_nodes(set(group.provider_ids))
                await self._shard.upsert_group(group.key, GroupSettings())

    async def _delete_nodes(self, provider_ids: set[str]) -> None:
        """Before the VM goes: afterwards nothing says whose Node this was, and it would stay, NotReady."""
        async for page in self._api.pages(NODES):
            for node in map(read_node, page):
                # A provider id is unique only within its cloud, so the Node must also look like a stray's.
                if (
                    (matches := provider_keys(node) & provider_ids)
                    and node.has_taint(DEDICATED)
                    and names.NODE_RECORD_ANNOTATION not in node.annotations
                    and not any(self._caches.records.count("provider", each) for each in matches)
                ):
                    await self._api.delete(NODES, "", node.meta.name, uid=node.meta.uid)
