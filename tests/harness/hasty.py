"""A plugin with a known fault, to show that the chaos tests catch one."""

from tests.harness.virtual.faults import ShardWire
from tests.harness.virtual.process import Process


class AcknowledgesAtOnce(ShardWire):
    async def stream(self, rpc, request):
        async for event in super().stream(rpc, request):
            if rpc == "WatchInstances":
                await self.unary("AcknowledgeDrained", event)
            yield event


class Hasty(Process):
    shard_wire = AcknowledgesAtOnce
