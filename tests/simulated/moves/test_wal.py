"""Ready is not taken for "has every commit": the instances are asked where their WAL is."""

import asyncio
import json

import pytest

from cnpg_nstance.cnpg.fences import FENCED_INSTANCES
from cnpg_nstance.cnpg.status import read_answer
from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.resources import CLUSTERS, NODES
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.clients import Clients
from tests.harness.virtual.process import Process
from tests.harness.virtual.script import ANY_ONE, holds_for, until
from tests.harness.virtual.story import Database, bought, story


class Blocked(Process):
    status_port_blocked = True


def is_cordoned(db, instance):
    return bool(db.store.need(NODES, "", db.node(instance))["spec"].get("unschedulable"))


async def beside_a_stale_replica(stage, instances=2, **options):
    db = await Database(stage).start(instances, WRITERS, **options)
    db.fault(Fault.NO_STREAMING, f"db-{instances}")
    await asyncio.sleep(30)
    return db


@pytest.mark.parametrize("boot", [20, 150, 500])
@story()
async def test_a_primary_under_notice_returns_before_a_stale_replica_is_promoted(stage, boot):
    db = await beside_a_stale_replica(stage)
    stage.cloud.boot_seconds = boot
    await db.leaves([await db.give_notice("db-1")])
    assert db.primary() == "db-1"
    db.assert_unharmed()


@pytest.mark.parametrize("seconds", [0.2, 2, 4])
@pytest.mark.parametrize("resizing", [False, True])
@story()
async def test_a_replica_that_has_yet_to_notice_that_it_is_cut_off_does_not_take_over(
    stage, resizing, seconds
):
    """Its WAL receiver counts as connected for five seconds more. A resize leaves older answers at hand."""
    db = await Database(stage).start(2, WRITERS)
    stage.cloud.boot_seconds = 150
    if resizing:
        db.resize()
        await asyncio.sleep(31)
    db.fault(Fault.NO_STREAMING, "db-2")
    await asyncio.sleep(seconds)
    await db.give_notice("db-1")
    assert await holds_for(400, lambda: db.primary() == "db-1")
    db.assert_unharmed()


@story()
async def test_a_local_primary_is_rescued_beside_a_replica_that_has_just_been_cut_off(stage):
    db = await Database(stage).start(2, WRITERS, storage="local")
    db.fault(Fault.NO_STREAMING, "db-2")
    await asyncio.sleep(2)
    await db.give_notice("db-1", 300)
    await until(lambda: db.primary() != "db-1", "the switchover")
    await asyncio.sleep(30)
    assert (db.primary(), db.tally().lost) == ("db-3", 0)


@story(process=Blocked)
async def test_a_replica_that_cannot_be_asked_is_not_taken_to_have_the_last_commits(stage):
    db = await beside_a_stale_replica(stage)
    stage.cloud.boot_seconds = 300
    await db.leaves([await db.give_notice("db-1")])
    assert db.primary() == "db-1"
    db.assert_unharmed()


@story(process=Blocked)
async def test_a_primary_under_notice_moves_itself_where_no_instance_can_be_asked(stage):
    db = await Database(stage).start(2, WRITERS)
    vm = await db.give_notice("db-1")
    assert "port 8000" in await db.shows("WALUnknown")
    await db.leaves([vm])
    assert (stage.referee.promotions, db.tally().fresh_gap < 40) == (0, True)
    db.assert_unharmed()


@story()
async def test_a_primary_that_is_ready_but_gives_no_status_is_fenced_like_any_other(stage):
    db = await beside_a_stale_replica(stage)
    stage.cloud.boot_seconds = 150
    db.fault(Fault.NO_STATUS, "db-1")
    vm = await db.give_notice("db-1")
    await until(lambda: not db.serves("db-1"), "its stop")
    db.fault(Fault.NO_STATUS, "db-1", on=False)
    await db.leaves([vm])
    db.assert_unharmed()


class Deaf(Process):
    deaf_to = None

    async def fetch_status(self, address):
        if address == self.deaf_to:
            raise TimeoutError
        return await super().fetch_status(address)


