"""What `status` shows: each Cluster's rows, with what only the Nodes tell."""

from collections.abc import Mapping

from msgspec.structs import replace

from cnpg_nstance.cnpg import sizing
from cnpg_nstance.commands.cluster_objects import read_listings
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.nodes import Node, read_node
from cnpg_nstance.postgres.plan.observe import fit
from cnpg_nstance.postgres.standing.listing import Listing
from cnpg_nstance.postgres.standing.rows import Row, rows_of


async def overview(api: KubeApi, namespace: str, cluster: str = "") -> list[Row]:
    """An empty namespace or Cluster means all."""
    listings, nodes = await read_listings(api, namespace, cluster), await _nodes(api)
    zones = {name: node.zone for name, node in nodes.items()}
    return [_with_sizing(listing, row, nodes) for listing in listings for row in rows_of(listing, zones)]


def _with_sizing(listing: Listing, row: Row, nodes: Mapping[str, Node]) -> Row:
    pod = listing.pod_of(row.instance)
    if not (row.pod and pod and pod.sized and listing.cluster):
        return row
    requests = dict(pod.resources.requests)
    values = {f"requests.{key}": fit.in_words(key, requests.get(key, 0)) for key in pod.sized.requests}
    if node := nodes.get(pod.node):
        values |= sizing.settings_for(
            node.allocatable, dict(pod.resources.limits), listing.cluster.size_settings
        )
    return replace(row, sizing=values)


async def _nodes(api: KubeApi) -> dict[str, Node]:
    try:
        nodes = (read_node(obj) async for page in api.pages(resources.NODES) for obj in page)
        return {node.meta.name: node async for node in nodes}
    except Refused:
        return {}  # a namespace's own user may not list Nodes; the shard then stands for the zone
