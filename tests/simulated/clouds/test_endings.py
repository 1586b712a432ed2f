"""VMs that are off or have vanished, creates that fail, and spot notices, as real shards tell of them."""

import asyncio
from dataclasses import replace

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.resources import CLUSTERS, NODES, POSTGRES_MACHINES
from cnpg_nstance.nstance.ids import new_instance_id
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.shardserver.provider import ProviderError
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.clients import Clients
from tests.harness.shard_levers import (
    agent_silent,
    forget_local_state,
)
from tests.harness.virtual.faults import Fault as WireFault
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, set_config, story
from tests.simulated.clouds.test_life import leftovers

# What each cloud can call a VM that does not run. Empty is that it has none.
STATES = {
    "aws": ("stopping", "stopped", "deleting", "deleted", ""),
    "gcp": ("stopping", "suspended", "repairing", "deleted", ""),
    "proxmox": ("stopped", "suspended", ""),
    None: ("stopped", ""),
}


def die_unnoticed(stage, vm, state):
    """The shard does nothing about it, as when it cannot replace it."""
    stage.cloud.on_loss = lambda vm: None
    stage.cloud.kill(vm, state=state)
    return vm


def is_on_record(stage, vm):
    return stage.cores[vm.shard].store.instance(vm.instance_id) is not None


@pytest.mark.parametrize(("cloud", "state"), [(cloud, each) for cloud in STATES for each in STATES[cloud]])
@story()
async def test_a_vm_that_is_off_or_has_vanished_is_replaced_and_deleted(stage, cloud, state):
    db = await Database(stage).start(1, WRITERS)
    die_unnoticed(stage, db.vm("db-1"), state)
    await until(lambda: not db.is_healthy(), "the loss to show")
    await db.settled()
    assert db.tally().fresh_gap < 150
    assert len(stage.store.all(POSTGRES_MACHINES)) == 1
    # One that the cloud is deleting already is its own affair.
    assert state == "deleting" or leftovers(stage) == []


@story()
async def test_a_vanished_vm_is_released_though_its_shard_cannot_replace_it(stage):
    db = await Database(stage).start(1)
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    stage.cloud.kill(vm := db.vm("db-1"), state="")
    stage.store.delete(CLUSTERS, *db.key)
    await until(lambda: not stage.store.all(POSTGRES_MACHINES), "the record to go")
    assert (is_on_record(stage, vm), leftovers(stage)) == (False, [])


@pytest.mark.parametrize(("cloud", "state"), [(None, "stopped"), ("gcp", "deleted")])
@story()
async def test_a_stopped_vm_with_the_only_copy_is_kept(stage, cloud, state):
    db = await Database(stage).start(1, storage="local")
    vm, claims = die_unnoticed(stage, db.vm("db-1"), state), db.claims()
    await asyncio.sleep(900)
    assert "is stopped, and its node-local volume" in await db.shows("NodeNotReady")
    assert (vm.ended_state, db.claims()) == (state, claims)


@story()
async def test_a_stopped_vm_of_a_local_replica_goes_only_beside_a_running_primary(stage):
    db = await Database(stage).start(2, WRITERS, storage="local")
    stage.faults.switch(Fault.STATUS_ERROR, db.vm("db-1").instance_id, on=True)
    vm = die_unnoticed(stage, db.vm("db-2"), "stopped")
    assert await holds_for(400, lambda: vm.ended_state == "stopped")
    stage.faults.switch(Fault.STATUS_ERROR, db.vm("db-1").instance_id, on=False)
    await db.settled()
    assert leftovers(stage) == []
    db.assert_unharmed()


@story(cloud="gcp")
async def test_on_gcp_a_failing_cloud_does_not_make_a_silent_vm_a_missing_one(stage):
    db = await Database(stage).start(1)
    vm = db.vm("db-1")
    stage.faults.switch(Fault.STATUS_ERROR, "*", on=True)
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    assert await holds_for(900, lambda: not vm.ended_by and len(stage.cloud.ledger()) == 1)


