"""What holds a move back."""

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import HEALTHY, Cluster
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason, Wait


def volume_block(draft: Draft, instance: Instance, *, deadline: bool) -> Wait | None:
    """A node-local volume cannot follow its instance, so moving means rebuilding from another."""
    if not instance.hosts:
        return None
    # While another is being rebuilt, a planned move merely waits for it.
    if not draft.others(instance) and (deadline or (draft.cluster and draft.cluster.instances == 1)):
        return Wait(
            Reason.ONLY_COPY,
            f"{instance.name} cannot move: its node-local volume is the only copy of the data. "
            "Add an instance",
        )
    if not deadline and not draft.wanted.rebuild_replicas:
        return Wait(
            Reason.LOCAL_VOLUME,
            f"{instance.name} cannot take its node-local volume along. The parameter rebuildReplicas: "
            '"true" allows rebuilding it from the primary',
        )
    return None


def lacks_approval(draft: Draft, cluster: Cluster, instance: Instance) -> Wait | None:
    """A move that stops writes needs a person's word."""
    if (instance.current and instance.current.spec.replace) or (instance.pod and instance.pod.replace_asked):
        return None
    others = len(draft.others(instance))
    if cluster.supervised and draft.is_primary(instance):
        cause = "it is the primary, and primaryUpdateStrategy is supervised"
    elif instance.elsewhere and not others:
        cause = "it is the only instance, so moving restarts the database"
    elif 0 < others <= cluster.synchronous_replicas:
        cause = "writes would stop without it, as the synchronous quorum needs every instance"
    else:
        return None
    command = f"cnpg-nstance replace {instance.name} -n {cluster.meta.namespace}"
    return Wait(Reason.NEEDS_APPROVAL, f"{instance.name} moves only after `{command}`: {cause}")


def standstill(draft: Draft, cluster: Cluster) -> Wait | None:
    """Holds even an instance that cannot be scheduled where it is."""
    if draft.snapshot.being_removed:
        return Wait(Reason.BEING_DELETED, "The namespace or the PostgresMachine CRD is being deleted")
    if cluster.paused:
        return Wait(Reason.PAUSED, f"The Cluster has the annotation {names.PAUSE_ANNOTATION}")
    if cluster.reconciliation_disabled:
        return Wait(Reason.RECONCILIATION_DISABLED, "The Cluster has cnpg.io/reconciliationLoop: disabled")
    return None


def bad_moment(draft: Draft, cluster: Cluster) -> Wait | None:
    if cluster.hibernating:
        return Wait(Reason.HIBERNATING, "The Cluster is hibernating")
    if cluster.fenced:
        return Wait(Reason.FENCED, "The Cluster has fenced instances")
    if cluster.upgrading:
        return Wait(Reason.MAJOR_UPGRADE, "A major upgrade is under way")
    if jobs := [job.meta.name for instance in draft.instances for job in instance.unfinished_jobs]:
        return Wait(Reason.JOB_RUNNING, f"Job {jobs[0]} is not finished")
    if draft.snapshot.backups:
        return Wait(Reason.BACKUP_RUNNING, f"Backup {min(draft.snapshot.backups)} is not finished")
    # The phase can be stale, so the pods must agree.
    whole = len(draft.instances) == cluster.instances
    sound = all(instance.ready and not instance.departing for instance in draft.instances)
    if cluster.phase != HEALTHY or cluster.switching or not whole or not sound:
        return Wait(
            Reason.CLUSTER_UNHEALTHY, "Waiting for every instance to be Ready and the Cluster healthy"
        )
    return None


def can_take_over(draft: Draft, replica: Instance) -> bool:
    """Whether CloudNativePG would consider it for a switchover."""
    node = draft.snapshot.nodes.get(replica.pod.node) if replica.pod else None
    noticed = replica.home is not None and draft.notice(replica.home) is not None
    return replica.ready and node is not None and not node.cordoned and not noticed
