"""What still has to be done for a Cluster that cannot be planned: letting its clients in again."""

from collections.abc import Iterator, Sequence

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.cnpg.poolers import Pooler
from cnpg_nstance.postgres.plan.model.actions import Action, ResumePooler, SetFences


def let_clients_in(
    cluster: Cluster | None, pods: Sequence[Pod], poolers: Sequence[Pooler]
) -> Iterator[Action]:
    """It reads as little as it can, since some fact has just made the planner fail."""
    yield from (ResumePooler(each) for each in poolers if each.our_pause is not None)
    if cluster is None:
        return
    fences, primary = cluster.fences, cluster.current_primary
    pod = next((each for each in pods if each.meta.name == primary and not each.meta.deleting), None)
    is_back = pod is not None and bool(pod.ip) and pod.ip == cluster.primary_ip
    # While the primary is away, its fence keeps a replica that lacks its commits from being promoted.
    kept = {
        name: each
        for name, each in fences.own.items()
        if name == primary and cluster.instances > 1 and not is_back
    }
    if kept != fences.own:
        yield SetFences(cluster, fences.with_own(kept))
