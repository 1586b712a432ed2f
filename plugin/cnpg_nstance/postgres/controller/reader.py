"""Reading one Cluster's objects: from the caches, or afresh before a step that cannot be undone."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from cnpg_nstance import names
from cnpg_nstance.cnpg import objects
from cnpg_nstance.cnpg.cluster import CLUSTER_LABEL, Cluster, read_cluster
from cnpg_nstance.cnpg.objects import Claim, Job, Pod
from cnpg_nstance.cnpg.poolers import Pooler
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.errors import NotFound, Refused
from cnpg_nstance.kube.eviction import leaves_on_drain
from cnpg_nstance.kube.meta import labels_of
from cnpg_nstance.kube.nodes import Node, read_node
from cnpg_nstance.kube.pod_rules import Neighbours, PodRule
from cnpg_nstance.kube.replicas import CATALOGS, Store
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, add_requests, read_requests
from cnpg_nstance.kube.volumes import Attachment, Source, Volume, read_attachment, read_volume
from cnpg_nstance.nstance.nodes import node_keys
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.controller.caches import Caches, Key
from cnpg_nstance.postgres.controller.neighbours import read_neighbours
from cnpg_nstance.postgres.controller.node_matching import is_node_of
from cnpg_nstance.postgres.controller.shard_evidence import silences, witness_of
from cnpg_nstance.postgres.plan.model.snapshot import Contact, Machine, Snapshot
from cnpg_nstance.postgres.record import Record

T = TypeVar("T")

OUR_CRD = f"{resources.POSTGRES_MACHINES.plural}.{names.PLUGIN}"


@dataclass(frozen=True)
class Objects:
    cluster: Cluster | None
    records: list[Record]
    pods: list[Pod]
    jobs: list[Job]
    claims: list[Claim]
    backups: list[str]
    poolers: list[Pooler] = field(default_factory=list)
    volumes: dict[str, Volume] = field(default_factory=dict)  # those of the claims
    nodes: dict[str, Node] = field(default_factory=dict)
    local_volumes: list[Volume] = field(default_factory=list)
    drivers_with_data: set[str] = field(default_factory=set)  # in any namespace, on no Node in particular
    # By driver, of those that tell it, and then by Node name.
    stores: dict[str, dict[str, list[Store]]] = field(default_factory=dict)
    # By Node name.
    database_pods: dict[str, list[Pod]] = field(default_factory=dict)
    reserved: dict[str, Mapping[str, int]] = field(default_factory=dict)
    guests: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # These two are None if they cannot be read.
    attachments: dict[str, list[Attachment]] | None = field(default_factory=dict)
    drivers: dict[str, frozenset[str]] | None = None
    neighbours: dict[PodRule, Neighbours] = field(default_factory=dict)
    being_removed: bool = False

    def machines(self, config: Config, contact_of: Callable[[Record], Contact]) -> tuple[Machine, ...]:
        records = sorted(self.records, key=lambda record: record.meta.name)
        return tuple(self._machine(r, contact_of(r), config) for r in records)

    def _machine(self, record: Record, contact: Contact, config: Config) -> Machine:
        if not record.genuine:
            return Machine(record)
        zone = config.zone_of(record.spec.shard)
        node = next((node for node in self.nodes.values() if is_node_of(node, record, zone)), None)
        name = (
            node.meta.name if node else "" if record.spec.node_name in self.nodes else record.spec.node_name
        )
        hosts = frozenset(record.spec.hosts | (node.hosts if node else set()))
        suffixes = self.cluster.scratch_suffixes if self.cluster else ()
        scratch = {claim.volume for claim in self.claims if claim.meta.name.endswith(suffixes)}
        held = {v.name: v for v in self.local_volumes if v.holds_data_on(hosts) and v.name not in scratch}
        systems = sorted(filter(config.storage.is_on_vms, self._may_hold_data(record, node, name)))
        pods = self.database_pods.get(name, ())
        drivers = None if self.drivers is None else self.drivers.get(name, frozenset())
        return Machine(
            record,
            contact,
            node,
            name,
            hosts,
            tuple(pod.meta.name for pod in pods if pod.runs_postgres and not (pod.of_job and pod.finished)),
            tuple(held),
            inferred_volumes=tuple(volume.name for volume in held.values() if volume.inferred),
            unsure_volumes=tuple(volume.name for volume in held.values() if volume.maybe_on),
            keeps_released=any(volume.released for volume in held.values()),
            copied_pods=tuple(pod for pod in pods if _is_a_copy(pod, record)),
            reserved=self.reserved.get(name, {}),
            guests=self.guests.get(name, ()),
            drivers=drivers,
            storage_systems=tuple(systems),
            stores=tuple(s.name for each in systems for s in self.stores.get(each, {}).get(name, ())),
            attachments=None if self.attachments is None else tuple(self.attachments.get(name, ())),
        )

    def _may_hold_data(self, record: Record, node: Node | None, name: str) -> set[str]:
        """The drivers that say they have data on this VM; and of those that do not tell, any that could."""
        spec, notes = record.spec, record.notes
        given_up = spec.gone or (spec.assume_lost and not (node and node.ready))
        if not spec.node_name or given_up or (node.carries_no_storage if node else notes.no_storage):
            return set()
        possible = self.drivers_with_data - self.stores.keys()
        if self.drivers is not None:
            own = set() if notes.untried else {volume.driver for volume in self.volumes.values()}
            possible &= {*self.drivers.get(name, ()), *notes.storage, *own}
        return possible | {driver for driver, by_node in self.stores.items() if name and by_node.get(name)}


def _is_a_copy(pod: Pod, record: Record) -> bool:
    elsewhere = pod.meta.namespace != record.meta.namespace and not pod.meta.owner_uid
    return elsewhere and bool(pod.pinned_to) and pod.pinned_to == record.meta.owner_uid


class Reader:
    def __init__(self, api: KubeApi, caches: Caches) -> None:
        self._api = api
        self._caches = caches
        self._listing_volumes = asyncio.Lock()
        self._lists_begun = 0
        self._latest_list = 0
        self._volumes: list[Volume] = []

    def snapshot(
        self,
        key: Key,
        found: Objects,
        config: Config,
        now: float,
        contact_of: Callable[[Record], Contact] = lambda record: Contact(),
    ) -> Snapshot:
        """It needs no controller and no shard. What only those know keeps its default."""
        caches, machines = self._caches, found.machines(config, contact_of)
        doubtful = {m.spec.shard for m in machines if m.silent or m.contact.sighting.seen is Seen.ABSENT}
        return Snapshot(
            now=now,
            config=config,
            installation=caches.installation,
            namespace=key[0],
            name=key[1],
            cluster=found.cluster,
            machines=machines,
            pods=tuple(found.pods),
            jobs=tuple(found.jobs),
            claims=tuple(found.claims),
            volumes=found.volumes,
            storage_classes={each.name: each for each in caches.storage_classes.values()},
            nodes=found.nodes,
            backups=tuple(found.backups),
            poolers=tuple(found.poolers),
            neighbours=found.neighbours,
            being_removed=found.being_removed,
            zone_ids=dict(caches.nodes.indexed("zone id")),
            resources=frozenset(caches.nodes.indexed("resource")),
            witnesses={shard: witness_of(shard, caches, contact_of, now) for shard in doubtful},
            silences=silences(caches) if doubtful else (),
        )

    def cached(self, key: Key) -> Objects:
        caches = self._caches
        found = Objects(
            caches.clusters.get(*key),
            caches.records.by("cluster", key),
            caches.pods.by("cluster", key),
            caches.jobs.by("cluster", key),
            caches.claims.by("cluster", key),
            [backup.meta.name for backup in caches.backups.by("cluster", key)],
            caches.poolers.by("cluster", key),
        )
        for name in self._node_names(found):
            if node := caches.nodes.get("", name):
                found.nodes[name] = node
            found.database_pods[name] = caches.pods.by("node", name)
        volumes = [volume for claim in found.claims if (volume := caches.volumes.get("", claim.volume))]
        others = self._cached_local_volumes(found.records, found.nodes.values())
        return self._with_volumes(self._with_cached_storage(found), volumes, others)

    def _with_volumes(self, found: Objects, own: Iterable[Volume], others: Iterable[Volume]) -> Objects:
        """`own` are those of the Cluster's claims."""
        caches = self._caches
        volumes = {volume.name: caches.locations.locate(volume) for volume in own}
        rest = [caches.locations.locate(volume) for volume in others if volume.name not in volumes]
        # A volume that names several Nodes outlives one of them.
        named = {host for volume in volumes.values() if len(volume.hosts) > 1 for host in volume.hosts}
        nodes = {name: node for name in named if (node := caches.nodes.get("", name)) and not node.is_ours}
        return replace(
            found, volumes=volumes, local_volumes=[*rest, *volumes.values()], nodes=nodes | found.nodes
        )

    def _with_cached_storage(self, found: Objects) -> Objects:
        caches, nodes = self._caches, self._node_names(found) | found.nodes.keys()
        drivers = {name: each.drivers for name in nodes if (each := caches.drivers.get("", name))}
        return replace(
            found,
            drivers_with_data=set(caches.volumes.indexed("driver")),
            # An empty list beside volumes with data would be no answer.
            stores={
                catalog.driver: {name: cache.by("node", name) for name in nodes}
                for catalog, cache in caches.stores.items()
                if not cache.is_empty
            },
            attachments=None
            if caches.attachments.refusal
            else {name: caches.attachments.by("node", name) for name in nodes},
            drivers=None if caches.drivers.refusal else drivers,
        )

    async def fresh(self, key: Key, *, deletes_vm: bool) -> Objects:
        """Any failed read raises. Only a VM's deletion is worth listing every PersistentVolume."""
        namespace, name = key
        api, caches = self._api, self._caches
        if not name:  # records without our label, which can only be foreign
            unlabelled = await self._list(caches.records, namespace, f"!{CLUSTER_LABEL}")
            return Objects(None, [each for each in unlabelled if not each.cluster], [], [], [], [])
        members = f"{CLUSTER_LABEL}={name},{objects.INSTANCE_LABEL}"
        records, pods, jobs = await asyncio.gather(
            self._list_records(key),
            self._list(caches.pods, namespace, members),
            self._list(caches.jobs, namespace, members),
        )
        # After the pods and Jobs: a claim is created before its pod, and a pod without one is deleted.
        claims = await self._list(caches.claims, namespace, members)
        # Kubernetes cannot list only the running Backups, and a namespace may have thousands.
        running = [backup.meta.name for backup in caches.backups.by("cluster", key)]
        found = Objects(None, records, pods, jobs, claims, running)
        if caches.poolers.count("cluster", key):
            with suppress(Refused):  # the permission was revoked just now
                poolers = await self._list(caches.poolers, namespace, "")
                found.poolers.extend(pooler for pooler in poolers if pooler.cluster == name)
        ours = {node for record in records for node in self._node_names_of(record)}
        if deletes_vm:
            unmatched = (r.spec for r in records if r.spec.provider_id and not self._node_names_of(r))
            ours |= await self._find_nodes({each for spec in unmatched for each in spec.ids})
        nodes, volumes, _, being_removed = await asyncio.gather(
            self._get_each(caches.nodes, ours | self._node_names(found)),
            self._get_each(caches.volumes, {claim.volume for claim in claims} - {""}),
            asyncio.gather(*(self._read_pods_on(node, key, found) for node in ours)),
            self._is_being_removed(namespace) if records or pods else asyncio.sleep(0, False),
        )
        # After the pods: a volume is bound before its pod runs, and stays bound after it has gone.
        found = self._with_cached_storage(replace(found, nodes=nodes))
        if deletes_vm:
            local = await self._list_volumes()
            with_data = {driver for volume in local for driver in volume.roaming_drivers}
            found = replace(
                found,
                drivers_with_data=with_data,
                stores=await self._list_stores(with_data | found.stores.keys(), ours),
                attachments=await self._list_attachments(ours),
            )
        else:
            local = self._cached_local_volumes(records, nodes.values())
        if (known := caches.clusters.get(*key)) and known.pod_rules:
            found.neighbours.update(await read_neighbours(api, known, caches.nodes.values()))
        # Last, so that who is primary is as recent as it can be.
        cluster = await api.get(resources.CLUSTERS, namespace, name)
        if cluster:
            caches.clusters.observe(cluster)
        found = replace(
            found, cluster=read_cluster(cluster) if cluster else None, being_removed=being_removed
        )
        return self._with_volumes(found, volumes.values(), local)

    async def _list_records(self, key: Key) -> list[Record]:
        """A list by label misses a record whose label was removed or changed. The cache knows its name."""
        cache, (namespace, name) = self._caches.records, key
        records = await self._list(cache, namespace, f"{CLUSTER_LABEL}={name}")
        missed = {each.meta.name for each in cache.by("cluster", key)} - {each.meta.name for each in records}
        for each in sorted(missed):
            records += await self._list(cache, namespace, "", f"metadata.name={each}")
        return [record for record in records if record.cluster == name]

    async def _list_stores(self, drivers: set[str], nodes: set[str]) -> dict[str, dict[str, list[Store]]]:
        found = {}
        for catalog in (each for each in CATALOGS if each.driver in drivers):
            with suppress(Refused, NotFound):  # then it is unknown
                stores = [
                    catalog.read(obj) async for page in self._api.pages(catalog.resource) for obj in page
                ]
                if stores:
                    found[catalog.driver] = {name: [s for s in stores if s.node == name] for name in nodes}
        return found

    def _cached_local_volumes(self, records: list[Record], nodes: Iterable[Node]) -> list[Volume]:
        """Those that could be on these VMs."""
        caches = self._caches
        hosts = {host for record in records for host in record.spec.hosts}
        for node in nodes:
            labels = {label: caches.nodes.count("label", label) for label in node.telling_labels}
            hosts |= node.hosts | {value for _, value in labels}
            hosts -= {value for (key, value), count in labels.items() if count > 1 and key != HOSTNAME_LABEL}
            hosts.add(node.meta.name)
        noted = (caches.volumes.get("", name) for record in records for name in record.notes.volumes)
        return [
            *filter(None, noted),
            *(volume for host in hosts for volume in caches.volumes.by("host", host)),
        ]

    def _node_names(self, found: Objects) -> set[str]:
        ours = {name for record in found.records for name in self._node_names_of(record)}
        return (ours | {pod.node for pod in found.pods}) - {""}

    def _node_names_of(self, record: Record) -> list[str]:
        if record.spec.node_name:
            return [record.spec.node_name]
        return [node.meta.name for each in record.spec.ids for node in self._caches.nodes.by("vm", each)]

    async def _find_nodes(self, ids: set[str]) -> set[str]:
        """The cache may have missed a Node: only a list of them all proves that a VM has none."""
        found = set()
        if ids:
            async for page in self._api.pages(resources.NODES):
                found |= {n.meta.name for n in map(read_node, page) if node_keys(n) & ids}
        return found

    async def _list(self, cache: Cache[T], namespace: str, labels: str, fields: str = "") -> list[T]:
        listed = await self._api.list(cache.resource, namespace, labels=labels, fields=fields)
        return [view for obj in listed if (view := _observe(cache, obj)) is not None]

    async def _get_each(self, cache: Cache[T], wanted: Iterable[str]) -> dict[str, T]:
        found = await asyncio.gather(*(self._api.get(cache.resource, "", name) for name in sorted(wanted)))
        return {
            obj["metadata"]["name"]: v for obj in found if obj and (v := _observe(cache, obj)) is not None
        }

    async def _read_pods_on(self, node: str, key: Key, found: Objects) -> None:
        pods = await self._api.list(resources.PODS, fields=f"spec.nodeName={node}")
        found.database_pods[node] = [
            objects.read_pod(pod) for pod in pods if objects.INSTANCE_LABEL in labels_of(pod)
        ]
        found.guests[node] = tuple(
            f"{pod['metadata']['namespace']}/{pod['metadata']['name']}" for pod in pods if is_guest(pod)
        )
        found.reserved[node] = add_requests(
            read_requests(pod["spec"])
            for pod in pods
            if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
            and (is_guest(pod) or (pod["metadata"]["namespace"], labels_of(pod).get(CLUSTER_LABEL)) != key)
        )

    async def _is_being_removed(self, namespace: str) -> bool:
        found = await asyncio.gather(
            self._api.get(resources.NAMESPACES, "", namespace), self._api.get(resources.CRDS, "", OUR_CRD)
        )
        return any(obj is not None and "deletionTimestamp" in obj["metadata"] for obj in found)

    async def _list_attachments(self, nodes: set[str]) -> dict[str, list[Attachment]] | None:
        """None without the permission to list them."""
        found: dict[str, list[Attachment]] = {name: [] for name in nodes}
        try:
            async for page in self._api.pages(resources.VOLUME_ATTACHMENTS):
                for attachment in map(read_attachment, page):
                    if attachment.node in nodes:
                        found[attachment.node].append(attachment)
        except Refused:
            return None
        return found

    async def _list_volumes(self) -> list[Volume]:
        """Those that may be local, and one with data for each other driver.

        Callers that wait together share one list, but never one that began before they asked.
        """
        asked_at = self._lists_begun
        async with self._listing_volumes:
            if self._latest_list <= asked_at:
                self._lists_begun += 1
                kept: dict[tuple[str, str], Volume] = {}
                async for page in self._api.pages(resources.VOLUMES):
                    for volume in map(read_volume, page):
                        local = volume.hosts or volume.labels or volume.source is Source.HOST
                        if local or volume.roaming_drivers:
                            kept[volume.driver, volume.name if local else ""] = volume
                self._volumes, self._latest_list = list(kept.values()), self._lists_begun
            return self._volumes


def is_guest(pod: Json) -> bool:
    """A drain evicts it. Another database is left alone: evicting it could take its only volume away."""
    database = objects.INSTANCE_LABEL in labels_of(pod) and objects.read_pod(pod).runs_postgres
    return leaves_on_drain(pod) and not database


def _observe(cache: Cache[T], obj: Json) -> T | None:
    cache.observe(obj)
    return cache.view(obj)
