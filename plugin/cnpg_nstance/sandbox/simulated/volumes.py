"""Storage: a zonal CSI driver that attaches its volumes, and a provisioner of node-local ones."""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from cnpg_nstance.kube.errors import Conflict, NotFound
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import NODES, VOLUME_ATTACHMENTS, Json
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import (
    HOSTNAME_LABEL,
    ZONE_LABEL,
    Key,
    annotation,
    deleting,
    finished,
    key_of,
    label,
    name_of,
    node_of,
    phase,
)
from cnpg_nstance.sandbox.simulated.cloud import ZONES
from cnpg_nstance.sandbox.world import WORKERS, Delays, World, claim_keys, on_event

ZONAL_DRIVER = "zonal.sandbox.cnpg.nstance.dev"
LOCAL_DRIVER = "local.sandbox.cnpg.nstance.dev"
DETACH_SECONDS = 0.3

_PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
_SELECTED_NODE = "volume.kubernetes.io/selected-node"


class Volumes:
    def __init__(self, world: World) -> None:
        self.on_attached: Callable[[Json], None] = lambda pod: None
        self._world = world
        self._claims = WorkQueue[Key]()
        self._volumes = WorkQueue[str]()
        self._delays = Delays()
        self._attached_to: dict[str, str] = {}
        # By Node, then volume: the name that the Node's status lists.
        self._listed: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._listing = defaultdict[str, asyncio.Lock](asyncio.Lock)
        on_event(world.claims, self._claim_changed)
        on_event(world.volumes, lambda volume: self._volumes.add(name_of(volume)))
        on_event(world.pods, lambda pod: self._wake_volumes(claim_keys(pod)))
        on_event(world.nodes, self._node_changed)
        world.faults.on_change(self._wake_attached)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._claims.run(self._provision, WORKERS))
            group.create_task(self._volumes.run(self._sync, WORKERS))

    async def add_classes(self) -> None:
        for name, driver in (("zonal", ZONAL_DRIVER), ("local", LOCAL_DRIVER)):
            default = {"storageclass.kubernetes.io/is-default-class": "true"} if name == "zonal" else {}
            body = {
                "metadata": {"name": name, "annotations": default},
                "provisioner": driver,
                "reclaimPolicy": "Delete",
                "volumeBindingMode": "WaitForFirstConsumer",
            }
            await self._world.create(self._world.classes, body)

    def mountable(self, pod: Json) -> bool:
        for key in claim_keys(pod):
            claim = self._world.claims.get(*key)
            volume = self._world.volumes.get("", claim["spec"].get("volumeName", "")) if claim else None
            if not volume or (
                "csi" in volume["spec"] and self._attached_to.get(name_of(volume)) != node_of(pod)
            ):
                return False
        return True

    def _claim_changed(self, claim: Json) -> None:
        self._claims.add(key_of(claim))
        self._wake_volumes([key_of(claim)])

    def _wake_volumes(self, claims: list[Key]) -> None:
        for claim in claims:
            for volume in self._world.volumes.by("claim", claim):
                self._volumes.add(name_of(volume))

    def _node_changed(self, node: Json) -> None:
        for volume in self._listed.get(name_of(node), ()):
            self._volumes.add(volume)
        for pod in self._world.pods.by("node", name_of(node)):
            self._wake_volumes(claim_keys(pod))

    def _wake_attached(self) -> None:
        for volume in self._attached_to:
            self._volumes.add(volume)

    async def _provision(self, key: Key) -> float | None:
        world = self._world
        claim = world.claims.get(*key)
        if not claim or deleting(claim) or claim["spec"].get("volumeName"):
            return None
        # Kubernetes sets this once it has found no existing volume that fits.
        driver = annotation(claim, "volume.kubernetes.io/storage-provisioner")
        name = f"pvc-{claim['metadata']['uid']}"
        if driver not in (ZONAL_DRIVER, LOCAL_DRIVER) or world.volumes.get("", name):
            return None
        storage_class = world.classes.get("", claim["spec"]["storageClassName"])
        if not storage_class:
            return 1
        if selected := annotation(claim, _SELECTED_NODE):
            if not (node := world.nodes.get("", selected)):
                # This tells the scheduler to choose again.
                await world.patch(world.claims, claim, {"metadata": {"annotations": {_SELECTED_NODE: None}}})
                return None
            zone = label(node, ZONE_LABEL)
        elif storage_class.get("volumeBindingMode") == "Immediate" and driver == ZONAL_DRIVER:
            zones = _allowed_zones(storage_class)
            zone = zones[zlib.crc32(key[1].encode()) % len(zones)]
        else:
            return None
        topology, place = (ZONE_LABEL, zone) if driver == ZONAL_DRIVER else (HOSTNAME_LABEL, selected)
        term = {"matchExpressions": [{"key": topology, "operator": "In", "values": [place]}]}
        spec = {
            "capacity": claim["spec"]["resources"]["requests"],
            "accessModes": claim["spec"]["accessModes"],
            "storageClassName": name_of(storage_class),
            "persistentVolumeReclaimPolicy": storage_class.get("reclaimPolicy", "Delete"),
            "claimRef": {"namespace": key[0], "name": key[1], "uid": claim["metadata"]["uid"]},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        }
        if driver == ZONAL_DRIVER:
            spec["csi"] = {"driver": driver, "volumeHandle": f"vol-{claim['metadata']['uid']}"}
        else:
            spec["local"] = {"path": f"/mnt/disks/{name}"}
        metadata = {"name": name, "annotations": {_PROVISIONED_BY: driver}}
        await world.create(world.volumes, {"metadata": metadata, "spec": spec})
        return None

    async def _sync(self, name: str) -> float | None:
        world = self._world
        volume = world.volumes.get("", name)
        users = self._users(volume) if volume else []
        if (node := self._attached_to.get(name)) and node not in map(node_of, users):
            claim = volume["spec"].get("claimRef", {}) if volume else {}
            scopes = (node, claim.get("namespace", ""), f"{claim.get('namespace')}/{claim.get('name')}")
            # Nobody can tell whether a silent Node still writes to the volume.
            stuck = world.faults.hits(Fault.HOLD_DETACH, scopes) or not world.alive(node)
            if stuck and not world.written_off(node):
                return None
            if left := self._delays.left(name, node, DETACH_SECONDS):
                return left
            await self._detach(name, node)
        self._delays.forget(name)
        if not volume:
            return None
        node = next(filter(world.alive, map(node_of, users)), None)
        if node and "csi" in volume["spec"] and name not in self._attached_to:
            await self._attach(volume, node)
        for pod in users:
            self.on_attached(pod)
        if name not in self._attached_to and _reclaimable(volume):
            await world.delete(world.volumes, volume)
        return None

    def _users(self, volume: Json) -> list[Json]:
        reference = volume["spec"].get("claimRef", {})
        key = (reference.get("namespace", ""), reference.get("name", ""))
        claim = self._world.claims.get(*key)
        if not claim or claim["spec"].get("volumeName") != name_of(volume):
            return []
        return [pod for pod in self._world.pods.by("claim", key) if node_of(pod) and not finished(pod)]

    async def _attach(self, volume: Json, node: str) -> None:
        api, name, csi = self._world.api, name_of(volume), volume["spec"]["csi"]
        spec = {"attacher": csi["driver"], "nodeName": node, "source": {"persistentVolumeName": name}}
        with suppress(Conflict):
            await api.create(VOLUME_ATTACHMENTS, {"metadata": {"name": f"csi-{name}"}, "spec": spec})
        await api.patch(
            VOLUME_ATTACHMENTS, "", f"csi-{name}", {"status": {"attached": True}}, subresource="status"
        )
        self._listed[node][name] = f"kubernetes.io/csi/{csi['driver']}^{csi['volumeHandle']}"
        await self._publish(node)
        self._attached_to[name] = node

    async def _detach(self, name: str, node: str) -> None:
        await self._world.api.delete(VOLUME_ATTACHMENTS, "", f"csi-{name}")
        self._listed[node].pop(name, None)
        await self._publish(node)
        del self._attached_to[name]

    async def _publish(self, node: str) -> None:
        async with self._listing[node]:
            listed = sorted(self._listed[node].values())
            status = {
                "volumesAttached": [{"name": each, "devicePath": ""} for each in listed] or None,
                "volumesInUse": listed or None,
            }
            with suppress(NotFound):
                await self._world.api.patch(NODES, "", node, {"status": status}, subresource="status")


def _allowed_zones(storage_class: Json) -> list[str]:
    terms = storage_class.get("allowedTopologies", ())
    rules = [rule for term in terms for rule in term["matchLabelExpressions"] if rule["key"] == ZONE_LABEL]
    return [zone for rule in rules for zone in rule["values"]] or list(ZONES)


def _reclaimable(volume: Json) -> bool:
    return (
        phase(volume) == "Released"
        and not deleting(volume)
        and volume["spec"].get("persistentVolumeReclaimPolicy") == "Delete"
        and annotation(volume, _PROVISIONED_BY) in (ZONAL_DRIVER, LOCAL_DRIVER)
    )
