"""What every replica keeps in memory: for the hooks' look-ups, and for planning while it leads."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from cnpg_nstance import names
from cnpg_nstance.cnpg import objects
from cnpg_nstance.cnpg.cluster import read_cluster
from cnpg_nstance.cnpg.objects import Backup, Member
from cnpg_nstance.cnpg.placement import Placement
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.nodes import Node, provider_keys, read_node
from cnpg_nstance.kube.volumes import read_storage_class, read_volume
from cnpg_nstance.postgres.record import Record, read_record

log = logging.getLogger(__name__)

# Namespace and name of a Cluster.
Key = tuple[str, str]
T = TypeVar("T")


async def installation_of(api: KubeApi) -> str:
    """What tells this Kubernetes cluster from one that its objects were restored into."""
    namespace = await api.get(resources.NAMESPACES, "", "kube-system")
    if namespace is None:
        raise KubeError("the namespace kube-system does not exist")
    return str(namespace["metadata"]["uid"])


def _of_cluster(member: Member | Record | Backup) -> list[Key]:
    return [(member.meta.namespace, member.cluster)]


class Caches:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self.installation = ""
        self.synced = asyncio.Event()
        # Set by the controller while it runs.
        self.on_change: Callable[[Key], None] | None = None
        self.on_wake: Callable[[Key], None] | None = None
        # VMs that count against the limits, by namespace. An instance's second VM does not.
        self.usage: Counter[str] = Counter()
        self._usage_of: Counter[Key] = Counter()

        members = objects.OF_AN_INSTANCE
        self.clusters = Cache(api, resources.CLUSTERS, read_cluster)
        self.records: Cache[Record] = Cache(
            api,
            resources.POSTGRES_MACHINES,
            lambda obj: read_record(obj, self.installation),
            indexes={
                "cluster": _of_cluster,
                "id": lambda record: [record.spec.instance_id],
                "provider": lambda record: {record.spec.provider_id} - {""},
                "host": lambda record: record.spec.hosts,
                "group": lambda record: [(record.spec.shard, record.spec.group)],
            },
        )
        self.pods = Cache(
            api,
            resources.PODS,
            objects.read_pod,
            labels=members,
            indexes={"cluster": _of_cluster, "node": lambda pod: {pod.node} - {""}},
        )
        self.jobs = Cache(
            api, resources.JOBS, objects.read_job, labels=members, indexes={"cluster": _of_cluster}
        )
        self.claims = Cache(
            api,
            resources.CLAIMS,
            objects.read_claim,
            labels=members,
            indexes={"cluster": _of_cluster, "volume": lambda claim: {claim.volume} - {""}},
        )
        self.backups = Cache(
            api, resources.BACKUPS, objects.read_running_backup, indexes={"cluster": _of_cluster}
        )
        self.nodes = Cache(api, resources.NODES, read_node, indexes={"provider": provider_keys})
        self.volumes = Cache(
            api, resources.VOLUMES, read_volume, indexes={"host": lambda volume: volume.hosts}
        )
        self.storage_classes = Cache(api, resources.STORAGE_CLASSES, read_storage_class)
        self._all: list[Cache[Any]] = []

        self.records.on_change(self._recount)
        self._route(self.clusters, lambda cluster: [(cluster.meta.namespace, cluster.meta.name)])
        self._route(self.records, _of_cluster)
        self._route(self.pods, lambda pod: [*_of_cluster(pod), *self._clusters_on(pod.node)])
        self._route(self.jobs, _of_cluster)
        self._route(self.claims, _of_cluster)
        self._route(self.backups, _of_cluster)
        self._route(self.nodes, self._clusters_of_node)
        self._route(
            self.volumes,
            lambda volume: [
                *(key for claim in self.claims.by("volume", volume.name) for key in _of_cluster(claim)),
                *(key for host in volume.hosts for key in self._clusters_on(host)),
            ],
        )
        self._route(self.storage_classes, lambda _: self.keys())

    async def run(self) -> None:
        while not self.installation:
            try:
                self.installation = await installation_of(self._api)
            except KubeError as error:
                log.warning("cannot identify this Kubernetes cluster yet: %s", error)
                await asyncio.sleep(2)
        async with asyncio.TaskGroup() as group:
            for cache in self._all:
                group.create_task(cache.run())
            for cache in self._all:
                await cache.synced.wait()
            self.synced.set()

    def keys(self) -> set[Key]:
        clusters = {(cluster.meta.namespace, cluster.meta.name) for cluster in self.clusters.values()}
        return clusters | {(record.meta.namespace, record.cluster) for record in self.records.values()}

    def wake(self, namespace: str, cluster: str) -> None:
        if on_wake := self.on_wake:
            on_wake((namespace, cluster))

    def placement(self, namespace: str, cluster: str, cluster_uid: str, instance: str) -> Placement:
        if not self.synced.is_set():
            return Placement.WAITING
        records = [record for record in self.records.by("cluster", (namespace, cluster)) if record.genuine]
        assigned = [
            record
            for record in records
            if record.spec.instance == instance
            and not (record.meta.deleting or record.spec.gone or record.spec.failure or record.spec.notice)
        ]
        hosts = {
            host
            for claim in self.claims.by("cluster", (namespace, cluster))
            if claim.instance == instance
            and not claim.meta.deleting
            and claim.meta.owner_uid in ("", cluster_uid)
            if (volume := self.volumes.get("", claim.volume))
            for host in volume.hosts
        }
        # With a VM assigned, the replica is being rebuilt there, and must not come back to its old volume.
        holders = [record for record in records if record.spec.hosts & hosts]
        if hosts and not assigned and not holders:
            return Placement.ELSEWHERE
        if any(record.spec.gone or record.spec.assume_lost for record in holders):
            return Placement.WAITING  # a new VM with the same host name does not have the data
        for record in assigned:
            node = self.nodes.get("", record.spec.node_name)
            if (
                node
                and node.ready
                and not node.cordoned
                and node.labels.get(names.NODE_CLUSTER_LABEL) == cluster_uid
                and node.labels.get(names.NODE_INSTANCE_LABEL) == instance
                and (not hosts or record in holders)
            ):
                return Placement.READY
        return Placement.WAITING

    def _route(self, cache: Cache[T], keys_of: Callable[[T], Iterable[Key]]) -> None:
        def changed(old: T | None, new: T | None) -> None:
            if on_change := self.on_change:
                for key in {key for view in (old, new) if view is not None for key in keys_of(view)}:
                    on_change(key)

        cache.on_change(changed)
        self._all.append(cache)

    def _clusters_on(self, host: str) -> list[Key]:
        return [key for record in self.records.by("host", host) for key in _of_cluster(record)]

    def _clusters_of_node(self, node: Node) -> list[Key]:
        records = [record for each in provider_keys(node) for record in self.records.by("provider", each)]
        members: list[Member | Record] = [*records, *self.pods.by("node", node.meta.name)]
        return [key for member in members for key in _of_cluster(member)] + self._clusters_on(node.meta.name)

    def _recount(self, old: Record | None, new: Record | None) -> None:
        for key in {key for record in (old, new) if record for key in _of_cluster(record)}:
            slots = {
                record.spec.instance or record.meta.name
                for record in self.records.by("cluster", key)
                if record.genuine and not (record.spec.gone and (record.spec.failure or record.meta.deleting))
            }
            self.usage[key[0]] += len(slots) - self._usage_of.pop(key, 0)
            if slots:
                self._usage_of[key] = len(slots)
