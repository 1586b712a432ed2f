"""Failing over from a VM that is off within seconds, and from no other before Kubernetes does."""

import asyncio
from functools import partial

import pytest
from prometheus_client import REGISTRY

from cnpg_nstance.config.model import Timeouts
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual import story as stories
from tests.harness.virtual.failovers import EARLY_SECONDS, assert_left_alone, is_written_off
from tests.harness.virtual.faults import KubeWire, resource_of
from tests.harness.virtual.process import Process
from tests.harness.virtual.script import ANY_ONE, QUORUM, holds_for, until
from tests.harness.virtual.story import BOOT_SECONDS, Database, set_config

story = partial(stories.story, probes=True)


def refusing(method):
    class Wire(KubeWire):
        async def request(self, verb, path, *rest):
            if (verb, resource_of(path)) == (method, "leases"):
                return 403, b'{"message": "forbidden"}'
            return await super().request(verb, path, *rest)

    return type("Refused", (Process,), {"kube_wire": Wire})


def status_calls(stage):
    return sum(call.rpc == "GetInstanceStatus" for core in stage.cores.values() for call in core.calls)


async def gap_after_a_power_loss(stage, db, state=None):
    stage.cloud.kill(db.vm("db-1"), state=state)
    await until(lambda: db.primary() != "db-1", "the failover")
    await db.settled()
    assert (len(stage.cloud.undeleted()), db.tally().diverged, stage.referee.violations) == (3, (), [])
    return db.tally().fresh_gap


@pytest.mark.parametrize("cloud", ["aws", "gcp", "proxmox"])
@story()
async def test_the_clouds_word_starts_the_failover(stage, cloud):
    """On GCP and Proxmox the VM is only stopped, and could return."""
    stage.agent_timeout = 30
    db = await Database(stage).start(3, WRITERS, postgresql={} if cloud == "aws" else ANY_ONE)
    assert await gap_after_a_power_loss(stage, db) < 10
    assert len(db.events("LeaseEmptied")) == 1


@story()
async def test_a_shard_that_has_replaced_the_vm_is_believed(stage):
    db = await Database(stage).start(3, WRITERS)
    assert await gap_after_a_power_loss(stage, db) < 12


@story(process=refusing("PATCH"))
async def test_without_the_right_to_empty_it_the_successor_waits_for_the_lease(stage):
    db = await Database(stage).start(3, WRITERS)
    assert stage.timings.primary_lease < await gap_after_a_power_loss(stage, db) < 27
    assert db.events("WriteRefused") == []


@story(process=refusing("GET"))
async def test_without_the_right_to_read_leases_kubernetes_decides(stage):
    db = await Database(stage).start(3, WRITERS)
    assert await gap_after_a_power_loss(stage, db) > stage.timings.node_not_ready


@story()
async def test_without_a_primary_lease_the_kubelets_has_to_be_late(stage):
    stage.heartbeats.has_primary_lease, stage.timings.primary_lease = False, 0
    db = await Database(stage).start(3, WRITERS)
    assert 10 < await gap_after_a_power_loss(stage, db) < 22


@story()
async def test_a_probe_that_was_always_blocked_leaves_it_to_kubernetes(stage):
    stage.heartbeats.reachable = False
    db = await Database(stage).start(3, WRITERS)
    assert await gap_after_a_power_loss(stage, db) > stage.timings.node_not_ready


@pytest.mark.parametrize("state", ["stopping", "deleting", "suspended", ""])
@story()
async def test_no_lesser_word_of_the_cloud_will_do(stage, state):
    stage.agent_timeout = 60
    db = await Database(stage).start(3, WRITERS)
    stage.cloud.kill(db.vm("db-1"), state=state)
    await assert_left_alone(db)


@story()
async def test_the_failover_delay_is_cloudnativepgs_to_keep(stage):
    db = await Database(stage).start(3, WRITERS, failoverDelay=20)
    stage.cloud.kill(db.vm("db-1"))
    assert await db.gone("db-1") < 8
    assert await holds_for(18, lambda: db.target() == "db-1")


@pytest.mark.parametrize("cloud", ["aws", "gcp", "proxmox"])
@story()
async def test_a_single_instances_vm_is_ordered_within_five_seconds(stage, cloud):
    stage.agent_timeout = 30
    db = await Database(stage).start(1, WRITERS)
    stage.cloud.kill(db.vm("db-1"))
    assert await until(lambda: any(vm.on_demand for vm in stage.cloud.live()), "a new VM") <= 5
    await db.settled()
    assert db.tally().fresh_gap < BOOT_SECONDS + 25
    assert len(stage.cloud.undeleted()) == 1
    db.assert_unharmed()


