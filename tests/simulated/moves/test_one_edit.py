"""One edit of type, resources, settings and image: each pod is replaced once, on its new VM."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, PODS
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.clients import Clients
from tests.harness.virtual.edits import GROWN, History, edit, window_in
from tests.harness.virtual.script import ANY_ONE, holds_for, until
from tests.harness.virtual.story import Database, bought, set_limits, story

CLIENTS = Clients(held=10, fresh=2, idle=True)
SWITCHOVER_SECONDS = 10
EDITS = {
    "requests": {"resources": GROWN["resources"]},
    "settings": {"postgresql": GROWN["postgresql"]},
    "image": {"imageName": GROWN["imageName"]},
    "environment": {"env": [{"name": "TZ", "value": "UTC"}]},
    "all": GROWN,
}


@pytest.mark.parametrize("change", EDITS)
@pytest.mark.parametrize("instances", [2, 3])
@story()
async def test_each_pod_is_replaced_once_with_one_switchover(stage, instances, change):
    db = await Database(stage).start(instances, CLIENTS)
    old, history = db.vms(), History(db)
    edit(db, EDITS[change], instanceType="large")
    await db.leaves(old)
    assert history.replaced == [*history.replicas, "db-1"]
    assert (history.rollouts, history.switchovers, db.types()) == ([], 1, ["large"] * instances)
    assert history.longest_gap() < SWITCHOVER_SECONDS
    db.assert_unharmed()


@story()
async def test_a_resize_down_lowers_the_requests_in_the_same_edit(stage):
    db = Database(stage).create(3, **GROWN)
    db.resize("large")
    await db.settled()
    db.connect(CLIENTS)
    old, history = db.vms(), History(db)
    smaller = {"resources": {"requests": {"memory": "2Gi", "cpu": "1"}}}
    edit(db, smaller | {"postgresql": {"parameters": {"shared_buffers": "1GB"}}}, instanceType="small")
    await db.leaves(old)
    assert (len(history.replaced), history.rollouts, history.switchovers) == (3, [], 1)
    assert db.types() == ["small"] * 3
    assert history.longest_gap() < SWITCHOVER_SECONDS
    db.assert_unharmed()


@pytest.mark.parametrize(
    ("instances", "spec", "parameters"),
    [
        (1, {}, {"moveStrategy": "surge"}),
        (1, {"storage": "local"}, {"moveStrategy": "surge"}),
        (2, {"postgresql": ANY_ONE}, {"moveStrategy": "surge"}),
        (3, {"postgresql": ANY_ONE}, {}),
        (3, {"storage": "local"}, {"rebuildReplicas": "true"}),
    ],
)
@story()
async def test_other_shapes_need_one_switchover_too(stage, instances, spec, parameters):
    db = await Database(stage).start(instances, CLIENTS, **spec)
    old, history = db.vms(), History(db)
    edit(db, GROWN, instanceType="large", **parameters)
    await db.leaves(old)
    assert sorted(history.replaced) == sorted({*history.replicas, "db-1"})
    assert (history.rollouts, history.switchovers, db.types()) == ([], 1, ["large"] * instances)
    assert history.longest_gap() < SWITCHOVER_SECONDS
    db.assert_unharmed()


@pytest.mark.parametrize("change", ["requests", "settings", "image"])
@story()
async def test_a_single_instance_restarts_once_with_a_fast_shutdown(stage, change):
    db = await Database(stage).start(1, CLIENTS)
    old, history = db.vms(), History(db)
    edit(db, EDITS[change], instanceType="large")
    await db.leaves(old)
    assert (history.replaced, history.rollouts, db.types()) == (["db-1"], [], ["large"])
    assert history.longest_gap() < 40  # a fast shutdown, a detach and a start
    db.assert_unharmed()


@pytest.mark.parametrize("change", ["requests", "settings", "image"])
@story()
async def test_a_synchronous_pair_needs_no_approval_for_a_restart_that_is_due_anyway(stage, change):
    db = await Database(stage).start(2, CLIENTS, postgresql=ANY_ONE)
    old, history = db.vms(), History(db)
    edit(db, EDITS[change], instanceType="large")
    await db.leaves(old)
    assert (history.replaced, history.rollouts, history.switchovers) == (["db-2", "db-1"], [], 1)
    db.assert_unharmed()


@story()
async def test_a_setting_that_reloads_approves_nothing(stage):
    db = await Database(stage).start(2, CLIENTS, postgresql=ANY_ONE)
    history = History(db)
    edit(db, {"postgresql": {"parameters": {"cron.timezone": "UTC"}}}, instanceType="large")
    await db.shows("NeedsApproval")
    assert await holds_for(600, lambda: len(bought(stage)) == 2 and not history.replaced)
    assert history.held_passes(120) == 0


@story()
async def test_a_primary_that_dies_during_the_hold_fails_over_no_later(stage):
    async def seconds_to_fail_over(db):
        stage.cloud.kill(db.vm("db-1" if db.key[1] == "db" else "plain-1"))
        first = db.primary()
        return await until(lambda: db.primary() != first, "a failover")

    held, plain = await Database(stage).start(3), await Database(stage, "plain").start(3)
    baseline = await seconds_to_fail_over(plain)
    stage.faults.switch(Fault.HOLD_BOOT, "large", True)
    history = History(held)
    edit(held, GROWN, instanceType="large")
    await asyncio.sleep(60)
    assert history.held_passes(30)
    assert await seconds_to_fail_over(held) <= baseline + 2
    stage.faults.switch(Fault.HOLD_BOOT, "large", False)
    await until(lambda: held.types() == ["large"] * 3 and held.is_healthy(), "the resize")
    held.assert_unharmed()


@story()
async def test_the_hold_outlasts_restarts_of_the_plugin(stage):
    db = await Database(stage).start(3, CLIENTS)
    old, history = db.vms(), History(db)
    stage.api_delay = 0.5  # so that its hooks answer before its caches are full
    edit(db, GROWN, instanceType="large")
    for _ in range(8):
        stage.process.crash()
        await asyncio.sleep(25)
    await db.leaves(old)
    assert (len(history.replaced), history.rollouts, history.switchovers) == (3, [], 1)


@story()
async def test_a_lost_instance_gets_no_vm_that_it_has_outgrown(stage):
    db = await Database(stage).start(3)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    edit(db, GROWN, instanceType="large")
    known = len(stage.cloud.ledger())
    stage.cloud.kill(lost := db.vm("db-2"))
    await until(lambda: db.serves("db-2") and db.vm("db-2") not in (None, lost), "db-2 to return")
    assert [vm.instance_type for vm in stage.cloud.ledger()[known:] if vm.on_demand] == ["large"]


@story()
async def test_a_cluster_that_queues_for_a_slot_is_not_restarted_meanwhile(stage):
    set_limits(stage, concurrent_moves=1)
    both = [await Database(stage, name).start(2, CLIENTS) for name in ("db", "other")]
    old, histories = [db.vms() for db in both], [History(db) for db in both]
    for db in both:
        edit(db, EDITS["image"], instanceType="large")
    for db, vms, history in zip(both, old, histories, strict=True):
        await db.leaves(vms)
        assert (len(history.replaced), history.rollouts) == (2, [])


@story()
async def test_a_paused_move_leaves_a_restart_that_fits_to_cloudnativepg(stage):
    db = await Database(stage).start(3)
    old, history = db.vms(), History(db)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    edit(db, EDITS["image"], instanceType="large")
    await until(lambda: len(history.replaced) == 3 and db.is_healthy(), "CloudNativePG's rollout")
    assert db.vms() == old


@story()
async def test_a_sold_out_type_holds_a_restart_that_fits_only_for_a_while(stage):
    db = await Database(stage).start(3)
    old, history = db.vms(), History(db)
    stage.faults.switch(Fault.SOLD_OUT, "large", True)
    edit(db, EDITS["image"], instanceType="large")
    assert await holds_for(500, lambda: not history.replaced)
    await until(lambda: len(history.replaced) == 3 and db.is_healthy(), "CloudNativePG's rollout")
    assert db.vms() == old


@pytest.mark.parametrize("change", ["requests", "settings", "all"])
@pytest.mark.parametrize("resize", [{}, {"instanceType": "large"}])
@story()
async def test_no_instance_is_restarted_on_a_vm_that_it_has_outgrown(stage, change, resize):
    db = await Database(stage).start(1, CLIENTS)
    old, history = db.vms(), History(db)
    stage.faults.switch(Fault.SOLD_OUT, "large", True)
    edit(db, EDITS[change], **resize)
    assert await holds_for(3000, lambda: not history.replaced and db.serves("db-1"))
    if not resize:
        assert "Choose a larger instanceType" in await db.shows("DoesNotFit")
    stage.faults.switch(Fault.SOLD_OUT, "large", False)
    db.resize("large")
    await db.leaves(old)
    assert (history.replaced, history.rollouts) == (["db-1"], [])


@story()
async def test_a_hold_delays_neither_a_larger_volume_nor_hibernation(stage):
    db = await Database(stage).start(2)
    stage.faults.switch(Fault.HOLD_BOOT, "large", True)
    history = History(db)
    edit(db, EDITS["image"] | {"storage": {"size": "5Gi"}}, instanceType="large")
    await asyncio.sleep(15)
    assert history.held_passes(15)
    assert [c["spec"]["resources"]["requests"]["storage"] for c in stage.store.all(CLAIMS)] == ["5Gi"] * 2
    await db.hibernate()


@story()
async def test_a_replica_without_its_label_does_not_block_the_next_eviction(stage):
    db = await Database(stage).start(3)
    old, history = db.vms(), History(db)
    edit(db, GROWN, instanceType="large")
    await asyncio.sleep(5)
    for name in history.replicas:
        stage.store.patch(PODS, "default", name, {"metadata": {"labels": {"cnpg.io/instanceRole": None}}})
    await asyncio.sleep(5)
    assert {db.pod(name)["metadata"]["labels"].get("cnpg.io/instanceRole") for name in history.replicas} == {
        "replica"
    }
    await db.leaves(old)
    assert history.rollouts == []


@story()
async def test_no_replica_is_stopped_while_the_primary_restarts_for_a_lower_setting(stage):
    db = await Database(stage).start(2, CLIENTS)
    old, history = db.vms(), History(db)
    edit(db, {"postgresql": {"parameters": {"max_connections": "50"}}}, instanceType="large")
    assert await holds_for(170, lambda: not history.replaced)
    await db.leaves(old)
    assert (history.replaced, history.rollouts, history.switchovers) == (["db-2", "db-1"], [], 1)
    db.assert_unharmed()


@story()
async def test_a_local_primary_that_is_lost_in_cloudnativepgs_restart_is_failed_over_from(stage):
    db = await Database(stage).start(2, CLIENTS, storage="local")
    vm = db.vm("db-1")
    db.change(**EDITS["image"])
    await until(lambda: "deletionTimestamp" in db.pod("db-1")["metadata"], "the primary's restart")
    stage.cloud.kill(vm)
    await until(lambda: db.primary() == "db-2" and db.is_healthy(), "a failover, and a new replica")
    assert db.events("RestartAbandoned")


@story()
async def test_an_older_cloudnativepg_is_never_held_in_its_pass(stage):
    stage.world.operator_version = "1.29.0"
    db = await Database(stage).start(2)
    old, history = db.vms(), History(db)
    edit(db, EDITS["image"], instanceType="large")
    await db.leaves(old)
    assert history.rollouts
    assert history.held_passes(3600) == 0


@story()
async def test_an_older_cloudnativepg_still_takes_new_requests_in_one_edit(stage):
    stage.world.operator_version = "1.29.0"
    db = await Database(stage).start(2)
    old, history = db.vms(), History(db)
    edit(db, EDITS["requests"], instanceType="large")
    await db.leaves(old)
    assert (history.replaced, history.rollouts) == (["db-2", "db-1"], [])


@pytest.mark.parametrize("cause", ["requests", "operator"])
@pytest.mark.parametrize("patch", [{}, {"revision": "2"}])
@story()
async def test_the_window_holds_a_restart_and_a_due_patch_shares_it(stage, cause, patch):
    db = await Database(stage).start(3, CLIENTS, primaryUpdateMethod="switchover")
    old, history = db.vms(), History(db)
    edit(db, {}, maintenanceWindow=window_in(stage, 7200), **patch)
    await asyncio.sleep(5)
    if cause == "operator":
        stage.world.operator_image = "cloudnative-pg:next"
        db.annotate("example.com/restarted", "the operator")
    else:
        db.change(resources={"requests": {"memory": "2Gi"}})
    assert await holds_for(7000, lambda: not history.replaced and db.serves("db-1"))
    assert db.is_healthy()
    assert cause == "operator" or "OutsideWindow" in await db.reasons()
    await until(lambda: len(history.replaced) == 3 and db.is_healthy(), "the restarts")
    await asyncio.sleep(600)
    assert (len(history.replaced), history.switchovers) == (3, 1)
    assert (bool(history.rollouts), db.vms() == old) == (not patch, not patch)
    db.assert_unharmed()


@story()
async def test_the_window_holds_no_repair(stage):
    db = await Database(stage).start(2)
    edit(db, {"resources": {"requests": {"memory": "2Gi"}}}, maintenanceWindow=window_in(stage, 7200))
    await db.shows("OutsideWindow")
    db.delete_pod("db-2")
    await db.gone("db-2")
    assert await until(lambda: db.serves("db-2"), "its next pod") < 30


@pytest.mark.parametrize(("change", "begins_now"), [("requests", False), ("settings", True), ("image", True)])
@story()
async def test_a_resize_waits_for_the_window_unless_cloudnativepg_would_restart_now(
    stage, change, begins_now
):
    db = await Database(stage).start(2, CLIENTS)
    old, history = db.vms(), History(db)
    edit(db, EDITS[change], instanceType="large", maintenanceWindow=window_in(stage, 1500))
    assert await holds_for(1000, lambda: not history.replaced) != begins_now
    await db.leaves(old)
    assert (history.replaced, history.rollouts, history.switchovers) == (["db-2", "db-1"], [], 1)


@story()
async def test_settings_that_cloudnativepg_has_applied_do_not_open_the_window(stage):
    db = await Database(stage).start(2)
    history = History(db)
    db.change(postgresql={"parameters": {"shared_buffers": "1GB"}})
    await until(lambda: len(history.rollouts) == 2 and db.is_healthy(), "CloudNativePG's rollout")
    known = len(stage.cloud.ledger())
    edit(db, {}, instanceType="large", maintenanceWindow=window_in(stage, 7200))
    assert await holds_for(600, lambda: len(stage.cloud.ledger()) == known)
    assert history.held_passes(300) == 0


@story()
async def test_an_edit_that_reverts_a_setting_is_held_too(stage):
    def buffers(size):
        return {"postgresql": {"parameters": {"shared_buffers": size}}}

    db = await Database(stage).start(2, **buffers("1GB"))
    first = History(db)
    db.change(**buffers("2GB"))
    await until(lambda: len(first.rollouts) == 2 and db.is_healthy(), "CloudNativePG's rollout")
    old, history = db.vms(), History(db)
    edit(db, buffers("1GB"), instanceType="large")
    await db.leaves(old)
    assert (history.replaced, history.rollouts) == (["db-2", "db-1"], [])


@story()
async def test_a_restart_approves_no_rebuild_that_stops_writes(stage):
    db = await Database(stage).start(2, CLIENTS, postgresql=ANY_ONE, storage="local")
    history = History(db)
    edit(db, EDITS["requests"], instanceType="large", rebuildReplicas="true")
    await db.shows("NeedsApproval")
    assert await holds_for(600, lambda: not history.replaced)


@story()
async def test_hibernation_that_waits_restarts_no_instance_that_could_not_start(stage):
    db = await Database(stage).start(1)
    history = History(db)
    db.change(**EDITS["settings"])
    await db.shows("DoesNotFit")
    # As the instance manager does, once it has read the new settings.
    stage.store.patch(
        CLUSTERS, *db.key, {"status": {"phase": "Applying configuration"}}, subresource="status"
    )
    db.annotate("cnpg.io/hibernation", "on")
    assert await holds_for(600, lambda: db.serves("db-1") and not history.rollouts)
    db.change(postgresql=None)
    await until(lambda: not db.pods(), "hibernation")
