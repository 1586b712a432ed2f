"""Objects that a backup tool creates again: without owners, status, or a pod's Node."""

from copy import deepcopy

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, NAMESPACES, PODS
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, story

RESTORE_WAIT = {"name": "restore-wait", "image": "velero"}


def back_up(stage, *, files):
    saved = []
    for resource in (CLAIMS, PODS):
        for obj in deepcopy(stage.store.all(resource)):
            metadata = {key: obj["metadata"].get(key, {}) for key in ("name", "labels", "annotations")}
            metadata["annotations"].pop("volume.kubernetes.io/selected-node", None)
            spec = {key: value for key, value in obj["spec"].items() if key not in ("nodeName", "volumeName")}
            if resource is PODS and files:
                spec["initContainers"] = [RESTORE_WAIT, *spec.get("initContainers", ())]
            saved.append((resource, metadata, spec))
    return saved


def restore(stage, saved, namespace):
    for resource, metadata, spec in saved:
        stage.store.create(resource, {"metadata": {**metadata, "namespace": namespace}, "spec": spec})


@story()
async def test_the_pods_of_a_file_restore_get_their_vms_before_the_claims_are_adopted(stage):
    db = await Database(stage).start(2)
    saved = back_up(stage, files=True)
    stage.store.delete(CLUSTERS, *db.key)
    await until(lambda: not (stage.cloud.live() or db.claims() or db.pods()), "the end of the original")
    restore(stage, saved, "default")
    restored = {name: pod["metadata"]["uid"] for name, pod in db.pods().items()}
    ran = set()
    stage.store.listeners.append(
        lambda kind, old, new: (
            new and new.get("status", {}).get("phase") == "Running" and ran.add(new["metadata"]["uid"])
        )
    )
    db.create(2)
    await db.settled()
    assert ran >= set(restored.values())
    assert db.events("Restoring")
    uid = stage.store.need(CLUSTERS, *db.key)["metadata"]["uid"]
    assert {pod["spec"]["nodeSelector"][names.NODE_CLUSTER_LABEL] for pod in db.pods().values()} == {uid}
    assert len(stage.cloud.live()) == 2


@pytest.mark.parametrize("files", [False, True])
@story()
async def test_a_copy_in_another_namespace_does_not_stay_on_the_originals_vms(stage, files):
    db = await Database(stage).start(2)
    pods = db.pods()
    stage.store.create(NAMESPACES, {"metadata": {"name": "copy"}})
    stage.timings.attach = 60  # it keeps the copies Pending, as their restore would
    copy = Database(stage, namespace="copy")
    restore(stage, back_up(stage, files=files), "copy")
    if files:
        assert "copy/db-" in await db.shows("Restoring")
        assert await holds_for(30, lambda: len(copy.pods()) == 2)
    await until(lambda: not copy.pods(), "the copies to go")
    assert db.events("CopiedPod")
    assert db.pods() == pods
    await copy.start(2)
    assert not set(map(id, copy.vms())) & set(map(id, db.vms()))
