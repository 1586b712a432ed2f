"""Which replicas must have a commit before its client hears of it."""

from dataclasses import dataclass

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import primaries, synchronous


@dataclass(frozen=True)
class Standbys:
    """`synchronous_standby_names`. With a number of 0, replication is asynchronous."""

    number: int = 0
    names: tuple[str, ...] = ()
    method: str = "any"


def standbys_of(cluster: Json) -> Standbys:
    """What the primary's instance manager sets, given the Cluster's spec and status."""
    spec, status, primary = cluster["spec"], cluster.get("status", {}), primaries(cluster)[0]
    healthy = sorted(set(status.get("instancesStatus", {}).get("healthy", ())) - {primary})
    if not (wanted := synchronous(cluster)):
        # The older settings give way to the number of Ready replicas, so they never stop writes for long.
        most, least = spec.get("maxSyncReplicas", 0), spec.get("minSyncReplicas", 0)
        number = most if len(healthy) >= most else min(least, len(healthy))
        return Standbys(number, tuple(healthy)) if number else Standbys()
    number, method = wanted.get("number", 1), wanted.get("method", "any")
    limit = wanted.get("maxStandbyNamesFromCluster")
    if wanted.get("dataDurability") == "preferred":
        return Standbys(min(number, len(healthy[:limit])), tuple(healthy[:limit]), method)
    others = sorted(set(status.get("instanceNames", ())) - {primary, *healthy})
    names = (
        *wanted.get("standbyNamesPre", ()),
        *(healthy + others)[:limit],
        *wanted.get("standbyNamesPost", ()),
    )
    return Standbys(number, names, method)
