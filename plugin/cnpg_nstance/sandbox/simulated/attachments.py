"""The attach/detach controller and the zonal driver's attacher."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from cnpg_nstance.kube.errors import Conflict, NotFound
from cnpg_nstance.kube.resources import NODES, VOLUME_ATTACHMENTS, Json
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import deleting, out_of_service
from cnpg_nstance.sandbox.simulated.cloud import LVM_DRIVER
from cnpg_nstance.sandbox.world import Delays, World

_FINALIZER = "external-attacher/sandbox"


def needs_attaching(volume: Json) -> bool:
    return "csi" in volume["spec"] and volume["spec"]["csi"]["driver"] != LVM_DRIVER


@dataclass
class _Attachment:
    volume: str
    node: str
    driver: str
    handle: str
    scopes: tuple[str, ...]
    uid: str = ""
    attached: bool = False
    # The controller has let go of it, and the Node's status no longer lists it.
    released: bool = False
    # Its VolumeAttachment was deleted, by the controller or by hand.
    deleted: bool = False
    detached: bool = False
    delays: Delays = field(default_factory=Delays)

    @property
    def name(self) -> str:
        return "csi-" + hashlib.sha256(f"{self.handle}{self.driver}{self.node}".encode()).hexdigest()

    def left(self, step: str, seconds: float) -> float:
        return self.delays.left(step, step, seconds)


class Attachments:
    """A volume is attached to one Node at a time, and only after its last detach has ended."""

    def __init__(self, world: World, wake: Callable[[str], None]) -> None:
        """`wake` asks for a `sync` of the volume of that name."""
        self._world = world
        self._wake = wake
        self._by_volume: dict[str, _Attachment] = {}
        self._by_node: defaultdict[str, dict[str, _Attachment]] = defaultdict(dict)
        self._listing = defaultdict[str, asyncio.Lock](asyncio.Lock)
        world.attachments.on_change(self._attachment_changed)
        world.on_node(lambda node: self._wake_all(self._by_node.get(node, {})))
        world.faults.on_change(lambda: self._wake_all(self._by_volume))

    def holds(self, volume: str) -> bool:
        return volume in self._by_volume

    def usable_on(self, volume: str, node: str) -> bool:
        found = self._by_volume.get(volume)
        return bool(found and found.node == node and found.attached and not (found.released or found.deleted))

    async def sync(self, name: str, volume: Json | None, nodes: list[str]) -> float | None:
        """`nodes` have a pod that uses the volume. Returns the seconds until the next step, if one is due."""
        if current := self._by_volume.get(name):
            left = await self._advance(current, wanted=current.node in nodes)
            if name in self._by_volume:
                return left
        node = next((n for n in nodes if self._world.alive(n) and n not in self._world.driverless), None)
        if not (node and volume and needs_attaching(volume)):
            return None
        csi, claim = volume["spec"]["csi"], volume["spec"]["claimRef"]
        scopes = (node, claim["namespace"], f"{claim['namespace']}/{claim['name']}")
        new = _Attachment(name, node, csi["driver"], csi["volumeHandle"], scopes)
        self._by_volume[name] = self._by_node[node][name] = new
        return await self._attach(new)

    def _wake_all(self, volumes: dict[str, _Attachment]) -> None:
        for volume in volumes:
            self._wake(volume)

    def _attachment_changed(self, old: Json | None, new: Json | None) -> None:
        obj = new or old or {}
        found = self._by_volume.get(obj["spec"]["source"].get("persistentVolumeName", ""))
        if found and found.uid == obj["metadata"]["uid"] and (not new or deleting(new)):
            found.deleted = True
            self._wake(found.volume)

    async def _advance(self, attachment: _Attachment, *, wanted: bool) -> float | None:
        if attachment.released or attachment.deleted:
            return await self._detach(attachment)
        if wanted:
            attachment.delays.forget("unmount")
            attachment.delays.forget("force")
            return None if attachment.attached else await self._attach(attachment)
        if (left := self._until_unmounted(attachment)) != 0:
            return left
        attachment.released = True
        return await self._detach(attachment)

    def _until_unmounted(self, attachment: _Attachment) -> float | None:
        """Seconds until the controller takes it that no pod writes to the volume. None is not yet known."""
        world, node = self._world, self._world.nodes.get("", attachment.node)
        # The taint is read from the Node, so a deleted Node frees nothing.
        if not attachment.attached or (node and out_of_service(node)):
            return 0
        forced_in = attachment.left("force", world.timings.forced_detach)
        if world.alive(attachment.node) and not world.faults.hits(Fault.HOLD_DETACH, attachment.scopes):
            return attachment.left("unmount", world.timings.unmount)
        return None if world.reads_ready(attachment.node) else forced_in

    async def _attach(self, attachment: _Attachment) -> float | None:
        api = self._world.api
        if not attachment.uid:
            attachment.uid = (await self._create(attachment))["metadata"]["uid"]
        if left := attachment.left("attach", self._world.timings.attach):
            return left
        status = {"status": {"attached": True}}
        await api.patch(VOLUME_ATTACHMENTS, "", attachment.name, status, subresource="status")
        await self._publish(attachment.node, also=attachment)
        attachment.attached = True
        return None

    async def _create(self, attachment: _Attachment) -> Json:
        source = {"persistentVolumeName": attachment.volume}
        body = {
            "metadata": {"name": attachment.name, "finalizers": [_FINALIZER]},
            "spec": {"attacher": attachment.driver, "nodeName": attachment.node, "source": source},
        }
        try:
            return await self._world.api.create(VOLUME_ATTACHMENTS, body)
        except Conflict:  # an earlier try got through
            if found := await self._world.api.get(VOLUME_ATTACHMENTS, "", attachment.name):
                return found
            raise

    async def _detach(self, attachment: _Attachment) -> float | None:
        """The Node's status changes when a detach starts. Only the VolumeAttachment shows when it ends."""
        api, timings = self._world.api, self._world.timings
        if not attachment.deleted:
            await self._publish(attachment.node)
            await api.delete(VOLUME_ATTACHMENTS, "", attachment.name)
            attachment.deleted = True
        if not attachment.detached:
            if left := attachment.left("detach", timings.detach):
                return left
            with suppress(NotFound):
                await api.patch(VOLUME_ATTACHMENTS, "", attachment.name, {"metadata": {"finalizers": None}})
            attachment.detached = True
        if not attachment.released:
            if left := attachment.left("check", timings.attachment_check):
                return left
            attachment.attached = False
            await self._publish(attachment.node)
        del self._by_volume[attachment.volume], self._by_node[attachment.node][attachment.volume]
        return None

    async def _publish(self, node: str, also: _Attachment | None = None) -> None:
        async with self._listing[node]:
            listed = sorted(
                f"kubernetes.io/csi/{each.driver}^{each.handle}"
                for each in self._by_node[node].values()
                if each is also or (each.attached and not each.released)
            )
            status = {
                "volumesAttached": [{"name": each, "devicePath": ""} for each in listed] or None,
                "volumesInUse": listed or None,
            }
            with suppress(NotFound):
                await self._world.api.patch(NODES, "", node, {"status": status}, subresource="status")
