"""Storing each Cluster's history. It has its own queue, so that no plan waits for it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from cnpg_nstance import names
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError, NotFound, Refused
from cnpg_nstance.kube.meta import Meta, key_of, read_meta
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import POSTGRES_HISTORIES, Json
from cnpg_nstance.postgres.controller.caches import Key
from cnpg_nstance.postgres.history import stored
from cnpg_nstance.postgres.history.log import Log
from cnpg_nstance.postgres.plan.model.scene import Scene
from cnpg_nstance.postgres.plan.scene import CAUSES
from cnpg_nstance.telemetry import metrics
from cnpg_nstance.telemetry.logs import about_cluster

log = logging.getLogger(__name__)

WORKERS = 2
RETRY_SECONDS = 2
REFUSED_SECONDS = 60


@dataclass
class _Kept:
    cluster: Meta
    log: Log


class Historian:
    def __init__(self, api: KubeApi, plan_again: Callable[[Key], None]) -> None:
        self._api, self._plan_again = api, plan_again
        self._queue: WorkQueue[Key] = WorkQueue()
        self._kept: dict[Key, _Kept] = {}
        # An earlier leader's entries that have not ended. None until they are read.
        self._inherited: dict[Key, Json] | None = None
        self._missed: set[Key] = set()
        self._has_warned = False
        for cause in CAUSES.values():
            metrics.WITHOUT_PRIMARY.labels(cause)  # or Prometheus misses the first of each

    async def run(self) -> None:
        self._inherited = {key_of(obj): obj for obj in await self._unfinished()}
        for key in sorted(self._missed):
            self._plan_again(key)
        await self._queue.run(self._store, WORKERS)

    def note(self, key: Key, cluster: Meta | None, scene: Scene | None) -> None:
        if cluster is None or cluster.deleting:
            self._kept.pop(key, None)
        elif self._inherited is None:
            self._missed.add(key)
        elif scene:
            if key not in self._kept or self._kept[key].cluster.uid != cluster.uid:
                self._kept[key] = _Kept(cluster, _resumed(self._inherited.pop(key, None), cluster))
            self._note(key, self._kept[key].log, scene)

    def _note(self, key: Key, own: Log, scene: Scene) -> None:
        before = _state(own)
        try:
            outage = own.note(scene)
        except Exception as error:  # such as from an entry that someone has edited. It must stop no plan
            log.warning("dropping the history's unfinished entries: %r", error)
            own.open, outage = {}, None
        if outage:
            metrics.WITHOUT_PRIMARY.labels(outage[0]).observe(outage[1])
        if _state(own) != before:
            del own.ended[: -stored.MOST_ENTRIES]
            self._queue.add(key)

    async def _unfinished(self) -> list[Json]:
        while True:
            try:
                return await self._api.list(POSTGRES_HISTORIES, labels=names.UNFINISHED_LABEL)
            except (Refused, NotFound) as error:
                self._warn(error)
                return []
            except KubeError as error:
                log.warning("cannot read the history yet: %s", error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _store(self, key: Key) -> float | None:
        try:
            with about_cluster(*key):
                found = await self._api.get(POSTGRES_HISTORIES, *key)
                if kept := self._kept.get(key):
                    await self._write(found, kept)
        except (Refused, NotFound) as error:
            self._warn(error)
            return REFUSED_SECONDS
        return None

    async def _write(self, found: Json | None, kept: _Kept) -> None:
        own, ended = kept.log, list(kept.log.ended)
        entries = stored.merged(stored.entries_of(found, kept.cluster.uid), (*ended, *own.open.values()))
        body = stored.manifest(kept.cluster, entries, own.progress)
        if found:
            body["metadata"]["resourceVersion"] = read_meta(found).version
        await (self._api.replace if found else self._api.create)(POSTGRES_HISTORIES, body)
        own.ended = [entry for entry in own.ended if entry not in ended]

    def _warn(self, error: KubeError) -> None:
        log.log(logging.DEBUG if self._has_warned else logging.WARNING, "no history is stored: %s", error)
        self._has_warned = True


def _resumed(obj: Json | None, cluster: Meta) -> Log:
    entries = stored.entries_of(obj, cluster.uid)
    return Log(entries, stored.progress_of(obj)) if obj and entries else Log()


def _state(own: Log) -> object:
    """All that is stored. The progress is, only while an entry has not ended."""
    return dict(own.open), len(own.ended), own.open and own.progress
