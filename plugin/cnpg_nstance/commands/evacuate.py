"""Which Clusters can leave a shard's zone, and asking them to. The planner does the rest."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Cluster, read_cluster
from cnpg_nstance.commands.preview.fleet import preview
from cnpg_nstance.commands.preview.model import ClusterPreview
from cnpg_nstance.config.model import Config
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Conflict
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.text.wording import listed, quoted

# No wait ends these, and neither does `replace`.
_REFUSALS = (Reason.CANNOT_EVACUATE, Reason.NO_SHARD, Reason.PLUGIN_DISABLED)
_ATTEMPTS = 5
# The shards to leave, and those of them to leave at once.
_Request = tuple[Sequence[str], Sequence[str]]


def check_shard(config: Config, shard: str) -> None:
    if shard not in config.shards:
        raise UserError(f"There is no shard {quoted(shard)}. The shards are {listed(sorted(config.shards))}.")


async def preview_evacuation(
    api: KubeApi, config: Config, now: float, shard: str, namespace: str, *, at_once: bool
) -> list[ClusterPreview]:
    """Of the Clusters that have an instance or a volume in the shard's zone."""
    check_shard(config, shard)
    previews = await preview(api, config, now, namespace=namespace, evacuate=shard, at_once=at_once)
    return [each for each in previews if config.zone_of(shard) in each.zones]


def refusal(cluster: ClusterPreview) -> str:
    """Empty if it may be asked."""
    holds = [*cluster.holds, *(hold for move in cluster.moves for hold in move.holds)]
    message = next((hold.message for hold in holds if hold.reason in _REFUSALS), "")
    return cluster.problem or message


async def ask(api: KubeApi, namespace: str, name: str, shard: str, *, at_once: bool) -> None:
    def changed(cluster: Cluster) -> _Request:
        urged = (*cluster.evacuating_now, shard) if at_once else cluster.evacuating_now
        return (*cluster.evacuating, shard), urged

    await _edit(api, namespace, name, changed)


async def cancel(api: KubeApi, namespace: str, name: str, shard: str) -> None:
    def changed(cluster: Cluster) -> _Request:
        return [each for each in cluster.evacuating if each != shard], cluster.evacuating_now

    await _edit(api, namespace, name, changed)


async def asked(api: KubeApi, namespace: str, shard: str) -> list[tuple[str, str]]:
    clusters = map(read_cluster, await api.list(CLUSTERS, namespace))
    return sorted((each.meta.namespace, each.meta.name) for each in clusters if shard in each.evacuating)


async def _edit(api: KubeApi, namespace: str, name: str, change: Callable[[Cluster], _Request]) -> None:
    """Names the version that it read, so that it drops no one else's shard."""
    for _ in range(_ATTEMPTS):
        if (found := await api.get(CLUSTERS, namespace, name)) is None:
            return
        cluster = read_cluster(found)
        shards, urged = map(dict.fromkeys, change(cluster))
        annotations = {
            names.EVACUATE_ANNOTATION: ",".join(shards) or None,
            names.EVACUATE_NOW_ANNOTATION: ",".join(each for each in urged if each in shards) or None,
        }
        with suppress(Conflict):
            changes = {"metadata": {"annotations": annotations}}
            await api.patch(CLUSTERS, namespace, name, changes, version=cluster.meta.version)
            return
    raise UserError(f"Cluster {namespace}/{name} keeps changing. Run the command again.")
