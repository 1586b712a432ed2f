"""What an instance that has no record shows: the note that the plan has left on its pod."""

from enum import StrEnum

from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.record import Phase


class RowPhase(StrEnum):
    """The phases that a row of `status` can have beside a record's own."""

    PENDING = "Pending"
    PREPARED = "Prepared"
    NO_POD = "NoPod"
    ELSEWHERE = "Elsewhere"
    HIBERNATED = "Hibernated"


def wait_of(pod: Pod) -> tuple[str, str, str]:
    """The phase, reason and message of an instance that has no record to show them."""
    reason, _, message = pod.wait_note.partition(": ")
    if reason in (Reason.LOCAL_VOLUME, Reason.ONLY_COPY):
        return Phase.BLOCKED, reason, message
    return RowPhase.ELSEWHERE if pod.node else RowPhase.PENDING, reason, message
