"""How long to wait before trying again."""

from dataclasses import dataclass

# Reaches every cap in use, and keeps the power from overflowing after days of failures.
_MOST_DOUBLINGS = 32


@dataclass(frozen=True)
class Backoff:
    """A delay in seconds that doubles with each failure. The caller counts them, in memory or in a record."""

    first: float
    longest: float

    def delay(self, retries: int) -> float:
        """`retries` is how many have failed already: 0 gives the first delay."""
        return min(self.first * 2.0 ** min(retries, _MOST_DOUBLINGS), self.longest)
