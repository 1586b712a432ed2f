"""A database's clients, and what they have seen."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Clients:
    """Each connects again as soon as it can."""

    held: float = 0
    """Commits a second over a connection that stays open, as a pool's does."""
    fresh: float = 0
    """Commits a second, each over a new connection."""
    idle: bool = False
    """A connection to the primary that stays open and writes nothing."""
    readers: bool = False
    """A connection to each replica that stays open."""

    def stay_on(self, *, primary: bool) -> bool:
        return bool(self.held or self.idle) if primary else self.readers


@dataclass(frozen=True)
class Tally:
    acknowledged: int = 0
    lost: int = 0
    """Acknowledged, and not on the primary's volume; or, once that is gone, on the best one left."""
    diverged: tuple[str, ...] = ()
    """Replicas that hold commits which the primary does not. They never stream again."""
    held_gap: float = 0
    """The longest time without a commit, in seconds."""
    fresh_gap: float = 0


@dataclass
class Gap:
    longest: float = 0
    _current: float = 0

    def add(self, seconds: float, *, stalled: bool) -> None:
        self._current = self._current + seconds if stalled else 0
        self.longest = max(self.longest, self._current)
