"""A type that cannot be had, with others to take its place."""

import asyncio

import pytest

from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.config.model import Defaults
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.virtual.fleet import renew
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, bought, set_config, story


@pytest.mark.parametrize("cloud", [None, "aws", "gcp"])
@story()
async def test_a_sold_out_type_costs_no_waiting_and_no_zone(stage, cloud):
    stage.faults.switch(Fault.SOLD_OUT, "zone-a/large", on=True)
    db = Database(stage).create(3)
    db.set_parameters(instanceType="large", fallbackTypes="unknown, small")
    assert await until(lambda: len(stage.cloud.live()) == 3, "the VMs") < 5  # the first retry is after 10
    await db.settled()
    kinds = {vm.shard: vm.instance_type for vm in db.vms()}
    assert kinds == {"zone-a": "small", "zone-b": "large", "zone-c": "large"}
    assert any("fallback type small in place of large" in each for each in db.events("VMRequested"))


@pytest.mark.parametrize("next_move", ["replace", "patch"])
@pytest.mark.parametrize("named_by", ["cluster", "defaults"])
@story()
async def test_it_returns_to_the_wanted_type_only_with_its_next_move(stage, named_by, next_move):
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    db = Database(stage).create(1)
    if named_by == "cluster":
        db.set_parameters(instanceType="large", fallbackTypes="small")
    else:
        set_config(stage, defaults=Defaults("postgres", "large", fallback_types=("small",)))
    await db.settled()
    stage.faults.switch(Fault.SOLD_OUT, "large", on=False)
    assert await holds_for(400, lambda: db.types() == ["small"] and len(bought(stage)) == 1)
    assert await db.reasons() == {}
    old = db.vms()
    if next_move == "patch":
        renew(stage, "2")
    else:
        await ask_for_replacement(stage.api, "default", "db-1", assume_lost=False)
    await db.leaves(old)
    assert db.types() == ["large"]


@story()
async def test_a_vm_under_notice_is_replaced_in_its_volumes_zone(stage):
    db = await Database(stage).start(1)
    db.set_parameters(fallbackTypes="large")
    stage.faults.switch(Fault.SOLD_OUT, "small", on=True)
    old = await db.give_notice("db-1")
    assert await until(lambda: len(bought(stage)) == 2, "the new VM") < 5
    await db.leaves([old])
    assert (db.types(), db.zones(), len(bought(stage))) == (["large"], [old.shard], 2)


@story()
async def test_a_resize_does_not_restart_an_instance_onto_the_type_that_it_has(stage):
    db = await Database(stage).start(1)
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    db.set_parameters(instanceType="large", fallbackTypes="small")
    await db.shows("CreateFailed")
    assert await holds_for(60, lambda: len(bought(stage)) == 1)
    stage.faults.switch(Fault.SOLD_OUT, "large", on=False)
    await until(lambda: db.types() == ["large"], "the resize")


@pytest.mark.parametrize(("cloud", "fault"), [(None, Fault.NEVER_JOIN), ("proxmox", Fault.SOLD_OUT)])
@story()
async def test_a_failure_that_costs_a_vm_is_not_repeated_with_each_type(stage, cloud, fault):
    stage.faults.switch(fault, "*", on=True)
    db = Database(stage).create(1)
    db.set_parameters(fallbackTypes="large")
    await asyncio.sleep(900 if cloud else 2400)
    assert len(db.events("VMRequested")) >= 3
    assert not any("fallback" in each for each in db.events("VMRequested"))


@story()
async def test_a_type_that_is_too_small_is_given_up_for_the_wanted_one(stage):
    db = Database(stage).create(1, resources={"requests": {"cpu": "3"}})
    db.set_parameters(instanceType="large", fallbackTypes="small")
    await db.settled()
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    await db.give_notice("db-1")
    await asyncio.sleep(400)
    stage.faults.switch(Fault.SOLD_OUT, "large", on=False)
    await db.settled()
    assert [vm.instance_type for vm in bought(stage)] == ["large", "small", "large"]


@story()
async def test_a_patch_waits_for_its_size(stage):
    db = Database(stage).create(1)
    db.set_parameters(instanceType="large", fallbackTypes="small")
    await db.settled()
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    renew(stage, "2")
    await db.shows("CreateFailed")
    assert await holds_for(60, lambda: len(bought(stage)) == 1)
