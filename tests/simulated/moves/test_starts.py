"""Nothing is stopped that could not start again, and nothing is killed that is starting."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import NODES
from cnpg_nstance.sandbox.objects import deleting
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, bought, set_limits, story

QUOTA = (
    "exceeded quota: team, requested: limits.memory=1Gi,pods=1, used: {}, limited: limits.memory=2Gi,pods=1"
)


def refuse_pods(stage, message, when=lambda write: True):
    """Returns the function that ends it."""

    def rule(write):
        return (write.verb, write.plural) == ("create", "pods") and when(write) and (403, message)

    stage.store.admission.append(rule)
    return lambda: stage.store.admission.remove(rule)


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize(
    "message",
    ["failed quota: team: must specify limits.memory", QUOTA.format("limits.memory=3Gi,pods=1")],
    ids=["a rule", "a quota that was lowered"],
)
@story()
async def test_nothing_is_stopped_whose_next_pod_would_be_refused(stage, instances, message):
    db = await Database(stage).start(instances, WRITERS)
    end = refuse_pods(stage, message)
    db.resize()
    assert message in await db.shows("PodRefused")
    assert await holds_for(400, lambda: db.is_healthy() and len(bought(stage)) == instances)
    end()
    await until(lambda: db.types() == ["large"] * instances, "the resize")


@story()
async def test_a_quota_that_only_the_running_pod_fills_holds_nothing(stage):
    db = await Database(stage).start(1)
    refuse_pods(stage, QUOTA.format("limits.memory=1024Mi,pods=1"), lambda write: db.pods())
    db.resize()
    await until(lambda: db.types() == ["large"], "the resize")


@story()
async def test_under_a_notice_such_an_instance_serves_for_as_long_as_it_can(stage):
    db = await Database(stage).start(1, WRITERS)
    refuse_pods(stage, "denied by a policy")
    await db.give_notice("db-1", 300)
    assert await holds_for(260, lambda: db.serves("db-1"))


@story()
async def test_a_pod_that_never_appears_goes_back_and_brakes_the_fleet(stage):
    """The policy lets our dry run through, and refuses CloudNativePG."""
    set_limits(stage, concurrent_moves=1)
    fleet = [await Database(stage, name).start(1) for name in ("a", "b", "c")]
    end = refuse_pods(stage, "denied by a policy", lambda write: not write.dry_run)
    for db in fleet:
        db.resize()
    await asyncio.sleep(1500)
    (hit,) = [db for db in fleet if not db.is_healthy()]
    assert "has made no pod" in hit.events("RollingBack")[0]
    assert all(["RolloutStopped" in await db.reasons() for db in fleet if db is not hit])
    end()
    await hit.settled()
    assert (hit.types(), len(stage.cloud.live())) == (["small"], 3)


@pytest.mark.parametrize("instances", [1, 3])
@story()
async def test_a_pod_that_is_refused_after_a_loss_is_named_until_it_comes(stage, instances):
    db = await Database(stage).start(instances)
    end = refuse_pods(stage, "denied by a policy")
    stage.cloud.kill(db.vm(lost := f"db-{instances}"))
    assert f"No pod is being created for {lost}" in await db.shows("NoPod")
    end()
    await db.settled()
    assert (await db.reasons(), len(stage.cloud.live())) == ({}, instances)


@pytest.mark.parametrize("strategy", ["restart", "surge"])
@story()
async def test_a_slow_start_gets_the_clusters_start_delay(stage, strategy):
    db = await Database(stage).start(1, WRITERS)
    db.slow_start(1000)
    db.set_parameters(instanceType="large", moveStrategy=strategy)
    await db.leaves(db.vms())
    assert (db.types(), db.events("RollingBack")) == (["large"], [])


@story()
async def test_a_start_that_outlasts_it_goes_back_and_no_other_cluster_moves_meanwhile(stage):
    set_limits(stage, concurrent_moves=1)
    db, other = [await Database(stage, name).start(1, startDelay=1200) for name in ("db", "other")]
    db.slow_start(10**6)
    db.resize()
    await until(lambda: deleting(db.pod("db-1")), "the stop")
    other.resize()
    assert 1200 < await until(lambda: db.events("RollingBack"), "the way back") < 1300
    assert (other.types(), len(bought(stage))) == (["small"], 3)


@story()
async def test_a_tool_that_visits_every_node_comes_to_an_end(stage):
    db = await Database(stage).start(3, WRITERS)
    db.set_parameters(onDrain="replace")
    visited = set()
    while waiting := [
        vm.node for vm in stage.cloud.live() if vm.on_demand and vm.node and vm.node not in visited
    ]:
        assert len(visited) < 10
        visited.add(node := waiting[0])
        for cordoned, seconds in ((True, 120), (None, 5)):
            if stage.store.get(NODES, "", node):
                stage.store.patch(NODES, "", node, {"spec": {"unschedulable": cordoned}})
            await asyncio.sleep(seconds)
    assert len(bought(stage)) == 6

    db.cordon("db-2")
    assert 600 < await until(lambda: len(bought(stage)) == 7, "a cordon that lasts to count") < 620


@pytest.mark.parametrize(("value", "holds"), [("on", True), ("Yes", True), ("", True), ("off", False)])
@story()
async def test_a_pause_holds_however_it_is_spelt(stage, value, holds):
    db = await Database(stage).start(1)
    db.annotate(names.PAUSE_ANNOTATION, value)
    db.resize()
    assert await holds_for(60, lambda: len(bought(stage)) == 1) == holds
