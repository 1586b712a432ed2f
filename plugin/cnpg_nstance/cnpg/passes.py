"""What the Cluster in a hook's request says of the pass that CloudNativePG is making."""

from cnpg_nstance.cnpg.cluster import (
    HIBERNATION,
    MAJOR_UPGRADE,
    PRIMARY_RESTART,
    hibernation_waits,
    is_replica_cluster,
)
from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import Json


def is_ready(cluster: Json, instance: str) -> bool:
    return instance in cluster.get("status", {}).get("instancesStatus", {}).get("healthy", ())


def could_only_roll_out(cluster: Json) -> bool:
    """False if it may have something more urgent to do: fail over, repair, scale, hibernate, change role."""
    status = cluster.get("status", {})
    primary = status.get("currentPrimary", "")
    reported = status.get("instancesReportedState", {}).get(primary, {})
    return (
        primary == status.get("targetPrimary")
        and is_ready(cluster, primary)
        and status.get("readyInstances") == status.get("instances") == cluster["spec"].get("instances", 1)
        and (annotations_of(cluster).get(HIBERNATION) != "on" or hibernation_waits(cluster))
        # While this is left over from a short outage, the next would not wait for `failoverDelay`.
        and not status.get("currentPrimaryFailingSinceTimestamp")
        # Only a pass ends these phases, and each holds other things back.
        and status.get("phase") not in (PRIMARY_RESTART, MAJOR_UPGRADE)
        # An instance lacks a claim, as for a new tablespace. CloudNativePG creates that for a running pod.
        and not status.get("unusablePVC")
        and bool(reported.get("isPrimary")) != is_replica_cluster(cluster)
        and not status.get("switchReplicaClusterStatus", {}).get("inProgress")
    )
