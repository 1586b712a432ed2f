"""A work queue: each key is handled by one worker at a time, however often it is added."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.kube.errors import Conflict, KubeError

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)

BACKOFF = Backoff(0.05, 10)


class WorkQueue(Generic[K]):
    def __init__(self) -> None:
        self._urgent: set[K] = set()
        # The two lines, as ordered sets.
        self._first: dict[K, None] = {}
        self._waiting: dict[K, None] = {}
        self._active: set[K] = set()
        self._again: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}
        self._added = asyncio.Event()

    def __len__(self) -> int:
        return len(self._first) + len(self._waiting)

    def add(self, key: K, *, urgent: bool = False) -> None:
        """`urgent` also marks the key, as `set_urgent` does."""
        if urgent:
            self._urgent.add(key)
        if key in self._active:
            self._again.add(key)
            return
        if key in self._urgent:
            self._waiting.pop(key, None)
            self._first[key] = None
        elif key not in self._first:
            self._waiting[key] = None
        self._added.set()

    def add_first(self, key: K) -> None:
        """Urgent, and ahead of the other urgent keys."""
        self.add(key, urgent=True)
        if key in self._first:
            self._first = {key: None, **self._first}

    def add_after(self, key: K, seconds: float) -> None:
        """Unless it is due sooner. Handling the key ends the wait."""
        loop, timer = asyncio.get_running_loop(), self._timers.get(key)
        if timer is None or timer.when() > loop.time() + seconds:
            if timer:
                timer.cancel()
            self._timers[key] = loop.call_later(seconds, self.add, key)

    def set_urgent(self, key: K, urgent: bool) -> None:
        """While a key is marked it goes before all others, whether an event, a timer or a retry adds it."""
        if urgent:
            self._urgent.add(key)
        else:
            self._urgent.discard(key)

    async def run(self, handle: Callable[[K], Awaitable[float | None]], workers: int) -> None:
        """`handle` returns the seconds until it wants the key again, or None. Errors back off."""
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(workers):
                    group.create_task(self._work(handle))
        finally:
            for timer in self._timers.values():
                timer.cancel()
            self._timers.clear()

    async def _work(self, handle: Callable[[K], Awaitable[float | None]]) -> None:
        while True:
            while not self:
                self._added.clear()
                await self._added.wait()
            line = self._first or self._waiting
            key = next(iter(line))
            del line[key]
            if timer := self._timers.pop(key, None):
                timer.cancel()
            self._active.add(key)
            try:
                delay = await self._attempt(handle, key)
            finally:
                self._active.discard(key)
            if key in self._again:
                self._again.remove(key)
                self.add(key)
            elif delay is not None:
                self.add_after(key, delay)
            await asyncio.sleep(0)  # a handler that never waited must not starve the watches

    async def _attempt(self, handle: Callable[[K], Awaitable[float | None]], key: K) -> float | None:
        try:
            delay = await handle(key)
        except Conflict as error:
            log.debug("%s changed under us: %s", key, error)
        except KubeError as error:
            log.warning("will try %s again: %s", key, error)
        except Exception:
            log.exception("will try %s again after an unexpected error", key)
        else:
            self._failures.pop(key, None)
            return delay
        retries = self._failures.get(key, 0)
        self._failures[key] = retries + 1
        return BACKOFF.delay(retries)
