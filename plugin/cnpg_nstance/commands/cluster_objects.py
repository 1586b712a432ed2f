"""What the commands read: Clusters, records and instance pods, which a namespace's own user may list."""

import asyncio
from collections import defaultdict

from cnpg_nstance.cnpg import objects
from cnpg_nstance.cnpg.cluster import CLUSTER_LABEL, read_cluster
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import NotFound
from cnpg_nstance.kube.resources import Json, Resource
from cnpg_nstance.postgres.record import read_record
from cnpg_nstance.postgres.standing.listing import Listing
from cnpg_nstance.text.wording import listed, quoted

LOOK_SECONDS = 1
LOOK_REST = 4


async def list_installed(api: KubeApi, resource: Resource, namespace: str, labels: str = "") -> list[Json]:
    try:
        return await api.list(resource, namespace, labels=labels)
    except NotFound:
        raise UserError(
            f"This Kubernetes cluster has no {resource.kind} CRD. Run `cnpg-nstance doctor`."
        ) from None


async def read_listings(api: KubeApi, namespace: str, name: str = "") -> list[Listing]:
    """An empty namespace or name means all."""
    # A name that is no label value would make Kubernetes refuse the selector.
    narrow = name.isascii() and len(name) < 64 and all(part.isalnum() for part in name.split("-"))
    label = f"{CLUSTER_LABEL}={name}" if narrow else ""
    records = await list_installed(api, resources.POSTGRES_MACHINES, namespace, label)
    clusters, pods = await asyncio.gather(
        list_installed(api, resources.CLUSTERS, namespace),
        api.list(resources.PODS, namespace, labels=",".join(filter(None, (objects.OF_AN_INSTANCE, label)))),
    )
    cluster_of = {(each.meta.namespace, each.meta.name): each for each in map(read_cluster, clusters)}
    records_of, pods_of = defaultdict(list), defaultdict(list)
    for record in (read_record(obj, None) for obj in records):
        records_of[record.meta.namespace, record.cluster].append(record)
    for pod in map(objects.read_pod, pods):
        pods_of[pod.meta.namespace, pod.cluster].append(pod)
    return [
        Listing(*key, cluster_of.get(key), records_of[key], pods_of[key])
        for key in sorted({*cluster_of, *records_of, *pods_of})
        if name in ("", key[1])
    ]


def rest_after(took: float) -> float:
    """The seconds until the next look. A large fleet takes long to read, so the API server gets a rest."""
    return max(LOOK_SECONDS, LOOK_REST * took)


async def read_listing(api: KubeApi, namespace: str, name: str) -> Listing:
    found = await read_listings(api, namespace, name)
    return next((each for each in found if each.name == name), Listing(namespace, name))


async def no_such_cluster(api: KubeApi, namespace: str, name: str) -> UserError:
    known = sorted({obj["metadata"]["name"] for obj in await api.list(resources.CLUSTERS, namespace)})
    where = f"namespace {namespace}" if namespace else "any namespace"
    return UserError(
        f"There is no Cluster {quoted(name)} in {where}. "
        + (f"The Clusters are {listed(known)}." if known else "Name the right namespace with -n.")
    )
