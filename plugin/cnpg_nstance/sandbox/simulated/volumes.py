"""Storage: CSI drivers that attach network volumes, and provisioners of node-local ones."""

import asyncio
import zlib
from collections.abc import Callable, Mapping

from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import (
    FIRST_HOST_ANNOTATION,
    HOSTNAME_LABEL,
    LVM_NODE_LABEL,
    ZONE_LABEL,
    Key,
    annotation,
    deleting,
    finished,
    key_of,
    label,
    local_host,
    name_of,
    node_of,
    phase,
)
from cnpg_nstance.sandbox.simulated.attachments import Attachments, needs_attaching
from cnpg_nstance.sandbox.simulated.cloud import (
    LVM_DRIVER,
    MAYASTOR_DRIVER,
    MAYASTOR_LABEL,
    ZONAL_DRIVER,
    ZONES,
)
from cnpg_nstance.sandbox.world import World, claim_keys, on_event

LOCAL_DRIVER = "local.sandbox.cnpg.nstance.dev"
HOST_PATH_DRIVER = "host-path.sandbox.cnpg.nstance.dev"
# By the name of a storage class, its provisioner.
CLASSES = {"zonal": ZONAL_DRIVER, "local": LOCAL_DRIVER}
MORE_CLASSES = {"host-path": HOST_PATH_DRIVER, "mayastor": MAYASTOR_DRIVER, "topolvm": LVM_DRIVER}
_DRIVERS = {*CLASSES.values(), *MORE_CLASSES.values()}

_PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
_SELECTED_NODE = "volume.kubernetes.io/selected-node"


class Volumes:
    def __init__(self, world: World) -> None:
        self.on_attached: Callable[[Json], None] = lambda pod: None
        self._world = world
        self._claims = WorkQueue[Key]()
        self._volumes = WorkQueue[str]()
        self._attachments = Attachments(world, self._volumes.add)
        on_event(world.claims, self._claim_changed)
        on_event(world.volumes, lambda volume: self._volumes.add(name_of(volume)))
        on_event(world.pods, lambda pod: self._wake_volumes(claim_keys(pod)))
        world.on_node(self._node_changed)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._claims.run(self._provision, self._world.workers))
            group.create_task(self._volumes.run(self._sync, self._world.workers))

    async def add_classes(self, classes: Mapping[str, str] = CLASSES) -> None:
        for name, driver in classes.items():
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
                needs_attaching(volume) and not self._attachments.usable_on(name_of(volume), node_of(pod))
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

    def _node_changed(self, node: str) -> None:
        for pod in self._world.pods.by("node", node):
            self._wake_volumes(claim_keys(pod))

    async def _provision(self, key: Key) -> float | None:
        world = self._world
        claim = world.claims.get(*key)
        if not claim or deleting(claim) or claim["spec"].get("volumeName"):
            return None
        # Kubernetes sets this once it has found no existing volume that fits.
        driver = annotation(claim, "volume.kubernetes.io/storage-provisioner")
        name = f"pvc-{claim['metadata']['uid']}"
        if driver not in _DRIVERS or world.volumes.get("", name):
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
        spec = {
            "capacity": claim["spec"]["resources"]["requests"],
            "accessModes": claim["spec"]["accessModes"],
            "storageClassName": name_of(storage_class),
            "persistentVolumeReclaimPolicy": storage_class.get("reclaimPolicy", "Delete"),
            "claimRef": {"namespace": key[0], "name": key[1], "uid": claim["metadata"]["uid"]},
            **_source(driver, claim["metadata"]["uid"], zone, selected),
        }
        metadata = {"name": name, "annotations": {_PROVISIONED_BY: driver}}
        await world.create(world.volumes, {"metadata": metadata, "spec": spec})
        return None

    async def _sync(self, name: str) -> float | None:
        world = self._world
        volume = world.volumes.get("", name)
        users = self._users(volume) if volume else []
        if volume and users and "hostPath" in volume["spec"] and not local_host(volume):
            note = {"metadata": {"annotations": {FIRST_HOST_ANNOTATION: node_of(users[0])}}}
            volume = await world.patch(world.volumes, volume, note)
        left = await self._attachments.sync(name, volume, [node_of(pod) for pod in users])
        for pod in users:
            self.on_attached(pod)
        if volume and not self._attachments.holds(name) and _reclaimable(volume):
            await world.delete(world.volumes, volume)
        return left

    def _users(self, volume: Json) -> list[Json]:
        reference = volume["spec"].get("claimRef", {})
        key = (reference.get("namespace", ""), reference.get("name", ""))
        claim = self._world.claims.get(*key)
        if not claim or claim["spec"].get("volumeName") != name_of(volume):
            return []
        return [pod for pod in self._world.pods.by("claim", key) if node_of(pod) and not finished(pod)]


def _source(driver: str, uid: str, zone: str, node: str) -> Json:
    """The part of a volume's spec that says what it is, and which Nodes may use it."""
    path = {"path": f"/mnt/disks/pvc-{uid}"}
    if driver == HOST_PATH_DRIVER:
        return {"hostPath": path}
    key, value = {
        ZONAL_DRIVER: (ZONE_LABEL, zone),
        LOCAL_DRIVER: (HOSTNAME_LABEL, node),
        MAYASTOR_DRIVER: (MAYASTOR_LABEL, "mayastor"),
        LVM_DRIVER: (LVM_NODE_LABEL, node),
    }[driver]
    term = {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}
    source = (
        {"local": path}
        if driver == LOCAL_DRIVER
        else {"csi": {"driver": driver, "volumeHandle": f"vol-{uid}"}}
    )
    return {**source, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}


def _allowed_zones(storage_class: Json) -> list[str]:
    terms = storage_class.get("allowedTopologies", ())
    rules = [rule for term in terms for rule in term["matchLabelExpressions"] if rule["key"] == ZONE_LABEL]
    return [zone for rule in rules for zone in rule["values"]] or list(ZONES)


def _reclaimable(volume: Json) -> bool:
    return (
        phase(volume) == "Released"
        and not deleting(volume)
        and volume["spec"].get("persistentVolumeReclaimPolicy") == "Delete"
        and annotation(volume, _PROVISIONED_BY) in _DRIVERS
    )
