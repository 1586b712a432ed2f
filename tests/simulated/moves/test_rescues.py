"""A database that can be saved, or healed, is: with no option set, and without a person."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import ANY_ONE, holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, bought, break_image, set_limits, story


async def assert_rescued(db, seconds=300):
    await db.leaves([await db.give_notice(db.primary(), seconds)])
    assert db.store.need(CLUSTERS, *db.key)["spec"]["instances"] == len(db.pods())
    assert db.tally().fresh_gap < 15
    db.assert_unharmed()


def keep_resetting(db, instances, seconds):
    """As a tool does that syncs the Cluster. Returns the function that ends it."""

    def changed(kind, old, new):
        if kind == kind_of(CLUSTERS) and old and new and new["spec"]["instances"] > old["spec"]["instances"]:
            asyncio.get_running_loop().call_later(seconds, lambda: db.change(instances=instances))

    db.store.listeners.append(changed)
    return lambda: db.store.listeners.remove(changed)


@pytest.mark.parametrize("storage", ["local", "host-path", "topolvm"])
@story()
async def test_the_only_copy_is_rescued_under_a_notice(stage, storage):
    db = await Database(stage).start(1, WRITERS, storage=storage)
    await assert_rescued(db)
    assert len(bought(stage)) == 2


@pytest.mark.parametrize(
    "parameters",
    [
        {"moveStrategy": "restart"},
        {"shardz": "a"},
        {"instanceType": "large"},
        {"maintenanceWindow": "Mon 02:00-02:30"},
    ],
    ids=["restart", "a typo", "a resize to a sold-out type", "a closed window"],
)
@story()
async def test_no_parameter_pause_or_limit_stops_the_rescue(stage, parameters):
    set_limits(stage, machines=1)
    db = await Database(stage).start(1, WRITERS, storage="local")
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    db.set_parameters(**parameters)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    await assert_rescued(db)


@story()
async def test_a_stopped_rollout_does_not_stop_the_rescue(stage):
    db = await Database(stage).start(1, WRITERS, storage="local")
    break_image(stage, "large")
    db.set_parameters(instanceType="large", moveStrategy="surge")
    await db.shows("RolloutStopped")
    await asyncio.sleep(120)
    await assert_rescued(db)
    assert db.types() == ["small"]


@story()
async def test_an_earlier_reset_does_not_stop_the_rescue(stage):
    db = await Database(stage).start(1, WRITERS, storage="local")
    end = keep_resetting(db, 1, 5)
    db.set_parameters(instanceType="large", moveStrategy="surge")
    await db.shows("SurgeReset")
    await asyncio.sleep(120)
    end()
    await assert_rescued(db)


@story()
async def test_a_tool_that_keeps_resetting_instances_does_not_stop_the_rescue(stage):
    db = await Database(stage).start(1, WRITERS, storage="local")
    keep_resetting(db, 1, 5)
    await assert_rescued(db)


@story()
async def test_a_local_primary_is_rescued_if_its_only_replica_gets_no_wal(stage):
    db = await Database(stage).start(2, WRITERS, storage="local")
    db.fault(Fault.NO_STREAMING, "db-2")
    await asyncio.sleep(30)
    await assert_rescued(db)


@story()
async def test_the_valid_parameters_of_a_bad_stanza_still_count(stage):
    db = await Database(stage).start(1, WRITERS)
    db.set_parameters(fallbackTypes="large,not a type", shardz="a")
    stage.faults.switch(Fault.SOLD_OUT, "small", on=True)
    stage.cloud.kill(lost := db.vm("db-1"))
    await db.leaves([lost])
    assert db.types() == ["large"]


async def lose_a_replica_and_its_zone(db, instance):
    lost = db.vm(instance)
    db.stage.faults.switch(Fault.SOLD_OUT, lost.shard, on=True)
    db.stage.cloud.kill(lost)
    await until(lambda: not db.serves(instance), "the loss")
    return lost.shard


@pytest.mark.parametrize(
    ("instances", "options", "soonest", "latest"), [(3, {}, 300, 500), (2, {"postgresql": ANY_ONE}, 30, 200)]
)
@story()
async def test_a_replica_whose_zone_stays_sold_out_is_rebuilt_in_another(
    stage, instances, options, soonest, latest
):
    db = await Database(stage).start(instances, WRITERS, **options)
    zone = await lose_a_replica_and_its_zone(db, "db-2")
    assert soonest < await until(db.is_healthy, "the rebuild") < latest
    await db.settled()
    assert (zone in db.zones(), len(stage.cloud.live())) == (False, instances)
    db.assert_unharmed()


@story()
async def test_such_a_replica_keeps_its_volumes_if_no_zone_has_a_vm(stage):
    db = await Database(stage).start(2, WRITERS)
    claims = db.claims()
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    await lose_a_replica_and_its_zone(db, "db-2")
    assert await holds_for(1200, lambda: db.claims() == claims)


@story()
async def test_such_a_replica_keeps_its_volumes_while_the_primary_hangs(stage):
    db = await Database(stage).start(2, WRITERS)
    claims = db.claims()
    await lose_a_replica_and_its_zone(db, "db-2")
    await until(lambda: len(stage.cloud.live()) == 2, "the VM in another zone")
    stage.faults.switch(Fault.HANG, db.node("db-1"), on=True)
    assert await holds_for(200, lambda: db.claims() == claims)


@pytest.mark.parametrize("instances", [1, 2])
@story()
async def test_an_instance_that_never_starts_on_its_replacement_vm_gets_another(stage, instances):
    db = await Database(stage).start(instances, WRITERS)
    stage.faults.switch(Fault.BAD_IMAGE, "*", on=True)
    stage.cloud.kill(db.vm(f"db-{instances}"))
    await asyncio.sleep(3600)
    assert 3 <= len(bought(stage)) - instances <= 6
    stage.faults.switch(Fault.BAD_IMAGE, "*", on=False)
    await db.settled()
    assert len(stage.cloud.live()) == instances
    db.assert_unharmed()


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize("status", [403, 500])
@story()
async def test_a_notice_is_met_although_a_webhook_refuses_the_cordon(stage, instances, status):
    db = await Database(stage).start(instances, WRITERS)
    stage.store.admission.append(
        lambda w: (
            w.plural == "nodes" and w.new and w.new["spec"].get("unschedulable") and (status, "no cordons")
        )
    )
    vm = await db.give_notice("db-1")
    assert await until(lambda: db.vm("db-1") not in (None, vm) and db.serves("db-1"), "the move") < 90
    await db.leaves([vm])
    db.assert_unharmed()


@story()
async def test_a_sync_that_reverts_at_once_gets_about_one_raise_a_second(stage):
    db = await Database(stage).start(1, storage="local")
    keep_resetting(db, 1, 0)
    await db.give_notice("db-1", 300)
    await asyncio.sleep(60)
    assert 20 < len(db.events("SurgeStarted")) <= 40


@story()
async def test_a_rebuild_that_ends_just_before_the_deadline_saves_the_database(stage):
    db = await Database(stage).start(2, WRITERS, storage="local")
    db.fault(Fault.HOLD_JOB, "db-2")
    stage.cloud.kill(db.vm("db-2"))
    await asyncio.sleep(300)
    await db.give_notice("db-1")
    await asyncio.sleep(105)
    db.fault(Fault.HOLD_JOB, "db-2", on=False)
    await until(lambda: db.primary() == "db-2", "the failover")


@story()
async def test_local_copies_that_all_hang_ask_for_their_vms_back(stage):
    db = await Database(stage).start(2, storage="local")
    stage.faults.switch(Fault.HANG, "*", on=True)
    await asyncio.sleep(600)
    assert "nor does that of any other copy. Bring it back" in await db.shows("NodeNotReady")
    assert len(stage.cloud.live()) == 2
