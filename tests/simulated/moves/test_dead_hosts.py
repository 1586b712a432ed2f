"""A primary whose cloud does not say that it is off: a dead host, a partition, a freeze, an orderly stop."""

import asyncio
from functools import partial

import pytest

from cnpg_nstance import names
from cnpg_nstance.config.model import Timeouts
from cnpg_nstance.kube.resources import CLAIMS
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual import story as stories
from tests.harness.virtual.failovers import assert_left_alone, is_written_off
from tests.harness.virtual.script import ANY_ONE, QUORUM, holds_for, until
from tests.harness.virtual.story import Database, bought, set_config

story = partial(stories.story, probes=True)


def silence(db, instance="db-1", on=True):
    db.stage.faults.switch(Fault.HANG, db.node(instance), on)


@pytest.mark.parametrize("cloud_errs", [False, True])
@pytest.mark.parametrize("postgresql", [ANY_ONE, QUORUM])
@story()
async def test_a_synchronous_cluster_fails_over_from_a_dead_host(stage, postgresql, cloud_errs):
    db = await Database(stage).start(3, WRITERS, postgresql=postgresql)
    vm = db.vm("db-1")
    stage.faults.switch(Fault.STATUS_ERROR, vm.instance_id, cloud_errs)
    silence(db)
    assert 15 < await until(lambda: db.primary() != "db-1", "the failover") < 25
    assert not is_written_off(db, vm.node)
    await asyncio.sleep(60)
    assert bool(vm.ended_by) != cloud_errs
    stage.faults.switch(Fault.STATUS_ERROR, vm.instance_id, False)
    await db.settled()
    assert (len(stage.cloud.undeleted()), len(db.events("EndingHungVM")), len(db.events("CutOff"))) == (
        3,
        1,
        1,
    )
    assert db.tally().lost == 0


@story()
async def test_a_primary_that_returns_after_such_a_failover_keeps_its_vm(stage):
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE)
    vm = db.vm("db-1")
    silence(db)
    await until(lambda: db.primary() != "db-1", "the failover")
    silence(db, on=False)
    await db.settled()
    assert (db.vm("db-1"), stage.referee.violations) == (vm, [])
    db.assert_unharmed()
    # It is a replica like any other from now on.
    silence(db)
    assert await holds_for(300, lambda: not vm.ended_by)


@story()
async def test_a_freeze_of_twelve_seconds_passes(stage):
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE)
    for _ in range(3):
        silence(db)
        await assert_left_alone(db, 12)
        silence(db, on=False)
        await assert_left_alone(db, 3)
    await assert_left_alone(db)


@pytest.mark.parametrize("trouble", ["lost API server", "slow API server"])
@story()
async def test_late_leases_and_a_blocked_probe_are_not_enough_while_a_replica_listens(stage, trouble):
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE)
    db.fault(Fault.NO_STREAMING, "db-2")
    stage.heartbeats.block(db.node("db-1"))
    if trouble == "lost API server":
        stage.heartbeats.lose_api(db.node("db-1"))
    else:
        stage.heartbeats.stalled_at, stage.api_delay = stage.clock(), 0.5
    await assert_left_alone(db)


@pytest.mark.parametrize(
    ("instances", "postgresql"),
    [
        (3, {"synchronous": ANY_ONE["synchronous"] | {"dataDurability": "preferred"}}),
        (3, {"synchronous": ANY_ONE["synchronous"] | {"standbyNamesPre": ["elsewhere"]}}),
        (3, ANY_ONE | {"parameters": {"synchronous_commit": "local"}}),
        (2, ANY_ONE),  # its one replica could take no write without the old primary
    ],
)
@story()
async def test_a_quorum_that_proves_or_gains_nothing_keeps_kubernetess_pace(stage, instances, postgresql):
    db = await Database(stage).start(instances, WRITERS, postgresql=postgresql)
    silence(db)
    await assert_left_alone(db)


@pytest.mark.parametrize("trouble", ["cannot be asked", "is down"])
@story()
async def test_every_replica_has_to_answer(stage, trouble):
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE)
    stage.cannot_be_asked.add("db-3") if trouble == "cannot be asked" else db.fault(
        Fault.POSTGRES_DOWN, "db-3"
    )
    silence(db)
    await assert_left_alone(db)


@story()
async def test_a_quorum_that_is_asked_for_in_the_partition_does_not_count(stage):
    db = await Database(stage).start(3, WRITERS)
    silence(db)
    await asyncio.sleep(6)
    db.change(postgresql=ANY_ONE)
    await assert_left_alone(db, 40)


@story()
async def test_a_quorum_that_a_primary_without_the_api_server_has_not_heard_of_does_not_count(stage):
    db = await Database(stage).start(3, WRITERS)
    stage.heartbeats.lose_api(db.node("db-1"))
    db.change(postgresql=ANY_ONE)
    await asyncio.sleep(10)
    silence(db)
    await assert_left_alone(db, 38)


@story()
async def test_a_failover_delay_keeps_the_pod_of_a_primary_that_may_return(stage):
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE, failoverDelay=300)
    silence(db)
    await assert_left_alone(db)


