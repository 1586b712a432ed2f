"""What `history` shows: a Cluster's stored moves and losses."""

from cnpg_nstance.commands.cluster_objects import no_such_cluster
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import NotFound
from cnpg_nstance.kube.meta import read_meta
from cnpg_nstance.kube.resources import CLUSTERS, POSTGRES_HISTORIES
from cnpg_nstance.postgres.history.stored import Entry, entries_of


async def read_history(api: KubeApi, namespace: str, name: str) -> list[Entry]:
    """Oldest first."""
    try:
        found = await api.get(POSTGRES_HISTORIES, namespace, name)
    except NotFound:
        raise UserError(
            "This Kubernetes cluster has no PostgresHistory CRD, so no history is kept. "
            "Run `cnpg-nstance doctor`."
        ) from None
    if (cluster := await api.get(CLUSTERS, namespace, name)) is None:
        raise await no_such_cluster(api, namespace, name)
    return entries_of(found, read_meta(cluster).uid)
