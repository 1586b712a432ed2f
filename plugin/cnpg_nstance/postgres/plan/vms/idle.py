"""Spare VMs are created before their instances, which only CloudNativePG can add. It may never do so."""

from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe.view import View

# How long spares wait for CloudNativePG. That covers a restart of the operator, or of a plugin.
IDLE_SECONDS = 300
# In the phases that begin so, CloudNativePG adds no instance.
_STALLED = (
    "Cluster cannot proceed to reconciliation",
    "Cluster has incomplete or invalid image catalog",
    "Cluster is unrecoverable",
    "Invalid cluster definition",
    "Unable to create required cluster objects",
)


def spares_worth_having(view: View, size: int, wanted: int) -> tuple[int, list[Wait]]:
    """How many of the `wanted` spares to have, and why if that is fewer. `size` includes a surge's."""
    cluster, clock = view.cluster, view.clock
    if not wanted or size > cluster.instances or cluster.surge or view.wanted.problem:
        return wanted, []
    if cluster.phase.startswith(_STALLED):
        # The Cluster does not say since when, so the spares keep the time. No more are created meanwhile.
        waiting = [spare for spare in view.free if not clock.waited(spare, Timer.IDLE, IDLE_SECONDS)]
        if len(waiting) >= wanted:
            return wanted, []
        cause = f'its phase is "{cluster.phase}". {cluster.phase_reason}'.rstrip()
        return len(waiting), [_wait(cause)]
    if cluster.phase or view.instances or not clock.reached(cluster.meta.created + IDLE_SECONDS):
        return wanted, []
    if cluster.reconciliation_disabled:
        return 0, [_wait("it has the annotation cnpg.io/reconciliationLoop: disabled")]
    return 0, [_wait("it has no phase. Check that the operator runs, and that WATCH_NAMESPACE covers it")]


def _wait(cause: str) -> Wait:
    return Wait(
        Reason.NOT_RECONCILED,
        f"No spare VM is kept while CloudNativePG adds no instance to the Cluster: {cause}",
    )
