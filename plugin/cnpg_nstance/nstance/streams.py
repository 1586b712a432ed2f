"""The one subscriber to each shard's streams. A second would silence the first, so controllers share it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.nstance import replies
from cnpg_nstance.nstance.errors import ShardError, ShardUnavailable
from cnpg_nstance.nstance.shard import Shard, StreamRpc
from cnpg_nstance.nstance.types import GroupChange, Notice, ShardFault

log = logging.getLogger(__name__)

# An old subscription stays this long beside its successor, so that no event falls between them.
OVERLAP = 1.0
# Nothing marks the end of a subscription's replay. It is over within this time.
REPLAY_SECONDS = 2.0
# Short, because the shard's own backoff decides which of these attempts leave the process.
UNAVAILABLE_BACKOFF = Backoff(0.25, 1)

_READERS: dict[StreamRpc, Callable[[str, Any], object]] = {
    "WatchInstances": replies.notice_of,
    "WatchGroups": replies.change_of,
    "WatchErrors": replies.fault_of,
}


class Streams:
    """Callbacks must not block, and must expect repeats: each subscription replays groups and notices.

    A stream that was displaced, or whose peer vanished, stays open and silent, and shards allow pings only
    minutes apart. So we subscribe again every `resubscribe_every` seconds.
    """

    def __init__(self, shards: Mapping[str, Shard], tenant: str, *, resubscribe_every: float = 30) -> None:
        self._shards = shards
        self._tenant = tenant
        self._period = resubscribe_every
        self._callbacks: dict[StreamRpc, list[Callable[[Any], object]]] = {}
        self._state_callbacks: list[Callable[[str, str, bool], object]] = []
        self._connected: dict[tuple[str, StreamRpc], bool] = {}

    def on_notice(self, callback: Callable[[Notice], object]) -> None:
        self._callbacks.setdefault("WatchInstances", []).append(callback)

    def on_group(self, callback: Callable[[GroupChange], object]) -> None:
        self._callbacks.setdefault("WatchGroups", []).append(callback)

    def on_fault(self, callback: Callable[[ShardFault], object]) -> None:
        """Faults name no tenant, and an old shard sends every tenant's: go by the group."""
        self._callbacks.setdefault("WatchErrors", []).append(callback)

    def on_state(self, callback: Callable[[str, str, bool], object]) -> None:
        """Called with (shard, the stream's RPC name, connected) when that is first known, or changes."""
        self._state_callbacks.append(callback)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for shard in self._shards.values():
                group.create_task(self._follow(shard))
            await asyncio.Event().wait()

    async def _follow(self, shard: Shard) -> None:
        # A shard that answers but refuses has no backoff of its own to spare it.
        refused_backoff = Backoff(UNAVAILABLE_BACKOFF.first, self._period)
        retries: Counter[Backoff] = Counter()
        open_now: list[asyncio.Task[None]] = []
        try:
            while True:
                if not self._callbacks:
                    await asyncio.sleep(self._period)
                    continue
                try:
                    # A subscription gets no reply. This does, and drops a connection that has died.
                    await shard.config_status()
                    previous = list(open_now)
                    fresh = [asyncio.create_task(self._listen(shard, rpc)) for rpc in self._callbacks]
                    open_now += fresh
                    self._set_state(shard, True)
                    await _outlast(fresh, min(OVERLAP, self._period))
                    await _cancel(previous)
                    open_now = fresh
                    retries.clear()
                    await _outlast(fresh, max(self._period - OVERLAP, 0))
                except ShardError as error:
                    await _cancel(open_now)
                    open_now = []
                    if self._set_state(shard, False):
                        log.warning("No events for now. %s", error)
                    backoff = UNAVAILABLE_BACKOFF if isinstance(error, ShardUnavailable) else refused_backoff
                    await asyncio.sleep(backoff.delay(retries[backoff]))
                    retries[backoff] += 1
        finally:
            await _cancel(open_now)
            self._set_state(shard, False)

    async def _listen(self, shard: Shard, rpc: StreamRpc) -> None:
        now = asyncio.get_running_loop().time
        began = now()
        async with aclosing(shard.watch(rpc)) as events:
            async for event in events:
                # Old shards send every tenant's events to their one subscriber.
                about = event.group if rpc == "WatchGroups" else event
                if getattr(about, "tenant", "") in ("", self._tenant):
                    news = _READERS[rpc](shard.name, event)
                    if isinstance(news, Notice) and news.reason == "unhealthy":
                        news = replace(news, replayed=now() - began < REPLAY_SECONDS)
                    _tell(self._callbacks[rpc], news)
        raise ShardUnavailable(shard.name, f"it ended {rpc}")

    def _set_state(self, shard: Shard, connected: bool) -> bool:
        changed = [rpc for rpc in self._callbacks if self._connected.get((shard.name, rpc)) != connected]
        for rpc in changed:
            self._connected[shard.name, rpc] = connected
            _tell(self._state_callbacks, shard.name, rpc, connected)
        return bool(changed)


def _tell(callbacks: Collection[Callable[..., object]], *news: object) -> None:
    for callback in callbacks:
        try:
            callback(*news)
        except Exception:
            # One controller's bug must not cost the other a deletion notice.
            log.exception("A listener to shard events failed")


async def _outlast(listeners: Collection[asyncio.Task[None]], seconds: float) -> None:
    """Wait, but raise as soon as a listener does."""
    ended, _ = await asyncio.wait(listeners, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for listener in ended:
        listener.result()


async def _cancel(tasks: Collection[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
