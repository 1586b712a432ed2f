"""What Clusters share is neither forgotten nor handed out unfairly."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import NODES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import name_of, ready
from tests.harness.virtual.fleet import cordons
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, set_limits, story


@story()
async def test_holds_between_tries_do_not_wipe_out_failures(stage):
    db = await Database(stage).start(1)
    stage.faults.switch(Fault.NEVER_JOIN, "large", on=True)
    db.resize()
    for _ in range(6):  # less than the hour after which a fourth is tried
        await asyncio.sleep(300)
        db.annotate(names.PAUSE_ANNOTATION, "true")
        await asyncio.sleep(500)
        db.annotate(names.PAUSE_ANNOTATION, None)
    await db.shows("GaveUp")
    assert [vm.instance_type for vm in stage.cloud.ledger()] == ["small", "large", "large", "large"]


@pytest.mark.parametrize("trouble", ["loss", "notice"])
@story()
async def test_an_instance_keeps_its_place_under_the_limit_while_its_zone_is_sold_out(stage, trouble):
    set_limits(stage, machines=2)
    db = await Database(stage).start(2)
    waiting = Database(stage, "waiting").create(1)
    await waiting.shows("LimitReached")
    vm = db.vm("db-2")
    # A shard that cannot replace a dead VM keeps its row, so the zone sells out only after that.
    if trouble == "loss":
        stage.cloud.kill(vm)
    else:
        await stage.give_notice(vm, 120)
    await asyncio.sleep(5 if trouble == "loss" else 0)
    stage.faults.switch(Fault.SOLD_OUT, vm.shard, on=True)
    await asyncio.sleep(300)
    stage.faults.switch(Fault.SOLD_OUT, vm.shard, on=False)
    await until(db.is_healthy, "the repair")
    assert (waiting.pods(), len([each for each in stage.cloud.live() if each.on_demand])) == ({}, 2)


@pytest.mark.parametrize("key", ["node.cilium.io/agent-not-ready", "example.test/warming-up"])
@story()
async def test_a_start_up_taint_keeps_the_move_its_slot(stage, key):
    set_limits(stage, concurrent_moves=2)
    fleet = await asyncio.gather(*(Database(stage, f"db{n}").start(1) for n in range(3)))

    def set_taint(node, on):
        taints = [each for each in stage.store.need(NODES, "", node)["spec"]["taints"] if each["key"] != key]
        stage.store.patch(
            NODES, "", node, {"spec": {"taints": taints + [{"key": key, "effect": "NoSchedule"}] * on}}
        )

    def joined(kind, old, new):
        if kind == kind_of(NODES) and not old:
            asyncio.get_running_loop().call_soon(set_taint, name_of(new), True)
            asyncio.get_running_loop().call_later(40, set_taint, name_of(new), False)

    stage.store.listeners.append(joined)
    for db in fleet:
        db.resize()
    assert await holds_for(400, lambda: len(stage.cloud.live()) <= 5)
    assert [(db.types(), db.events("DoesNotFit")) for db in fleet] == [(["large"], [])] * 3


@story()
async def test_a_move_keeps_its_slot_through_a_change_of_leader(stage):
    set_limits(stage, concurrent_moves=1)
    early, late = await asyncio.gather(Database(stage, "z").start(1), Database(stage, "a").start(1))
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=True)
    early.resize()
    await asyncio.sleep(5)
    late.resize()
    stage.process.crash()
    assert await holds_for(200, lambda: len(stage.cloud.live()) == 3)
    assert "TooManyMoves" in await late.reasons()


@story()
async def test_an_absurd_number_of_instances_buys_nothing_and_the_running_ones_still_heal(stage):
    db = await Database(stage).start(1)
    db.change(instances=10_000_000)
    await db.shows("TooManyInstances")
    assert len(stage.cloud.ledger()) == 1
    stage.cloud.kill(db.vm("db-1"))
    await until(lambda: not db.serves("db-1"), "the loss")
    await until(lambda: db.serves("db-1"), "the repair")


@pytest.mark.parametrize("crash", [False, True])
@story(boot_seconds=0.5)
async def test_the_node_of_a_shards_own_replacement_does_not_stay(stage, crash):
    db = await Database(stage).start(2)
    stage.cloud.kill(db.vm("db-2"))

    def strays():
        return [vm for vm in stage.cloud.ledger() if vm.node and not vm.on_demand]

    stage.process.crash()  # a running plugin removes it before it can join
    await until(strays, "a stray to join")
    await until(lambda: all(vm.ended_by for vm in strays()), "its removal")
    if crash:
        stage.process.crash()
    await asyncio.sleep(600)
    assert [ready(node) for node in stage.store.all(NODES)] == [True] * 5


@story()
async def test_clusters_get_a_slot_in_the_order_in_which_they_began_to_wait(stage):
    set_limits(stage, concurrent_moves=1)
    fleet = await asyncio.gather(*(Database(stage, f"db{n}").start(1) for n in range(5)))
    began, order = cordons(stage), [3, 0, 4, 2, 1]
    for n in order:
        fleet[n].resize()
        await asyncio.sleep(1.3)
    fleet[4].annotate(names.PAUSE_ANNOTATION, "true")  # it leaves the line, and so loses its place
    await asyncio.sleep(1)
    fleet[4].annotate(names.PAUSE_ANNOTATION, None)
    await until(lambda: all(db.types() == ["large"] for db in fleet), "every resize")
    assert [name for _, _, name in began] == ["db3", "db0", "db2", "db1", "db4"]
