"""In what ways a Cluster's VMs are not as wanted."""

from collections.abc import Iterator

from msgspec import Struct

from cnpg_nstance.cnpg.cluster import HEALTHY, Cluster
from cnpg_nstance.postgres.plan.model.reasons import REMARKS, Reason
from cnpg_nstance.postgres.record import Phase
from cnpg_nstance.postgres.standing.listing import Listing
from cnpg_nstance.postgres.standing.rows import SERVING, Row, rows_of
from cnpg_nstance.text.wording import listed

# The reason where nothing waits, and a move or a release is simply not finished.
IN_PROGRESS = "InProgress"


class Shortfall(Struct, frozen=True):
    reason: str
    message: str
    line: str  # the same for `wait`, with the instance, its VM and its phase


def shortfalls(listing: Listing) -> Iterator[Shortfall]:
    cluster = listing.cluster
    assert cluster is not None
    yield from (Shortfall(reason, text, text) for reason, text in _of_the_cluster(listing, cluster))
    yield from (_of_row(row) for row in rows_of(listing, {}) if holds_up(listing, row))


def holds_up(listing: Listing, row: Row) -> bool:
    """A VM that is kept for its data, and the record of a failure, wait for a person and hold nothing up."""
    failed = {record.meta.name for record in listing.records if record.spec.gone and record.spec.failure}
    is_kept = row.phase in (Phase.RETAINED, Phase.FOREIGN) or (
        row.phase == Phase.FAILED and row.machine in failed
    )
    return not is_kept and bool(row.instance or row.machine or row.reason) and not _is_as_wanted(row)


def _of_the_cluster(listing: Listing, cluster: Cluster) -> Iterator[tuple[str, str]]:
    if cluster.hibernating or cluster.hibernation_waits:
        if not cluster.hibernated:
            yield Reason.HIBERNATING, "The Cluster has not hibernated yet"
        return
    pods, unhealthy = listing.instance_pods, Reason.CLUSTER_UNHEALTHY
    ready = sum(pod.ready for pod in pods)
    if not ready == len(pods) == cluster.instances:
        counts = f"{cluster.instances} instances, has {len(pods)}, and {ready} are Ready"
        yield unhealthy, f"The Cluster asks for {counts}"
    elif cluster.phase != HEALTHY or cluster.switching:
        yield unhealthy, f"The Cluster is not healthy: {cluster.phase or 'it has no phase yet'}"
    if cluster.surge:
        yield IN_PROGRESS, "A surge has not ended"
    if cluster.evacuating:
        yield IN_PROGRESS, f"The evacuation of {listed(cluster.evacuating)} has not ended"


def _is_as_wanted(row: Row) -> bool:
    return (row.phase, row.pod, row.outdated) == (Phase.READY, SERVING, "") and row.reason in ("", *REMARKS)


def _of_row(row: Row) -> Shortfall:
    subject = " on ".join(filter(None, (row.instance, row.machine))) or row.cluster
    parts = (
        row.phase,
        row.outdated and f"outdated: {row.outdated}",
        row.reason and f"{row.reason}: {row.message}",
    )
    line = f"{subject}: {'; '.join(filter(None, parts))}"
    if row.reason in ("", *REMARKS):
        return Shortfall(IN_PROGRESS, line, line)
    return Shortfall(row.reason, row.message, line)
