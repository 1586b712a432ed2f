"""A copy is discarded only beside a safe one, and what is said of the copies is true."""

import asyncio

import pytest

from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.resources import NODES, PODS
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import deleting, ready
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import until, within
from tests.harness.virtual.story import Database, story

SCRATCH = {"name": "scratch", "temporary": True, "storage": {"size": "1Gi", "storageClass": "local"}}


async def stopping_local_replica(stage, begin):
    """Two instances. The replica's pod is Terminating, and stays so until the fault is switched off."""
    db = await Database(stage).start(2, WRITERS, storage="local")
    db.fault(Fault.HOLD_SHUTDOWN, "db-2")
    await begin(db)
    await until(lambda: deleting(db.pod("db-2")), "the replica to stop")
    return db


async def rebuild(db):
    db.set_parameters(instanceType="large", rebuildReplicas="true")


async def notice(db):
    await db.give_notice("db-2", 600)


@story()
async def test_a_replica_that_is_being_rebuilt_takes_over_from_a_primary_under_notice(stage):
    db = await stopping_local_replica(stage, rebuild)
    claim = db.claims()["db-2"]
    await db.give_notice("db-1")
    db.fault(Fault.HOLD_SHUTDOWN, "db-2", on=False)
    await until(lambda: db.primary() == "db-2", "the switchover")
    assert db.claims()["db-2"] == claim
    await db.settled()
    assert (db.tally().lost, db.types()) == (0, ["large"] * 2)


@pytest.mark.parametrize("begin", [rebuild, notice])
@pytest.mark.parametrize("seconds_dead", [0, 30, 70])
@story()
async def test_a_stopped_replica_is_kept_when_the_primarys_vm_has_died(stage, begin, seconds_dead):
    db = await stopping_local_replica(stage, begin)
    claim = db.claims()["db-2"]
    stage.cloud.kill(db.vm("db-1"))
    await asyncio.sleep(seconds_dead)
    db.fault(Fault.HOLD_SHUTDOWN, "db-2", on=False)
    await until(lambda: db.primary() == "db-2" or db.claims().get("db-2") != claim, "the failover")
    assert db.claims()["db-2"] == claim
    await db.settled()


@story()
async def test_no_copy_is_discarded_while_every_one_is_under_notice(stage):
    db = await Database(stage).start(2, WRITERS, storage="local")
    claims = db.claims()
    for name in claims:
        await db.give_notice(name, 600)
    assert "cloned before the deadline" in await db.shows("OnlyCopy")
    await until(lambda: db.primary() == "db-3", "the switchover")
    assert claims.items() <= db.claims().items()
    await asyncio.sleep(600)
    await db.settled()
    assert db.tally().lost == 0


@story()
async def test_a_clone_that_has_not_finished_is_no_copy(stage):
    db = await Database(stage).start(1, storage="local")
    db.fault(Fault.HOLD_JOB, "db-2")
    vm = await db.give_notice("db-1", 300)
    db.change(instances=2)
    await asyncio.sleep(200)
    assert "OnlyCopy" in await db.reasons()
    await until(lambda: vm.ended_by, "the deadline")
    await db.shows("DataLost")


@story()
async def test_a_primary_with_a_temporary_tablespace_moves_after_a_switchover(stage):
    db = await Database(stage).start(2, WRITERS, tablespaces=[SCRATCH])
    vm = await db.give_notice("db-1")
    await until(lambda: vm.ended_by, "the VM to go")
    await db.settled()
    db.assert_unharmed()


@pytest.mark.parametrize("name", ["db-1-debug", "zz"])
@story()
async def test_a_pod_that_only_has_an_instances_labels_is_ignored(stage, name):
    db = await Database(stage).start(2, WRITERS)
    labels = {"cnpg.io/cluster": "db", "cnpg.io/instanceName": "db-1"}
    spec = {"nodeName": "worker-zone-a", "containers": [{"name": "shell", "image": "shell"}]}
    stage.store.create(
        PODS, {"metadata": {"namespace": "default", "name": name, "labels": labels}, "spec": spec}
    )
    vm = await db.give_notice("db-1")
    await until(lambda: vm.ended_by, "the VM to go")
    assert (db.primary(), vm.ended_by) == ("db-2", "terminated")


