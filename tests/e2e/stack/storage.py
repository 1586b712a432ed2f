"""The storage classes' controllers: they make, attach and delete volumes, each of which is a folder."""

import asyncio
import shutil

from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import STORAGE_CLASSES, VOLUME_ATTACHMENTS, VOLUMES, Resource
from cnpg_nstance.sandbox.objects import HOSTNAME_LABEL, ZONE_LABEL, annotation, key_of, name_of, phase
from tests.e2e.stack.csi import DRIVER

_CSI_DRIVERS = Resource("storage.k8s.io/v1", "CSIDriver", "csidrivers", namespaced=False)
_PROVISIONERS = {
    "zonal": DRIVER,
    "local": "local.e2e.cnpg.nstance.dev",
    "host-path": "host.e2e.cnpg.nstance.dev",
}


class Storage:
    def __init__(self, api, watches, cloud):
        self._api, self._watches, self._cloud = api, watches, cloud

    async def add_classes(self):
        driver = {"attachRequired": True, "fsGroupPolicy": "File"}
        await self._api.create(_CSI_DRIVERS, {"metadata": {"name": DRIVER}, "spec": driver})
        for name, provisioner in _PROVISIONERS.items():
            metadata = {
                "name": name,
                "annotations": {"storageclass.kubernetes.io/is-default-class": str(name == "zonal").lower()},
            }
            body = {"metadata": metadata, "provisioner": provisioner}
            await self._api.create(STORAGE_CLASSES, body | {"volumeBindingMode": "WaitForFirstConsumer"})

    async def run(self):
        watches = self._watches
        await asyncio.gather(
            _control(watches.claims, self._provision),
            _control(watches.attachments, self._attach),
            _control(watches.volumes, self._reclaim),
        )

    async def _provision(self, claim):
        name, kind = f"pvc-{claim['metadata']['uid']}", claim["spec"]["storageClassName"]
        node = annotation(claim, "volume.kubernetes.io/selected-node")
        if not node or claim["spec"].get("volumeName") or self._watches.volumes.get("", name):
            return
        vm = self._cloud.vms[node]
        if kind == "zonal":
            (vm.site.volumes / name).mkdir(exist_ok=True)
            source, key, place = {"csi": {"driver": DRIVER, "volumeHandle": name}}, ZONE_LABEL, vm.zone
        else:
            (vm.var / name).mkdir(parents=True, exist_ok=True)
            source, key, place = {"local": {"path": f"/var/{name}"}}, HOSTNAME_LABEL, node
        term = {"matchExpressions": [{"key": key, "operator": "In", "values": [place]}]}
        source["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
        if kind == "host-path":  # as made by hand: nothing tells the scheduler where its data is
            (vm.var / name).chmod(0o777)
            source = {"hostPath": {"path": f"/var/{name}"}}
        spec = {
            **source,
            "capacity": claim["spec"]["resources"]["requests"],
            "accessModes": claim["spec"]["accessModes"],
            "storageClassName": kind,
            "persistentVolumeReclaimPolicy": "Delete",
            "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
        }
        metadata = {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": _PROVISIONERS[kind]}}
        self._watches.volumes.observe(await self._api.create(VOLUMES, {"metadata": metadata, "spec": spec}))

    async def _attach(self, attachment):
        if self._cloud.may_write_to(attachment["spec"]["source"]["persistentVolumeName"]):
            return 1
        if not attachment["status"].get("attached"):
            attached = {"status": {"attached": True}}
            await self._api.patch(VOLUME_ATTACHMENTS, "", name_of(attachment), attached, subresource="status")
        return None

    async def _reclaim(self, volume):
        if phase(volume) == "Released":
            name = name_of(volume)
            await self._api.delete(VOLUMES, "", name)
            for folder in (self._cloud.site.volumes, *(vm.var for vm in self._cloud.vms.values())):
                await asyncio.to_thread(shutil.rmtree, folder / name, ignore_errors=True)


async def _control(cache, step):
    async def handle(key):
        return await step(obj) if (obj := cache.get(*key)) else None

    queue = WorkQueue()
    cache.on_change(lambda old, new: queue.add(key_of(new or old)))
    await queue.run(handle, workers=1)
