"""Storage drivers: those that are slow to start, keep data on the VMs, or delete claims with a Node."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.config.model import Storage
from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, CSI_NODES, EVENTS, NODES, VOLUMES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import name_of
from cnpg_nstance.sandbox.simulated.cloud import ZONAL_DRIVER
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, set_config, story
from tests.simulated.clouds.test_endings import die_unnoticed
from tests.simulated.clouds.test_life import leftovers

LONGHORN = "driver.longhorn.io"


def warnings(stage):
    return [each["reason"] for each in stage.store.all(EVENTS) if each["type"] == "Warning"]


def as_longhorn(stage):
    """Its volumes are the zonal ones under another name, and its driver runs on every Node."""

    def rename(kind, old, new):
        if kind == kind_of(VOLUMES) and not old:
            change = VOLUMES, {"spec": {"csi": {"driver": LONGHORN}}}
        elif kind == kind_of(CSI_NODES) and not old:
            change = CSI_NODES, {"spec": {"drivers": [{"name": LONGHORN}]}}
        else:
            return
        asyncio.get_running_loop().call_soon(stage.store.patch, change[0], "", name_of(new), change[1])

    stage.store.listeners.append(rename)


@story()
async def test_longhorn_keeps_its_vms_through_hibernation_and_they_serve_again(stage):
    as_longhorn(stage)
    db = await Database(stage).start(2)
    await db.hibernate()
    message = await db.shows("StorageOnVM")
    assert LONGHORN in message
    assert "storage.not_on_vms" in message
    assert await holds_for(1200, lambda: len(stage.cloud.live()) == 2)
    db.wake()
    await db.settled()
    assert len(stage.cloud.ledger()) == 2


@story()
async def test_longhorn_keeps_the_old_vm_of_a_move_until_a_person_clears_it(stage):
    as_longhorn(stage)
    db = await Database(stage).start(2)
    old = stage.cloud.live()
    db.resize()
    await until(lambda: db.types() == ["large"] * 2, "the resize")
    await db.settled()
    assert [vm.ended_by for vm in old] == [None, None]
    cleared = {"metadata": {"annotations": {names.NODE_NO_STORAGE_ANNOTATION: "true"}}}
    stage.store.patch(NODES, "", old[0].node, cleared)
    await db.settled()
    assert [vm.ended_by for vm in old] == ["terminated", None]


@story()
async def test_a_vm_may_hold_another_clusters_data_and_goes_with_the_drivers_last_volume(stage):
    as_longhorn(stage)
    db, other = await asyncio.gather(Database(stage).start(1), Database(stage, "other").start(1))
    stage.store.delete(CLUSTERS, *db.key)
    await asyncio.sleep(60)
    for each in stage.store.all(CSI_NODES):  # as while the driver restarts
        stage.store.patch(CSI_NODES, "", name_of(each), {"spec": {"drivers": []}})
    assert await holds_for(600, lambda: len(stage.cloud.live()) == 2)
    stage.store.delete(CLUSTERS, *other.key)
    await until(lambda: not stage.cloud.live(), "the VMs to go")


@pytest.mark.parametrize(
    ("storage", "longhorn", "kept"),
    [(Storage(not_on_vms=(LONGHORN,)), True, 0), (Storage(on_vms=(ZONAL_DRIVER,)), False, 1)],
)
@story()
async def test_an_administrator_says_which_drivers_keep_data_on_our_vms(stage, storage, longhorn, kept):
    set_config(stage, storage=storage)
    if longhorn:
        as_longhorn(stage)
    db = await Database(stage).start(1)
    await db.hibernate()
    assert len(stage.cloud.live()) == kept


@pytest.mark.parametrize(("cloud", "state"), [("aws", "stopped"), ("gcp", "deleted")])
@story()
async def test_a_vm_that_is_off_keeps_its_storage_until_a_person_gives_it_up(stage, cloud, state):
    as_longhorn(stage)
    db = await Database(stage).start(1)
    vm = die_unnoticed(stage, db.vm("db-1"), state)
    assert await holds_for(900, lambda: vm in stage.cloud.undeleted())
    assert LONGHORN in await db.shows("NodeNotReady")
    await ask_for_replacement(stage.api, db.key[0], "db-1", assume_lost=True)
    await db.settled()
    assert leftovers(stage) == []


@story(cloud="aws")
async def test_a_vm_that_has_vanished_has_no_storage_to_keep(stage):
    as_longhorn(stage)
    db = await Database(stage).start(1)
    vm = die_unnoticed(stage, db.vm("db-1"), "")
    await until(lambda: db.vm("db-1") not in (None, vm) and db.is_healthy(), "the repair")


@story()
async def test_a_move_waits_quietly_for_the_storage_driver(stage):
    db = await Database(stage).start(1, WRITERS)
    stage.faults.switch(Fault.HOLD_DRIVER, "large", on=True)
    db.resize()
    assert await holds_for(300, lambda: db.serves("db-1") and db.types() == ["small"])
    assert ZONAL_DRIVER in await db.shows("NewVM")
    stage.faults.switch(Fault.HOLD_DRIVER, "large", on=False)
    await until(lambda: db.types() == ["large"], "the resize")
    await db.settled()
    assert warnings(stage) == []


@story()
async def test_a_driver_that_never_comes_is_named_with_our_taint(stage):
    db = await Database(stage).start(1, WRITERS)
    stage.faults.switch(Fault.HOLD_DRIVER, "large", on=True)
    db.resize()
    message = await db.shows("DoesNotFit")
    assert ZONAL_DRIVER in message
    assert names.TAINT in message
    assert db.tally().fresh_gap < 1


@story()
async def test_topolvm_keeps_the_node_of_the_lost_only_copy_so_that_its_claims_stay(stage):
    db = await Database(stage).start(1, storage="local")
    node, (volume,) = db.node("db-1"), stage.store.all(VOLUMES)
    csi = {"csi": {"driver": "topolvm.io", "volumeHandle": "lv"}}
    stage.cloud.kill(db.vm("db-1"))
    stage.store.patch(VOLUMES, "", name_of(volume), {"spec": csi})
    await db.shows("DataLost")
    assert await holds_for(600, lambda: stage.store.get(NODES, "", node) and stage.store.all(CLAIMS))
    stage.store.delete(CLUSTERS, *db.key)
    await until(lambda: not stage.store.get(NODES, "", node), "the Node to go")
