"""Volumes that do not name their Node by its host name: on a host's disk, or on the network after all."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.replicas import CATALOGS, LONGHORN
from cnpg_nstance.kube.resources import CLAIMS, NODES, POSTGRES_MACHINES, VOLUMES
from cnpg_nstance.kube.volumes import SHARED_ANNOTATION
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import name_of
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import LOCAL_SCRATCH, holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, bought, story
from tests.simulated.clouds.test_storage import as_longhorn

ON_A_HOST = ["host-path", "topolvm"]


@pytest.mark.parametrize("storage", ON_A_HOST)
@story()
async def test_the_only_copy_keeps_its_vm_through_a_resize_and_hibernation(stage, storage):
    db = await Database(stage).start(1, storage=storage)
    vm = db.vm("db-1")
    db.resize()
    await db.shows("OnlyCopy")
    await db.hibernate()
    stage.process.crash()
    await db.shows("VolumeRetained")
    db.wake()
    await db.settled()
    assert (db.vms(), bought(stage)) == ([vm], [vm])


@story()
async def test_a_record_that_never_noted_its_host_path_volume_keeps_it_too(stage):
    db = await Database(stage).start(1, storage="host-path")
    vm = db.vm("db-1")
    await db.hibernate()
    (claim,) = stage.store.all(CLAIMS)
    static = {"metadata": {"annotations": {"volume.kubernetes.io/selected-node": None}}}
    stage.store.patch(CLAIMS, "default", name_of(claim), static)
    forgotten = {"metadata": {"annotations": {names.NOTES_ANNOTATION: None}}}
    stage.store.patch(POSTGRES_MACHINES, "default", "db-vm1", forgotten)
    stage.process.crash()
    await asyncio.sleep(60)
    db.wake()
    await db.settled()
    assert (db.vms(), bought(stage)) == ([vm], [vm])


@story()
async def test_a_pod_on_a_host_path_volume_can_go_to_no_other_node(stage):
    db = await Database(stage).start(1, storage="host-path")
    node = db.node("db-1")
    db.delete_pod("db-1")
    await db.gone("db-1")
    await db.settled()
    assert db.pod("db-1")["spec"]["nodeSelector"]["kubernetes.io/hostname"] == node


@pytest.mark.parametrize("storage", ON_A_HOST)
@story()
async def test_a_lost_replica_is_rebuilt_and_a_lost_only_copy_is_not_started_empty(stage, storage):
    db, single = await asyncio.gather(
        Database(stage).start(2, storage=storage), Database(stage, "single").start(1, storage=storage)
    )
    claims = db.claims()
    stage.cloud.kill(db.vm("db-2"))
    stage.cloud.kill(single.vm("single-1"))
    await single.shows("DataLost")
    await db.settled()
    assert [db.claims()[name] == uid for name, uid in sorted(claims.items())] == [True, False]
    assert (single.node("single-1"), len(bought(stage))) == ("", 4)


@story()
async def test_a_host_path_that_is_declared_shared_keeps_no_vm(stage):
    db = await Database(stage).start(1, storage="host-path")
    (volume,) = stage.store.all(VOLUMES)
    await db.hibernate()
    assert stage.cloud.live()
    stage.store.patch(
        VOLUMES, "", name_of(volume), {"metadata": {"annotations": {SHARED_ANNOTATION: "true"}}}
    )
    await until(lambda: not stage.store.all(POSTGRES_MACHINES), "the release")


@story()
async def test_volumes_whose_label_every_node_has_follow_their_instances(stage):
    pool = {"metadata": {"namespace": "default", "name": "pool"}, "spec": {"node": "worker-zone-a"}}
    stage.store.create(CATALOGS[1].resource, pool)
    db = await Database(stage).start(3, WRITERS, storage="mayastor")
    claims = db.claims()
    assert len(bought(stage)) == 3
    lost = db.vm("db-2")
    stage.cloud.kill(lost)
    await until(lambda: db.vm("db-2") not in (None, lost), "the repair")
    await db.settled()
    old = db.vms()
    db.resize()
    await db.leaves(old)
    assert (db.claims(), len(bought(stage)), db.events("DataLost")) == (claims, 7, [])
    db.assert_unharmed()


def under_an_unknown_label(stage, value_of):
    """The zonal driver's volumes select example.com/cell, which only our Nodes have."""
    key, later = "example.com/cell", asyncio.get_running_loop().call_soon

    def relabel(kind, old, new):
        if kind == kind_of(NODES) and not old and not name_of(new).startswith("worker"):
            later(stage.store.patch, NODES, "", name_of(new), {"metadata": {"labels": {key: value_of(new)}}})
        elif kind == kind_of(VOLUMES) and not old:
            claim = stage.store.need(CLAIMS, "default", new["spec"]["claimRef"]["name"])
            node = stage.store.need(
                NODES, "", claim["metadata"]["annotations"]["volume.kubernetes.io/selected-node"]
            )
            term = {"matchExpressions": [{"key": key, "operator": "In", "values": [value_of(node)]}]}
            affinity = {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
            later(stage.store.patch, VOLUMES, "", name_of(new), {"spec": affinity})

    stage.store.listeners.append(relabel)


@story()
async def test_a_volume_that_admits_one_node_keeps_its_vm_until_a_second_is_admitted(stage):
    under_an_unknown_label(stage, lambda node: "blue")
    db = await Database(stage).start(1)
    old = db.vms()
    await db.hibernate()
    assert SHARED_ANNOTATION in await db.shows("VolumeRetained")
    db.wake()
    await db.settled()
    assert db.vms() == old
    db.resize()
    await db.leaves(old)
    assert db.types() == ["large"]


@story()
async def test_a_label_that_differs_on_each_new_node_makes_its_volume_local(stage):
    under_an_unknown_label(stage, lambda node: node["metadata"]["uid"])
    db = await Database(stage).start(1)
    old = db.vms()
    db.resize()
    await asyncio.sleep(900)
    assert (db.vms(), db.is_healthy()) == (old, True)
    assert len(bought(stage)) == 2
    assert "OnlyCopy" in await db.reasons()


@story()
async def test_longhorn_keeps_only_the_vm_that_has_a_replica(stage):
    as_longhorn(stage)
    db = await Database(stage).start(2)
    kept, empty = db.vms()
    replicas = CATALOGS[0].resource
    for name, node in (("here", kept.node), ("there", "worker-zone-a")):
        stage.store.create(
            replicas, {"metadata": {"namespace": "default", "name": name}, "spec": {"nodeID": node}}
        )
    await db.hibernate()
    message = await db.shows("StorageOnVM")
    assert (LONGHORN in message, "in here" in message) == (True, True)
    assert (kept.ended_by, empty.ended_by) == (None, "terminated")
    stage.store.delete(replicas, "default", "here")
    await until(lambda: kept.ended_by, "the last VM to go")


# A temporary tablespace on a local volume


@pytest.mark.parametrize("blow", ["resize", "loss", "hibernation"])
@story()
async def test_a_temporary_tablespace_gets_a_new_claim_on_the_new_vm(stage, blow):
    db = await Database(stage).start(1, tablespaces=LOCAL_SCRATCH)
    claims, old = db.claims(), db.vms()
    if blow == "resize":
        db.resize()
    elif blow == "loss":
        stage.cloud.kill(old[0])
    else:
        await db.hibernate()
        db.wake()
    await db.leaves(old)
    assert {name: db.claims()[name] == uid for name, uid in claims.items()} == {
        "db-1": True,
        "db-1-tbs-scratch": False,
    }
    assert (len(stage.cloud.live()), await db.reasons()) == (1, {})


@story()
async def test_a_crash_after_the_scratch_claims_deletion_leaves_no_instance_down(stage):
    db = await Database(stage).start(1, tablespaces=LOCAL_SCRATCH)
    crashes = []

    def crash(kind, old, new):
        if kind == kind_of(CLAIMS) and not new:
            crashes.append(asyncio.get_running_loop().call_soon(stage.process.crash))

    stage.store.listeners.append(crash)
    old = db.vms()
    db.resize()
    await db.leaves(old)
    assert len(crashes) == 1


@story()
async def test_a_primary_with_a_temporary_tablespace_returns_with_its_last_commits(stage):
    db = await Database(stage).start(2, WRITERS, tablespaces=LOCAL_SCRATCH)
    pgdata = db.claims()["db-1"]
    db.fault(Fault.POSTGRES_DOWN, "db-2")
    vm = await db.give_notice("db-1")
    await until(db.fences, "the fence")
    db.fault(Fault.POSTGRES_DOWN, "db-2", on=False)
    await db.leaves([vm])
    assert db.claims()["db-1"] == pgdata
    db.assert_unharmed()


# A claim that is deleted under a primary


@story()
async def test_a_primary_whose_claim_was_deleted_serves_and_hands_over_under_a_notice(stage):
    db = await Database(stage).start(2, WRITERS)
    stage.store.delete(CLAIMS, "default", "db-1")
    assert await holds_for(60, lambda: db.serves("db-1"))
    assert "NoHealthyPrimary" not in await db.reasons()
    vm = await db.give_notice("db-1", 600)
    assert await until(lambda: db.primary() == "db-2", "the switchover") < 30
    await db.leaves([vm])
    assert (db.tally().lost, vm.ended_by) == (0, "terminated")


@story()
async def test_a_resize_does_not_stop_the_pod_that_keeps_a_deleted_claim(stage):
    db = await Database(stage).start(1)
    stage.store.delete(CLAIMS, "default", "db-1")
    db.resize()
    await db.shows("OnlyCopy")
    assert await holds_for(300, lambda: db.serves("db-1"))
