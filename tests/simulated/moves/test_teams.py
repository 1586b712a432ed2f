"""What one team does to its records and Clusters does not reach another team."""

import asyncio
import json

import pytest

from cnpg_nstance import names
from cnpg_nstance.config.model import Allow, Defaults, Team
from cnpg_nstance.kube.resources import NAMESPACES, POSTGRES_MACHINES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import key_of
from cnpg_nstance.text.values import format_time
from tests.harness.virtual.fleet import reconfigure
from tests.harness.virtual.script import holds_for, until, within
from tests.harness.virtual.story import Database, set_config, set_limits, story


def record_of(db, instance):
    records = db.store.all(POSTGRES_MACHINES)
    return next(key_of(each) for each in records if each["spec"].get("nodeName") == db.node(instance))


async def two_teams(stage, instances):
    stage.store.create(NAMESPACES, {"metadata": {"name": "other"}})
    ours, theirs = Database(stage), Database(stage, "shop", "other")
    for db in (ours.create(1), theirs.create(instances)):
        db.set_parameters(shards="zone-a")
    await asyncio.gather(ours.settled(), theirs.settled())
    return ours, theirs


@story()
async def test_a_notice_in_a_record_cannot_end_another_teams_vm(stage):
    ours, theirs = await two_teams(stage, 1)
    vm, now = theirs.vm("shop-1"), stage.clock()
    notice = {"received": format_time(now), "deadline": format_time(now + 900), "instanceID": vm.instance_id}
    stage.store.patch(POSTGRES_MACHINES, *record_of(ours, "db-1"), {"spec": {"notice": notice}})
    assert await holds_for(600, lambda: not vm.ended_by)


@story()
async def test_a_note_on_a_record_cannot_hold_up_another_teams_repair(stage):
    ours, theirs = await two_teams(stage, 1)
    key = record_of(ours, "db-1")
    stage.store.patch(POSTGRES_MACHINES, *key, {"metadata": {"finalizers": ["example.test/keep"]}})
    stage.store.delete(POSTGRES_MACHINES, *key)
    note = {names.NOTES_ANNOTATION: json.dumps({"disowned": 1e12})}
    stage.store.patch(POSTGRES_MACHINES, *key, {"metadata": {"annotations": note}})
    stage.cloud.kill(theirs.vm("shop-1"))
    await until(lambda: not theirs.serves("shop-1"), "the loss")
    assert await within(900, lambda: theirs.serves("shop-1")), await theirs.reasons()


@story()
async def test_one_teams_slow_start_does_not_stop_another_teams_resize(stage):
    ours, theirs = await two_teams(stage, 1)
    ours.resize()
    await until(ours.fences, "the fence")
    ours.fault(Fault.POSTGRES_DOWN, "db-1")
    await until(lambda: ours.events("RollingBack"), "the rollback")
    await asyncio.sleep(400)  # it is no better on its old VM, so the new one was not to blame
    theirs.resize()
    assert await within(900, lambda: theirs.types() == ["large"]), await theirs.reasons()


def team(stage, *namespaces, **rules):
    """For the namespaces dev-*. Returns a Cluster, not yet created, in each of those given."""
    set_config(stage, teams=(Team("dev-*", **{"defaults": stage.config.defaults, **rules}),))
    for name in namespaces:
        stage.store.create(NAMESPACES, {"metadata": {"name": name}})
    return [Database(stage, "db", name) for name in namespaces]


@story()
async def test_a_team_has_its_own_defaults_and_shards(stage):
    (dev,) = team(stage, "dev-a", defaults=Defaults("postgres", "large"), allow=Allow(shards=("zone-b",)))
    _, other = await asyncio.gather(dev.start(2), Database(stage).start(2))
    assert (dev.types(), dev.zones()) == (["large"] * 2, ["zone-b"] * 2)
    assert (other.types(), len(set(other.zones()))) == (["small"] * 2, 2)


@pytest.mark.parametrize(
    ("of_team", "of_fleet", "rule"),
    [
        ({"machines": 3}, {}, "namespaces.dev-*.limits.machines is 3"),
        ({"machines": 9}, {"machines": 4}, ": limits.machines is 4"),
        (
            {"machines_per_namespace": 2},
            {"machines_per_namespace": 1},
            "dev-*.limits.machines_per_namespace is 2",
        ),
    ],
)
@story()
async def test_a_limit_counts_whom_it_covers_and_names_itself(stage, of_team, of_fleet, rule):
    first, second = team(stage, "dev-a", "dev-b", limits=of_team)
    set_limits(stage, **of_fleet)
    await asyncio.gather(first.start(2), Database(stage).start(1))
    assert rule in await second.create(3).shows("LimitReached")
    assert len(stage.cloud.live()) == (5 if "machines_per_namespace" in of_team else 4)


@story()
async def test_a_teams_moves_take_turns_and_leave_the_other_slots_free(stage):
    fleet = [*team(stage, "dev-a", "dev-b", limits={"concurrent_moves": 1}), Database(stage)]
    await asyncio.gather(*(db.start(1) for db in fleet))
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=True)
    for db in fleet:
        db.resize()
        await asyncio.sleep(1)
    assert "namespaces.dev-*.limits.concurrent_moves is 1" in await fleet[1].shows("TooManyMoves")
    assert len(stage.cloud.live()) == 5
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=False)
    await until(lambda: all(db.types() == ["large"] for db in fleet), "every resize")


@pytest.mark.parametrize(
    ("settings", "key", "held"),
    [
        ({"pause": True, "teams": (Team("other", defaults=Defaults("postgres")),)}, "pause", 2),
        ({"teams": (Team("def*", Defaults("postgres", "small"), pause=True),)}, "namespaces.def*.pause", 1),
    ],
)
@story()
async def test_a_pause_in_the_config_holds_planned_moves_and_no_repair(stage, settings, key, held):
    ours, theirs = await two_teams(stage, 2)
    reconfigure(stage, **settings)
    ours.resize()
    theirs.resize()
    assert await ours.shows("Paused") == f"The plugin's config has {key}: true"
    await asyncio.sleep(900)
    assert sum("large" not in db.types() for db in (ours, theirs)) == held
    stage.cloud.kill(lost := ours.vm("db-1"))
    await ours.leaves([lost])
    noticed = await ours.give_notice("db-1")
    await ours.leaves([noticed])
    stage.faults.switch(Fault.HANG, (hung := ours.vm("db-1")).node, True)
    await ours.leaves([hung])
    assert ours.types() == ["small"]
    reconfigure(stage, pause=False, teams=())
    await until(lambda: ours.types() + theirs.types() == ["large"] * 3, "the resizes")