@story(process=Deaf)
async def test_a_stale_replica_is_no_standby_for_a_primary_that_only_we_cannot_ask(stage):
    db = await beside_a_stale_replica(stage)
    stage.process.deaf_to = db.pod("db-1")["status"]["podIP"]
    db.fault(Fault.HOLD_SHUTDOWN, "db-1")
    vm = await db.give_notice("db-1")
    await until(lambda: vm.ended_by, "its deadline")
    db.fault(Fault.HOLD_SHUTDOWN, "db-1", on=False)
    await db.settled()
    assert (db.primary(), db.tally().lost) == ("db-1", 0)


def stall_the_operator(stage):
    """It can write no Cluster's status. Returns the function that ends this."""

    def rule(write):
        return write.plural == "clusters" and not write.by_plugin and (500, "etcd is slow")

    stage.store.admission.append(rule)
    return lambda: stage.store.admission.remove(rule)


@story()
async def test_asking_for_hibernation_does_not_lift_the_fence(stage):
    db = await beside_a_stale_replica(stage)
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    await db.give_notice("db-1")
    await db.shows("CommitsAtRisk")
    db.annotate("cnpg.io/hibernation", "on")
    resume = stall_the_operator(stage)
    await asyncio.sleep(2)
    resume()
    assert await holds_for(300, lambda: db.fences() and db.target() == "db-1")


@story()
async def test_a_refused_cordon_does_not_cut_a_rescue_short(stage):
    def refuse_cordons(write):
        cordons = write.plural == "nodes" and write.new and write.new["spec"].get("unschedulable")
        return cordons and (403, "denied")

    db = await beside_a_stale_replica(stage, storage="local")
    stage.store.admission.append(refuse_cordons)
    await db.give_notice("db-1", 600)
    await until(lambda: db.primary() != "db-1", "the handover")
    assert (db.primary(), db.tally().lost) == ("db-3", 0)


async def with_every_vm_reclaimed_and_the_primarys_zone_sold_out(db):
    db.stage.cloud.boot_seconds = 150
    db.stage.faults.switch(Fault.SOLD_OUT, db.vm("db-1").shard, on=True)
    for name in sorted(db.pods(), reverse=True):
        await db.give_notice(name)


@pytest.mark.parametrize(("instances", "spec"), [(2, {}), (3, {"postgresql": ANY_ONE})])
@story()
async def test_a_replica_that_stopped_after_its_primary_takes_over_on_its_next_vm(stage, instances, spec):
    db = await Database(stage).start(instances, WRITERS, **spec)
    await with_every_vm_reclaimed_and_the_primarys_zone_sold_out(db)
    assert await until(lambda: db.primary() != "db-1", "the failover") < 400
    db.assert_unharmed()


@story()
async def test_a_stale_replica_gets_its_pod_before_a_fenced_primary_but_does_not_take_over(stage):
    db = await beside_a_stale_replica(stage)
    zone = db.vm("db-1").shard
    await with_every_vm_reclaimed_and_the_primarys_zone_sold_out(db)
    await until(lambda: not db.serves("db-2"), "the replica's stop")
    await until(lambda: db.serves("db-2"), "its return")
    await db.shows("CommitsAtRisk")
    assert await holds_for(600, lambda: db.target() == "db-1")
    stage.faults.switch(Fault.SOLD_OUT, zone, on=False)
    await db.settled()
    db.assert_unharmed()


@story(probes=True)
async def test_no_replica_is_discarded_while_the_primary_is_only_suspected(stage):
    db = await Database(stage).start(2, WRITERS)
    vm, claims = db.vm("db-2"), db.claims()
    stage.faults.switch(Fault.SOLD_OUT, vm.shard, on=True)
    stage.cloud.kill(vm)
    await until(lambda: len(bought(stage)) == 3, "a VM in another zone")
    await asyncio.sleep(5)
    stall_the_operator(stage)
    stage.faults.switch(Fault.HANG, db.node("db-1"), on=True)
    assert await holds_for(60, lambda: db.claims() == claims)


@pytest.mark.parametrize(
    ("said", "lsn"),
    [
        ({"isPrimary": True, "currentLsn": "1/A0"}, 0x1000000A0),
        ({"isWalReceiverActive": True, "receivedLsn": "0/30", "replayLsn": "0/20"}, 0x30),
        ({"receivedLsn": "0/5000000", "replayLsn": "0/50000A0"}, 0x50000A0),
        ({"replayLsn": "0/50000A0"}, 0x50000A0),
        ({}, 0),
    ],
    ids=["a primary", "streaming", "restarted", "fed by the archive", "not running"],
)
def test_an_answer_has_all_the_wal_that_the_instance_holds(said, lsn):
    assert read_answer(json.dumps({"isPrimary": False, **said}).encode(), "db-1", "uid").lsn == lsn


