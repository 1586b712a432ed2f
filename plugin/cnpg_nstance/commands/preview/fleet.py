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
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.resources import CLUSTERS, Json
from cnpg_nstance.postgres.controller.budget import Budget
from cnpg_nstance.postgres.controller.caches import Caches, Key
from cnpg_nstance.postgres.controller.neighbours import read_neighbours
from cnpg_nstance.postgres.controller.reader import Reader
from cnpg_nstance.postgres.plan.observe.view import View

_ONLY_OWN = "You may not read other namespaces, whose VMs and moves also count against the fleet's limits"


async def preview(
    api: KubeApi,
    config: Config,
    now: float,
    manifests: Sequence[Json] = (),
    *,
    others: bool = False,
    namespace: str = "",
    evacuate: str = "",
    at_once: bool = False,
) -> list[ClusterPreview]:
    """What would follow under this config, if these Cluster manifests were applied.

    Each manifest names its namespace. Without any, or with `others`, the other Clusters that have our stanza
    follow: those of `namespace`, or all. `evacuate` is a shard that each of them is asked to leave,
    and with `at_once` past a pause and a window.
    """
    own = {manifest["metadata"]["namespace"] for manifest in manifests} | {namespace} - {""}
    caches, notes = await _read_fleet(api, own if namespace or not others else set())
    reader, budget = Reader(api, caches), Budget(config, caches)
    budget.resume()
    samples = samples_in(caches)

    async def preview_of(key: Key, cluster: Cluster) -> tuple[ClusterPreview, View]:
        if evacuate:
            cluster = structs.replace(cluster, evacuating=(*cluster.evacuating, evacuate))
        if at_once:
            cluster = structs.replace(cluster, evacuating_now=(*cluster.evacuating_now, evacuate))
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
    return [
        with_writes(
            structs.replace(each, notes=each.notes + notes if each.moves or each.buys else each.notes)
        )
        for each in previews.values()
    ]


async def _read_fleet(api: KubeApi, namespaces: set[str]) -> tuple[Caches, tuple[str, ...]]:
    """All of it. A team that may not gets these namespaces, and a note that says what that leaves out."""
    try:
        await (caches := Caches(api)).load()
    except Refused:
        if not namespaces:
            raise
        await (caches := Caches(api)).load(sorted(namespaces))
        return caches, (_ONLY_OWN,)
    return caches, ()
