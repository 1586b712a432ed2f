"""Runs every controller of the Cluster API mode, for as long as we hold the stock operator's Lease."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.clusterapi.bootstrap import ClusterController
from cnpg_nstance.clusterapi.context import RETRY, Context
from cnpg_nstance.clusterapi.drain import DrainCoordinator
from cnpg_nstance.clusterapi.machines import MachineController
from cnpg_nstance.clusterapi.pods import PodController
from cnpg_nstance.clusterapi.pools import PoolController
from cnpg_nstance.clusterapi.shardgroups import ShardGroupController
from cnpg_nstance.clusterapi.sync import SyncManager
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError, NotFound
from cnpg_nstance.kube.resources import Resource
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.streams import Streams

log = logging.getLogger(__name__)

CRD_BACKOFF = Backoff(0.5, RETRY)


class Manager:
    """Runs once. The caller runs `streams`, after building this."""

    def __init__(
        self,
        api: KubeApi,
        config: Config,
        shards: Mapping[str, Shard],
        streams: Streams,
        *,
        clock: Callable[[], float] = time.time,
        cordon_databases: bool = False,
    ) -> None:
        """`cordon_databases` is for when the database plugin is another process, which hears no notice."""
        context = self._context = Context(api, config, shards, clock)
        sync, machines, groups = (
            SyncManager(context),
            MachineController(context),
            ShardGroupController(context),
        )
        self._drains = DrainCoordinator(context, cordon_databases=cordon_databases)
        self._controllers = (
            context.events,
            context.inventory,
            ClusterController(context),
            PoolController(context, sync),
            PodController(context),
            sync,
            groups,
            machines,
        )
        streams.on_notice(self._drains.heard)
        streams.on_notice(machines.heard)
        streams.on_group(context.inventory.heard)
        streams.on_fault(groups.heard)
        streams.on_state(lambda shard, rpc, connected: context.inventory.wake(shard))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            # At once: we have the streams, so nobody else hears a notice, and draining needs no CRD.
            group.create_task(self._drains.run())
            await self._wait_for_kinds()
            for cache in self._context.caches:
                group.create_task(cache.run())
            for cache in self._context.caches:
                await cache.synced.wait()
            log.info("The Cluster API mode is running")
            for controller in self._controllers:
                group.create_task(controller.run())

    async def _wait_for_kinds(self) -> None:
        caches, reported, retries = self._context.caches, "", 0
        while problem := " ".join(filter(None, [await self._problem(cache.resource) for cache in caches])):
            if problem != reported:
                log.error("The Cluster API mode is waiting. %s", reported := problem)
            await asyncio.sleep(CRD_BACKOFF.delay(retries))
            retries += 1

    async def _problem(self, kind: Resource) -> str:
        try:
            await self._context.api.list(kind, fields="metadata.name=none")
        except NotFound:
            return f"Install the CRD of {kind.kind} ({kind.api_version})."
        except KubeError as error:
            return f"Cannot list {kind.plural}: {error}."
        return ""
