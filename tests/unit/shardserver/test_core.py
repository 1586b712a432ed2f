"""The shard's behaviour, awkward parts included, as the real client sees it."""

from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from cnpg_nstance.nstance import errors
from cnpg_nstance.nstance.shard import Deadlines, Shard
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.shardserver.provider import Launched
from cnpg_nstance.shardserver.refusal import Refusal
from cnpg_nstance.shardserver.settings import StaticGroup, Template
from tests.harness.memory_shard import MemoryStub
from tests.harness.shard_levers import (
    agent_registered,
    agent_silent,
    has_subscriber,
)
from tests.harness.shards import EMPTY_GROUP, TENANT, Cloud, in_loop, in_memory, new_id, running, until

both = pytest.mark.parametrize("generation", ["old", "new"])
STATIC = {TENANT: {"web": StaticGroup(template="postgres", size=1)}}


async def on_demand(shard, group="db"):
    await shard.upsert_group(group, EMPTY_GROUP)
    await shard.create_instance(instance_id := new_id(), group)
    return instance_id


async def collect(events, into):
    async for event in events:
        into.append(event)


@in_loop
async def test_an_instance_lives_and_its_id_stays_taken():
    templates = {"postgres": Template(vars={"A": "template", "B": "template", "C": "template"})}
    async with in_memory(templates=templates) as (shard, core, cloud):
        await shard.upsert_group("db", GroupSettings("postgres", vars={"B": "group", "C": "group"}))
        made = new_id()
        assert await shard.create_instance(made, "db", vars={"C": "own"}) == "pending"
        status = await shard.instance_status(made)
        assert cloud.vms[status.provider_id].vars == {"A": "template", "B": "group", "C": "own"}
        assert (await shard.list_groups())[0].actual_size == 0
        assert await shard.delete_instance(made) == "deleting"
        with pytest.raises(errors.InstanceNotFound):
            await shard.instance_status(made)
        with pytest.raises(errors.IdInUse):
            await shard.create_instance(made, "db")
        assert await shard.delete_instance(made) == "unknown"
        assert not cloud.vms
        assert [call.subject for call in core.calls if call.rpc == "CreateInstance"] == [made, made]


@in_loop
async def test_only_late_failures_of_a_create_leave_a_row():
    async with in_memory() as (shard, core, cloud):
        with pytest.raises(errors.GroupNotFound):
            await shard.create_instance(made := new_id(), "db")
        await shard.upsert_group("db", EMPTY_GROUP)
        with pytest.raises(errors.ShardRefused, match="template not found: nope"):
            await shard.create_instance(made, "db", template="nope")
        with pytest.raises(errors.ShardRefused, match="failed to select subnet"):
            await shard.create_instance(made, "db", subnet_pool="nope")
        assert not core.store.instances()
        with pytest.raises(errors.ShardRefused, match="invalid instance ID"):
            await shard.create_instance("malformed", "db")
        cloud.errors["launch"] = "group not found: sold out"
        with pytest.raises(errors.ProviderFailed, match="sold out"):
            await shard.create_instance(made, "db")
        with pytest.raises(errors.NoProviderId):
            await shard.instance_status(made)
        assert await shard.delete_instance(made) == "unknown"
        assert [row.id for row in core.store.instances()] == ["malformed", made]


@in_loop
async def test_a_create_that_times_out_leaks_its_vm():
    async with in_memory(collect_every=0.02, registration_timeout=0.02) as (shard, core, cloud):
        await shard.upsert_group("db", EMPTY_GROUP)
        cloud.accepting.clear()
        hasty = Shard("zone-a", MemoryStub(core, TENANT), deadlines=Deadlines(create=0.01))
        with pytest.raises(errors.ShardUnavailable) as failure:
            await hasty.create_instance(made := new_id(), "db")
        assert failure.value.sent
        cloud.accepting.set()
        await until(lambda: cloud.vms and not core.store.instances())
        assert cloud.ids() == [made]


@in_loop
async def test_cloud_errors_never_read_as_absence():
    async with in_memory() as (shard, _, cloud):
        made = await on_demand(shard)
        cloud.errors["status"] = "instance not found in local DB: sql: no rows in result set"
        with pytest.raises(errors.ProviderFailed):
            await shard.instance_status(made)
        assert await shard.delete_instance(made) == "unknown"
        cloud.errors = {"terminate": "throttled"}
        with pytest.raises(errors.ProviderFailed, match="throttled"):
            await shard.delete_instance(made)
        cloud.states = dict.fromkeys(cloud.vms, "deleted")
        assert await shard.delete_instance(made) == "deleted"
        assert (await shard.instance_status(made)).status == "deleted"


