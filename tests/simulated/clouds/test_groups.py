"""The groups that our VMs are in, and what each VM is told."""

from cnpg_nstance import names
from cnpg_nstance.config.model import Defaults
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.shardserver.settings import Template
from tests.harness.shard_levers import agent_silent
from tests.harness.virtual.script import until
from tests.harness.virtual.story import Database, set_config, story
from tests.simulated.clouds.test_life import groups

# As Nstance's Terraform modules make them: with no type.
POOLED = {
    "templates": {"postgres": Template(""), "private": Template("", "private"), "bare": Template("", "")},
    "subnet_pools": ("default", "private"),
}


async def moved(db):
    old = db.vm("db-1")
    await until(lambda: old.ended_by, "the move")
    await db.settled()
    return db.vm("db-1")


@story(shard_settings=POOLED)
async def test_another_template_or_pool_gets_a_group_of_its_own_and_the_old_one_goes(stage):
    db = await Database(stage).start(1)
    first, seen = db.vm("db-1"), []
    db.set_parameters(template="private")
    await until(lambda: len(stage.cloud.live()) == 2, "the new VM")
    # The shard pushes a group's files to all of its VMs, so the running one's must keep its template.
    assert {group.key: group.template for group in groups(stage)}[first.group] == "postgres"
    for parameters in ({"template": "private"}, {"template": "private", "subnetPool": "default"}):
        db.set_parameters(**parameters)
        seen.append(vm := await moved(db))
        assert [group.key for group in groups(stage)] == [vm.group]
    assert [vm.subnet_pool for vm in (first, *seen)] == ["default", "private", "default"]


@story(shard_settings=POOLED)
async def test_a_group_has_the_type_that_last_worked_so_that_its_shard_can_replace_a_vm(stage):
    db = await Database(stage).start(1)
    db.resize("no-such-type")
    await db.shows("CreateFailed")
    assert [group.instance_type for group in groups(stage)] == ["small"]
    db.resize("large")
    vm = await moved(db)
    assert [group.instance_type for group in groups(stage)] == ["large"]
    assert await agent_silent(stage.cores[vm.shard], vm.instance_id)
    await moved(db)


@story()
async def test_a_type_that_is_taken_back_does_not_live_on_in_the_group(stage):
    set_config(stage, defaults=Defaults("postgres"))
    db = await Database(stage).start(1)
    db.resize()
    assert (await moved(db)).instance_type == "large"
    db.set_parameters()
    assert (await moved(db)).instance_type == "small"


@story(shard_settings=POOLED)
async def test_a_failed_create_leaves_no_group_that_would_pin_its_template(stage):
    db = await Database(stage).start(1)
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    db.set_parameters(template="private")
    await db.shows("CreateFailed")
    await until(lambda: [group.template for group in groups(stage)] == ["postgres"], "its group to go")


@story(shard_settings=POOLED)
async def test_a_template_without_a_pool_is_named_and_the_parameter_cures_it(stage):
    set_config(stage, defaults=Defaults("bare", "small"))
    db = Database(stage).create(1)
    assert "template bare has no subnet pool" in await db.shows("CreateFailed")
    db.set_parameters(subnetPool="private")
    await db.settled()


@story()
async def test_a_vm_is_told_its_namespace_cluster_and_role(stage):
    db = await Database(stage).start(2)
    for instance in ("db-2", "db-1"):
        vm = await db.give_notice(instance)
        await until(lambda vm=vm: vm.ended_by, "the move")
        await db.settled()
    told = [vm.vars for vm in stage.cloud.ledger()]
    assert {(each[names.NAMESPACE_VARIABLE], each[names.CLUSTER_VARIABLE]) for each in told} == {db.key}
    roles = [vm.vars[names.ROLE_VARIABLE] for vm in stage.cloud.ledger() if vm.on_demand]
    assert roles == ["primary", "spare", "replica", "primary"]
