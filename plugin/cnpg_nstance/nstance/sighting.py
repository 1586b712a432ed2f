"""What the shard last said of one VM, and when that amounts to proof that it is gone."""

from enum import Enum, auto

from msgspec import Struct, structs

# One not-found proves nothing: an old shard says it of live VMs just after a failover.
PROOF_COUNT = 3
PROOF_SECONDS = 10
# Not-founds further apart than this belong to separate scares, and do not add up.
PROOF_GAP_SECONDS = 90
# An outgoing leader lets its creates finish for as long as its pod's grace period, and a shard that has
# one queued says not-found meanwhile.
LATE_CREATE_SECONDS = 340
# The detail of an OFF sighting when the cloud has no such VM.
MISSING = "missing"
# The detail of an ABSENT one when the cloud says so, and the shard still has the instance.
DELETED = "deleted"
# The detail of an OFF one when the VM is powered off, and no longer on its way there.
STOPPED = "stopped"
STOPPING = "stopping"


class Seen(Enum):
    UNASKED = auto()
    ALIVE = auto()
    OFF = auto()  # the cloud says that it is not running, or has no such VM; the shard still has it
    STARTING = auto()  # the shard has the id but no VM: its create is running, or was cut short
    ABSENT = auto()  # the shard's own not-found, or a deleted status
    UNCLEAR = auto()  # the shard answered with an error, which proves nothing
    UNREACHABLE = auto()
    REFUSED = auto()  # our create failed, and left no VM
    FAILED = auto()  # our create failed in the cloud, and may have left a VM that the shard does not know
    DESTROYED = auto()  # our delete succeeded


class Sighting(Struct, frozen=True, gc=False):
    seen: Seen = Seen.UNASKED
    detail: str = ""
    # In groups mode, every VM of the group: it holds two while the shard replaces one.
    provider_ids: tuple[str, ...] = ()
    at: float = 0
    since: float = 0
    count: int = 0

    @property
    def proves_gone(self) -> bool:
        if self.seen is Seen.ABSENT:
            return self.is_steady
        return self.seen in (Seen.REFUSED, Seen.FAILED, Seen.DESTROYED)

    @property
    def is_steady(self) -> bool:
        return self.count >= PROOF_COUNT and self.at - self.since >= PROOF_SECONDS

    @property
    def may_yet_start(self) -> bool:
        """For a VM that was never seen, and that another process may have asked for."""
        return self.seen is Seen.ABSENT and self.at - self.since < LATE_CREATE_SECONDS

    def is_recent(self, now: float) -> bool:
        return now - self.at <= PROOF_GAP_SECONDS

    def then(self, latest: "Sighting", now: float) -> "Sighting":
        """Add the latest answer. Any different answer starts the count again."""
        lapsed = self.seen in (Seen.ABSENT, Seen.OFF) and not self.is_recent(now)
        same = latest.seen is self.seen and not lapsed
        return structs.replace(
            latest, at=now, since=self.since if same else now, count=self.count + 1 if same else 1
        )
