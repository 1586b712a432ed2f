import pytest

from cnpg_nstance.nstance.shard import Deadlines
from cnpg_nstance.nstance.streams import Streams
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.shardserver.instances import InstanceRequest
from cnpg_nstance.shardserver.pki import Authority
from tests.harness.shard_levers import (
    freeze,
    has_subscriber,
    thaw,
)
from tests.harness.shards import (
    EMPTY_GROUP,
    TENANT,
    client_of,
    identity_from,
    in_loop,
    in_memory,
    on_ports,
    running,
    until,
)


@pytest.mark.parametrize("generation", ["old", "new"])
@in_loop
async def test_both_numberings_are_read_and_other_tenants_left_out(generation):
    authority = Authority.create("sandbox")
    async with (
        on_ports(authority, generation=generation) as (server, _),
        client_of(server, identity_from(authority)) as shard,
    ):
        streams, changes = Streams({"zone-a": shard}, TENANT), []
        streams.on_group(lambda change: 1 / 0)
        streams.on_group(changes.append)
        async with running(streams.run()):
            await until(lambda: has_subscriber(server.core.group_events, TENANT))
            server.core.upsert_group("other", "theirs", EMPTY_GROUP)
            await shard.upsert_group("db", EMPTY_GROUP)
            await shard.delete_group("db")
            await until(lambda: len(changes) >= 2)
        assert [(change.group.key, change.deleted) for change in changes] == [("db", False), ("db", True)]
        assert {call.rpc for call in server.core.calls if "Watch" in call.rpc} == {"WatchGroups"}
        await until(lambda: not has_subscriber(server.core.group_events, TENANT))


@in_loop
async def test_a_displaced_subscription_comes_back_for_what_it_missed():
    async with in_memory() as (shard, core, cloud):
        streams, notices, faults = Streams({"zone-a": shard}, TENANT, resubscribe_every=0.2), [], []
        streams.on_notice(notices.append)
        streams.on_fault(faults.append)
        await shard.upsert_group("db", EMPTY_GROUP)
        made, _ = await core.create_instance(TENANT, InstanceRequest("db"))
        async with running(streams.run()):
            await until(lambda: has_subscriber(core.drain_events, TENANT))
            async with running(anext(core.watch_instances(TENANT))):
                await core.spot_notice(made, 120)
            notice = (await until(lambda: notices))[0]
            assert (notice.shard, notice.instance_id, notice.group) == ("zone-a", made, "db")
            assert notice.delete_at == pytest.approx(core.store.instance(made).delete_at, abs=0.01)
            cloud.errors["launch"] = "sold out"
            await shard.upsert_group("web", GroupSettings("postgres", 1))
            assert "sold out" in (await until(lambda: faults))[0].error


@pytest.mark.parametrize("fault", ["outage", "silence"])
@in_loop
async def test_a_lost_stream_is_reported_and_regained(fault):
    authority = Authority.create("sandbox")
    async with (
        on_ports(authority) as (server, _),
        client_of(server, identity_from(authority), deadlines=Deadlines(call=1)) as shard,
    ):
        period = 0.2 if fault == "silence" else 600
        streams, notices, states = Streams({"zone-a": shard}, TENANT, resubscribe_every=period), [], []
        streams.on_notice(notices.append)
        streams.on_state(lambda *state: states.append(state))
        server.core.upsert_group(TENANT, "db", EMPTY_GROUP)
        made, _ = await server.core.create_instance(TENANT, InstanceRequest("db"))
        async with running(streams.run()):
            await until(lambda: has_subscriber(server.core.drain_events, TENANT))
            if fault == "outage":
                await server.stop()
            else:
                freeze(server)
            await until(lambda: states[-1] == ("zone-a", "WatchInstances", False))
            await server.core.spot_notice(made, 300)
            thaw(server)
            await server.start()
            await until(lambda: notices and states[-1][2])
