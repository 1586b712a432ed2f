"""What a preview says is what then happens, on the virtual clock."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands.preview.fleet import preview
from cnpg_nstance.commands.preview.model import Change
from cnpg_nstance.config.model import Template
from cnpg_nstance.kube.resources import CLUSTERS
from tests.harness.virtual.script import ANY_ONE, until
from tests.harness.virtual.story import Database, set_limits, story

LONGER_THAN_A_CLONE = 200
APART = {"podAntiAffinityType": "required", "topologyKey": "topology.kubernetes.io/zone"}
PROBE = {"startup": {"type": "streaming", "maximumLag": "4Ki"}}


def edit(db, parameters=None, annotations=None, **spec):
    if parameters is not None:
        spec["plugins"] = [{"name": names.PLUGIN, "parameters": parameters}]
    metadata = {"namespace": db.key[0], "name": db.key[1], "annotations": annotations or {}}
    return {"metadata": metadata, "spec": spec}


async def say(db, *manifests, config=None, **options):
    stage, version = db.stage, db.store.version
    (said,) = await preview(stage.api, config or stage.config, stage.clock(), manifests, **options)
    assert db.store.version == version
    return said


async def check(db, said, act):
    """The moves that nothing holds, in their order; the VMs bought and released; the switchovers."""
    stage, moves = db.stage, [move for move in said.moves if not move.held]
    homes = {name: db.vm(name) for name in db.pods() if db.vm(name)}
    known, live, promotions = len(stage.cloud.ledger()), stage.cloud.live(), stage.referee.promotions
    pods, left = {name: pod["metadata"]["uid"] for name, pod in db.pods().items()}, []

    def note(kind, old, new):
        left.extend(name for name, uid in pods.items() if not new and old["metadata"]["uid"] == uid)

    db.store.listeners.append(note)
    act()
    await asyncio.sleep(1)
    assert await stage.quiet_for(LONGER_THAN_A_CLONE, asyncio.get_running_loop().time() + 3600)
    removed = [vm.instance for vm in said.releases if vm.instance in homes]
    assert [name for name in left if name not in removed] == [move.instance for move in moves]
    bought = [*said.buys, *(move.buys for move in moves if move.buys)]
    assert Counter((vm.shard, vm.instance_type) for vm in stage.cloud.ledger()[known:]) == Counter(
        (vm.shard, vm.instance_type) for vm in bought
    )
    released = [*said.releases, *(move.releases for move in moves if move.releases)]
    assert sorted(vm.shard for vm in live if vm.ended_by) == sorted(vm.shard for vm in released)
    assert stage.referee.promotions - promotions == sum(move.switchover for move in moves)


async def apply(db, manifest):
    said = await say(db, manifest)
    await check(db, said, lambda: db.store.patch(CLUSTERS, *db.key, manifest))
    return said


def summary(said):
    """Each move as its instance, strategy, and what it costs or what holds it."""

    def words(move):
        costs = ["switchover"] * move.switchover + ["outage"] * move.stops_writes
        return [move.instance, move.strategy, *([hold.reason for hold in move.holds] or costs)]

    return [" ".join(words(move)) for move in said.moves]


LARGE = {"instanceType": "large"}
SURGE = {**LARGE, "moveStrategy": "surge"}
REBUILD = {**LARGE, "rebuildReplicas": "true"}
LOCAL = {"storage": "local"}
SYNCHRONOUS = {"postgresql": ANY_ONE}
RESIZES = {
    "no change": (2, {}, {"instanceType": "small"}, []),
    "one": (1, {}, LARGE, ["db-1 reattach outage"]),
    "two": (2, {}, LARGE, ["db-2 reattach", "db-1 reattach switchover"]),
    "three": (3, {}, LARGE, ["db-2 reattach", "db-3 reattach", "db-1 reattach switchover"]),
    "rebuild": (2, LOCAL, REBUILD, ["db-2 rebuild", "db-1 rebuild switchover"]),
    "local": (2, LOCAL, LARGE, ["db-2 rebuild LocalVolume", "db-1 rebuild LocalVolume"]),
    "only copy": (1, LOCAL, REBUILD, ["db-1 rebuild OnlyCopy"]),
    "surge": (1, LOCAL, SURGE, ["db-1 surge switchover"]),
    "quorum": (2, SYNCHRONOUS, LARGE, ["db-2 reattach NeedsApproval", "db-1 reattach NeedsApproval"]),
    "one surge for all": (
        2,
        {**SYNCHRONOUS, "affinity": APART},
        SURGE,
        ["db-2 reattach", "db-1 surge switchover"],
    ),
    "a surge each": (
        2,
        {**SYNCHRONOUS, **LOCAL, "affinity": APART, "probes": PROBE},
        SURGE,
        ["db-2 surge", "db-1 surge switchover"],
    ),
    "supervised": (
        2,
        {"primaryUpdateStrategy": "supervised"},
        LARGE,
        ["db-2 reattach", "db-1 reattach NeedsApproval"],
    ),
}


@pytest.mark.parametrize("shape", RESIZES)
@story()
async def test_a_resize(stage, shape):
    instances, options, parameters, expected = RESIZES[shape]
    db = await Database(stage).start(instances, **options)
    said = await apply(db, edit(db, parameters))
    assert summary(said) == expected
    assert all(move.changes["instanceType"] == Change("small", "large") for move in said.moves)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (1, 2, ["db-1 reattach switchover"]),
        (3, 2, ["db-2 reattach", "db-1 reattach switchover"]),
    ],
)
@story()
async def test_a_resize_with_another_number_of_instances(stage, before, after, expected):
    db = await Database(stage).start(before)
    assert summary(await apply(db, edit(db, LARGE, instances=after))) == expected


@story()
async def test_a_new_cluster_and_its_limit(stage):
    set_limits(stage, machines=2)
    db = Database(stage)
    await stage.quiet_for(30, 600)
    said = await say(db, edit(db, {}, instances=3))
    assert (said.new, len(said.buys), [hold.reason for hold in said.holds]) == (True, 2, ["LimitReached"])
    await check(db, said, lambda: db.create(3))
    # It cannot become healthy, so it makes no planned move.
    said = await apply(db, edit(db, LARGE))
    assert [move.held for move in said.moves] == [True, True]


@story()
async def test_hibernating_and_waking(stage):
    db = await Database(stage).start(2)
    asleep = await apply(db, edit(db, annotations={"cnpg.io/hibernation": "on"}))
    awake = await apply(db, edit(db, LARGE, {"cnpg.io/hibernation": "off"}))
    assert (len(asleep.releases), [vm.instance_type for vm in awake.buys]) == (2, ["large"] * 2)


@story()
async def test_adoption_ends_with_a_promotion(stage):
    db = Database(stage).create(2, plugin=False)
    await asyncio.sleep(300)
    said = await say(db, edit(db, {}))
    assert summary(said) == ["db-2 reattach", "db-1 reattach NeedsPromotion"]
    db.set_parameters()
    await db.shows("NeedsPromotion")
    assert sorted(vm.shard for vm in stage.cloud.live()) == sorted(vm.shard for vm in said.bought)


@story()
async def test_a_patch_by_the_config_keeps_the_size(stage):
    db = await Database(stage).start(2)
    defaults = replace(stage.config.defaults, instance_type="large")
    config = replace(stage.config, templates={"postgres": Template("2")}, defaults=defaults)
    said = await say(db, config=config)
    assert [move.changes for move in said.moves] == [{"templates.postgres.revision": Change("", "2")}] * 2

    def restart():
        stage.config = config
        stage.process.crash()

    await check(db, said, restart)


@pytest.mark.parametrize(
    ("instances", "parameters", "expected"),
    [
        (2, {}, ["db-1 relocate CannotEvacuate"]),
        (1, {"moveStrategy": "surge"}, ["db-1 surge switchover"]),
    ],
)
@story()
async def test_an_evacuation(stage, instances, parameters, expected):
    db = Database(stage).create(instances)
    db.set_parameters(**parameters)
    await db.settled()
    shard = db.vm("db-1").shard
    said = await say(db, evacuate=shard)
    assert summary(said) == expected
    await check(db, said, lambda: db.annotate(names.EVACUATE_ANNOTATION, shard))


@story()
async def test_an_evacuation_of_all_spreads_them(stage):
    db = Database(stage).create(3)
    db.set_parameters(shards="zone-a")
    await db.settled()
    said = await apply(db, edit(db, {}, {names.EVACUATE_ANNOTATION: "zone-a"}))
    assert summary(said) == ["db-2 relocate", "db-3 relocate", "db-1 relocate switchover"]
    assert {move.changes["zone"].new for move in said.moves} == {"zone-b", "zone-c"}


@story()
async def test_no_hold_hides_another(stage):
    db = await Database(stage).start(2, **SYNCHRONOUS)
    hour = (int(stage.clock() // 3600) + 6) % 24
    window = {"maintenanceWindow": f"daily {hour:02}:00-{hour:02}:30"}
    paused = await say(db, edit(db, LARGE | window, {names.PAUSE_ANNOTATION: "true"}))
    assert summary(paused)[1] == "db-1 reattach NeedsApproval Paused OutsideWindow"
    # Once the window opens, the surge keeps the quorum.
    surging = await say(db, edit(db, SURGE | window))
    assert summary(surging) == ["db-2 reattach OutsideWindow", "db-1 surge OutsideWindow"]
    excluded = await say(db, edit(db, {"shards": db.vm("db-1").shard}))
    assert (excluded.moves, ["evacuate" in note for note in excluded.notes]) == ((), [True])


@story()
async def test_midway_it_says_what_is_left_to_buy(stage):
    instances, options, parameters, _ = RESIZES["one surge for all"]
    db = await Database(stage).start(instances, **options)
    db.set_parameters(**parameters)
    while db.types() != ["large"] * instances or len(stage.cloud.live()) > instances:
        await asyncio.sleep(11)
        before = len(stage.cloud.ledger())
        (said,) = await preview(stage.api, stage.config, stage.clock())
        # A record is stored a moment before its VM starts.
        await asyncio.sleep(1)
        assert before <= 2 * instances - len(said.bought) <= len(stage.cloud.ledger()), said
        assert not any(move.held for move in said.moves), said


@pytest.mark.parametrize("strategy", ["restart", "surge"])
@story()
async def test_a_notice_for_the_only_local_copy_is_a_surge(stage, strategy):
    db = await Database(stage).start(1, **LOCAL)
    db.set_parameters(moveStrategy=strategy)
    await db.give_notice("db-1", 600)
    for seconds in (2, 10, 15):
        await asyncio.sleep(seconds)
        assert summary(await say(db)) == ["db-1 surge switchover"]
    await until(lambda: db.primary() == "db-2", "that switchover")
    db.assert_unharmed()
