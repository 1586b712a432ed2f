"""What each shard last said of its groups. A silent shard keeps its last answer, and holds up no other."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.clusterapi.kinds import is_database_group
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.nstance.errors import ShardError
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.types import Group, GroupChange

log = logging.getLogger(__name__)

PERIOD = 30.0
# No event tells of a VM that has come or gone, so a group on its way to its size is polled.
UNSETTLED_BACKOFF = Backoff(0.25, 5)


class Inventory:
    def __init__(self, shards: Mapping[str, Shard]) -> None:
        # Only the shards that have ever answered.
        self.groups: dict[str, dict[str, Group]] = {}
        # Why a shard's latest listing failed.
        self.errors: dict[str, ShardError] = {}
        self._shards = shards
        self._queue = WorkQueue[str]()
        self._polls: dict[str, int] = {}  # since the shard's last change
        self._listeners: list[Callable[[str, set[str] | None], object]] = []
        # Orders answers by when they were asked for, so that a slow one cannot undo a later one.
        self._asked = 0
        self._stored = dict.fromkeys(shards, 0)

    def on_change(self, listener: Callable[[str, set[str] | None], object]) -> None:
        """Called with a shard and the keys that changed, or None when it starts or stops answering."""
        self._listeners.append(listener)

    def answers(self, shard: str) -> bool:
        return shard in self.groups and shard not in self.errors

    def group(self, shard: str, key: str) -> Group | None:
        return self.groups.get(shard, {}).get(key)

    def everywhere(self, key: str) -> dict[str, Group]:
        return {shard: groups[key] for shard, groups in sorted(self.groups.items()) if key in groups}

    def wake(self, shard: str) -> None:
        self._queue.add(shard)

    def heard(self, change: GroupChange) -> None:
        """Events are replayed and can be late, so they only prompt a listing."""
        known = self.group(change.shard, change.group.key)
        if not is_database_group(change.group.key) and known != (None if change.deleted else change.group):
            self.wake(change.shard)

    def update(self, shard: str, key: str, group: Group | None) -> None:
        """Take in the result of our own upsert or delete."""
        groups = {name: each for name, each in self.groups.get(shard, {}).items() if name != key}
        self._asked += 1
        self._store(shard, self._asked, groups | ({key: group} if group else {}))
        self.wake(shard)

    async def refresh(self, shard: str) -> dict[str, Group]:
        """Raises ShardError."""
        self._asked += 1
        turn = self._asked
        try:
            listed = await self._shards[shard].list_groups()
        except ShardError as error:
            news = shard not in self.errors
            self.errors[shard] = error
            if news:
                log.warning("Cannot list groups. %s", error)
                self._tell(shard, None)
                self.wake(shard)
            raise
        self._store(shard, turn, {group.key: group for group in listed if not is_database_group(group.key)})
        return self.groups[shard]

    async def refresh_all(self) -> bool:
        """Whether every shard answered."""
        return all(await asyncio.gather(*map(self._try, self._shards)))

    async def run(self) -> None:
        for shard in self._shards:
            self.wake(shard)
        await self._queue.run(self._poll, len(self._shards))

    async def _try(self, shard: str) -> bool:
        try:
            await self.refresh(shard)
        except ShardError:
            return False
        return True

    async def _poll(self, shard: str) -> float:
        settled = await self._try(shard) and all(
            group.size == group.actual_size == len(group.provider_ids)
            for group in self.groups[shard].values()
        )
        polls = self._polls.get(shard, 0)
        self._polls[shard] = polls + 1
        return PERIOD if settled else UNSETTLED_BACKOFF.delay(polls)

    def _store(self, shard: str, turn: int, groups: dict[str, Group]) -> None:
        if turn < self._stored[shard]:
            return
        answered, old = self.answers(shard), self.groups.get(shard, {})
        self._stored[shard], self.groups[shard] = turn, groups
        self.errors.pop(shard, None)
        if not answered:
            self._tell(shard, None)
        elif changed := {key for key in {*old, *groups} if old.get(key) != groups.get(key)}:
            self._tell(shard, changed)

    def _tell(self, shard: str, keys: set[str] | None) -> None:
        self._polls.pop(shard, None)
        for listener in self._listeners:
            listener(shard, keys)
