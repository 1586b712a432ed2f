"""The Cluster API controllers over shards in this process, whose replies a test can lose."""

import asyncio
import contextlib

from cnpg_nstance.clusterapi.manager import Manager
from cnpg_nstance.config.model import Config, Environment, ShardConfig
from cnpg_nstance.kube.resources import NODES
from cnpg_nstance.kube.transport import connect
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.streams import Streams
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.shardserver.core import ShardCore
from cnpg_nstance.shardserver.settings import ShardSettings
from tests.harness.memory_shard import MemoryStub, rpc_error
from tests.harness.shards import TENANT, Cloud
from tests.sandbox.clusterapi.user import HOME, A, User


class Stub(MemoryStub):
    def __init__(self, core):
        super().__init__(core, TENANT)
        self.lose_replies = set()
        self.hang = False

    async def unary(self, rpc, request, timeout=None):
        if self.hang:
            raise rpc_error("DEADLINE_EXCEEDED", "Deadline Exceeded")
        reply = await super().unary(rpc, request, timeout)
        if rpc in self.lose_replies:
            self.lose_replies.discard(rpc)
            raise rpc_error("UNAVAILABLE", "connection reset")
        return reply


class Rig(User):
    """Shards and controllers run on a loop in another thread, so that a test can block."""

    def __init__(self, plane, loop):
        super().__init__(plane.kube, HOME, "web")
        self.plane, self.loop = plane, loop
        self.clouds, self.cores, self.stubs, self.tasks = {}, {}, {}, []
        self.manager = None

    def do(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def spawn(self, coroutine):
        async def start():
            return asyncio.create_task(coroutine)

        self.tasks.append(self.do(start()))
        return self.tasks[-1]

    def cancel(self, task):
        async def stop():
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        self.do(stop())

    def add_shard(self, name=A, size=0, **settings):
        async def build():
            self.clouds[name] = Cloud()
            self.cores[name] = ShardCore(ShardSettings(shard=name, **settings), self.clouds[name])
            self.stubs[name] = Stub(self.cores[name])

        self.do(build())
        self.spawn(self.cores[name].run())
        if size is not None:
            self.upsert(self.group, size, name)
        return self.clouds[name]

    def shard(self, name=A):
        return Shard(name, MemoryStub(self.cores[name], TENANT))

    def upsert(self, group, size, shard=A):
        self.do(self.shard(shard).upsert_group(group, GroupSettings("postgres", size)))

    def groups(self, shard=A):
        return {group.key: group for group in self.do(self.shard(shard).list_groups())}

    def calls(self, rpc, shard=A):
        return [call.subject for call in list(self.cores[shard].calls) if call.rpc == rpc]

    def start(self, **settings):
        async def run():
            unused = dict.fromkeys(("registration_addr", "operator_addr"), "127.0.0.1:1")
            shards = {name: ShardConfig(**unused, zone=name) for name in self.cores}
            config = Config("sandbox", TENANT, shards, environment=Environment(HOME), **settings)
            clients = {name: Shard(name, stub) for name, stub in self.stubs.items()}
            streams = Streams(clients, TENANT)
            async with connect(self.plane.plugin_kubeconfig) as api, asyncio.TaskGroup() as group:
                group.create_task(Manager(api, config, clients, streams).run())
                group.create_task(streams.run())

        self.manager = self.spawn(run())

    def node(self, name, provider_id):
        self.kube.create(NODES, {"metadata": {"name": name}, "spec": {"providerID": provider_id}})