@story(cloud="proxmox")
async def test_on_proxmox_not_found_alone_proves_nothing(stage):
    db = await Database(stage).start(1, WRITERS)
    vm = db.vm("db-1")
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    stage.faults.switch(Fault.SHARD_AMNESIA, vm.shard, on=True)
    assert "a host that does not answer" in await db.shows("ShardDoubted")
    assert await holds_for(900, lambda: len(stage.cloud.ledger()) == 1)
    assert stage.referee.violations == []
    stage.cloud.kill(vm)
    await ask_for_replacement(stage.api, db.key[0], "db-1", assume_lost=True)
    await until(
        lambda: db.is_healthy() and not stage.store.get(POSTGRES_MACHINES, db.key[0], "db-vm1"), "the repair"
    )


@pytest.mark.parametrize("later", [20, 3600])
@story(cloud="proxmox")
async def test_on_proxmox_the_death_of_another_vm_in_its_group_is_no_sign(stage, later):
    set_config(stage, shards={"zone-a": stage.config.shards["zone-a"]})
    db = await Database(stage).start(3)
    cut_off, dead = db.vm("db-2"), db.vm("db-3")
    stage.faults.switch(Fault.HANG, cut_off.node, on=True)
    stage.cores["zone-a"].store.purge(cut_off.instance_id)
    await asyncio.sleep(later)
    stage.cloud.kill(dead)
    await asyncio.sleep(900)
    assert stage.referee.violations == []


@pytest.mark.parametrize("forgotten", [False, True])
@story(cloud="proxmox")
async def test_on_proxmox_a_deadline_is_a_sign_only_for_a_vm_that_was_in_reach(stage, forgotten):
    db = await Database(stage).start(2)
    vm = db.vm("db-2")
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    await asyncio.sleep(180)
    await agent_silent(stage.cores[vm.shard], vm.instance_id)
    await asyncio.sleep(60)
    stage.faults.switch(Fault.SHARD_AMNESIA, vm.shard, on=forgotten)
    await asyncio.sleep(900)
    assert (bool(stage.store.get(NODES, "", vm.node)), db.is_healthy()) == (forgotten, not forgotten)


@story(cloud="proxmox")
async def test_on_proxmox_someone_elses_node_gets_time_to_register(stage):
    await Database(stage).start(1)
    name = new_instance_id("pgm", stage.clock())
    spec = {"taints": [{"key": names.TAINT, "effect": "NoSchedule"}]}
    stage.store.create(NODES, {"metadata": {"name": name}, "spec": spec})
    assert await holds_for(240, lambda: stage.store.get(NODES, "", name))


@story()
async def test_a_vm_that_outlives_our_delete_still_hears_its_notices(stage):
    db = await Database(stage).start(1, WRITERS)
    vm, provider = db.vm("db-1"), stage.provider
    working = provider.status, provider.terminate

    async def suspended(provider_id):
        return "suspended"

    async def locked(provider_id):
        raise ProviderError("the VM is locked")

    provider.status, provider.terminate = suspended, locked
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    await until(lambda: db.events("VMOff"), "our delete")
    await asyncio.sleep(1)
    forget_local_state(stage.cores[vm.shard])
    provider.status, provider.terminate = working
    stage.faults.switch(Fault.HANG, vm.node, on=False)
    await asyncio.sleep(1800)
    assert await db.give_notice("db-1") is vm
    assert await db.gone("db-1") < 100


@pytest.mark.parametrize(
    "error", ["failed to create EC2 instance: api error Unavailable", "failed to select node: none is online"]
)
@story()
async def test_a_clouds_outage_before_any_vm_is_made_is_waited_out(stage, error):
    launch = stage.provider.launch

    async def failing(request):
        raise ProviderError(error)

    stage.provider.launch = failing
    db = Database(stage).create(1)
    await asyncio.sleep(1800)
    stage.provider.launch = launch
    await db.settled()


@pytest.mark.parametrize("sold_out", [False, True])
@story(cloud="proxmox")
async def test_on_proxmox_a_loss_that_the_shard_saw_is_believed_after_a_crash(stage, sold_out):
    db = await Database(stage).start(1)
    stage.faults.switch(Fault.SOLD_OUT, "*", on=sold_out)
    stage.cloud.kill(db.vm("db-1"))
    await asyncio.sleep(55)
    stage.process.crash()
    stage.faults.switch(Fault.SOLD_OUT, "*", on=False)
    await until(lambda: db.vm("db-1") and db.is_healthy(), "the repair")
    assert not db.events("ShardDoubted")


