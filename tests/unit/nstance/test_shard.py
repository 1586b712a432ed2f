import asyncio
import dataclasses
import stat
import tempfile
import uuid
from pathlib import Path

import grpc
import pytest

from cnpg_nstance.nstance.errors import ShardRefused, ShardUnavailable
from cnpg_nstance.nstance.ids import instance_id_of, is_instance_id, new_instance_id
from cnpg_nstance.nstance.link import Link
from cnpg_nstance.nstance.replies import error_of
from cnpg_nstance.nstance.shard import Deadlines, Shard
from cnpg_nstance.shardserver.pki import Authority
from tests.harness.memory_shard import MemoryStub
from tests.harness.shard_levers import (
    freeze,
    thaw,
)
from tests.harness.shards import (
    EMPTY_GROUP,
    TENANT,
    answered,
    client_of,
    identity_from,
    in_loop,
    in_memory,
    new_id,
    on_ports,
    until,
)


def test_ids_are_nstances():
    value = uuid.UUID("01970a1c-e31e-7422-9cd5-e9651d11cc97")
    assert instance_id_of("knc", value) == "knc06bgm7733st2576nx5jht4ecjw"
    earlier, later = new_instance_id("pgm", 1e9), new_instance_id("pgm", 1e9 + 1)
    assert earlier < later
    assert is_instance_id(earlier)
    assert not is_instance_id(earlier + "\n")
    with pytest.raises(ValueError, match="three"):
        new_instance_id("pg", 1e9)


@pytest.mark.parametrize(
    ("code", "text", "kind"),
    [
        ("INTERNAL", "Received RST_STREAM with error code 2", ShardUnavailable),
        ("UNAVAILABLE", "shard leadership changed", ShardUnavailable),
        ("NOT_FOUND", "a proxy has no such route", ShardRefused),
        ("INTERNAL", "failed to get instance status: instance not found in local DB: locked", ShardRefused),
    ],
)
def test_doubtful_answers_prove_nothing(code, text, kind):
    assert type(error_of("zone-a", grpc.StatusCode[code], text)) is kind


@in_loop
async def test_without_the_lease_no_write_leaves():
    async with in_memory() as (_, core, _):
        shard = Shard("zone-a", MemoryStub(core, TENANT), may_write=lambda: False)
        for write in (
            lambda: shard.create_instance(new_id(), "db"),
            lambda: shard.delete_instance(new_id()),
            lambda: shard.acknowledge_drained(new_id()),
            lambda: shard.upsert_group("db", EMPTY_GROUP),
            lambda: shard.delete_group("db"),
            shard.refresh_config,
        ):
            with pytest.raises(ShardUnavailable, match="Lease") as failure:
                await write()
            assert not failure.value.sent
        await shard.list_groups()
        assert [call.rpc for call in core.calls] == ["ListGroups"]


@in_loop
async def test_a_create_outlives_its_caller_and_a_change_of_certificate(monkeypatch):
    authority = Authority.create("sandbox")
    async with on_ports(authority) as (server, cloud):
        with tempfile.TemporaryDirectory() as folder:
            monkeypatch.setattr(tempfile, "tempdir", folder)
            link = Link(server.operator_addr, identity_from(authority).context())
            shard = Shard("zone-a", link)
            await shard.upsert_group("db", EMPTY_GROUP)
            assert [stat.S_IMODE(each.stat().st_mode) for each in Path(folder).iterdir()] == [0o700]
            cloud.accepting.clear()
            caller = asyncio.create_task(shard.create_instance(made := new_id(), "db"))
            await until(lambda: cloud.launches)
            caller.cancel()
            link.use(identity_from(authority).context())
            await shard.list_groups()
            await link.close()
            cloud.accepting.set()
            await shard.drain_calls()
            assert server.core.store.instance(made).provider_id
            await link.settle()
            assert not list(Path(folder).iterdir())


@in_loop
async def test_a_dead_shard_fails_fast_says_why_and_is_found_again():
    authority, failures = Authority.create("sandbox"), []
    async with (
        on_ports(authority) as (server, cloud),
        client_of(server, identity_from(authority), on_error=lambda *each: failures.append(each)) as shard,
    ):
        await server.stop()
        for _ in range(50):
            with pytest.raises(ShardUnavailable, match=r"zone-a.*connection refused") as failure:
                await shard.list_groups()
            assert not failure.value.sent
        assert not shard.reachable
        assert 1 <= len(failures) < 50
        assert failures[0][:2] == ("zone-a", "ListGroups")
        await server.start()
        await answered(lambda: shard.upsert_group("db", EMPTY_GROUP))
        assert shard.reachable

        cloud.accepting.clear()
        create = asyncio.create_task(shard.create_instance(new_id(), "db"))
        await until(lambda: cloud.launches)
        await server.stop()
        with pytest.raises(ShardUnavailable) as failure:
            await create
        assert failure.value.sent


@in_loop
async def test_a_frozen_shard_meets_the_deadline():
    authority = Authority.create("sandbox")
    async with (
        on_ports(authority) as (server, _),
        client_of(server, identity_from(authority), deadlines=Deadlines(call=0.5)) as shard,
    ):
        await answered(shard.list_groups)
        freeze(server)
        with pytest.raises(ShardUnavailable, match="deadline") as failure:
            await shard.list_groups()
        assert failure.value.sent
        thaw(server)
        await answered(shard.list_groups)


@in_loop
async def test_a_wrong_ca_is_named():
    authority = Authority.create("sandbox")
    distrustful = dataclasses.replace(identity_from(authority), ca=Authority.create("other").ca_pem)
    async with on_ports(authority) as (server, _), client_of(server, distrustful) as shard:
        with pytest.raises(ShardUnavailable, match="TLS: its certificate is not trusted"):
            await shard.list_groups()