@pytest.mark.parametrize("instances", [1, 2, 3])
@story()
async def test_a_shard_without_its_rows_is_not_believed_however_long_the_nodes_are_silent(stage, instances):
    db = await Database(stage).start(instances, storage="local")
    claims = db.claims()
    for fault in (Fault.SHARD_AMNESIA, Fault.HANG):
        stage.faults.switch(fault, "*", on=True)
    assert "--assume-lost" in await db.shows("ShardDoubted")
    await asyncio.sleep(200)
    stage.faults.switch(Fault.HANG, "*", on=False)
    await db.settled()
    assert (stage.referee.violations, db.claims(), db.events("VMLost")) == ([], claims, [])


@story()
async def test_one_silent_vm_is_not_written_off_by_a_shard_that_also_denies_a_ready_one(stage):
    db = Database(stage).create(2)
    db.set_parameters(shards="zone-a")
    await db.settled()
    stage.faults.switch(Fault.SHARD_AMNESIA, "*", on=True)
    stage.faults.switch(Fault.HANG, db.node("db-2"), on=True)
    await db.shows("ShardDoubted")
    stage.process.crash()
    await asyncio.sleep(200)
    assert (stage.referee.violations, db.events("VMLost")) == ([], [])


@story()
async def test_vms_that_die_together_are_replaced_where_their_shards_noticed_it(stage):
    db = await Database(stage).start(3)
    for vm in stage.cloud.live():
        stage.cloud.kill(vm)
    await db.settled()
    assert len(stage.cloud.live()) == 3
    assert all(map(ready, stage.store.all(NODES)))


@story()
async def test_assume_lost_works_under_the_brake(stage):
    db = await Database(stage).start(3)
    stage.faults.switch(Fault.SHARD_AMNESIA, "*", on=True)
    for vm in stage.cloud.live():
        stage.cloud.kill(vm)
    await db.shows("ShardDoubted")
    for name in db.claims():
        await ask_for_replacement(stage.api, "default", name, assume_lost=True)
    await db.settled()
    assert await db.reasons() == {}


@story()
async def test_a_stopped_replica_is_kept_when_the_primarys_vm_has_just_hung(stage):
    db = await stopping_local_replica(stage, rebuild)
    claim = db.claims()["db-2"]
    stage.faults.switch(Fault.HANG, db.node("db-1"), on=True)
    await asyncio.sleep(20)
    db.fault(Fault.HOLD_SHUTDOWN, "db-2", on=False)
    await within(900, lambda: db.primary() == "db-2")
    assert (db.claims().get("db-2"), db.primary()) == (claim, "db-2")


@pytest.mark.parametrize("storage", ["zonal", "local"])
@pytest.mark.parametrize("amnesia", [False, True])
@story()
async def test_nothing_is_touched_when_every_node_is_not_ready_for_a_moment(stage, amnesia, storage):
    db = await Database(stage).start(3, WRITERS, storage=storage)

    def holdings():
        nodes = {name: db.node(name) for name in db.pods()}
        return nodes, db.claims(), [vm.instance_id for vm in stage.cloud.live()]

    before = holdings()
    stage.faults.switch(Fault.SHARD_AMNESIA, "*", on=amnesia)
    stage.faults.switch(Fault.HANG, "*", on=True)
    await until(lambda: not any(map(ready, stage.store.all(NODES))), "the Nodes to be missed")
    await asyncio.sleep(25)
    stage.faults.switch(Fault.HANG, "*", on=False)
    await asyncio.sleep(600)
    assert (stage.referee.violations, holdings(), db.is_healthy()) == ([], before, True)