@story(cloud="proxmox")
async def test_a_stopped_vm_with_the_only_copy_keeps_its_pod(stage):
    stage.agent_timeout = 600
    db = await Database(stage).start(1, WRITERS, storage="local")
    stage.cloud.kill(db.vm("db-1"))
    await assert_left_alone(db)


@story(cloud="proxmox")
async def test_a_stopped_vm_that_is_started_again_loses_our_taint(stage):
    stage.agent_timeout = 600
    db = await Database(stage).start(3, WRITERS, storage="local", postgresql=QUORUM, failoverDelay=600)
    vm = db.vm("db-1")
    stage.cloud.kill(vm)
    assert await until(lambda: is_written_off(db, vm.node), "the taint") < 8
    await asyncio.sleep(20)
    assert stage.cloud.undeleted().count(vm) == 1
    vm.ended_state = "running"
    await until(lambda: not is_written_off(db, vm.node), "the taint to go")


@story()
async def test_a_primary_that_is_cut_off_is_left_to_kubernetes(stage):
    db = await Database(stage).start(3, WRITERS)
    before = status_calls(stage)
    stage.faults.switch(Fault.HANG, db.node("db-1"), True)
    await assert_left_alone(db)
    assert 0 < status_calls(stage) - before < 15


@story()
async def test_a_blocked_probe_costs_no_call_to_the_cloud(stage):
    db = await Database(stage).start(3, WRITERS)
    before = status_calls(stage)
    stage.heartbeats.block(db.node("db-1"))
    await assert_left_alone(db, 600)
    assert status_calls(stage) == before


@pytest.mark.parametrize("neighbours", [0, 1])
@pytest.mark.parametrize("trouble", ["cut off", "blocked under a slow API server"])
@story()
async def test_a_shard_that_has_lost_its_rows_hastens_nothing(stage, trouble, neighbours):
    for _ in range(neighbours):
        await Database(stage, "older").start(3)
    db = await Database(stage).start(3, WRITERS)
    before = status_calls(stage)
    stage.faults.switch(Fault.SHARD_AMNESIA, "*", True)
    if trouble == "cut off":
        stage.faults.switch(Fault.HANG, db.node("db-1"), True)
    else:
        stage.heartbeats.block(db.node("db-1"))
        stage.heartbeats.stalled_at, stage.api_delay = stage.clock(), 1
    await assert_left_alone(db)
    assert status_calls(stage) > before


@story()
async def test_a_not_found_is_believed_of_a_shard_that_knows_an_older_vm(stage):
    await Database(stage, "older").start(3)
    db = await Database(stage).start(3, WRITERS)
    vm = db.vm("db-1")
    stage.cloud.kill(vm)
    # As if a person had deleted it through the shard, which then starts no replacement.
    stage.cores[vm.shard].acknowledge_drained("default", vm.instance_id)
    assert await db.gone("db-1") < 8


@story()
async def test_a_not_found_that_passes_before_the_canary_is_asked_proves_nothing(stage):
    await Database(stage, "older").start(3)
    db = await Database(stage).start(3, WRITERS)
    before = status_calls(stage)
    stage.faults.switch(Fault.SHARD_AMNESIA, "*", True)
    stage.faults.switch(Fault.HANG, db.node("db-1"), True)
    await asyncio.sleep(4)
    assert status_calls(stage) == before
    while status_calls(stage) == before:
        await asyncio.sleep(0.0005)
    stage.faults.switch(Fault.SHARD_AMNESIA, "*", False)
    await assert_left_alone(db, 40)


@story()
async def test_a_cloud_that_lags_is_asked_again_soon(stage):
    stage.agent_timeout = 600
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE)
    await asyncio.sleep(300)
    stage.cloud.kill(vm := db.vm("db-1"), state="running")
    await assert_left_alone(db, 7)
    vm.ended_state = "stopped"
    assert await db.gone("db-1") < 3


@pytest.mark.parametrize("storage", ["zonal", "local"])
@story(cloud="proxmox")
async def test_a_stopped_primary_is_waited_for_if_no_replica_was_ready(stage, storage):
    stage.agent_timeout = 600
    db = await Database(stage).start(2, WRITERS, storage=storage)
    db.fault(Fault.POSTGRES_DOWN, "db-2")
    await until(lambda: not db.serves("db-2"), "the replica to fail")
    stage.cloud.kill(db.vm("db-1"))
    await assert_left_alone(db, 8)
    db.fault(Fault.POSTGRES_DOWN, "db-2", on=False)  # it lacks all that was committed meanwhile
    await assert_left_alone(db, EARLY_SECONDS - 8)
    assert db.serves("db-2")


