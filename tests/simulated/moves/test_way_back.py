"""A move ends when its instance is Ready on the new VM. Until then the old one is the way back."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.resources import DISRUPTION_BUDGETS, NODES, PODS, POSTGRES_MACHINES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import key_of, phase, ready
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, break_image, set_limits, story


@story()
async def test_a_bad_image_hits_one_cluster_which_goes_back(stage):
    set_limits(stage, concurrent_moves=1)
    fleet = await asyncio.gather(*(Database(stage, f"db{n}").start(1) for n in range(5)))
    vms, hit = stage.cloud.live(), break_image(stage, "large")
    for db in fleet:
        db.resize()
    await until(lambda: hit, "the first move")
    stage.process.crash()
    for db in fleet:
        await db.shows("RolloutStopped")
    await asyncio.gather(*(db.settled() for db in fleet))
    assert (len(hit), stage.cloud.live()) == (1, vms)


@pytest.mark.parametrize("instances", [1, 3])
@story()
async def test_a_stopped_rollout_goes_on_once_its_failure_is_dismissed(stage, instances):
    db = await Database(stage).start(instances, WRITERS)
    break_image(stage, "large")
    mend = stage.store.listeners.pop
    db.resize()
    await db.shows("RolloutStopped")
    await db.settled()
    assert db.types() == ["small"] * instances
    mend(-1)
    (failed,) = (each for each in stage.store.all(POSTGRES_MACHINES) if phase(each) == "Failed")
    stage.store.delete(POSTGRES_MACHINES, *key_of(failed))
    await db.settled()
    assert (db.types(), len(stage.cloud.live())) == (["large"] * instances, instances)
    db.assert_unharmed()


@story()
async def test_under_a_stopped_rollout_a_lost_or_added_instance_gets_the_old_kind(stage):
    db = await Database(stage).start(2)
    break_image(stage, "large")
    db.resize()
    await db.shows("RolloutStopped")
    await db.settled()
    stage.cloud.kill(db.vm("db-2"))
    db.change(instances=3)
    await db.settled()
    assert db.types() == ["small"] * 3


@story()
async def test_an_adopted_instance_goes_back_to_an_ordinary_node(stage):
    db = await Database(stage).start(1, WRITERS, plugin=False)
    hit = break_image(stage, "small")
    db.set_parameters()
    await db.shows("NeedsApproval")
    await ask_for_replacement(stage.api, "default", "db-1", assume_lost=False)
    await until(lambda: hit, "the move")
    await db.settled()
    assert (db.node("db-1").startswith("worker"), stage.cloud.live()) == (True, [])
    assert "NeverReady" in await db.reasons()
    db.assert_unharmed()


@story()
async def test_a_cluster_that_wakes_on_a_bad_image_says_so_and_moves_when_that_is_corrected(stage):
    db = await Database(stage).start(2)
    await db.hibernate()
    break_image(stage, "large")
    db.resize()
    db.wake()
    await db.shows("NeverReady")
    db.resize("small")
    await db.settled()
    assert db.types() == ["small"] * 2


@story()
async def test_a_bad_parameter_in_the_middle_of_a_resize_changes_nothing(stage):
    db = await Database(stage).start(2)
    db.resize()
    await asyncio.sleep(5)
    vms = stage.cloud.live()
    db.set_parameters(instanceType="large", shardz="a")
    assert await holds_for(300, lambda: stage.cloud.live() == vms and db.is_healthy())
    db.resize()
    await db.settled()
    assert len(stage.cloud.ledger()) == 4


@pytest.mark.parametrize("trouble", ["loss", "notice"])
@story()
async def test_while_a_resize_is_paused_a_vm_is_replaced_like_for_like(stage, trouble):
    db = await Database(stage).start(2)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    db.resize()
    if trouble == "loss":
        stage.cloud.kill(db.vm("db-2"))
    else:
        await db.give_notice("db-2")
    await db.settled()
    assert db.types() == ["small"] * 2


@story(mode="groups")
async def test_a_group_is_not_deleted_under_a_volume_that_is_still_attached(stage):
    db = await Database(stage).start(2)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    db.resize()
    stage.faults.switch(Fault.HOLD_DETACH, "*", on=True)
    old = await db.give_notice("db-2", 900)
    db.change(instances=1)
    await db.shows("VolumeAttached")
    assert await holds_for(100, lambda: not old.ended_by)
    stage.faults.switch(Fault.HOLD_DETACH, "*", on=False)
    await until(lambda: old.ended_by, "the VM to go")
    await db.settled()
    assert len(stage.cloud.live()) == 1


def add_guest(stage, node, name="pool", **labels):
    spec = {
        "nodeName": node,
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "a", "image": "a"}],
    }
    stage.store.create(
        PODS, {"metadata": {"namespace": "default", "name": name, "labels": labels}, "spec": spec}
    )


@pytest.mark.parametrize("budget_lifted", [True, False])
@story()
async def test_other_peoples_pods_are_evicted_within_their_budget_and_a_time_limit(stage, budget_lifted):
    db = await Database(stage).start(1)
    old = db.vm("db-1")
    add_guest(stage, old.node, app="pool")
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "pool"}}}
    stage.store.create(
        DISRUPTION_BUDGETS, {"metadata": {"namespace": "default", "name": "pool"}, "spec": budget}
    )
    db.resize()
    assert "default/pool" in await db.shows("PodsRunning")
    assert await holds_for(300, lambda: not old.ended_by and db.pod("pool"))
    if budget_lifted:
        stage.store.delete(DISRUPTION_BUDGETS, "default", "pool")
    waited = await until(lambda: old.ended_by, "the VM to go")
    assert (waited < 30, db.pod("pool") is None) == (budget_lifted, budget_lifted)


@story()
async def test_a_vm_that_another_database_sits_on_holds_up_no_other_move(stage):
    set_limits(stage, concurrent_moves=1)
    first, second = await asyncio.gather(Database(stage, "a").start(2), Database(stage, "b").start(1))
    occupied = first.vm("a-2")
    add_guest(
        stage, occupied.node, "other-1", **{"cnpg.io/cluster": "other", "cnpg.io/instanceName": "other-1"}
    )
    first.resize()
    second.resize()
    await until(lambda: first.types() + second.types() == ["large"] * 3, "both resizes")
    assert ("PodsRunning" in await first.reasons(), occupied.ended_by) == (True, None)


@story()
async def test_a_long_crash_recovery_on_a_stopgap_vm_is_not_cut_short(stage):
    db = await Database(stage).start(1, primaryUpdateStrategy="supervised")
    db.annotate(names.PAUSE_ANNOTATION, "true")
    db.resize()
    old = db.vm("db-1")
    stage.cloud.kill(old)
    db.slow_start(3000)  # it replays WAL
    await until(lambda: db.vm("db-1") not in (None, old), "the new VM")
    uid = db.pod("db-1")["metadata"]["uid"]
    db.annotate(names.PAUSE_ANNOTATION, None)
    assert await holds_for(900, lambda: db.pod("db-1") and db.pod("db-1")["metadata"]["uid"] == uid)


async def silence_the_way_back(stage, everywhere=False):
    """A single instance is not starting on its new VM. Returns it, and the scope of the hang."""
    db = await Database(stage).start(1, WRITERS)
    old, hit = db.vm("db-1"), break_image(stage, "large")
    db.resize()
    await until(lambda: hit, "the move")
    stage.faults.switch(Fault.HANG, scope := "*" if everywhere else old.node, on=True)
    await until(lambda: not ready(stage.store.need(NODES, "", old.node)), "its old Node to go silent")
    return db, old, scope


@pytest.mark.parametrize("seconds", [5, 280])
@pytest.mark.parametrize("everywhere", [False, True])
@story()
async def test_a_node_that_falters_is_still_the_way_back(stage, everywhere, seconds):
    db, old, scope = await silence_the_way_back(stage, everywhere)
    await asyncio.sleep(seconds)
    stage.faults.switch(Fault.HANG, scope, on=False)
    await until(lambda: db.serves("db-1"), "its return")
    assert db.vm("db-1") is old


@story()
async def test_a_way_back_that_stays_silent_is_given_up(stage):
    db, old, _ = await silence_the_way_back(stage)
    await until(lambda: old.ended_by, "the old VM to go")
    assert "it gets another" in await db.shows("NeverReady")


@story()
async def test_a_cluster_whose_rollout_was_stopped_wakes_on_its_earlier_type(stage):
    db = await Database(stage).start(3, WRITERS)
    types = db.types()
    break_image(stage, "large")
    db.resize()
    await db.shows("RolloutStopped")
    await db.settled()
    await db.hibernate()
    await until(lambda: not stage.cloud.live(), "every VM to go")
    stage.process.crash()
    db.wake()
    await db.settled()
    assert db.types() == types
    await db.shows("RolloutStopped")


@pytest.mark.parametrize("trouble", ["loss", "notice"])
@story()
async def test_a_resize_that_awaits_approval_does_not_come_with_a_loss_or_a_notice(stage, trouble):
    db = await Database(stage).start(1, WRITERS, primaryUpdateStrategy="supervised")
    types, old = db.types(), db.vm("db-1")
    db.resize()
    await db.shows("NeedsApproval")
    if trouble == "loss":
        stage.cloud.kill(old)
    else:
        await db.give_notice("db-1")
    await until(lambda: db.serves("db-1") and db.vm("db-1") not in (None, old), "its return")
    assert db.types() == types
    await db.shows("NeedsApproval")
