"""What an instance manager says of its PostgreSQL, at /pg/status. The Cluster's status has none of it."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

STATUS_PORT = 8000
STATUS_PATH = "/pg/status"

# No WAL segment is smaller, so every one begins at a multiple of this.
_SEGMENT_BYTES = 1 << 20
# Where a checkpoint record ends that is the first of its segment. Its size depends on PostgreSQL's version.
_CHECKPOINT_ENDS = range(0x98, 0xC0)


class Answer(Struct, frozen=True, gc=False):
    pod: str  # the UID of the pod that was asked
    lsn: int = 0  # how far a primary has written, or a replica has received; 0 if PostgreSQL does not run
    is_primary: bool = False
    receiving: bool = False  # a replica's WAL receiver is connected
    error: str = ""  # why the instance manager gave no answer
    was_ready: bool = False  # its pod, when it was asked
    advancing: bool = False  # a replica that had to be asked again has received more since the last time
    pending_restart: bool = False  # it has read settings that take a restart
    restarts_itself: bool = False  # as a primary does when one of those is a lower hot-standby setting

    @property
    def ends_with_a_shutdown(self) -> bool:
        """A primary that shuts down cleanly begins a new segment, and writes one last checkpoint there."""
        return self.lsn % _SEGMENT_BYTES in _CHECKPOINT_ENDS


class Survey(Struct, frozen=True, gc=False):
    """One round of questions about a Cluster. The primary answers first, and the replicas after it."""

    at: float = 0  # when it ended
    began: float = 0
    primary: str = ""
    answers: Mapping[str, Answer] = {}  # by instance
    # By the UID of a pod: why Kubernetes would refuse to create it again. Empty if it would not.
    refusals: Mapping[str, str] = {}


class _Named(Struct):
    name: str = ""


class _Pod(Struct):
    metadata: _Named = msgspec.field(default_factory=_Named)


class _Status(Struct, rename="camel"):
    is_primary: bool
    is_wal_receiver_active: bool = False
    current_lsn: str = "0/0"
    received_lsn: str = "0/0"
    replay_lsn: str = "0/0"
    pending_restart: bool = False
    pending_restart_for_decrease: bool = False
    pod: _Pod | None = None


def read_answer(body: bytes, instance: str, pod: str) -> Answer:
    """Raises ValueError if this is not the status of that instance, as when its address has been reused."""
    status = msgspec.json.decode(body, type=_Status)
    if status.pod and status.pod.metadata.name not in ("", instance):
        raise ValueError("another pod has answered")
    lsn = _read_lsn(status.current_lsn if status.is_primary else status.received_lsn)
    if not (status.is_primary or status.is_wal_receiver_active):
        # WAL from the archive, or from before a restart, does not count as received.
        lsn = max(lsn, _read_lsn(status.replay_lsn))
    return Answer(
        pod,
        lsn,
        status.is_primary,
        status.is_wal_receiver_active,
        pending_restart=status.pending_restart,
        restarts_itself=status.pending_restart_for_decrease,
    )


def _read_lsn(text: str) -> int:
    high, _, low = text.partition("/")
    return int(high, 16) << 32 | int(low, 16)
