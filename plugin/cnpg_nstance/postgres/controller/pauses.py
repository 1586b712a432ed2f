"""Learning from PgBouncer's metrics that a pause has taken effect. The Pooler's status does not tell."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from cnpg_nstance.cnpg.poolers import METRICS_PORT, POOLER_LABEL, Pooler, read_load
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.resources import PODS
from cnpg_nstance.postgres.controller.caches import Key
from cnpg_nstance.postgres.controller.surveys import Fetch, fetch
from cnpg_nstance.postgres.plan.moves.poolers import LEAD_SECONDS

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


async def fetch_metrics(address: str) -> bytes:
    return await fetch("http", address, METRICS_PORT, "/metrics")


class Pauses:
    def __init__(self, api: KubeApi, scrape: Fetch, took_effect: Callable[[Key], None]) -> None:
        self._api, self._scrape, self._took_effect = api, scrape, took_effect
        self._paused: asyncio.Queue[Pooler] = asyncio.Queue()
        self._in_effect: set[str] = set()  # by the Pooler's UID

    def watch(self, pooler: Pooler) -> None:
        """One that we have just paused."""
        self._in_effect.discard(pooler.meta.uid)
        self._paused.put_nowait(pooler)

    def in_effect(self, poolers: Iterable[Pooler]) -> frozenset[str]:
        return frozenset(each.meta.name for each in poolers if each.meta.uid in self._in_effect)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._follow(await self._paused.get()))

    async def _follow(self, pooler: Pooler) -> None:
        """If the metrics cannot be had, the plan gives PgBouncer its whole time."""
        try:
            async with asyncio.timeout(LEAD_SECONDS):
                await self._until_clients_queue(pooler)
        except Exception as error:  # the parser raises whatever it runs into
            log.debug("cannot tell whether Pooler %s has paused: %r", pooler.meta.name, error)
            return
        self._in_effect.add(pooler.meta.uid)
        self._took_effect((pooler.meta.namespace, pooler.cluster))
        await asyncio.sleep(LEAD_SECONDS)
        self._in_effect.discard(pooler.meta.uid)

    async def _until_clients_queue(self, pooler: Pooler) -> None:
        """In every PgBouncer. One with no client waiting may only be idle, and not yet paused."""
        pods = await self._api.list(PODS, pooler.meta.namespace, labels=f"{POOLER_LABEL}={pooler.meta.name}")
        addresses = [address for pod in pods if (address := pod.get("status", {}).get("podIP"))]
        if not addresses:
            raise OSError("it has no pod")
        for address in addresses:
            while not read_load(await self._scrape(address)).only_queues:
                await asyncio.sleep(POLL_SECONDS)
