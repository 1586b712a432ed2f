"""Embedded shards for tests, on a cloud whose faults a test can set."""

import asyncio
import contextlib
import functools
import time

from cryptography.hazmat.primitives import serialization

from cnpg_nstance.nstance.errors import ShardUnavailable
from cnpg_nstance.nstance.ids import new_instance_id
from cnpg_nstance.nstance.keys import Identity, new_key, public_key_of
from cnpg_nstance.nstance.link import Link
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.shardserver.core import ShardCore
from cnpg_nstance.shardserver.embedded import EmbeddedShard
from cnpg_nstance.shardserver.provider import ProviderError
from cnpg_nstance.shardserver.settings import ShardSettings
from cnpg_nstance.shardserver.simulated import SimulatedProvider
from tests.harness.memory_shard import MemoryStub

TENANT = "default"
EMPTY_GROUP = GroupSettings("postgres", 0)


def in_loop(test):
    """Runs an async test on a loop of its own."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def until(condition, timeout=60):
    async with asyncio.timeout(timeout):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


@contextlib.asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        await asyncio.sleep(0)
        yield task
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def new_id():
    return new_instance_id("tst", time.time())


class Cloud(SimulatedProvider):
    def __init__(self):
        super().__init__()
        # By method name, the text with which it fails.
        self.errors = {}
        self.states = {}
        self.launches = 0
        self.accepting = asyncio.Event()
        self.accepting.set()

    def ids(self):
        return [vm.instance_id for vm in self.vms.values()]

    def _check(self, method):
        if method in self.errors:
            raise ProviderError(self.errors[method])

    async def launch(self, request):
        self.launches += 1
        await self.accepting.wait()
        self._check("launch")
        return await super().launch(request)

    async def status(self, provider_id):
        self._check("status")
        return self.states.get(provider_id) or await super().status(provider_id)

    async def terminate(self, provider_id):
        self._check("terminate")
        await super().terminate(provider_id)


@contextlib.asynccontextmanager
async def in_memory(cloud=None, clock=time.time, **settings):
    """Yields (client, core, cloud), with no socket between them."""
    cloud = cloud or Cloud()
    core = ShardCore(ShardSettings(**settings), cloud, clock=clock)
    async with running(core.run()):
        yield Shard("zone-a", MemoryStub(core, TENANT)), core, cloud
    core.store.close()


@contextlib.asynccontextmanager
async def on_ports(authority, **settings):
    """Yields (embedded shard, cloud)."""
    cloud = Cloud()
    server = EmbeddedShard(ShardSettings(**settings), cloud, authority, clock=authority.clock)
    await server.start()
    try:
        yield server, cloud
    finally:
        await server.close()


def identity_from(authority, tenant=TENANT, lifetime=3600, role="operator"):
    key = new_key()
    public_key = serialization.load_pem_public_key(public_key_of(key))
    certificate = authority.issue_client(public_key, tenant, lifetime, role)
    return Identity.parse(authority.ca_pem, certificate.public_bytes(serialization.Encoding.PEM), key)


@contextlib.asynccontextmanager
async def client_of(server, identity, **options):
    link = Link(server.operator_addr, identity.context())
    try:
        yield Shard(server.core.settings.shard, link, **options)
    finally:
        await link.close()


async def answered(call, timeout=60):
    """Repeats a call until the shard is available."""
    async with asyncio.timeout(timeout):
        while True:
            with contextlib.suppress(ShardUnavailable):
                return await call()
            await asyncio.sleep(0.02)
