"""The watch streams: one subscriber each, nothing buffered for anyone else."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from cnpg_nstance.nstance.types import Group
from cnpg_nstance.shardserver.store import Instance

Event = TypeVar("Event")


@dataclass(frozen=True)
class GroupEvent:
    tenant: str
    group: Group
    deleted: bool = False


@dataclass(frozen=True)
class DrainEvent:
    instance: Instance
    reason: str


@dataclass(frozen=True)
class ErrorEvent:
    group: str
    instance_id: str
    error: str
    time: float


class Slot(Generic[Event]):
    """The latest subscriber wins. The one it displaced is not told, and never hears anything again."""

    def __init__(self, *, per_tenant: bool) -> None:
        self._per_tenant = per_tenant
        self._holders: dict[str, asyncio.Queue[Event]] = {}

    def publish(self, tenant: str, event: Event) -> None:
        if holder := self._holders.get(self._key(tenant)):
            holder.put_nowait(event)

    async def subscribe(
        self, tenant: str, snapshot: Callable[[], Iterable[Event]]
    ) -> AsyncGenerator[Event, None]:
        key = self._key(tenant)
        queue = self._holders[key] = asyncio.Queue()
        try:
            for event in list(snapshot()):
                yield event
            while True:
                yield await queue.get()
        finally:
            if self._holders.get(key) is queue:
                del self._holders[key]

    def _key(self, tenant: str) -> str:
        return tenant if self._per_tenant else ""
