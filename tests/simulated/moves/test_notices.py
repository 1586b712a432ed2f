"""Notices that lapse, notices that are only a guess, and a clock of ours that is wrong."""

import asyncio
from types import SimpleNamespace

import pytest

from cnpg_nstance.kube.nodes import NOTICE_ANNOTATION
from cnpg_nstance.kube.resources import NODES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.text.values import format_time
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.process import Process
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import BOOT_SECONDS, Database, bought, story

MINUTE, HOUR = 60, 3600


def uncordon(stage, node):
    stage.store.patch(NODES, "", node, {"spec": {"unschedulable": None}})


# A notice that lapses


async def lapsing_notice(db, instance):
    """The shard gives it, and then loses it in a change of its leader, so the VM lives on."""
    stage, vm = db.stage, db.vm(instance)
    core = stage.cores[vm.shard]
    await core.spot_notice(vm.instance_id, 10 * HOUR)
    core.store.update(vm.instance_id, delete_at=stage.clock() + 120)  # replayed, with no timer behind it
    await until(lambda: len(db.events("DrainNotice")) == 2, "the nearer deadline")
    core.store.update(vm.instance_id, drain_started_at=None, delete_at=None)
    return vm


@pytest.mark.parametrize(("instances", "noticed"), [(2, "db-2"), (2, "db-1"), (1, "db-1")])
@story(mode="groups")
async def test_in_a_group_the_move_goes_on_when_its_notice_lapses(stage, instances, noticed):
    """The group's second VM cannot be given back: a group that shrinks loses its oldest."""
    db = await Database(stage).start(instances, WRITERS)
    db.fault(Fault.HOLD_SHUTDOWN, noticed)  # or the VM would be drained, and deleted, first
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=True)
    old = await lapsing_notice(db, noticed)
    replacement = stage.cloud.live()[-1]
    await until(lambda: db.events("NoticeWithdrawn"), "the notice to lapse")
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=False)
    db.fault(Fault.HOLD_SHUTDOWN, noticed, on=False)
    await until(lambda: old.ended_by, "the old VM to go")
    await db.settled()
    assert (db.vm(noticed), len(stage.cloud.ledger())) == (replacement, instances + 1)
    assert await db.reasons() == {}
    db.assert_unharmed()


@pytest.mark.parametrize("mode", ["instances", "groups"])
def test_the_only_copy_stays_where_it_is_when_its_notice_lapses(mode):
    @story(mode=mode)
    async def play(stage):
        db = await Database(stage).start(1, WRITERS, storage="local")
        stage.faults.switch(Fault.SOLD_OUT, "*", on=True)  # or it would be rescued
        claims, old = db.claims(), await lapsing_notice(db, "db-1")
        await until(lambda: db.events("NoticeWithdrawn"), "the notice to lapse")
        await db.settled()
        assert (db.vm("db-1"), db.claims()) == (old, claims)
        db.assert_unharmed()

    play()


# Someone else has the shards' streams


class WithoutStreams(Process):
    """As with `streams: never`."""

    def _parts(self, api, shards, streams):
        unheard = SimpleNamespace(on_notice=lambda callback: None, on_fault=lambda callback: None)
        caches, controller = super()._parts(api, shards, unheard)
        controller.read_cordons_as_notices(True)
        return caches, controller


@pytest.mark.parametrize(("instances", "cordoned"), [(2, "db-2"), (2, "db-1"), (1, "db-1")])
@story(process=WithoutStreams)
async def test_a_persons_cordon_discards_no_local_volume(stage, instances, cordoned):
    db = await Database(stage).start(instances, WRITERS, storage="local")
    claims, vms, pod = db.claims(), stage.cloud.live(), db.pod(cordoned)["metadata"]["uid"]
    db.cordon(cordoned)
    await db.shows("NodeCordoned")
    assert await holds_for(20 * MINUTE, lambda: (db.claims(), stage.cloud.live()) == (claims, vms))
    assert db.pod(cordoned)["metadata"]["uid"] == pod
    uncordon(stage, db.node(cordoned))
    await db.settled()
    assert (await db.reasons(), db.claims()) == ({}, claims)
    db.assert_unharmed()


@story(process=WithoutStreams)
async def test_a_persons_drain_discards_no_local_volume(stage):
    db = await Database(stage).start(2, WRITERS, storage="local")
    claims, vms, node = db.claims(), stage.cloud.live(), db.node("db-2")
    db.cordon("db-2")
    db.delete_pod("db-2")
    assert await holds_for(20 * MINUTE, lambda: (db.claims(), stage.cloud.live()) == (claims, vms))
    uncordon(stage, node)
    await db.settled()
    assert (db.node("db-2"), db.claims()) == (node, claims)


@pytest.mark.parametrize(("storage", "parameters"), [("zonal", {}), ("local", {"rebuildReplicas": "true"})])
@story(process=WithoutStreams)
async def test_a_confirmed_cordon_moves_an_instance_whose_volumes_follow_or_may_be_rebuilt(
    stage, storage, parameters
):
    db = await Database(stage).start(2, WRITERS, storage=storage)
    db.set_parameters(**parameters)
    old = await db.give_notice("db-2", 300)
    db.cordon("db-2")
    assert await until(lambda: db.events("DrainNotice"), "the notice") < 5
    await db.leaves([old])
    assert (len(stage.cloud.live()), len(bought(stage)), db.events("VMLost")) == (2, 3, [])
    db.assert_unharmed()


async def only_a_shards_cordon_restarts_it(stage):
    db = await Database(stage).start(1)
    old, pod = db.vm("db-1"), db.pod("db-1")
    db.cordon("db-1")
    assert await holds_for(10 * MINUTE, lambda: (db.pod("db-1"), stage.cloud.live()) == (pod, [old]))
    await db.give_notice("db-1", 300)
    assert await until(lambda: db.vm("db-1") not in (None, old), "the move") < 200


