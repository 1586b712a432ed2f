"""The shard on real ports: TLS, identity and registration."""

import asyncio
import dataclasses
import sqlite3
import time

import pytest

from cnpg_nstance.errors import UserError
from cnpg_nstance.nstance.errors import InstanceNotFound, ShardRefused, ShardUnavailable
from cnpg_nstance.nstance.keys import Identity, new_key, public_key_of, trust_only
from cnpg_nstance.nstance.shard import register
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.shardserver.instances import InstanceRequest
from cnpg_nstance.shardserver.pki import DAY, YEAR, Authority
from cnpg_nstance.shardserver.store import Store
from tests.harness.shard_levers import (
    fail_over,
)
from tests.harness.shards import EMPTY_GROUP, TENANT, client_of, identity_from, in_loop, on_ports, until


async def enrol(server, authority, nonce, key):
    trust = trust_only(authority.ca_pem)
    certificate = await register("zone-a", server.registration_addr, trust, nonce, public_key_of(key))
    return Identity.parse(authority.ca_pem, certificate, key)


@pytest.mark.parametrize("generation", ["old", "new"])
@in_loop
async def test_a_nonce_buys_one_certificate_which_the_leader_renews(generation):
    authority, key = Authority.create("sandbox"), new_key()
    nonce = authority.mint_nonce("blue")
    async with on_ports(authority, generation=generation) as (server, _):
        identity = await enrol(server, authority, nonce, key)
        assert identity.tenant == "blue"
        assert identity.expiry - identity.issued == pytest.approx(DAY, abs=2)
        with pytest.raises(ShardRefused, match="nonce already used"):
            await enrol(server, authority, nonce, key if generation == "old" else new_key())
        if generation == "new":
            await enrol(server, authority, nonce, key)
        async with client_of(server, identity) as shard:
            renewed = Identity.parse(identity.ca, await shard.renew_certificate(public_key_of(key)), key)
            assert renewed.expiry - renewed.issued == pytest.approx(YEAR, abs=2)
            with pytest.raises(ShardRefused, match="failed to generate certificate"):
                await shard.renew_certificate(b"not a key")
            server.core.cluster_leader = False
            with pytest.raises(ShardRefused, match="not the cluster leader"):
                await shard.renew_certificate(public_key_of(key))


@in_loop
async def test_bad_nonces_are_refused():
    authority = Authority.create("sandbox")
    async with on_ports(authority) as (server, _):
        for nonce, text in (
            ("junk", "invalid registration nonce"),
            (Authority.create("sandbox").mint_nonce(TENANT), "invalid registration nonce"),
            (authority.mint_nonce(TENANT, lifetime=-1), "expired"),
            (authority.mint_nonce(TENANT, kind="agent"), "invalid registration nonce"),
            (authority.mint_nonce(TENANT, cluster_id="other"), "cluster_id mismatch"),
            (authority.mint_nonce(TENANT, sub="other"), "cluster_id mismatch"),
        ):
            with pytest.raises(ShardRefused, match=text):
                await enrol(server, authority, nonce, new_key())


@in_loop
async def test_each_connection_acts_as_its_own_certificate_on_every_call():
    ahead = 0
    authority = Authority.create("sandbox", lambda: time.time() + ahead)
    foreign = dataclasses.replace(identity_from(Authority.create("sandbox")), ca=authority.ca_pem)
    async with (
        on_ports(authority) as (server, _),
        client_of(server, identity_from(authority, "blue")) as blue,
        client_of(server, identity_from(authority, "green")) as green,
        client_of(server, identity_from(authority, role="agent")) as agent,
        client_of(server, foreign) as outsider,
    ):
        await asyncio.gather(blue.upsert_group("b", EMPTY_GROUP), green.upsert_group("g", EMPTY_GROUP))
        assert [group.key for group in await blue.list_groups()] == ["b"]
        assert [group.key for group in await green.list_groups()] == ["g"]
        with pytest.raises(ShardRefused, match="insufficient permissions"):
            await agent.list_groups()
        with pytest.raises(ShardUnavailable, match="may not accept our certificate"):
            await outsider.list_groups()
        ahead = 7200
        with pytest.raises(ShardRefused, match="expired"):
            await blue.list_groups()


@in_loop
async def test_an_outage_keeps_drains_and_a_failover_loses_them():
    authority = Authority.create("sandbox")
    async with on_ports(authority, generation="old") as (server, cloud):
        core, address = server.core, server.operator_addr
        core.upsert_group(TENANT, "web", GroupSettings("postgres", 1))
        (row,) = await until(lambda: [row for row in core.store.instances() if row.provider_id])
        cloud.errors["launch"] = "sold out"
        await core.spot_notice(row.id, 300)
        await server.stop()
        await server.start()
        assert core.store.instance(row.id).delete_at
        await fail_over(server, rebuild_seconds=300)
        assert core.store.instance(row.id).delete_at is None
        assert server.operator_addr == address
        async with client_of(server, identity_from(authority)) as shard:
            with pytest.raises(InstanceNotFound):
                await shard.instance_status(row.id)


@in_loop
async def test_a_drain_deadline_outlives_a_restart():
    ahead = 0
    authority = Authority.create("sandbox", lambda: time.time() + ahead)
    async with on_ports(authority) as (server, cloud):
        server.core.upsert_group(TENANT, "db", EMPTY_GROUP)
        made, _ = await server.core.create_instance(TENANT, InstanceRequest("db"))
        await server.core.spot_notice(made, 300)
        await server.stop()
        assert made in cloud.ids()
        ahead = 300
        await server.start()
        await until(lambda: made not in cloud.ids())


def test_a_database_is_opened_by_one_shard_and_never_by_an_earlier_release(tmp_path):
    Store(path := tmp_path / "shard.db").close()
    first = Store(path)
    with pytest.raises(UserError, match="another shard"):
        Store(path)
    first.close()
    (later := sqlite3.connect(path)).execute("PRAGMA user_version = 99")
    later.close()
    with pytest.raises(UserError, match="later release"):
        Store(path)