@story(cloud="proxmox")
async def test_on_proxmox_our_own_delete_is_believed_after_a_crash(stage):
    db = await Database(stage).start(1)
    once = iter([WireFault.CRASH_AFTER])
    stage.choose_fault = lambda what, faults: next(once, None) if "DeleteInstance" in what else None
    stage.store.delete(CLUSTERS, *db.key)
    await until(lambda: not stage.store.all(POSTGRES_MACHINES), "the record to go")
    assert leftovers(stage) == []


@story()
async def test_our_own_slow_delete_is_no_notice(stage):
    db = await Database(stage).start(1)
    terminate = stage.provider.terminate

    async def slowly(provider_id):
        await asyncio.sleep(70)  # past two subscriptions
        await terminate(provider_id)

    stage.provider.terminate = slowly
    db.resize()
    await until(lambda: [vm.instance_type for vm in stage.cloud.live()] == ["large"], "the resize")
    await db.settled()
    assert db.events("DrainNotice") == []


@story()
async def test_one_dead_hypervisor_does_not_take_its_shard_down(stage):
    set_config(stage, shards={"zone-a": stage.config.shards["zone-a"]})
    db = await Database(stage).start(1)
    vm, status = db.vm("db-1"), stage.provider.status

    async def stuck(provider_id):
        await asyncio.sleep(3600 if provider_id == vm.provider_id else 0)
        return await status(provider_id)

    stage.provider.status = stuck
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    await db.shows("NodeNotReady")
    others = []
    for number in range(8):
        await asyncio.sleep(7)
        others.append(Database(stage, f"other{number}").create(1))
    await until(lambda: all(each.is_healthy() for each in others), "the other Clusters")
    assert [each.events("ShardUnavailable") for each in others] == [[]] * 8


@story(cloud="proxmox")
async def test_creates_that_leave_a_clone_slow_down_and_each_is_named(stage):
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    db = Database(stage).create(1)
    await asyncio.sleep(600)
    stage.process.crash()
    await asyncio.sleep(900)
    clones, told = stage.cloud.undeleted(), " ".join(db.events("CreateFailed"))
    assert len(clones) == 3 + 5  # then one in five minutes
    assert all(vm.instance_id in told for vm in clones)

    stage.faults.switch(Fault.SOLD_OUT, "*", on=False)
    await db.settled()


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
@story()
async def test_a_lack_of_capacity_costs_no_vm_and_is_waited_out(stage, cloud):
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    db = Database(stage).create(1)
    await asyncio.sleep(1800)
    stage.faults.switch(Fault.SOLD_OUT, "*", on=False)
    await db.settled()
    assert db.events("GaveUp") == []


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
@pytest.mark.parametrize(("instances", "noticed"), [(1, "db-1"), (3, "db-1"), (3, "db-2")])
@story(boot_seconds=90)
async def test_a_spot_notice_is_planned_against_the_clouds_deadline(stage, cloud, instances, noticed):
    db = await Database(stage).start(instances, Clients(held=10, fresh=2, readers=True))
    await db.give_notice(noticed, 300)
    assert await db.gone(noticed) < stage.cloud.habits.spot_seconds
    await db.settled()
    db.assert_unharmed()


@story(cloud="aws", boot_seconds=90)
async def test_a_spot_notice_that_we_missed_counts_as_one_though_its_replay_says_unhealthy(stage):
    db = await Database(stage).start(1, WRITERS)
    stage.process.crash()
    await db.give_notice("db-1", 300)
    assert await db.gone("db-1") < 60
    await db.settled()
    db.assert_unharmed()


@story(cloud="aws", boot_seconds=90)
async def test_a_notice_for_ill_health_keeps_the_shards_deadline_through_its_replays(stage):
    db = await Database(stage).start(1, WRITERS)
    vm = db.vm("db-1")
    await agent_silent(stage.cores[vm.shard], vm.instance_id)
    assert await db.gone("db-1") > 90
    await db.settled()
    assert db.tally().fresh_gap < 40


@story(boot_seconds=90)
async def test_each_shard_can_be_told_what_its_spot_notices_leave(stage):
    set_config(
        stage, shards={name: replace(each, spot_notice=70) for name, each in stage.config.shards.items()}
    )
    db = await Database(stage).start(1, WRITERS)
    await db.give_notice("db-1", 300)
    assert 35 < await db.gone("db-1") < 50
