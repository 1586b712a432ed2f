"""The plugin's wires, to Kubernetes and to a shard. Each write and each event on them is a fault point."""

import asyncio
from contextlib import aclosing
from contextvars import Context
from enum import StrEnum

import msgspec

from cnpg_nstance.kube.errors import Unavailable
from tests.harness.memory_shard import MemoryStub, rpc_error
from tests.harness.virtual.apiserver import LATENCY, is_dry_run, route

RESTART_SECONDS = 2
TIMEOUT_SECONDS = 10
# Longer than it takes to prove a VM gone, and to boot one.
LAG_SECONDS = 20
SLOW_CLOUD_SECONDS = 2

SHARD_WRITES = ("CreateInstance", "DeleteInstance", "AcknowledgeDrained", "UpsertGroup", "DeleteGroup")


class Fault(StrEnum):
    CRASH_BEFORE = "crash-before"  # the write never leaves the process
    CRASH_AFTER = "crash-after"  # the write is done, and the process dies before the reply
    LOST_REPLY = "lost-reply"  # the write is done, and its caller times out
    STALE = "stale"  # from this event on, its watch stands still for a while
    DROP = "drop"  # this event never arrives, and its watch carries on as if it had
    CUT_CREATE = "cut-create"  # the process dies while the shard is talking to its cloud


AT_A_WRITE = (Fault.CRASH_BEFORE, Fault.CRASH_AFTER, Fault.LOST_REPLY)


class Wire:
    """`process.stage.fault_at(what, faults)` says which of those faults, if any, strikes here."""

    def __init__(self, process):
        self._process = process
        self._stage = process.stage

    async def _send(self, deliver, write, timeout_error, faults=AT_A_WRITE):
        process = self._process
        await asyncio.sleep(LATENCY)
        await process.halt_if_dead()
        fault = self._stage.fault_at(write, faults)
        if fault is Fault.CRASH_BEFORE:
            await process.die()
        reply = deliver(fault)
        if asyncio.isfuture(reply):
            await asyncio.wait([reply])
        if fault is Fault.CRASH_AFTER:
            await process.die()
        if fault is Fault.LOST_REPLY:
            await asyncio.sleep(TIMEOUT_SECONDS)
            raise timeout_error
        await asyncio.sleep(LATENCY)
        return reply.result() if asyncio.isfuture(reply) else reply


class KubeWire(Wire):
    server = "memory"

    async def request(self, method, path, query, body, content_type):
        if method == "GET" or is_dry_run(method, query, body):
            await asyncio.sleep(2 * LATENCY + self._stage.api_delay)
            await self._process.halt_if_dead()
            if resource_of(path) == "leases":
                self._stage.heartbeats.renew(*route(path)[1:3])
            return self._stage.server.answer(method, path, query, body, content_type, by_plugin=True)

        def deliver(fault):
            with self._stage.referee.plugin_writing():
                return self._stage.server.answer(method, path, query, body, content_type, by_plugin=True)

        write = " ".join(filter(None, (method, resource_of(path), *route(path)[2:])))
        return await self._send(deliver, write, Unavailable("no answer in time"))

    async def stream(self, path, query):
        seconds = int(query["timeoutSeconds"]) if self._stage.watches_end else None
        async with aclosing(self._stage.server.events(path, query, seconds)) as events:
            async for event in events:
                await self._process.halt_if_dead()
                fault = None
                if name := event["object"]["metadata"].get("name"):
                    what = f"event {event['type']} {resource_of(path)} {name}"
                    fault = self._stage.fault_at(what, (Fault.STALE, Fault.DROP))
                if fault is Fault.STALE:
                    await asyncio.sleep(LAG_SECONDS)
                if fault is not Fault.DROP:
                    yield msgspec.json.encode(event)


class ShardWire(MemoryStub, Wire):
    def __init__(self, process, core, tenant):
        MemoryStub.__init__(self, core, tenant)
        Wire.__init__(self, process)
        self._shard = core.settings.shard

    async def unary(self, rpc, request, timeout=None):
        serve = super().unary
        self._refuse_if_down()
        if rpc not in SHARD_WRITES:
            await asyncio.sleep(LATENCY)
            return await serve(rpc, request, timeout)

        def deliver(fault):
            if rpc in ("DeleteInstance", "AcknowledgeDrained"):
                self._stage.asked_to_end.add(request.instance_id)
            # The shard's own task, which outlives our process.
            loop = asyncio.get_running_loop()
            call = loop.create_task(serve(rpc, request, timeout), context=Context())
            call.add_done_callback(lambda call: call.cancelled() or call.exception())
            if fault is Fault.CUT_CREATE:
                self._stage.provider.slow[request.instance_id] = SLOW_CLOUD_SECONDS
                # gRPC cancels a call whose client has gone, and the shard stops waiting for its cloud.
                loop.call_later(SLOW_CLOUD_SECONDS / 2, self._process.crash)
                loop.call_later(SLOW_CLOUD_SECONDS / 2, call.cancel)
            return call

        faults = (*AT_A_WRITE, Fault.CUT_CREATE) if rpc == "CreateInstance" else AT_A_WRITE
        lost = rpc_error("UNAVAILABLE", "connection reset")
        return await self._send(deliver, f"{rpc} {self._shard}", lost, faults)

    async def stream(self, rpc, request):
        self._refuse_if_down()
        async with aclosing(super().stream(rpc, request)) as events:
            async for event in events:
                self._refuse_if_down()
                fault = None
                if rpc == "WatchInstances":
                    fault = self._stage.fault_at(f"event notice {self._shard}", (Fault.STALE, Fault.DROP))
                if fault is Fault.STALE:
                    await asyncio.sleep(LAG_SECONDS)
                if fault is not Fault.DROP:
                    yield event

    def _refuse_if_down(self):
        if self._shard in self._stage.shards_down:
            raise rpc_error("UNAVAILABLE", "connection refused")


def resource_of(path):
    return route(path)[0].plural
