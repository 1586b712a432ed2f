"""A client stub that calls a shard's core directly: `Shard(name, MemoryStub(core, tenant))`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc

from cnpg_nstance.shardserver.core import ShardCore
from cnpg_nstance.shardserver.refusal import Refusal
from cnpg_nstance.shardserver.service import METHODS, OperatorService


def rpc_error(code: str, details: str) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(grpc.StatusCode[code], grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class MemoryStub:
    """Override `unary` or `stream` to lose a request, a reply or an event."""

    def __init__(self, core: ShardCore, tenant: str) -> None:
        self._service = OperatorService(core)
        self._tenant = tenant

    def __getattr__(self, rpc: str) -> Any:
        if rpc not in METHODS:
            raise AttributeError(rpc)
        return partial(self.stream if METHODS[rpc].server_streaming else self.unary, rpc)

    async def unary(self, rpc: str, request: Any, timeout: float | None = None) -> Any:
        try:
            async with asyncio.timeout(timeout):
                return await self._service.serve(rpc, self._tenant, request)
        except Refusal as refusal:
            raise rpc_error(refusal.code, str(refusal)) from None
        except TimeoutError:
            raise rpc_error("DEADLINE_EXCEEDED", "Deadline Exceeded") from None

    async def stream(self, rpc: str, request: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(self._service.serve(rpc, self._tenant, request)) as events:
            async for event in events:
                yield event