@story()
async def test_a_replica_that_was_moving_when_the_primary_stopped_is_not_promoted(stage):
    db = await Database(stage).start(2, WRITERS)
    stage.cloud.boot_seconds = 90
    stage.faults.switch(Fault.SOLD_OUT, zone := db.vm("db-1").shard, on=True)
    old = [await db.give_notice("db-2")]
    await asyncio.sleep(20)
    old.append(await db.give_notice("db-1"))
    await asyncio.sleep(240)
    stage.faults.switch(Fault.SOLD_OUT, zone, on=False)
    await db.leaves(old)
    db.assert_unharmed()


@story()
async def test_only_a_person_gives_up_the_commits_of_a_primary_that_gets_no_vm(stage):
    db = await beside_a_stale_replica(stage)
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    await db.give_notice("db-1")
    message = await db.shows("CommitsAtRisk")
    assert "bytes of WAL" in message
    assert f"db -n default {FENCED_INSTANCES}-`" in message
    assert await holds_for(3600, lambda: db.target() == "db-1")

    db.annotate(FENCED_INSTANCES, None)
    assert await until(lambda: db.primary() == "db-2", "the failover") < 60
    assert db.tally().lost > 0


@story()
async def test_a_replica_with_the_last_wal_takes_over_at_once(stage):
    """db-3 is stuck Terminating, which bars a switchover."""
    db = await Database(stage).start(3, WRITERS)
    db.fault(Fault.HOLD_SHUTDOWN, "db-3")
    db.delete_pod("db-3")
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    await db.give_notice("db-1")
    await until(lambda: db.primary() == "db-2", "the failover")
    await asyncio.sleep(10)
    assert (db.tally().lost, db.tally().fresh_gap < 15) == (0, True)
    assert db.events("FenceLifted")[0].startswith("db-2 has the last WAL of db-1")


@story()
async def test_a_replica_that_is_cut_off_at_the_last_moment_does_not_take_over(stage):
    db = await Database(stage).start(3, WRITERS)
    db.fault(Fault.HOLD_SHUTDOWN, "db-3")
    db.delete_pod("db-3")
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)

    def cut_off_as_the_fence_is_written(write):
        if write.plural == "clusters" and write.by_plugin:
            db.fault(Fault.NO_STREAMING, "db-2")

    stage.store.admission.append(cut_off_as_the_fence_is_written)
    await db.give_notice("db-1")
    await db.shows("CommitsAtRisk")
    assert await holds_for(600, lambda: db.target() == "db-1")


@story()
async def test_a_primary_under_notice_does_not_switch_over_to_a_replica_that_is_far_behind(stage):
    db = await Database(stage).start(2, Clients(held=900))
    db.set_lag("db-2", 3600)
    await asyncio.sleep(300)
    await db.give_notice("db-1")
    assert "more than a second behind" in await db.shows("ReplicaBehind")
    assert await holds_for(80, lambda: db.target() == "db-1")


@pytest.mark.parametrize("instances", [2, 3])
@story()
async def test_a_resize_is_held_before_the_cordon_by_a_replica_that_does_not_stream(stage, instances):
    db = await beside_a_stale_replica(stage, instances)
    db.resize()
    assert f"db-{instances} is Ready, but gets no WAL" in await db.shows("ReplicaBehind")
    await asyncio.sleep(700)  # of three, the stale one has moved by then, and the next has given up
    version = stage.store.version
    assert await holds_for(600, lambda: not any(is_cordoned(db, name) for name in db.pods()))
    assert (stage.store.version, len(stage.cloud.live())) == (version, instances)

    db.fault(Fault.NO_STREAMING, f"db-{instances}", on=False)
    await until(lambda: db.types() == ["large"] * instances, "the resize")
    db.assert_unharmed()


