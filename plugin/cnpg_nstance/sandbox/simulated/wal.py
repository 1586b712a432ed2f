"""What a volume holds: a position on a timeline. Positions count commits, and no row exists."""

from dataclasses import dataclass, field

COMMIT_BYTES = 256
_SEGMENT_BYTES = 16 << 20
# A segment's header, and one checkpoint record.
_CHECKPOINT_BYTES = 0xA0


@dataclass(eq=False)
class Timeline:
    """The commits of one primary, from its promotion on."""

    number: int = 0
    parent: "Timeline | None" = None
    start: float = 0
    acknowledged: float = 0
    """The position up to which clients were told that their commits are safe."""


@dataclass(eq=False)
class Copy:
    """One instance's data directory. A new one is empty."""

    timeline: Timeline = field(default_factory=Timeline)
    position: float = 0
    of_a_primary: bool = False
    padding: int = _SEGMENT_BYTES
    """The bytes of its WAL that are no commit's."""

    @property
    def lsn(self) -> int:
        return self.padding + int(self.position) * COMMIT_BYTES

    def shut_down(self) -> None:
        """A primary begins a new segment, and writes a last checkpoint there."""
        self.padding += -self.lsn % _SEGMENT_BYTES + _CHECKPOINT_BYTES

    def promote(self, number: int) -> Timeline:
        self.timeline = Timeline(number, self.timeline, self.position, self.position)
        self.of_a_primary = True
        return self.timeline

    def follow(self, primary: "Copy") -> None:
        """Drops what the primary does not have, as pg_rewind does, and takes its timeline."""
        self.position = self.shared_with(primary)
        self.timeline, self.of_a_primary = primary.timeline, False

    def shared_with(self, other: "Copy") -> float:
        """The position up to which the two hold the same commits."""
        ours, theirs = self._ends(), other._ends()
        return max((min(end, theirs[each]) for each, end in ours.items() if each in theirs), default=0)

    def diverges_from(self, primary: "Copy") -> bool:
        return int(self.shared_with(primary)) < int(self.position)

    def _ends(self) -> dict[Timeline, float]:
        """Where its history leaves each timeline that it went through."""
        ends, end = {}, self.position
        timeline: Timeline | None = self.timeline
        while timeline:
            ends[timeline] = end
            end, timeline = min(end, timeline.start), timeline.parent
        return ends
