"""Keeping the Settled condition on each Cluster. It has its own queue, so that no plan waits for it."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Cluster, Settled
from cnpg_nstance.config.templates import misspelling
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Conflict, NotFound, Refused
from cnpg_nstance.kube.meta import condition
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import CLUSTERS, Json
from cnpg_nstance.postgres.controller.caches import Caches, Key
from cnpg_nstance.postgres.plan.model.reasons import Wait
from cnpg_nstance.postgres.standing import settled
from cnpg_nstance.postgres.standing.listing import Listing
from cnpg_nstance.telemetry.logs import about_cluster
from cnpg_nstance.text.values import format_time

log = logging.getLogger(__name__)

WORKERS = 2
# Plans come in bursts, and the condition is judged once for each burst.
BURST_SECONDS = 0.2
REFUSED_SECONDS = 60
# The CRD's own limit is far higher. A message can quote a shard's error, which has none.
LONGEST_MESSAGE = 4000


@dataclass(frozen=True)
class _Planned:
    """Of a Cluster's latest plan."""

    uid: str
    generation: int
    waits: Sequence[Wait]
    is_carried_out: bool


class Conditions:
    def __init__(self, api: KubeApi, caches: Caches, clock: Callable[[], float]) -> None:
        self._api, self._caches, self._clock = api, caches, clock
        self._queue: WorkQueue[Key] = WorkQueue()
        self._planned: dict[Key, _Planned] = {}
        # Since when the Cluster has shown something else than it should, and whether that was True.
        self._due: dict[Key, tuple[float, bool]] = {}
        self._problem = ""
        self._misspelt: Mapping[str, str] = {}
        self._has_warned = False

    async def run(self) -> None:
        await self._queue.run(self._keep, WORKERS)

    def note_plan(self, key: Key, cluster: Cluster | None, waits: Sequence[Wait], *, done: bool) -> None:
        """The records speak of a generation only once a plan for it is `done`."""
        if cluster:
            self._planned[key] = _Planned(cluster.meta.uid, cluster.generation, waits, done)
            self._queue.add_after(key, BURST_SECONDS)
        else:
            self._planned.pop(key, None)
            self._due.pop(key, None)

    def note_doubts(self, problem: str, misspelt: Mapping[str, str]) -> None:
        """Why the plugin can call no shard, and the config's misspelt templates. `wait` heeds both."""
        if (problem, misspelt) != (self._problem, self._misspelt):
            self._problem, self._misspelt = problem, misspelt
            for key in self._planned:
                self._queue.add(key)

    async def _keep(self, key: Key) -> float | None:
        caches, planned = self._caches, self._planned.get(key)
        cluster, now = caches.clusters.get(*key), asyncio.get_running_loop().time()
        if not (cluster and planned) or (planned.uid, planned.generation) != _revision(cluster):
            self._due.pop(key, None)
            return None  # its next plan brings it back
        listing = Listing(*key, cluster, caches.records.by("cluster", key), caches.pods.by("cluster", key))
        wanted = _short(settled.judge(listing, planned.waits, self._doubts(listing)))
        holds = wanted is not None and wanted.holds
        if wanted == cluster.settled or cluster.meta.deleting or (holds and not planned.is_carried_out):
            self._due.pop(key, None)
            return None
        if key not in self._due or self._due[key][1] != holds:
            self._due[key] = now, holds
        if (left := self._due[key][0] + settled.delay(listing, wanted) - now) > 0.001:
            return left
        try:
            with about_cluster(*key):
                await self._write(cluster, wanted)
        except (Refused, NotFound) as error:
            log.log(logging.DEBUG if self._has_warned else logging.WARNING, "no condition is kept: %s", error)
            self._has_warned = True
            return REFUSED_SECONDS
        self._due.pop(key, None)
        return None

    def _doubts(self, listing: Listing) -> list[Wait]:
        templates = {record.spec.settings.template for record in listing.records}
        found = [misspelling(name, meant) for name, meant in self._misspelt.items() if meant in templates]
        found += [f"No VM is managed: {self._problem}"] if self._problem else []
        return [Wait(settled.MISCONFIGURED, message) for message in found]

    async def _write(self, cluster: Cluster, wanted: Settled | None) -> None:
        """A merge patch replaces the whole list, so it names the version that the verdict was about."""
        place = (CLUSTERS, cluster.meta.namespace, cluster.meta.name)
        if (found := await self._api.get(*place)) is None:
            return
        if found["metadata"]["resourceVersion"] != cluster.meta.version:
            self._caches.clusters.observe(found)
            raise Conflict("the Cluster has changed")
        listed = found.get("status", {}).get("conditions") or ()
        others = [each for each in listed if each["type"] != names.SETTLED_CONDITION]
        ours = [self._as_json(wanted, condition(found, names.SETTLED_CONDITION))] if wanted else []
        changes = {"status": {"conditions": [*others, *ours]}}
        written = await self._api.patch(*place, changes, subresource="status", version=cluster.meta.version)
        self._caches.clusters.observe(written)

    def _as_json(self, wanted: Settled, old: Json) -> Json:
        since = old.get("lastTransitionTime") if old.get("status") == str(wanted.holds) else None
        return {
            "type": names.SETTLED_CONDITION,
            "status": str(wanted.holds),
            "reason": wanted.reason,
            "message": wanted.message,
            "observedGeneration": wanted.generation,
            "lastTransitionTime": since or format_time(self._clock()),
        }


def _revision(cluster: Cluster) -> tuple[str, int]:
    return cluster.meta.uid, cluster.generation


def _short(wanted: Settled | None) -> Settled | None:
    return wanted and Settled(
        wanted.holds, wanted.reason, wanted.message[:LONGEST_MESSAGE], wanted.generation
    )