@pytest.mark.parametrize("fraction", [0.0002, 0.0007])
@story()
async def test_the_first_answer_holds_a_move_whichever_way_the_time_is_rounded(stage, fraction):
    db = await beside_a_stale_replica(stage, 3)
    await asyncio.sleep(1 + fraction - asyncio.get_running_loop().time() % 1)
    db.resize()
    await db.shows("ReplicaBehind")
    assert len(bought(stage)) == 3


@story()
async def test_a_replica_that_falls_behind_during_the_boot_holds_the_move_and_frees_its_vm(stage):
    db = await Database(stage).start(3, WRITERS)
    db.resize()
    await until(lambda: len(bought(stage)) == 4, "the new VM")
    db.set_lag("db-3", 30)
    await db.shows("ReplicaBehind")
    assert await holds_for(400, lambda: not is_cordoned(db, "db-2"))
    assert (len(bought(stage)), len(stage.cloud.live())) == (4, 3)


@story(process=Blocked)
async def test_a_resize_waits_where_no_instance_can_be_asked(stage):
    db = await Database(stage).start(2, WRITERS)
    db.resize()
    assert "port 8000" in await db.shows("WALUnknown")
    assert await holds_for(400, lambda: not is_cordoned(db, "db-1"))
    assert len(bought(stage)) == 3  # the replica's own move relies on no other


@story()
async def test_no_local_replica_is_discarded_while_the_one_that_would_be_left_is_stale(stage):
    db = await Database(stage).start(3, WRITERS, storage="local", postgresql=ANY_ONE)
    db.set_parameters(rebuildReplicas="true")
    claims = db.claims()
    await ask_for_replacement(stage.api, db.key[0], "db-2", assume_lost=False)
    await until(lambda: not db.serves("db-2"), "its stop")
    db.fault(Fault.NO_STREAMING, "db-3")
    await db.shows("ReplicaBehind")
    await until(lambda: db.serves("db-2"), "its return")
    assert db.claims() == claims


@story()
async def test_a_replica_under_notice_stays_as_long_as_it_can_beside_a_stale_one(stage):
    db = await beside_a_stale_replica(stage, 3)
    vm = await db.give_notice("db-2", 300)
    assert await holds_for(260, lambda: db.serves("db-2"))
    await db.leaves([vm])
    db.assert_unharmed()


class Counting(Process):
    asked = 0

    async def fetch_status(self, address):
        self.asked += 1
        return await super().fetch_status(address)


@story(process=Counting)
async def test_no_instance_is_asked_at_rest(stage):
    db = await Database(stage).start(3, WRITERS)
    db.resize()
    await until(lambda: db.types() == ["large"] * 3, "the resize")
    await db.settled()
    during_the_move = stage.process.asked
    await asyncio.sleep(600)
    assert stage.process.asked == during_the_move > 0


def report(db, **status):
    db.store.patch(CLUSTERS, *db.key, {"status": status}, "status")


@story()
async def test_the_only_replica_in_another_failure_domain_is_needed_for_the_quorum(stage):
    keyed = {"synchronous": {**ANY_ONE["synchronous"], "nodeFailureDomainKeys": ["zone"]}}
    db = await Database(stage).start(3, WRITERS, postgresql=keyed)
    zones = {"db-1": "a", "db-2": "a", "db-3": "b"}
    report(db, topology={"instances": {name: {"zone": zone} for name, zone in zones.items()}})
    db.resize()
    await until(lambda: db.types() == ["small", "large", "small"], "the first move")
    assert "db-3 moves only after" in await db.shows("NeedsApproval")


@story()
async def test_a_replica_that_cloudnativepg_has_found_diverged_is_no_copy(stage):
    db = await Database(stage).start(2, WRITERS, storage="local")
    report(db, divergedInstances={"db-2": {}})
    db.annotate(FENCED_INSTANCES, '["db-2"]')
    assert "kubectl cnpg destroy db db-2 -n default" in await db.shows("ReplicaBehind")
    await db.give_notice("db-1", 600)
    assert "only complete copy" in await db.shows("OnlyCopy")


@story()
async def test_a_replica_under_notice_stays_for_the_failover_from_a_silent_primary(stage):
    db = await Database(stage).start(2, WRITERS)
    old = await db.give_notice("db-2", 300)
    await asyncio.sleep(15)
    stage.faults.switch(Fault.HANG, db.node("db-1"), on=True)
    await until(lambda: db.primary() == "db-2", "the failover")
    assert db.vm("db-2") is old