@both
@in_loop
async def test_generations_differ_on_unknown_ids_and_tenants(generation):
    async with in_memory(generation=generation) as (shard, core, cloud):
        assert await shard.generation() == generation
        assert ((await shard.config_status()).last_modified is None) == (generation == "old")
        await shard.upsert_group("db", GroupSettings("postgres", 1))
        (made,) = await until(lambda: [row.id for row in core.store.instances() if row.provider_id])
        stranger = Shard("zone-a", MemoryStub(core, "other"))
        assert await stranger.list_groups() == []
        if generation == "old":
            with pytest.raises(errors.OnDemandUnsupported, match="mode: groups"):
                await shard.create_instance(new_id(), "db")
            await shard.acknowledge_drained(new_id())
            await stranger.upsert_group("db", EMPTY_GROUP)
            await until(lambda: not cloud.vms)
        else:
            with pytest.raises(errors.InstanceNotFound):
                await shard.acknowledge_drained(new_id())
            with pytest.raises(errors.ShardRefused, match="another tenant"):
                await stranger.delete_instance(made)
            assert (await stranger.upsert_group("db", EMPTY_GROUP)).actual_size == 0


@both
@in_loop
async def test_groups_merge_and_shrink_oldest_first_without_a_notice(generation):
    async with in_memory(generation=generation) as (shard, core, cloud):
        async with running(collect(core.watch_instances(TENANT), notices := [])):
            await shard.upsert_group("web", GroupSettings("postgres", 3, "large", vars={"A": "1"}))
            await until(lambda: len(cloud.vms) == 3)
            youngest = cloud.ids()[-1]
            group = await shard.upsert_group("web", GroupSettings(size=1, vars={"B": "2"}))
            assert (group.instance_type, group.subnet_pool) == ("large", "default")
            assert group.vars == {"A": "1", "B": "2"}
            await until(lambda: cloud.ids() == [youngest])
            await shard.delete_group("web")
            await until(lambda: not cloud.vms)
        assert not notices


@pytest.mark.parametrize(
    ("key", "settings", "code", "text"),
    [
        ("", EMPTY_GROUP, "INVALID_ARGUMENT", "group key is required"),
        ("Bad_Key", EMPTY_GROUP, "INVALID_ARGUMENT", 'invalid group key "Bad_Key"'),
        ("k" * 33, EMPTY_GROUP, "INVALID_ARGUMENT", "invalid group key"),
        ("db", None, "INVALID_ARGUMENT", "group config is required"),
        ("db", GroupSettings(), "INTERNAL", "template is required for new group in tenant default"),
        ("db", GroupSettings("nope"), "INTERNAL", "template nope not found"),
        ("db", GroupSettings("nope", subnet_pool="default"), "INTERNAL", "template nope not found"),
        ("db", GroupSettings("postgres", subnet_pool="nope"), "INTERNAL", "unknown subnet pool ID"),
        ("db", GroupSettings("postgres", subnet_pool="core"), "INTERNAL", "not allowed for external"),
        ("web", GroupSettings("other"), "INTERNAL", "cannot override template for static group web"),
    ],
)
@in_loop
async def test_bad_groups_are_refused(key, settings, code, text):
    async with in_memory(groups=STATIC, reserved_subnet_pools=("core",)) as (_, core, _):
        with pytest.raises(Refusal, match=text) as refusal:
            core.upsert_group(TENANT, key, settings)
        assert refusal.value.code == code
        assert not core.store.groups()


@both
@in_loop
async def test_only_a_new_shard_takes_a_static_groups_own_template(generation):
    async with in_memory(generation=generation, groups=STATIC) as (_, core, _):
        with pytest.raises(Refusal) if generation == "old" else nullcontext():
            assert core.upsert_group(TENANT, "web", GroupSettings("postgres", 3)).size == 3


@both
@in_loop
async def test_deleting_a_static_group_drops_only_its_overrides(generation):
    async with in_memory(generation=generation, groups=STATIC) as (shard, _, cloud):
        reply = await shard.upsert_group("web", GroupSettings(size=2))
        assert reply.is_static == (generation == "new")
        await until(lambda: len(cloud.vms) == 2)
        await shard.delete_group("web")
        await until(lambda: len(cloud.vms) == 1)
        assert [(group.size, group.is_static) for group in await shard.list_groups()] == [(1, True)]


