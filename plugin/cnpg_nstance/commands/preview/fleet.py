"""Reading the live state once, and previewing each Cluster over it. Nothing is written or watched."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from cnpg_nstance.cnpg.cluster import Cluster, Stanza, read_cluster
from cnpg_nstance.commands.preview import reactions
from cnpg_nstance.commands.preview.apply import applied
from cnpg_nstance.commands.preview.cluster import preview_cluster
from cnpg_nstance.commands.preview.model import ClusterPreview
from cnpg_nstance.commands.preview.rollout import with_rollout, with_writes
from cnpg_nstance.commands.preview.sizes import samples_in, with_sizes
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.resources import CLUSTERS, Json
from cnpg_nstance.postgres.controller.budget import Budget
from cnpg_nstance.postgres.controller.caches import Caches, Key
from cnpg_nstance.postgres.controller.neighbours import read_neighbours
from cnpg_nstance.postgres.controller.reader import Reader
from cnpg_nstance.postgres.plan.observe.view import View


async def preview(
    api: KubeApi,
    config: Config,
    now: float,
    manifests: Sequence[Json] = (),
    *,
    others: bool = False,
    namespace: str = "",
    evacuate: str = "",
) -> list[ClusterPreview]:
    """What would follow under this config, if these Cluster manifests were applied.

    Each manifest names its namespace. Without any, or with `others`, the other Clusters that have our stanza
    follow: those of `namespace`, or all. `evacuate` is a shard that each of them is asked to leave.
    """
    caches = Caches(api)
    await caches.load()
    reader, budget = Reader(api, caches), Budget(config, caches)
    budget.resume()
    samples = samples_in(caches)

    async def preview_of(key: Key, cluster: Cluster) -> tuple[ClusterPreview, View]:
        if evacuate:
            cluster = structs.replace(cluster, evacuating=(*cluster.evacuating, evacuate))
        neighbours = await read_neighbours(api, cluster, caches.nodes.values())
        found = replace(reader.cached(key), cluster=cluster, neighbours=neighbours)
        snapshot = structs.replace(reader.snapshot(key, found, config, now), **budget.facts(key))
        snapshot = reactions.with_settings_applied(snapshot, caches.clusters.get(*key))
        result, view, budget.creating[key] = preview_cluster(snapshot)
        return with_sizes(result, view, samples), view

    previews: dict[Key, ClusterPreview] = {}
    for manifest in manifests:
        key = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
        live = await api.get(CLUSTERS, *key)
        edited = applied(live, manifest)
        after = read_cluster(edited)
        after = after if live else structs.replace(after, meta=structs.replace(after.meta, created=now))
        result, view = await preview_of(key, reactions.with_next_pods(after, live, edited))
        previews[key] = (
            with_rollout(result, view, live, edited) if live else structs.replace(result, new=True)
        )
    for key in sorted(caches.keys() - previews.keys()) if others or not manifests else ():
        cluster = caches.clusters.get(*key)
        if cluster and cluster.stanza is not Stanza.ABSENT and namespace in ("", key[0]):
            previews[key], _ = await preview_of(key, cluster)
    return list(map(with_writes, previews.values()))
