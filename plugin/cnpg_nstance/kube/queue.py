"""A work queue: each key is handled by one worker at a time, however often it is added."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cnpg_nstance.kube.errors import Conflict, KubeError

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)

FIRST_RETRY_SECONDS = 0.05
MAX_RETRY_SECONDS = 10


class WorkQueue(Generic[K]):
    def __init__(self) -> None:
        # Dictionaries as ordered sets.
        self._urgent: dict[K, None] = {}
        self._waiting: dict[K, None] = {}
        self._active: set[K] = set()
        self._again: dict[K, bool] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}
        self._added = asyncio.Event()

    def __len__(self) -> int:
        return len(self._urgent) + len(self._waiting)

    def add(self, key: K, *, urgent: bool = False) -> None:
        """Urgent keys go before all others."""
        if key in self._active:
            self._again[key] = urgent or self._again.get(key, False)
            return
        if urgent:
            self._waiting.pop(key, None)
            self._urgent[key] = None
        elif key not in self._urgent:
            self._waiting[key] = None
        self._added.set()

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
            line = self._urgent or self._waiting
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
                self.add(key, urgent=self._again.pop(key))
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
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
        failures = self._failures[key] = min(self._failures.get(key, 0) + 1, 20)
        return min(FIRST_RETRY_SECONDS * 2.0 ** (failures - 1), MAX_RETRY_SECONDS)
