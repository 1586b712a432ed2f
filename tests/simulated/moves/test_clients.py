"""What the clients of a database see of one resize or one notice, and of the plainest overlaps."""

import asyncio
from dataclasses import replace

import pytest

from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import ANY_ONE, QUORUM, until
from tests.harness.virtual.story import NOTICE_SECONDS, Database, story


async def resized(db):
    await until(lambda: {vm.instance_type for vm in db.stage.cloud.live()} == {"large"}, "the resize")
    await db.settled()


@pytest.mark.parametrize("instances", [1, 2, 3])
@story()
async def test_a_resize_loses_no_commit(stage, instances):
    db = await Database(stage).start(instances, WRITERS)
    db.resize()
    await resized(db)
    db.assert_unharmed()


@pytest.mark.parametrize("instances", [2, 3])
@story()
async def test_a_lone_notice_for_the_primary_loses_no_commit(stage, instances):
    db = await Database(stage).start(instances, WRITERS)
    await stage.give_notice(db.vm("db-1"), NOTICE_SECONDS)
    await until(lambda: db.primary() != "db-1", "the switchover")
    await db.settled()
    db.assert_unharmed()
    assert db.tally().fresh_gap < 10


@story()
async def test_a_notice_for_the_primary_during_a_resize_loses_no_commit(stage):
    db = await Database(stage).start(2, WRITERS)
    old = db.node("db-2")
    db.resize()
    await until(lambda: db.node("db-2") not in ("", old), "the replica's pod to be on its new Node")
    await stage.give_notice(db.vm("db-1"), NOTICE_SECONDS)
    await resized(db)
    db.assert_unharmed()


@pytest.mark.parametrize(
    "postgresql",
    [
        pytest.param({}, id="asynchronous"),
        pytest.param(ANY_ONE, id="any-1"),
        pytest.param(QUORUM, id="quorum"),
    ],
)
@story()
async def test_notices_for_all_three_vms_with_the_primary_last_lose_no_commit(stage, postgresql):
    db = await Database(stage).start(3, WRITERS, postgresql=postgresql)
    vms = [db.vm(name) for name in ("db-2", "db-3", "db-1")]
    for vm in vms:
        await stage.give_notice(vm, NOTICE_SECONDS)
        await asyncio.sleep(15)
    await until(lambda: all(vm.ended_by for vm in vms), "the VMs to go")
    await db.settled()
    db.assert_unharmed()


@story()
async def test_open_connections_do_not_lengthen_the_resize_of_a_single_instance(stage):
    pooled, unpooled = Database(stage, "pooled"), Database(stage, "unpooled")
    await asyncio.gather(pooled.start(1, WRITERS), unpooled.start(1, replace(WRITERS, held=0)))
    for db in (pooled, unpooled):
        db.resize()
    await asyncio.gather(resized(pooled), resized(unpooled))
    assert pooled.tally().fresh_gap <= 1.3 * unpooled.tally().fresh_gap
