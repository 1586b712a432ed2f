"""Admission, slow starts and the shapes of volume, as CloudNativePG alone meets them."""

import asyncio

import pytest

from cnpg_nstance.kube.resources import CONFIG_MAPS, PODS, VOLUME_ATTACHMENTS, VOLUMES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import local_host
from tests.harness.virtual.faults import KubeWire
from tests.harness.virtual.script import LOCAL_SCRATCH, Database, holds_for, on_virtual_clock, until


def refuse_pods(write):
    return (write.verb, write.plural) == ("create", "pods") and (403, "exceeded quota")


def container(db, instance):
    return db.pod(instance)["status"]["containerStatuses"][0]


@on_virtual_clock()
async def test_a_dry_run_meets_admission_first_and_changes_nothing(stage):
    async def rehearse(name):
        body = f'{{"metadata": {{"namespace": "default", "name": "{name}"}}}}'.encode()
        wire = KubeWire(stage.process)
        return (await wire.request("POST", CONFIG_MAPS.path("default"), {"dryRun": "All"}, body, ""))[0]

    await asyncio.sleep(10)
    before = stage.store.version, stage.active_at
    assert [await rehearse("new"), await rehearse("kube-root-ca.crt")] == [200, 409]
    stage.store.admission.append(lambda write: write.by_plugin and write.dry_run and (403, "no"))
    assert [await rehearse("new"), await rehearse("kube-root-ca.crt")] == [403, 403]
    assert (stage.store.version, stage.active_at) == before


@on_virtual_clock()
async def test_a_refused_pod_is_tried_again(stage):
    stage.store.admission.append(refuse_pods)
    db = Database(stage).create(1, plugin=False)
    assert await holds_for(60, lambda: not stage.store.all(PODS))
    stage.store.admission.clear()
    await db.settled()

    stage.store.admission.append(refuse_pods)
    db.delete_pod("db-1")
    await db.gone("db-1")
    assert await holds_for(60, lambda: not db.pods())
    stage.store.admission.clear()
    await db.settled()


@on_virtual_clock()
async def test_a_slow_start_has_no_restarts_and_a_crash_loop_has(stage):
    db = await Database(stage).start(1, plugin=False)
    db.slow_start(400)
    db.delete_pod("db-1")
    await db.gone("db-1")
    assert await holds_for(390, lambda: not db.serves("db-1"))
    assert container(db, "db-1").items() >= {"started": False, "restartCount": 0}.items()
    await until(lambda: db.serves("db-1"), "the start")
    assert container(db, "db-1")["started"]

    db.fault(Fault.POSTGRES_DOWN, "db-1")
    await asyncio.sleep(100)
    assert container(db, "db-1").items() >= {"started": False, "restartCount": 3}.items()
    db.fault(Fault.POSTGRES_DOWN, "db-1", on=False)
    await until(lambda: db.serves("db-1"), "the start")


@on_virtual_clock()
async def test_a_slow_clone(stage):
    db = await Database(stage).start(1, plugin=False)
    db.slow_clone(500)
    db.change(instances=2)
    assert await until(lambda: db.serves("db-2"), "the clone") > 560


@pytest.mark.parametrize(
    ("storage", "is_local"), [("host-path", True), ("topolvm", True), ("mayastor", False)]
)
@on_virtual_clock()
async def test_data_ends_with_its_vm_only_on_a_local_volume(stage, storage, is_local):
    db = await Database(stage).start(1, plugin=False, storage=storage)
    assert bool(stage.store.all(VOLUME_ATTACHMENTS)) != is_local
    stage.cloud.kill(db.vm("db-1"))
    assert bool(stage.postgres.copies(db.key)) != is_local


@on_virtual_clock()
async def test_a_temporary_tablespace_can_be_local_beside_data_on_the_network(stage):
    db = await Database(stage).start(1, plugin=False, tablespaces=LOCAL_SCRATCH)
    hosts = {each["spec"]["claimRef"]["name"]: local_host(each) for each in stage.store.all(VOLUMES)}
    assert hosts == {"db-1": "", "db-1-tbs-scratch": db.node("db-1")}
