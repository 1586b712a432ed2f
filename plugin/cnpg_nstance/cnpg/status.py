"""What an instance manager says of its PostgreSQL, at /pg/status. The Cluster's status has none of it."""

from collections.abc import Mapping

from msgspec import Struct

STATUS_PORT = 8000
STATUS_PATH = "/pg/status"


class Answer(Struct, frozen=True, gc=False):
    pod: str  # the UID of the pod that was asked
    error: str = ""  # why there is no answer


class Survey(Struct, frozen=True, gc=False):
    """One round of questions to a Cluster's instances."""

    at: float  # when it began
    answers: Mapping[str, Answer] = {}  # by instance
