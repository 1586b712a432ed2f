"""Letting CloudNativePG fail over from a primary that is out of reach, whatever its cloud says.

When a host dies, its cloud goes on calling the VM running, or gives an error. That cannot be told from a
partition in which clients still reach the primary. So this is only for a Cluster whose commits wait for a
replica, once no replica listens: the primary can then acknowledge nothing, alive or not.
"""

from collections.abc import Iterator

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.postgres.plan.model.actions import Effect, EmptyLease, Stop, StopPod, Why
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe import liveness, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# A live migration can freeze a VM for seconds. This also outlasts our own Lease, unless that is renewed, so a
# plugin that acts has shown that the API server takes renewals.
LATE_SECONDS = 15
# A Node that has been Ready for this long has reached the API server, so its primary knows its settings.
STEADY_SECONDS = 60
# If the VM returns, its PostgreSQL is killed after this long. It has no commit to finish.
GRACE_SECONDS = 5


def hasten(view: View, machine: Machine) -> Iterator[Effect]:
    """The pod is not forced off its Node, so its volumes stay where they are until the VM is back or gone."""
    primary, contact = view.primary, machine.contact
    if not (contact.suspected_at and machine.ready and primary and primary.home is machine):
        return
    # Many suspects more likely have one cause, and it may be on our side.
    if view.snapshot.suspects >= liveness.MANY or not _would_fail_over(view, primary):
        return
    if contact.late_since - contact.probed_since < STEADY_SECONDS:
        return
    pod, due = primary.pod, contact.late_since + LATE_SECONDS
    if pod and not pod.meta.deleting and view.clock.reached(due) and _no_replica_listens(view, primary, due):
        state = f"{primary.name}, which has been out of reach for {LATE_SECONDS} s and can commit nothing"
        emptied = Why("LeaseEmptied", f"Emptied the primary Lease of {state}")
        yield EmptyLease(view.cluster, primary.name, why=emptied)
        yield StopPod(
            pod, Stop.DELETE, GRACE_SECONDS, why=Why("CutOff", f"Deleting pod {state}", warning=True)
        )


def _would_fail_over(view: View, primary: Instance) -> bool:
    """To a replica that has every commit, and enough others to take writes with."""
    cluster = view.cluster
    if cluster.stanza is not Stanza.ENABLED or cluster.reconciliation_disabled or cluster.hibernating:
        return False
    # During the delay it would not create the pod again either, even for a VM that is back.
    if cluster.failover_delay or cluster.fences.instances:
        return False
    replicas = _replicas(view, primary)
    staying = [each for each in replicas if each.complete]
    enough = len(staying) > cluster.synchronous_replicas and all(each.ready for each in replicas)
    return cluster.replicates_every_commit and enough


def _no_replica_listens(view: View, primary: Instance, since: float) -> bool:
    """By the answer of every one. CloudNativePG promotes the most advanced, so none may be missing."""
    if not wal.have_answered(view, within=wal.FRESH_SECONDS, since=since):
        return False
    view.clock.look_again(wal.HURRIED_SECONDS)
    answers = (wal.answer(view, each) for each in _replicas(view, primary))
    return all(said and said.lsn and not said.receiving for said in answers)


def _replicas(view: View, primary: Instance) -> list[Instance]:
    """One that is being cloned or removed can acknowledge commits too, for as long as its pod runs."""
    return [each for each in view.instances if each is not primary and (each.complete or each.running)]
