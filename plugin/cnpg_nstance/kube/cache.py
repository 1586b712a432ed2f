"""An in-memory copy of one kind, kept current by list and watch."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Expired, KubeError, NotFound, Refused, Unavailable
from cnpg_nstance.kube.meta import key_of
from cnpg_nstance.kube.resources import Json, Resource

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, str]

# A watch should miss nothing. Listing again now and then bounds the harm if one does.
RELIST_SECONDS = 1200
# How often an optional cache tries again after a refusal.
REFUSED_SECONDS = 60
BACKOFF = Backoff(0.1, 5)


class Cache(Generic[T]):
    """Keeps `view(object)` for each object, so that only the fields in use take memory.

    A view of None leaves the object out. `get`, `by` and `values` may be called from other threads.
    An `optional` one that Kubernetes refuses to fill, or has no kind for, counts as synced, and is empty.
    If it is `rare` too, most Kubernetes clusters lack the kind, so that is not worth a warning.
    """

    def __init__(
        self,
        api: KubeApi,
        resource: Resource,
        view: Callable[[Json], T | None],
        *,
        namespace: str = "",
        labels: str = "",
        indexes: Mapping[str, Callable[[T], Iterable[Hashable]]] | None = None,
        optional: bool = False,
        rare: bool = False,
    ) -> None:
        self.resource = resource
        self.view = view
        self.synced = asyncio.Event()
        self.refusal: KubeError | None = None  # why an optional one is empty
        self.optional = optional
        self._rare = rare
        self._api = api
        self._namespace, self._labels = namespace, labels
        self._entries: dict[Key, tuple[int, T]] = {}
        self._indexers = dict(indexes or {})
        self._indexes: dict[str, dict[Hashable, dict[Key, T]]] = {name: {} for name in self._indexers}
        self._listeners: list[Callable[[T | None, T | None], None]] = []
        self._version = 0
        self._heard_at = time.monotonic()

    @property
    def age(self) -> float:
        """Seconds since the server last showed that this copy is current. A quiet watch ends every 30."""
        return time.monotonic() - self._heard_at

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def get(self, namespace: str, name: str) -> T | None:
        entry = self._entries.get((namespace, name))
        return entry[1] if entry else None

    def by(self, index: str, value: Hashable) -> list[T]:
        return list(self._indexes[index].get(value, {}).values())

    def count(self, index: str, value: Hashable) -> int:
        return len(self._indexes[index].get(value, ()))

    def indexed(self, index: str) -> list[Any]:
        """The values that some object has in this index."""
        return list(self._indexes[index])

    def values(self) -> list[T]:
        return [view for _, view in list(self._entries.values())]

    def on_change(self, listener: Callable[[T | None, T | None], None]) -> None:
        """Call `listener(old, new)` whenever a view appears, changes or goes."""
        self._listeners.append(listener)

    def observe(self, obj: Json) -> None:
        """Take in the answer to a write or a fresh read, so that we never act twice on the older copy."""
        key = key_of(obj)
        # An unknown object that the watch has already passed was deleted since.
        if key in self._entries or _version(obj) > self._version:
            self._store(obj)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        relist_at, retries = 0.0, 0
        while True:
            started = loop.time()
            try:
                if not self.synced.is_set() or started >= relist_at:
                    await self._list()
                    relist_at = started + RELIST_SECONDS
                await self._watch()
            except Expired as error:
                log.info("listing %s again: %s", self.resource.plural, error)
                relist_at = 0
            except KubeError as error:
                if self.optional and isinstance(error, Refused | NotFound):
                    await self._do_without(error)
                    relist_at = 0
                    continue
                log.warning("cannot watch %s: %s", self.resource.plural, error)
                # The server may come back with a restored etcd. A watch would then stay silent about it.
                if isinstance(error, Unavailable):
                    relist_at = 0
            # Whatever ended the watch, one that ends at once must not spin.
            if loop.time() - started > 20:
                retries = 0
            await asyncio.sleep(BACKOFF.delay(retries))
            retries += 1

    async def _do_without(self, refusal: KubeError) -> None:
        expected = self.synced.is_set() or self._rare
        log.log(logging.DEBUG if expected else logging.WARNING, "doing without: %s", refusal)
        self.refusal = refusal
        for key, (version, _) in list(self._entries.items()):
            self._put(key, version, None)
        self.synced.set()
        await asyncio.sleep(REFUSED_SECONDS)

    async def _list(self) -> None:
        """The list overrules all that we knew before it began, since a restore of etcd takes versions back.

        What `observe` stores meanwhile may be newer than the list, so there the versions still decide.
        """
        before = dict(self._entries)

        def forget_version(key: Key) -> None:
            if (entry := before.get(key)) and entry is self._entries.get(key):
                self._entries[key] = (0, entry[1])

        listed: set[Key] = set()
        version = 0
        pages = self._api.pages(self.resource, self._namespace, labels=self._labels)
        async for page in pages:
            version = int(page.metadata["resourceVersion"])
            for obj in page:
                listed.add(key := key_of(obj))
                forget_version(key)
                self._store(obj)
        for key in self._entries.keys() - listed:
            forget_version(key)
            self._put(key, version, None)
        self._version, self.refusal, self._heard_at = version, None, time.monotonic()
        self.synced.set()

    async def _watch(self) -> None:
        watch = self._api.watch(self.resource, self._namespace, str(self._version), labels=self._labels)
        async with aclosing(watch) as events:
            async for kind, obj in events:
                if _version(obj) < self._version:
                    raise Expired("the watch went back to an earlier version")
                if kind == "DELETED":
                    self._put(key_of(obj), _version(obj), None)
                elif kind != "BOOKMARK":
                    self._store(obj)
                self._version, self._heard_at = _version(obj), time.monotonic()
        self._heard_at = time.monotonic()

    def _store(self, obj: Json) -> None:
        key, version = key_of(obj), _version(obj)
        if (entry := self._entries.get(key)) is None or entry[0] < version:
            try:
                view = self.view(obj)
            except Exception:
                # It keeps its last view. Giving up would stop the work on every other object too.
                log.exception("cannot read %s %s", self.resource.kind, "/".join(filter(None, key)))
            else:
                self._put(key, version, view)

    def _put(self, key: Key, version: int, new: T | None) -> None:
        held, old = self._entries.get(key, (0, None))
        if held > version:
            return
        if new is None:
            self._entries.pop(key, None)
        else:
            self._entries[key] = (version, old if old is not None and new == old else new)
        if new == old:
            return
        for name, indexer in self._indexers.items():
            index = self._indexes[name]
            stale = set(indexer(old)) if old is not None else set()
            if new is not None:
                for value in indexer(new):
                    index.setdefault(value, {})[key] = new
                    stale.discard(value)
            for value in stale:
                del index[value][key]
                if not index[value]:
                    del index[value]
        for listener in self._listeners:
            listener(old, new)


def _version(obj: Json) -> int:
    return int(obj["metadata"]["resourceVersion"])
