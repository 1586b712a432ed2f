"""No ordering of notices loses a commit, and no instance is still on its VM at the deadline."""

import asyncio
from dataclasses import replace
from itertools import permutations

import pytest

from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import deleting
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import ANY_ONE, until
from tests.harness.virtual.story import Database, story

EVERYONE = replace(WRITERS, idle=True, readers=True)
REPLICATION = pytest.mark.parametrize("postgresql", [{}, ANY_ONE], ids=["asynchronous", "synchronous"])


async def give_notices(db, order, seconds_apart):
    vms = [db.vm(f"db-{n}") for n in order]
    for vm in vms:
        await db.stage.give_notice(vm, 120)
        await asyncio.sleep(seconds_apart)
    await until(lambda: all(vm.ended_by for vm in vms), "the VMs to go")
    await db.settled()


@REPLICATION
@pytest.mark.parametrize(
    ("order", "apart"), [("123", 0), ("123", 15), ("213", 15), ("231", 50), ("12", 15), ("21", 100)]
)
@story()
async def test_notices_for_every_vm(stage, order, apart, postgresql):
    db = await Database(stage).start(len(order), EVERYONE, postgresql=postgresql)
    await give_notices(db, order, apart)
    db.assert_unharmed()


@pytest.mark.parametrize(
    "order", ["".join(each) for each in permutations("123") if each.index("2") < each.index("3")]
)
@story(boot_seconds=150)
async def test_notices_that_are_shorter_than_a_boot(stage, order):
    db = await Database(stage).start(3, EVERYONE)
    await give_notices(db, order, 15)
    db.assert_unharmed()


@pytest.mark.parametrize("seconds_in", [5, 22, 60, 205, 215])
@pytest.mark.parametrize("instances", [2, 3])
@pytest.mark.thorough
@story()
async def test_a_notice_for_the_primary_at_any_moment_of_a_resize(stage, instances, seconds_in):
    """The first replica's readers keep it Terminating from the 20th second to the 200th."""
    db = await Database(stage).start(instances, EVERYONE)
    db.resize()
    await asyncio.sleep(seconds_in)
    await db.give_notice("db-1")
    await until(lambda: db.types() == ["large"] * instances, "the resize")
    await db.settled()
    db.assert_unharmed()
    assert db.tally().fresh_gap < 15


@story()
async def test_a_replica_with_readers_that_was_evicted_before_its_notice_is_gone_by_the_deadline(stage):
    db = await Database(stage).start(2, EVERYONE)
    db.resize()
    await until(lambda: deleting(db.pod("db-2")), "the eviction")
    await db.give_notice("db-2", 60)
    await db.settled()
    db.assert_unharmed()


@story()
async def test_the_primary_hands_over_to_a_replica_whose_vm_goes_later(stage):
    db = await Database(stage).start(2, WRITERS)
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=True)
    await db.give_notice("db-2", 900)
    await db.give_notice("db-1")
    await asyncio.sleep(200)
    assert db.primary() == "db-2"
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=False)
    await db.settled()
    db.assert_unharmed()
    assert db.tally().fresh_gap < 15


@pytest.mark.parametrize("seconds_in", [0, 1, 3, 8])
@story()
async def test_a_crash_leaves_no_fence_behind(stage, seconds_in):
    db = await Database(stage).start(1, WRITERS)
    db.resize()
    await until(db.fences, "the fence")
    await asyncio.sleep(seconds_in)
    stage.process.crash()
    await db.settled()
    db.assert_unharmed()
    assert db.types() == ["large"]


@story()
async def test_the_older_kind_of_synchronous_replication_needs_no_approval(stage):
    db = await Database(stage).start(2, WRITERS, minSyncReplicas=1, maxSyncReplicas=1)
    db.resize()
    await db.settled()
    assert db.types() == ["large"] * 2


@pytest.mark.parametrize("resize", [False, True])
@story()
async def test_a_replica_that_we_evicted_does_not_hold_up_a_failover(stage, resize):
    db = await Database(stage).start(2, EVERYONE)
    if resize:
        db.resize()
        await until(lambda: deleting(db.pod("db-2")), "the eviction")
    stage.cloud.kill(db.vm("db-1"))
    await asyncio.sleep(900)
    assert db.tally().fresh_gap < 120


@story()
async def test_an_evicted_replica_is_not_hurried_past_a_primary_that_can_return(stage):
    db = await Database(stage).start(2, EVERYONE)
    db.set_lag("db-2", 0.5)
    db.resize()
    await until(lambda: deleting(db.pod("db-2")), "the eviction")
    stage.cloud.kill(db.vm("db-1"))
    await until(lambda: db.types() == ["large"] * 2, "the resize")
    await db.settled()
    db.assert_unharmed()
    assert db.tally().fresh_gap < 120


@story()
async def test_an_evicted_replica_is_hurried_to_take_over_from_a_hung_primary(stage):
    db = await Database(stage).start(2, EVERYONE)
    db.resize()
    await until(lambda: deleting(db.pod("db-2")), "the eviction")
    stage.faults.switch(Fault.HANG, db.vm("db-1").hostname, on=True)
    assert await until(lambda: db.primary() == "db-2", "the failover") < 120


@story()
async def test_a_planned_switchover_that_never_ends_names_its_remedy(stage):
    db = await Database(stage).start(2)
    stage.timings.promotion = 24 * 3600
    db.resize()
    await db.shows("Switchover")
    assert "`kubectl cnpg promote db db-1 -n default`" in await db.shows("NeedsPromotion")
