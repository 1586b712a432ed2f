"""The simulated PostgreSQL and the stand-in operator, under Clusters that mostly do without the plugin."""

import asyncio

import pytest
from pytest import approx  # noqa: PT013

from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, JOBS, PODS
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import name_of, phase
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.clients import Clients
from tests.harness.virtual.script import ANY_ONE, QUORUM, Database, holds_for, on_virtual_clock, until

FENCE = "cnpg.io/fencedInstances"


async def commits_in(db, seconds):
    before = db.tally().acknowledged
    await asyncio.sleep(seconds)
    return db.tally().acknowledged - before


async def take_down(db, instance):
    db.fault(Fault.POSTGRES_DOWN, instance)
    await until(lambda: not db.serves(instance), f"{instance} to be missed")


# Stopping


@pytest.mark.parametrize(
    ("clients", "instance", "spec", "grace", "seconds"),
    [
        (WRITERS, "db-1", {}, None, 180),
        (Clients(idle=True), "db-1", {}, None, 180),
        (WRITERS, "db-1", {"smartShutdownTimeout": 10}, None, 10),
        (WRITERS, "db-1", {}, 30, 30),
        (Clients(fresh=2, readers=True), "db-1", {}, None, 0),
        (Clients(readers=True), "db-2", {}, None, 180),
        (WRITERS, "db-2", {}, None, 0),
    ],
)
@on_virtual_clock()
async def test_a_deleted_pod_waits_for_its_open_connections(stage, clients, instance, spec, grace, seconds):
    db = await Database(stage).start(2, clients, plugin=False, **spec)
    db.delete_pod(instance, grace)
    assert await db.gone(instance) == approx(seconds + stage.timings.pod_stop, abs=0.5)


@on_virtual_clock()
async def test_a_smart_shutdown_commits_for_open_connections_only_and_ends_when_they_close(stage):
    db = await Database(stage).start(1, WRITERS, plugin=False)
    assert await commits_in(db, 10) == approx(120, abs=1)
    db.delete_pod("db-1")
    assert await commits_in(db, 60) == approx(600, abs=1)
    assert (db.tally().held_gap, db.tally().fresh_gap) == approx((0, 60), abs=0.1)
    db.annotate(FENCE, '["*"]')  # too late
    assert await commits_in(db, 10) == approx(100, abs=1)
    db.connect(Clients())
    assert await db.gone("db-1") < 2


@on_virtual_clock()
async def test_a_replica_that_stays_connected_gets_every_commit_before_it_is_promoted(stage):
    db = await Database(stage).start(2, WRITERS, plugin=False)
    db.set_lag("db-2", 5)
    db.delete_pod("db-1")
    assert await until(lambda: db.primary() == "db-2", "the failover") > 180
    await db.settled()
    assert db.tally().lost == 0


@on_virtual_clock()
async def test_a_primary_killed_at_the_end_of_its_grace_period_sends_nothing_more(stage):
    db = await Database(stage).start(2, WRITERS, plugin=False)
    db.set_lag("db-2", 5)
    db.delete_pod("db-1", grace=30)
    await db.settled()
    assert (db.primary(), db.tally().lost) == ("db-2", approx(5 * WRITERS.held, abs=1))


@on_virtual_clock()
async def test_a_replica_that_returns_during_a_smart_shutdown_is_refused_and_then_promoted(stage):
    db = await Database(stage).start(2, WRITERS, plugin=False)
    await take_down(db, "db-2")
    db.delete_pod("db-1")
    await asyncio.sleep(10)
    db.fault(Fault.POSTGRES_DOWN, "db-2", on=False)
    await until(lambda: db.target() == "db-2", "the election")
    assert await holds_for(160, lambda: db.primary() == "db-1")
    await db.settled()
    assert (db.primary(), db.tally().lost) == ("db-2", approx(180 * WRITERS.held, abs=10))
    assert db.tally().diverged == ()  # the old primary was rewound


