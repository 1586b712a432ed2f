"""A person's cordon or `kubectl drain`, under both values of onDrain."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS, NODES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.timings import Timings
from tests.harness.clients import Clients
from tests.harness.virtual.fleet import kubectl_drain, window
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, bought, story


@pytest.mark.parametrize(
    ("instances", "drained", "options", "switchovers"),
    [
        (1, "db-1", {}, 0),
        (1, "db-1", {"moveStrategy": "surge"}, 1),
        (3, "db-1", {}, 1),
        (2, "db-2", {}, 0),
        (2, "db-2", {"rebuildReplicas": "true"}, 0),
    ],
)
@story()
async def test_a_drain_finishes_and_the_instance_serves_on_a_new_vm(
    stage, instances, drained, options, switchovers
):
    storage = "local" if "rebuildReplicas" in options else "zonal"
    db = await Database(stage).start(instances, Clients(held=1, fresh=1), storage=storage)
    db.set_parameters(onDrain="replace", **options)
    old = db.vm(drained)
    await asyncio.wait_for(kubectl_drain(db, old.node), 600)
    await db.leaves([old])
    assert (len(bought(stage)), stage.referee.promotions) == (instances + 1, switchovers)
    db.assert_unharmed()


@pytest.mark.parametrize("delay", [0, 2, 4])
@story()
async def test_a_single_instance_that_restarts_between_two_evictions_does_not_trap_the_drain(stage, delay):
    db = await Database(stage).start(1)
    vars(stage.timings).update(vars(Timings()))  # so short that a restart takes a second
    db.set_parameters(onDrain="replace")
    node = db.node("db-1")
    db.cordon("db-1")
    await asyncio.sleep(delay)
    await asyncio.wait_for(kubectl_drain(db, node), 300)
    await until(db.is_healthy, "the instance")


@pytest.mark.parametrize(("instances", "drained", "says"), [(1, "db-1", "not finish"), (2, "db-2", "waits")])
@story()
async def test_under_wait_nothing_moves_and_the_instance_says_how_to_go_on(stage, instances, drained, says):
    db = await Database(stage).start(instances)
    node = db.node(drained)
    drain = asyncio.create_task(kubectl_drain(db, node))
    assert await holds_for(120, lambda: len(bought(stage)) == instances)
    message = await db.shows("NodeCordoned")
    assert all(
        part in message for part in (says, f"uncordon {node}", f"replace {drained} -n default", "onDrain")
    )
    drain.cancel()
    stage.store.patch(NODES, "", node, {"spec": {"unschedulable": None}})
    await db.settled()
    assert await db.reasons() == {}


@story()
async def test_an_uncordon_takes_the_move_back(stage):
    db = await Database(stage).start(1)
    db.set_parameters(onDrain="replace")
    old = db.vms()
    db.cordon("db-1")
    await until(lambda: len(bought(stage)) == 2, "the new VM")
    stage.store.patch(NODES, "", old[0].node, {"spec": {"unschedulable": None}})
    await db.settled()
    assert stage.cloud.live() == db.vms() == old


@story()
async def test_a_window_holds_a_drained_instance_only_while_it_serves(stage):
    db = await Database(stage).start(2)
    db.set_parameters(onDrain="replace", maintenanceWindow=window(stage, 600, 60)[0])
    old = db.vm("db-2")
    db.cordon("db-2")
    assert "--now" in await db.shows("OutsideWindow")
    await kubectl_drain(db, old.node)
    await db.leaves([old])
    assert len(bought(stage)) == 3


@story()
async def test_nodes_that_join_cordoned_are_not_replaced_for_ever(stage):
    db = await Database(stage).start(1)
    db.set_parameters(onDrain="replace")

    def cordon_each_new_node(kind, old, new):
        if kind == kind_of(NODES) and not old:
            cordon = (NODES, "", new["metadata"]["name"], {"spec": {"unschedulable": True}})
            asyncio.get_running_loop().call_soon(stage.store.patch, *cordon)

    stage.store.listeners.append(cordon_each_new_node)
    db.cordon("db-1")
    assert "the new Node" in await db.shows("NodeCordoned")
    assert await holds_for(600, lambda: len(bought(stage)) == 2 and db.serves("db-1"))


@pytest.mark.parametrize("trouble", ["sold out", "stopped rollout", "pause"])
@story()
async def test_an_evicted_instance_is_repaired_whatever_holds_its_resize(stage, trouble):
    db = await Database(stage).start(1, enablePDB=False)
    stage.faults.switch(Fault.SOLD_OUT, "large", on=trouble == "sold out")
    stage.faults.switch(Fault.BAD_IMAGE, "large", on=trouble == "stopped rollout")
    db.annotate(names.PAUSE_ANNOTATION, str(trouble == "pause"))
    db.set_parameters(onDrain="replace", instanceType="large")
    await db.shows(
        {"sold out": "CreateFailed", "stopped rollout": "RolloutStopped", "pause": "Paused"}[trouble]
    )
    await until(db.is_healthy, "the old VM to serve")
    old = db.vm("db-1")
    await kubectl_drain(db, old.node)
    assert await until(lambda: db.is_healthy() and db.vm("db-1") is not old, "the repair") < 60
    assert db.types() == ["small"]


@story()
async def test_leaving_the_plugin_costs_a_switchover_and_no_restart_of_a_primary(stage):
    """The steps under Uninstall in docs/tasks.md."""
    db = await Database(stage).start(2, Clients(held=1, fresh=1))
    db.change(plugins=[])
    for instance in ("db-2", "db-1"):
        if instance == db.primary():
            stage.store.patch(CLUSTERS, *db.key, {"status": {"targetPrimary": "db-2"}}, "status")
            await until(lambda: db.primary() == "db-2" and db.is_healthy(), "the switchover")
        old = db.vm(instance)
        db.delete_pod(instance)
        await db.leaves([old])
    assert (stage.cloud.live(), stage.referee.promotions) == ([], 1)
    db.assert_unharmed()
