"""Pods that wait: letting them go to their Node, and removing those that can only be in the way."""

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.postgres.plan import assign, fit
from cnpg_nstance.postgres.plan.actions import DeleteClaim, DeleteJob, LiftGate, Stop, StopPod, Why
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason
from cnpg_nstance.postgres.plan.snapshot import Machine

# For the scheduler to see what we saw of the Node, where one failed attempt would cost the volumes.
SCHEDULER_LAG_SECONDS = 1


def plan_pending(draft: Draft, cluster: Cluster) -> None:
    blocking = _primary_is_shut_out(draft, cluster)
    for instance in draft.instances:
        if blocking and _abandon_join(draft, instance):
            continue
        for pod in instance.pending:
            if pod.pinned_to and not _admit(draft, cluster, instance, pod) and not pod.of_job:
                cause = _why_remove(draft, cluster, instance, pod, blocking)
                if cause:
                    why = Why("Unblocking", f"Deleting waiting pod {pod.meta.name}: {cause}")
                    draft.do(StopPod(pod, Stop.DELETE, why=why))


def _admit(draft: Draft, cluster: Cluster, instance: Instance, pod: Pod) -> bool:
    """Whether the pod has a Node to go to."""
    machine = instance.current
    if machine is None or machine.name in draft.cordons or pod.pinned_to != cluster.meta.uid:
        return False
    if obstacle := fit.obstacle(instance, machine, pod):
        if machine.ready:
            draft.wait(instance, obstacle.reason, obstacle.message)
            draft.look_again(10)
        return False
    if pod.gated and _is_open(machine, cluster, instance):
        risky = cluster.discards_unschedulable
        if not risky or _has_settled(draft, machine):
            draft.do(LiftGate(pod, risky))
    return True


def _is_open(machine: Machine, cluster: Cluster, instance: Instance) -> bool:
    node = machine.node
    return (
        node is not None
        and not node.cordoned
        and node.labels.get(names.NODE_CLUSTER_LABEL) == cluster.meta.uid
        and fit.is_labelled(machine, instance)
    )


def _has_settled(draft: Draft, machine: Machine) -> bool:
    draft.wait(machine, Reason.JOINING, "Giving the scheduler a moment to see the Node")
    return draft.has_waited(machine, Reason.JOINING, SCHEDULER_LAG_SECONDS) and machine.record.ready


def _why_remove(draft: Draft, cluster: Cluster, instance: Instance, pod: Pod, blocking: bool) -> str:
    """A selector cannot be taken back, but CloudNativePG makes a deleted pod again."""
    if instance.departing:
        return "its claims are gone"
    if pod.pinned_to != cluster.meta.uid:
        return "it is pinned to an earlier Cluster of this name"
    if draft.stanza is not Stanza.ENABLED:
        return "it is pinned, but the Cluster no longer uses the plugin"
    if instance.hosts and instance.elsewhere and not assign.candidates(draft, instance):
        return f"its volume is local to Node {instance.elsewhere}, which is not ours"
    if blocking and not draft.is_primary(instance):
        return "CloudNativePG makes no pod for the primary while another is Pending"
    return ""


def _primary_is_shut_out(draft: Draft, cluster: Cluster) -> bool:
    """The primary has no pod, no replica can take over, and its pod would be made first."""
    primary = next((instance for instance in draft.instances if draft.is_primary(instance)), None)
    if primary is None or cluster.switching or cluster.hibernating or cluster.upgrading:
        return False
    if cluster.reconciliation_disabled or primary.pods or primary.unfinished_jobs or primary.stranded_on:
        return False
    returns_first = any(claim.of_primary and claim.initialised for claim in primary.claims)
    return returns_first and not any(instance.ready for instance in draft.instances)


def _abandon_join(draft: Draft, instance: Instance) -> bool:
    """A join cannot finish without a primary, and until it does the primary gets no pod."""
    joins = [job for job in instance.unfinished_jobs if job.role == "join"]
    if not joins or draft.is_primary(instance) or any(claim.initialised for claim in instance.claims):
        return False
    why = Why(
        "Unblocking", f"Abandoning the join of {instance.name}: it keeps the primary from returning", True
    )
    # The Job goes last: it is what brings us back here after a crash.
    draft.do(*map(DeleteClaim, instance.claims), *(DeleteJob(job, why=why) for job in joins))
    return True