@on_virtual_clock()
async def test_a_switchover_is_a_fast_shutdown_that_a_lagging_replica_survives(stage):
    db = await Database(stage).start(2, WRITERS, plugin=False)
    db.set_lag("db-2", 20)
    await asyncio.sleep(30)
    db.cordon("db-1")
    await db.settled()
    tally = db.tally()
    assert (db.primary(), tally.lost) == ("db-2", 0)
    assert tally.held_gap == tally.fresh_gap == approx(stage.timings.promotion, abs=0.5)


@on_virtual_clock()
async def test_a_fence_is_a_fast_shutdown_without_a_failover(stage):
    db = await Database(stage).start(2, WRITERS, plugin=False)
    db.annotate(FENCE, '["db-1"]')
    await until(lambda: not db.serves("db-1"), "the fence")
    db.delete_pod("db-1")
    assert await db.gone("db-1") < 2
    await until(lambda: db.pod("db-1") and phase(db.pod("db-1")) == "Running", "the new pod")
    db.annotate(FENCE, None)
    await db.settled()
    assert (db.primary(), db.tally().lost) == ("db-1", 0)
    assert 10 < db.tally().fresh_gap < 25


@on_virtual_clock()
async def test_no_cordon_switchover_beside_a_terminating_pod(stage):
    db = await Database(stage).start(3, Clients(readers=True), plugin=False)
    db.delete_pod("db-3")
    await asyncio.sleep(1)
    db.cordon("db-1")
    assert await holds_for(175, lambda: db.target() == "db-1" and db.serves("db-2"))
    await db.settled()
    assert db.primary() == "db-2"


# Replication


@on_virtual_clock()
async def test_the_most_advanced_replica_wins_and_its_lag_is_lost(stage):
    db = await Database(stage).start(3, WRITERS)
    db.set_lag("db-2", 20)
    db.set_lag("db-3", 2)
    await asyncio.sleep(30)
    stage.cloud.kill(db.vm("db-1"))
    await db.settled()
    tally, timings = db.tally(), stage.timings
    assert (db.primary(), tally.lost, tally.diverged) == ("db-3", approx(2 * 12, abs=1), ())
    assert tally.held_gap == approx(timings.node_not_ready + timings.primary_lease + timings.promotion, abs=1)


@on_virtual_clock()
async def test_a_replica_ahead_of_the_new_primary_diverges_until_it_is_cloned_again(stage):
    db = await Database(stage).start(3, WRITERS, plugin=False)
    db.set_lag("db-2", 20)
    await asyncio.sleep(30)
    await take_down(db, "db-3")
    await take_down(db, "db-1")
    await until(lambda: db.primary() == "db-2", "the failover")
    for instance in ("db-1", "db-3"):
        db.fault(Fault.POSTGRES_DOWN, instance, on=False)
    await db.settled()
    assert db.tally().diverged == ("db-3",)
    assert [stage.postgres.report(db.pod(each)).streaming for each in ("db-1", "db-3")] == [True, False]

    stage.store.delete(CLAIMS, db.key[0], "db-3")
    db.delete_pod("db-3")
    await db.settled()
    assert db.tally().diverged == ()
    assert stage.postgres.report(db.pod("db-3")).streaming


@pytest.mark.parametrize(
    ("spec", "commits_alone"),
    [
        ({}, True),
        ({"postgresql": ANY_ONE}, False),
        ({"postgresql": {"synchronous": {"method": "first", "number": 1}}}, False),
        ({"postgresql": {"synchronous": ANY_ONE["synchronous"] | {"dataDurability": "preferred"}}}, True),
        ({"minSyncReplicas": 1, "maxSyncReplicas": 1}, True),
    ],
)
@on_virtual_clock()
async def test_only_required_durability_stops_commits_without_a_replica(stage, spec, commits_alone):
    db = await Database(stage).start(2, WRITERS, plugin=False, **spec)
    await take_down(db, "db-2")
    assert await commits_in(db, 10) == approx(120 * commits_alone, abs=5)


@pytest.mark.parametrize("spec", [{"postgresql": ANY_ONE}, {"minSyncReplicas": 1, "maxSyncReplicas": 1}])
@on_virtual_clock()
async def test_a_synchronous_replica_has_every_acknowledged_commit(stage, spec):
    db = await Database(stage).start(2, WRITERS, **spec)
    db.set_lag("db-2", 2)
    await asyncio.sleep(30)
    stage.cloud.kill(db.vm("db-1"))
    await db.settled()
    assert (db.primary(), db.tally().lost) == ("db-2", 0)