@story()
async def test_a_replica_whose_claim_is_deleted_still_has_to_answer(stage):
    db = await Database(stage).start(4, WRITERS, postgresql=ANY_ONE)
    db.store.delete(CLAIMS, db.key[0], "db-4")
    silence(db)
    silence(db, "db-4")
    await assert_left_alone(db)


@story()
async def test_many_primaries_out_of_reach_at_once_are_left_to_kubernetes(stage):
    dbs = [Database(stage, name).create(3, postgresql=ANY_ONE) for name in ("db", "second", "third")]
    await asyncio.sleep(600)
    for db in dbs:
        silence(db, db.primary())
    await assert_left_alone(dbs[0])


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("cloud", ["aws", "gcp", "proxmox"])
@story()
async def test_a_silent_former_primary_is_deleted_as_soon_as_another_serves(stage, cloud, restarts):
    db = await Database(stage).start(3, WRITERS)
    vm = db.vm("db-1")
    silence(db)
    await until(lambda: db.target() != "db-1", "the election")
    if restarts:
        stage.process.crash()
    await until(lambda: db.primary() != "db-1" or vm.ended_by, "the failover")
    assert db.primary() != "db-1"
    assert await until(lambda: vm.ended_by, "its end") < 5
    await db.settled()
    assert (len(stage.cloud.undeleted()), db.tally().diverged, db.events("LeaseEmptied")) == (3, (), [])


@pytest.mark.parametrize("reason", ["local", "never", "paused"])
@story()
async def test_a_silent_former_primary_that_is_kept(stage, reason):
    if reason == "never":
        set_config(stage, timeouts=Timeouts(node_hung=None))
    db = await Database(stage).start(3, WRITERS, storage="local" if reason == "local" else "zonal")
    db.annotate(names.PAUSE_ANNOTATION, str(reason == "paused"))
    vm = db.vm("db-1")
    silence(db)
    await until(lambda: db.primary() != "db-1", "the failover")
    assert await holds_for(200, lambda: not vm.ended_by)


@story(mode="groups")
async def test_an_old_shard_is_not_trusted_to_delete_a_former_primary_at_once(stage):
    db = await Database(stage).start(3, WRITERS)
    vm = db.vm("db-1")
    silence(db)
    await until(lambda: db.primary() != "db-1", "the failover")
    assert await holds_for(200, lambda: not vm.ended_by and not is_written_off(db, vm.node))


@story()
async def test_a_pause_does_not_keep_a_former_primary_under_notice_from_its_next_vm(stage):
    db = await Database(stage).start(3, WRITERS)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    silence(db)
    await until(lambda: db.primary() != "db-1", "the failover")
    await db.give_notice("db-1", 300)
    assert await until(lambda: len(bought(stage)) == 4, "a new VM") < 5


async def begin_an_orderly_stop(db):
    """The smart shutdown lasts for a dozen renewals of the primary's Lease."""
    db.stage.agent_timeout = 600
    db.stage.heartbeats.stop_kubelet(db.node("db-1"))
    await assert_left_alone(db, 25)
    return db.vm("db-1")


@pytest.mark.parametrize(("postgresql", "clean"), [(ANY_ONE, False), ({}, True)])
@story()
async def test_an_orderly_stop_is_hastened_once_the_vm_is_off(stage, postgresql, clean):
    db = await Database(stage).start(3, WRITERS, postgresql=postgresql)
    vm = await begin_an_orderly_stop(db)
    if clean:
        stage.postgres.shut_down_primary(db.key)
    stage.cloud.kill(vm, state="stopping")
    await assert_left_alone(db, 6)
    vm.ended_state = "stopped"
    assert await db.gone("db-1") < 3
    await db.settled()
    assert db.tally().lost == 0


@pytest.mark.parametrize("clean", [False, True])
@story()
async def test_an_orderly_stop_is_not_hastened_to_a_replica_that_may_lack_commits(stage, clean):
    db = await Database(stage).start(2, WRITERS)
    db.fault(Fault.NO_STREAMING, "db-2", on=clean)
    vm = await begin_an_orderly_stop(db)
    if clean:
        stage.postgres.shut_down_primary(db.key)
    stage.cloud.kill(vm, state="stopped")
    await assert_left_alone(db)


@story()
async def test_the_lease_of_a_vm_that_is_off_is_emptied_before_the_status_shows_a_failover(stage):
    stage.agent_timeout = 600
    db = await Database(stage).start(3, WRITERS, failoverDelay=60)
    stage.cloud.kill(db.vm("db-1"), state="stopped")
    assert await until(lambda: db.events("LeaseEmptied"), "the Lease") > stage.timings.node_not_ready - 1
    assert db.target() == "db-1"


@story()
async def test_the_lease_of_a_vm_that_is_off_is_emptied_in_cloudnativepgs_own_failover(stage):
    stage.agent_timeout = 600
    db = await Database(stage).start(3, WRITERS)
    stage.cloud.kill(vm := db.vm("db-1"), state="stopping")
    await until(lambda: db.target() != "db-1", "the election")
    assert await holds_for(4, lambda: not db.events("LeaseEmptied") and vm in stage.cloud.undeleted())
    vm.ended_state = "stopped"
    assert await until(lambda: db.primary() != "db-1", "the promotion") < 7
    assert (len(db.events("LeaseEmptied")), stage.referee.violations) == (1, [])