@story(process=WithoutStreams)
async def test_a_cordon_is_no_notice_until_the_shard_starts_a_replacement(stage):
    await only_a_shards_cordon_restarts_it(stage)


@story(process=WithoutStreams)
async def test_a_notice_that_the_cluster_api_mode_passes_on_needs_no_replacement(stage):
    db = await Database(stage).start(1)
    deadline = format_time(stage.clock() + 90)
    stage.store.patch(
        NODES, "", db.node("db-1"), {"metadata": {"annotations": {NOTICE_ANNOTATION: deadline}}}
    )
    db.cordon("db-1")
    await until(lambda: db.events("DrainNotice"), "the notice")
    assert deadline in db.events("DrainNotice")[0]


@story(process=WithoutStreams, mode="groups")
async def test_nor_is_it_on_an_old_shard(stage):
    await only_a_shards_cordon_restarts_it(stage)


@story(process=WithoutStreams)
async def test_a_persons_cordon_does_not_cost_a_local_primary_its_commits(stage):
    db = await Database(stage).start(2, WRITERS, storage="local")
    db.set_parameters(rebuildReplicas="true")
    db.fault(Fault.POSTGRES_DOWN, "db-2")
    db.cordon("db-1")
    assert await holds_for(600, lambda: db.serves("db-1"))
    db.fault(Fault.POSTGRES_DOWN, "db-2", on=False)
    await asyncio.sleep(600)
    assert db.tally().lost == 0


# Our clock


class WithItsOwnClock(Process):
    """It reads `stage.skew` seconds more than Kubernetes, the shards and the cloud do."""

    def _parts(self, api, shards, streams):
        stage, true = self.stage, self.stage.clock
        stage.clock = lambda: true() + getattr(stage, "skew", 0)
        try:
            return super()._parts(api, shards, streams)
        finally:
            stage.clock = true


async def restart(stage):
    old = stage.process
    old.crash()
    await until(lambda: stage.process is not old and stage.process.hooks, "the next process")


@pytest.mark.parametrize("skew", [15 * MINUTE, 45, -15 * MINUTE])
@pytest.mark.parametrize("mode", ["heard at once", "heard again", "replayed"])
@story(process=WithItsOwnClock)
async def test_a_notice_is_heeded_whatever_our_clock_says(stage, skew, mode):
    stage.skew = skew
    await restart(stage)
    db = await Database(stage).start(2, WRITERS)
    if mode == "replayed":
        stage.process.crash()
    old = await db.give_notice("db-1")
    if mode == "heard again":
        await asyncio.sleep(5)
        await restart(stage)
    await until(lambda: old.ended_by, "the VM to go")
    assert old.ended_by == "terminated"
    await db.settled()
    assert (db.events("Deadline"), db.primary()) == ([], "db-2")
    db.assert_unharmed()


@pytest.mark.parametrize("skew", [15 * MINUTE, -15 * MINUTE])
@pytest.mark.parametrize("replayed", [False, True])
@story(process=WithItsOwnClock, boot_seconds=200)
async def test_with_no_vm_to_go_to_an_instance_serves_until_shortly_before_the_true_deadline(
    stage, skew, replayed
):
    stage.skew = skew
    await restart(stage)
    db = await Database(stage).start(1, WRITERS)
    if replayed:
        stage.process.crash()
    await db.give_notice("db-1", 120)
    assert 60 < await db.gone("db-1") < 110
    await db.settled()
    db.assert_unharmed()


@pytest.mark.parametrize("jump", [-HOUR, HOUR])
@pytest.mark.parametrize("restarts", [False, True])
@story(process=WithItsOwnClock)
async def test_a_jump_of_our_clock_does_not_put_off_the_cure_of_a_loss(stage, jump, restarts):
    db = await Database(stage).start(2)
    stage.cloud.kill(lost := db.vm("db-2"))
    await db.shows("NodeNotReady")
    stage.skew = jump
    if restarts:
        await restart(stage)
    assert await until(lambda: db.is_healthy() and db.vm("db-2") is not lost, "the cure") < 3 * MINUTE


@pytest.mark.parametrize("restarts", [False, True])
@story(process=WithItsOwnClock)
async def test_a_clock_that_is_set_back_under_a_notice_does_not_put_the_deadline_off(stage, restarts):
    db = await Database(stage).start(1, WRITERS)
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=True)
    await db.give_notice("db-1", 120)
    await asyncio.sleep(10)
    stage.skew = -HOUR
    if restarts:
        await restart(stage)
    assert await db.gone("db-1") < 100
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=False)
    await db.settled()
    db.assert_unharmed()


@story(process=WithItsOwnClock)
async def test_a_clock_that_jumps_ahead_gives_up_on_no_vm(stage):
    db = await Database(stage).start(2)
    db.resize()
    await asyncio.sleep(BOOT_SECONDS / 2)
    stage.skew = HOUR
    await db.settled()
    assert (db.types(), len(stage.cloud.ledger())) == (["large"] * 2, 4)


@story(process=WithItsOwnClock)
async def test_a_backoff_that_was_stored_under_a_clock_ahead_ends_in_its_usual_time(stage):
    stage.skew = HOUR
    await restart(stage)
    db = await Database(stage).start(1)
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    db.resize()
    await db.shows("CreateFailed")
    stage.faults.switch(Fault.SOLD_OUT, "large", on=False)
    stage.skew = 0
    await restart(stage)
    assert await until(lambda: db.types() == ["large"], "the resize") < 5 * MINUTE