@pytest.mark.parametrize(("postgresql", "primary", "lost"), [(ANY_ONE, "db-2", 360), (QUORUM, "db-3", 0)])
@on_virtual_clock()
async def test_only_a_quorum_waits_for_the_replica_that_has_the_commits(stage, postgresql, primary, lost):
    db = await Database(stage).start(3, WRITERS, plugin=False, postgresql=postgresql)
    await take_down(db, "db-2")
    await asyncio.sleep(30)
    await take_down(db, "db-3")
    await take_down(db, "db-1")
    db.fault(Fault.POSTGRES_DOWN, "db-2", on=False)
    await asyncio.sleep(60)
    db.fault(Fault.POSTGRES_DOWN, "db-3", on=False)
    await until(lambda: db.primary() != "db-1", "the failover")
    assert (db.primary(), db.tally().lost) == (primary, approx(lost, rel=0.02))


# Volumes and clones


@pytest.mark.parametrize("storage", ["zonal", "local"])
@on_virtual_clock()
async def test_data_ends_with_a_vm_only_on_a_local_volume(stage, storage):
    db = await Database(stage).start(1, WRITERS, storage=storage)
    stage.cloud.kill(db.vm("db-1"))
    written = db.tally().acknowledged
    await asyncio.sleep(300)
    assert db.serves("db-1") == (storage == "zonal")
    assert db.tally().lost == (written if storage == "local" else 0)


@on_virtual_clock()
async def test_data_ends_with_its_claim_but_a_deleted_cluster_has_lost_nothing(stage):
    db, other = Database(stage), Database(stage, "other")
    await asyncio.gather(*(each.start(1, Clients(fresh=2), plugin=False) for each in (db, other)))
    stage.store.delete(CLAIMS, db.key[0], "db-1")
    db.delete_pod("db-1")
    stage.store.delete(CLUSTERS, *other.key)
    await until(lambda: not stage.store.all(CLAIMS), "the claims to go")
    assert db.tally().lost == db.tally().acknowledged > 100
    assert other.tally().lost == 0 < other.tally().acknowledged


@on_virtual_clock()
async def test_a_clone_takes_time_and_starts_over_when_the_primary_stops(stage):
    db = await Database(stage).start(1, WRITERS, plugin=False)

    def cloning():
        return any("join" in name_of(pod) and phase(pod) == "Running" for pod in stage.store.all(PODS))

    db.change(instances=2)
    await until(cloning, "the clone to start")
    assert await holds_for(stage.timings.clone - 5, cloning)
    await take_down(db, "db-1")
    db.fault(Fault.POSTGRES_DOWN, "db-1", on=False)
    assert await until(lambda: not cloning(), "the clone") == approx(stage.timings.clone, abs=1)
    await db.settled()
    db.cordon("db-1")
    await db.settled()
    assert (db.primary(), db.tally().lost, stage.store.all(JOBS)) == ("db-2", 0, [])


@on_virtual_clock()
async def test_clusters_of_one_name_in_two_namespaces_share_nothing(stage):
    hit, spared = Database(stage, namespace="one"), Database(stage, namespace="two")
    await asyncio.gather(hit.start(2, WRITERS), spared.start(2, WRITERS))
    await take_down(hit, "db-2")
    hit.delete_pod("db-1")
    await asyncio.sleep(1)
    hit.fault(Fault.POSTGRES_DOWN, "db-2", on=False)
    await hit.settled()
    assert stage.referee.lost_commits() == hit.tally().lost > 1000
    assert (spared.primary(), spared.tally().lost, spared.tally().fresh_gap) == ("db-1", 0, 0)

    stage.referee.planned = True
    for db in (hit, spared):
        db.resize()
    await asyncio.sleep(1)
    await asyncio.gather(hit.settled(), spared.settled())
    assert ({vm.instance_type for vm in stage.cloud.live()}, stage.referee.violations) == ({"large"}, [])
