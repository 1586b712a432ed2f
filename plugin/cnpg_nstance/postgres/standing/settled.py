"""What the Settled condition should say of a Cluster, and how soon."""

from collections.abc import Sequence

from cnpg_nstance.cnpg.cluster import Settled
from cnpg_nstance.postgres.plan.model.reasons import NEED_A_PERSON, UNDER_WAY, WARNINGS, Reason, Wait
from cnpg_nstance.postgres.standing.listing import Listing
from cnpg_nstance.postgres.standing.shortfalls import IN_PROGRESS, shortfalls

# All must stay well for this long, since two steps of a change can have a quiet moment between them.
STEADY_SECONDS = 1
# A reason that passes sooner is not written: each write makes CloudNativePG and every instance reconcile.
NEW_REASON_SECONDS = 2
# A write of ours makes CloudNativePG's next one conflict, and its pass start again. So while a primary is
# being replaced, ours waits up to this long.
NEW_PRIMARY_SECONDS = 10
# The reason where the fault is the plugin's own, and not the Cluster's.
MISCONFIGURED = "PluginMisconfigured"
# The health checks fail on these, and `wait` gives up on a row that has one. The plugin tries again after
# GaveUp, but only hourly.
HOPELESS = NEED_A_PERSON | {Reason.GAVE_UP, MISCONFIGURED}
# These say only that something else has to happen first.
_VAGUE = (Reason.NOT_ITS_TURN, Reason.CLUSTER_UNHEALTHY, IN_PROGRESS)


def judge(listing: Listing, waits: Sequence[Wait], doubts: Sequence[Wait]) -> Settled | None:
    """None if the Cluster does not use the plugin.

    `waits` are the plan's for the Cluster as a whole, and `doubts` the plugin's about itself.
    """
    if not (listing.cluster and listing.enabled):
        return None
    found = [Wait(each.reason, each.message) for each in shortfalls(listing)]
    if not (found or doubts):
        return Settled(True, "Settled", "The Cluster's VMs are as wanted", listing.cluster.generation)
    shown = min((*doubts, *waits, *found), key=lambda wait: (wait not in doubts, _rank(wait.reason)))
    return Settled(False, shown.reason, shown.message, listing.cluster.generation)


def _rank(reason: str) -> tuple[bool, ...]:
    """What needs a person, then trouble, then a move that goes on, then a hold."""
    return reason not in NEED_A_PERSON, reason not in WARNINGS, reason not in UNDER_WAY, reason in _VAGUE


def delay(listing: Listing, wanted: Settled | None) -> float:
    """How long the verdict has to stand before it is written."""
    assert listing.cluster is not None
    shown = listing.cluster.settled
    if wanted is None:
        return 0
    if wanted.holds:
        return STEADY_SECONDS
    if shown is None or shown.generation != wanted.generation:
        return 0  # someone has just applied an edit, and may be waiting for the answer
    if _awaits_a_primary(listing):
        return NEW_PRIMARY_SECONDS
    return 0 if shown.holds else NEW_REASON_SECONDS


def _awaits_a_primary(listing: Listing) -> bool:
    cluster = listing.cluster
    if not (cluster and cluster.current_primary) or cluster.hibernating or cluster.instances == 1:
        return False
    pod, home = listing.pod_of(cluster.current_primary), listing.home_of(cluster.current_primary)
    is_leaving = home is not None and (not home.ready or home.status.reason == Reason.SWITCHOVER)
    return cluster.switching or is_leaving or not (pod and pod.ready and pod.takes_writes)