@in_loop
async def test_an_unknown_template_poisons_an_old_shard_until_removed():
    async with in_memory(generation="old") as (shard, _, _):
        for call in (
            lambda: shard.upsert_group("bad", GroupSettings("nope", subnet_pool="default")),
            lambda: shard.upsert_group("db", EMPTY_GROUP),
            shard.refresh_config,
        ):
            with pytest.raises(errors.ShardRefused, match="template nope not found"):
                await call()
        await shard.delete_group("bad")
        await shard.upsert_group("db", EMPTY_GROUP)
        assert [group.key for group in await shard.list_groups()] == ["db"]


@in_loop
async def test_a_notice_starts_a_stray_managed_vm_that_blocks_the_next_replacement():
    async with in_memory() as (shard, core, cloud):
        first, second = await on_demand(shard), await on_demand(shard)
        async with running(collect(core.watch_instances(TENANT), notices := [])):
            await core.spot_notice(first, 120)
            assert (await shard.list_groups())[0].actual_size == 1
            assert not await agent_silent(core, second)
            await shard.upsert_group("db", EMPTY_GROUP)
            await until(lambda: cloud.ids() == [first, second])
            assert await agent_silent(core, second, deadline=0.05)
            await until(lambda: second not in cloud.ids())
        assert [(n.instance.id, n.reason) for n in notices] == [
            (first, "spot-terminating"),
            (second, "unhealthy"),
        ]
        assert (await anext(core.watch_instances(TENANT))).reason == "unhealthy"


@in_loop
async def test_an_acknowledgement_deletes_without_a_notice_and_a_deleted_group_does_not():
    async with in_memory() as (shard, _, cloud):
        first, second = await on_demand(shard), await on_demand(shard)
        await shard.delete_group("db")
        await shard.acknowledge_drained(first)
        await until(lambda: cloud.ids() == [second])


@in_loop
async def test_a_dead_vm_is_replaced_then_deleted_but_only_if_the_replacement_starts():
    async with in_memory(collect_every=0.02) as (shard, core, cloud):
        made = await on_demand(shard)
        assert await core.agent_disconnected(made)
        assert cloud.ids() == [made]
        cloud.vms.clear()
        cloud.errors["launch"] = "sold out"
        async with running(collect(core.watch_errors(TENANT), faults := [])):
            assert not await core.agent_disconnected(made)
            assert "sold out" in (await until(lambda: faults))[0].error
        with pytest.raises(errors.ProviderFailed, match="instance not found"):
            await shard.instance_status(made)
        cloud.errors.clear()
        await until(lambda: core.store.instance(made) is None)
        assert [vm.on_demand for vm in cloud.vms.values()] == [False]


@in_loop
async def test_a_changed_template_rotates_managed_vms_one_at_a_time():
    async with in_memory() as (shard, core, cloud):
        await shard.upsert_group("web", GroupSettings("postgres", 2))
        await until(lambda: len(cloud.vms) == 2)
        originals = cloud.ids()
        changed = replace(core.settings, templates={"postgres": Template(userdata="patched")})
        core.read_settings = lambda: changed
        async with running(collect(core.watch_instances(TENANT), notices := [])):
            assert (await shard.refresh_config()).updated
            for number, original in enumerate(originals):
                await until(lambda number=number: len(notices) > number)
                assert (notices[-1].instance.id, notices[-1].reason) == (original, "config-drift")
                assert len(cloud.vms) == 3
                await shard.acknowledge_drained(original)
        await until(lambda: len(cloud.vms) == 2 and not set(originals) & set(cloud.ids()))


@in_loop
async def test_old_managed_vms_expire():
    async with in_memory(groups=STATIC, eligible_age=0.05, collect_every=0.02) as (_, core, _):
        assert (await anext(core.watch_instances(TENANT))).reason == "eligible-expiry"


@in_loop
async def test_collection_ends_vms_without_an_agent_and_frees_old_ids():
    class Agentless(Cloud):
        async def launch(self, request):
            return Launched((await super().launch(request)).provider_id, agent_registers=False)

    now = 1e9
    async with in_memory(Agentless(), lambda: now, collect_every=0.02) as (shard, core, cloud):
        agent_registered(core, joined := await on_demand(shard))
        lost = await on_demand(shard)
        now += 300
        await until(lambda: cloud.ids() == [joined])
        now += 1800
        await until(lambda: not core.store.deleted_instances())
        await shard.create_instance(lost, "db")


@in_loop
async def test_a_displaced_subscriber_stays_silent_even_after_the_winner_leaves():
    async with in_memory() as (shard, core, _), running(collect(core.watch_groups(TENANT), first := [])):
        await until(lambda: has_subscriber(core.group_events, TENANT))
        async with running(collect(core.watch_groups(TENANT), second := [])):
            await shard.upsert_group("db", EMPTY_GROUP)
            await until(lambda: second)
        assert not has_subscriber(core.group_events, TENANT)
        assert not first