@story(cloud="proxmox")
async def test_a_stopped_vms_disks_last_until_kubernetes_has_missed_it(stage):
    stage.agent_timeout = 600
    db = await Database(stage).start(2, WRITERS, storage="local", postgresql=ANY_ONE)
    stage.cloud.kill(vm := db.vm("db-1"))
    assert await holds_for(EARLY_SECONDS, lambda: vm in stage.cloud.undeleted())
    assert db.primary() == "db-2"
    await db.settled()
    assert vm not in stage.cloud.undeleted()


@story()
async def test_many_suspects_at_once_are_asked_about_sparingly(stage):
    dbs = [Database(stage, name).create(2) for name in ("db", "second", "third")]
    await dbs[0].settled()
    await asyncio.sleep(300)
    before = status_calls(stage)
    for db in dbs:
        stage.faults.switch(Fault.HANG, db.node(db.primary()), True)
    await assert_left_alone(dbs[0])
    assert 0 < status_calls(stage) - before <= 3 * len(dbs)


@story()
async def test_a_lease_that_is_renewed_outweighs_the_clouds_word(stage):
    db = await Database(stage).start(3, WRITERS)
    vm = db.vm("db-1")
    stage.heartbeats.block(vm.node)
    stage.heartbeats.stalled_at = stage.clock()
    before = status_calls(stage)
    await until(lambda: status_calls(stage) > before, "the suspicion")
    # The cloud is wrong from now on, and the renewals get through again just as it is asked.
    real = stage.provider.status

    async def wrongly_deleted(provider_id):
        stage.heartbeats.stalled_at = None
        return "deleted" if provider_id == vm.provider_id else await real(provider_id)

    stage.provider.status = wrongly_deleted
    await assert_left_alone(db)
    assert stage.heartbeats.stalled_at is None


@story()
async def test_a_replicas_hung_vm_is_ended_after_five_minutes(stage):
    db = await Database(stage).start(3, WRITERS)
    vm = db.vm("db-2")
    stage.faults.switch(Fault.HANG, vm.node, True)
    assert 350 < await until(lambda: vm.ended_by, "its end") < 430
    await db.settled()
    assert (len(stage.cloud.live()), db.tally().diverged) == (3, ())


@story()
async def test_a_hung_vm_with_the_only_copy_outlasts_that_time(stage):
    set_config(stage, timeouts=Timeouts(node_hung=200))
    db = await Database(stage).start(1, WRITERS, storage="local")
    vm = db.vm("db-1")
    stage.faults.switch(Fault.HANG, vm.node, True)
    assert await holds_for(900, lambda: not vm.ended_by)
    assert "OnlyCopy" in await db.reasons()


@story()
async def test_a_hung_vm_can_be_left_to_a_person(stage):
    set_config(stage, timeouts=Timeouts(node_hung=None))
    db = await Database(stage).start(2)
    vm = db.vm("db-2")
    stage.faults.switch(Fault.HANG, vm.node, True)
    assert await holds_for(900, lambda: not vm.ended_by)


@pytest.mark.parametrize("lag", [0.1, 5])
@story(cloud="proxmox")
async def test_an_asynchronous_primary_that_is_only_stopped_keeps_kubernetess_pace(stage, lag):
    """It may be started again with every commit, and no replica can tell how many it lacks."""
    stage.agent_timeout = 600
    db = await Database(stage).start(2, WRITERS)
    db.set_lag("db-2", lag)
    await asyncio.sleep(30)
    stage.cloud.kill(db.vm("db-1"))
    await assert_left_alone(db)


@story(cloud="aws")
async def test_no_election_is_hastened_while_the_replica_with_the_last_commits_restarts(stage):
    stage.agent_timeout = 600
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE)
    db.fault(Fault.NO_STREAMING, "db-3")
    await asyncio.sleep(60)
    db.fault(Fault.POSTGRES_DOWN, "db-2")
    stage.cloud.kill(db.vm("db-1"))
    await assert_left_alone(db, 20)
    db.fault(Fault.POSTGRES_DOWN, "db-2", on=False)
    assert await until(lambda: db.primary() == "db-2", "the failover") < 25
    assert db.tally().lost == 0


@story()
async def test_a_blocked_status_port_shows_at_rest(stage):
    def blocked():
        return REGISTRY.get_sample_value("cnpg_nstance_status_ports_blocked") - before

    before = REGISTRY.get_sample_value("cnpg_nstance_status_ports_blocked")
    await Database(stage).start(2)
    assert blocked() == 0
    stage.process.status_port_blocked = True
    await asyncio.sleep(3600)
    await until(lambda: blocked() == 1, "the metric")
    stage.process.status_port_blocked = False
    assert await until(lambda: blocked() == 0, "its end") < 65
