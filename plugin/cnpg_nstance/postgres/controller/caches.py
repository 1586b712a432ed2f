"""What every replica keeps in memory: for the hooks' look-ups, and for planning while it leads."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import msgspec

from cnpg_nstance.cnpg import objects
from cnpg_nstance.cnpg.cluster import Cluster, read_cluster
from cnpg_nstance.cnpg.objects import Backup, Member
from cnpg_nstance.cnpg.poolers import Pooler, read_pooler
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.errors import KubeError, NotFound, Permission, Refused
from cnpg_nstance.kube.nodes import Node, read_node
from cnpg_nstance.kube.replicas import CATALOGS
from cnpg_nstance.kube.scheduling import ZONE_ID_LABEL, is_extended
from cnpg_nstance.kube.volumes import (
    read_attachment,
    read_node_drivers,
    read_storage_class,
    read_volume,
)
from cnpg_nstance.nstance.nodes import node_keys
from cnpg_nstance.postgres.controller.volume_locations import Locations
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.pods.promoted import has_just_promoted
from cnpg_nstance.postgres.plan.vms.strays import looks_stray
from cnpg_nstance.postgres.record import Failed, Record, read_record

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


def _of_cluster(member: Member | Record | Backup | Pooler) -> list[Key]:
    return [(member.meta.namespace, member.cluster)]


def settings_key(record: Record) -> bytes:
    return msgspec.json.encode(record.spec.settings, order="sorted")


def patch_key(record: Record) -> tuple[str, str]:
    return record.spec.settings.template, record.spec.template_revision


def _is_live(record: Record) -> bool:
    return record.genuine and bool(record.spec.node_name) and not record.spec.gone


def _is_a_failed_move(record: Record) -> bool:
    """It cost a VM that never joined, or its instance did not start, whether or not that could go back."""
    late = not record.spec.failure and Timer.LATE in record.notes.timers
    failed = (
        late or record.spec.failed in (Failed.NEVER_JOINED, Failed.NEVER_READY) or record.notes.unaccounted
    )
    counts = record.notes.planned and not record.notes.blameless
    return failed and counts and record.genuine and not record.meta.deleting


def _holds_a_place(record: Record) -> bool:
    """An instance keeps its place under the limits while the VM that is to replace its own cannot be had."""
    spec = record.spec
    return record.genuine and not (
        spec.gone and (record.meta.deleting or (spec.failure and not spec.instance))
    )


class Caches:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self.installation = ""
        self.synced = asyncio.Event()
        # Set by the controller while it runs.
        self.on_change: Callable[[Key], None] | None = None
        self.on_wake: Callable[[Key], None] | None = None
        self.on_promotion: Callable[[Cluster], None] | None = None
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
                "vm": lambda record: record.spec.ids,
                "host": lambda record: record.spec.hosts,
                "volume": lambda record: record.notes.volumes if record.genuine else (),
                "group": lambda record: [(record.spec.shard, record.spec.group)],
                "shard": lambda record: [record.spec.shard] if _is_live(record) else [],
                "proven": lambda r: (
                    [settings_key(r), patch_key(r)]
                    if _is_live(r) and r.spec.instance and not r.notes.untried
                    else []
                ),
                "failed move": lambda record: [True] if _is_a_failed_move(record) else [],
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
        self.poolers = Cache(
            api, resources.POOLERS, read_pooler, indexes={"cluster": _of_cluster}, optional=True
        )
        self.nodes = Cache(
            api,
            resources.NODES,
            read_node,
            indexes={
                "vm": node_keys,
                "label": lambda node: [each for label in node.telling_labels for each in (label, label[0])],
                "zone id": lambda n: [(n.zone, n.labels[ZONE_ID_LABEL])] if ZONE_ID_LABEL in n.labels else [],
                "resource": lambda node: filter(is_extended, node.allocatable),
                "ready": lambda node: [] if node.ready else [False],
                "stray": lambda node: [True] if looks_stray(node) else [],
            },
        )
        self.volumes = Cache(
            api,
            resources.VOLUMES,
            read_volume,
            indexes={
                "host": lambda volume: {*volume.hosts, *(value for _, value in volume.labels)},
                "driver": lambda volume: volume.roaming_drivers,
            },
        )
        self.attachments = Cache(
            api,
            resources.VOLUME_ATTACHMENTS,
            read_attachment,
            indexes={"node": lambda attachment: [attachment.node]},
            optional=True,
        )
        self.drivers = Cache(api, resources.CSI_NODES, read_node_drivers, optional=True)
        self.storage_classes = Cache(api, resources.STORAGE_CLASSES, read_storage_class)
        self.stores = {
            catalog: Cache(
                api,
                catalog.resource,
                catalog.read,
                indexes={"node": lambda store: [store.node]},
                optional=True,
                rare=True,
            )
            for catalog in CATALOGS
        }
        self.locations = Locations(self.nodes, self.records, self.claims, self.pods)
        self._all: list[Cache[Any]] = []

        self.records.on_change(self._recount)
        self.clusters.on_change(self._note_promotion)
        self._route(self.clusters, lambda cluster: [(cluster.meta.namespace, cluster.meta.name)])
        self._route(self.records, _of_cluster)
        self._route(self.pods, lambda pod: [*_of_cluster(pod), *self._clusters_on(pod.node)])
        self._route(self.jobs, _of_cluster)
        self._route(self.claims, _of_cluster)
        self._route(self.backups, _of_cluster)
        self._route(self.poolers, _of_cluster)
        self._route(self.nodes, self._clusters_of_node)
        self._route(
            self.volumes,
            lambda volume: [
                *(key for claim in self.claims.by("volume", volume.name) for key in _of_cluster(claim)),
                *(key for host in volume.hosts for key in self._clusters_on(host)),
                *(key for record in self.records.by("volume", volume.name) for key in _of_cluster(record)),
            ],
        )
        self._route(self.attachments, lambda attachment: self._clusters_on(attachment.node))
        self._route(self.drivers, lambda found: self._clusters_on(found.node))
        for stores in self.stores.values():
            self._route(stores, lambda store: self._clusters_on(store.node))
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

    async def load(self, namespaces: Collection[str] = ("",)) -> None:
        """In place of `run`, for a command: one list of each kind, and no watch. "" is every namespace."""
        self.installation = await installation_of(self._api)
        for cache in self._all:
            labels = objects.OF_AN_INSTANCE if cache in (self.pods, self.jobs, self.claims) else ""
            try:
                for namespace in namespaces if cache.resource.namespaced else ("",):
                    async for page in self._api.pages(cache.resource, namespace, labels=labels):
                        for obj in page:
                            cache.observe(obj)
            except (Refused, NotFound) as error:
                if cache.optional:
                    cache.refusal = error
                elif isinstance(error, NotFound):
                    raise UserError(
                        f"Kubernetes has no kind {cache.resource.kind}. Check the kubeconfig's context, or "
                        "install CloudNativePG and the plugin."
                    ) from None
                else:
                    raise

    def missing_permissions(self) -> tuple[Permission, ...]:
        """Of the kinds that planned moves depend on. Repairs go on without them."""
        refusals = (cache.refusal for cache in (self.attachments, self.drivers, self.poolers))
        return tuple(each.missing_permission for each in refusals if each and each.missing_permission)

    def keys(self) -> set[Key]:
        clusters = {(cluster.meta.namespace, cluster.meta.name) for cluster in self.clusters.values()}
        members: list[Record | Pooler] = [*self.records.values(), *self.poolers.values()]
        return clusters | {key for member in members for key in _of_cluster(member)}

    def _route(self, cache: Cache[T], keys_of: Callable[[T], Iterable[Key]]) -> None:
        def changed(old: T | None, new: T | None) -> None:
            if on_change := self.on_change:
                for key in {key for view in (old, new) if view is not None for key in keys_of(view)}:
                    on_change(key)

        cache.on_change(changed)
        self._all.append(cache)

    def _note_promotion(self, old: Cluster | None, new: Cluster | None) -> None:
        if self.on_promotion and old and new and has_just_promoted(old, new):
            self.on_promotion(new)

    def _clusters_on(self, host: str) -> list[Key]:
        return [key for record in self.records.by("host", host) for key in _of_cluster(record)]

    def _clusters_of_node(self, node: Node) -> list[Key]:
        records = [record for each in node_keys(node) for record in self.records.by("vm", each)]
        members: list[Member | Record] = [*records, *self.pods.by("node", node.meta.name)]
        return [key for member in members for key in _of_cluster(member)] + self._clusters_on(node.meta.name)

    def _recount(self, old: Record | None, new: Record | None) -> None:
        for key in {key for record in (old, new) if record for key in _of_cluster(record)}:
            places = {
                record.spec.instance or record.meta.name
                for record in self.records.by("cluster", key)
                if _holds_a_place(record)
            }
            self.usage[key[0]] += len(places) - self._usage_of.pop(key, 0)
            if places:
                self._usage_of[key] = len(places)
