"""Nothing that we hold back keeps CloudNativePG from repairing a Cluster, and what is stuck says why."""

import asyncio

import pytest

from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.resources import JOBS, PODS
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import ANY_ONE, QUORUM, holds_for, until
from tests.harness.virtual.story import Database, bought, set_limits, story


@pytest.mark.parametrize("lost", ["db-1", "db-2"])
@story()
async def test_a_join_that_has_no_vm_makes_way_for_a_lost_instance_and_can_be_taken_back(stage, lost):
    set_limits(stage, machines=2)
    db = await Database(stage).start(2)
    db.change(instances=3)
    await db.shows("LimitReached")
    stage.cloud.kill(db.vm(lost))
    await until(lambda: not db.serves(lost), "the loss")
    await until(lambda: db.serves("db-1") and db.serves("db-2"), "the repair")
    await db.shows("LimitReached")
    db.change(instances=2)
    await db.settled()
    assert (sorted(db.claims()), stage.store.all(JOBS)) == (["db-1", "db-2"], [])


@pytest.mark.parametrize("lost", [["db-1"], ["db-1", "db-2"], ["db-2"]])
@story()
async def test_local_volumes_that_were_lost_in_hibernation_keep_no_intact_one_from_waking(stage, lost):
    db = await Database(stage).start(3, WRITERS, storage="local")
    vms = [db.vm(name) for name in lost]
    await db.hibernate()
    for vm in vms:
        stage.cloud.kill(vm)
    await asyncio.sleep(120)
    db.wake()
    await db.settled()
    assert (db.tally().lost, len(stage.cloud.live())) == (0, 3)


@story()
async def test_a_local_replica_that_was_lost_while_the_plugin_was_disabled_is_rebuilt(stage):
    db = await Database(stage).start(2, storage="local")
    db.set_parameters(enabled=False)
    stage.cloud.kill(db.vm("db-2"))
    await asyncio.sleep(300)
    db.set_parameters()
    await db.settled()
    assert len(stage.cloud.live()) == 2


@story()
async def test_a_primary_that_was_evicted_during_a_join_returns(stage):
    db = await Database(stage).start(1)
    db.fault(Fault.HOLD_JOB, "db-2")
    db.change(instances=2)
    await asyncio.sleep(60)
    evicted = {"phase": "Failed", "reason": "Evicted", "conditions": [{"type": "Ready", "status": "False"}]}
    stage.store.patch(PODS, "default", "db-1", {"status": evicted}, "status")
    await until(lambda: db.serves("db-1"), "the primary")


@pytest.mark.parametrize(
    ("instances", "storage", "hung"),
    [(1, "zonal", "db-1"), (2, "zonal", "db-1"), (2, "local", "db-1"), (3, "local", "db-2")],
)
@story()
async def test_replace_ends_a_hung_vm_whose_data_is_safe_elsewhere(stage, instances, storage, hung):
    db = await Database(stage).start(instances, storage=storage)
    vm = db.vm(hung)
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    await db.shows("NodeNotReady")
    await ask_for_replacement(stage.api, "default", hung, assume_lost=False)
    await until(lambda: vm.ended_by, "the VM to end")
    await db.settled()
    assert len(stage.cloud.live()) == instances


@story()
async def test_replace_leaves_a_hung_vm_that_has_the_only_copy(stage):
    db = await Database(stage).start(1, storage="local")
    vm = db.vm("db-1")
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    await db.shows("NodeNotReady")
    await ask_for_replacement(stage.api, "default", "db-1", assume_lost=False)
    await db.shows("OnlyCopy")
    assert await holds_for(600, lambda: stage.cloud.live() == [vm])


async def stop_beside_a_hung_replica(db):
    """The primary's pod is gone, and that of db-2 is Terminating on a VM that hangs."""
    vm = db.vm("db-2")
    db.stage.faults.switch(Fault.HANG, vm.node, on=True)
    db.annotate("cnpg.io/hibernation", "on")
    await until(lambda: "db-1" not in db.pods(), "the primary to stop")
    await until(lambda: "deletionTimestamp" in db.pod("db-2")["metadata"], "the replica's turn")
    return vm


@pytest.mark.parametrize("storage", ["local", "zonal"])
@story()
async def test_a_pod_that_cannot_end_on_a_hung_vm_does_not_keep_the_primary_down(stage, storage):
    db = await Database(stage).start(2, WRITERS, storage=storage)
    vm = await stop_beside_a_hung_replica(db)
    db.wake()
    assert await until(lambda: db.serves("db-1"), "the primary's return") < 60
    await db.leaves([vm])
    assert (db.primary(), db.tally().lost, len(bought(stage))) == ("db-1", 0, 3)


@story()
async def test_such_a_pod_stays_until_its_vm_is_back_and_has_stopped_it(stage):
    db = await Database(stage).start(2, WRITERS, storage="local")
    vm, pod = await stop_beside_a_hung_replica(db), db.pod("db-2")["metadata"]["uid"]
    db.wake()
    await until(lambda: db.serves("db-1"), "the primary's return")
    assert db.pod("db-2")["metadata"]["uid"] == pod
    stage.faults.switch(Fault.HANG, vm.node, on=False)
    await db.settled()
    assert (db.vm("db-2"), len(bought(stage))) == (vm, 2)
    db.assert_unharmed()


@story()
async def test_an_instance_that_does_not_serve_has_a_reason(stage):
    db = await Database(stage).start(2)
    assert await db.reasons() == {}
    db.fault(Fault.POSTGRES_DOWN, "db-2")
    assert "db-2" in await db.shows("InstanceNotReady")


@story()
async def test_a_new_instance_takes_the_spare_that_its_selector_admits(stage):
    """Which VM's Node gets the label is known only once both have joined."""
    db = Database(stage).create(2, affinity={"nodeSelector": {"disk": "fast"}})
    await db.shows("DoesNotFit")
    rows = await db.rows()
    spare = next(row.node for row in rows if not row.instance)
    db.label_node(spare, disk="fast")
    await until(lambda: db.serves("db-1"), "the first instance")
    assert (db.node("db-1"), len(stage.cloud.ledger())) == (spare, 2)


async def move_a_replica_beside_one_without_a_vm(stage, lost, noticed):
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE)
    stage.faults.switch(Fault.SOLD_OUT, db.vm(lost).shard, on=True)
    stage.cloud.kill(db.vm(lost))
    await asyncio.sleep(200)
    vm = await db.give_notice(noticed)
    await until(lambda: vm.ended_by, "the VM to go")
    return db


@story()
async def test_a_replica_without_a_vm_makes_way_for_one_that_has_its_own(stage):
    db = await move_a_replica_beside_one_without_a_vm(stage, lost="db-3", noticed="db-2")
    await until(lambda: db.serves("db-2"), "its return")
    assert db.tally().fresh_gap < 60


@story()
async def test_replace_moves_a_hung_primary_that_no_replica_may_take_over_from(stage):
    db = await Database(stage).start(3, WRITERS, postgresql=QUORUM)
    db.fault(Fault.POSTGRES_DOWN, "db-3")
    await asyncio.sleep(60)
    vm = db.vm("db-1")
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    await db.shows("NodeNotReady")
    await ask_for_replacement(stage.api, "default", "db-1", assume_lost=False)
    await until(lambda: vm.ended_by and db.serves("db-1"), "its return")
    assert (db.primary(), db.tally().lost) == ("db-1", 0)
