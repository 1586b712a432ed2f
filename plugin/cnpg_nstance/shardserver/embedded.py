"""A whole shard, on real ports, inside the caller's event loop. `core` takes the news of its VMs."""

import asyncio
import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import grpc

from cnpg_nstance.errors import UserError
from cnpg_nstance.shardserver.core import ShardCore
from cnpg_nstance.shardserver.front import TlsFront
from cnpg_nstance.shardserver.grpc_layer import operator_handler, registration_handler
from cnpg_nstance.shardserver.pki import Authority
from cnpg_nstance.shardserver.provider import Provider
from cnpg_nstance.shardserver.registration import Registrar
from cnpg_nstance.shardserver.service import OperatorService
from cnpg_nstance.shardserver.settings import ShardSettings
from cnpg_nstance.shardserver.store import Store


class EmbeddedShard:
    def __init__(
        self,
        settings: ShardSettings,
        provider: Provider,
        authority: Authority,
        *,
        database: Path | None = None,
        host: str = "127.0.0.1",
        registration_port: int = 0,
        operator_port: int = 0,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Without `database`, state lasts as long as this object."""
        self.core = ShardCore(settings, provider, Store(database), clock)
        self._authority = authority
        self._host = host
        self._registration = TlsFront(host, registration_port)
        self._operator = TlsFront(host, operator_port)
        self._running: contextlib.AsyncExitStack | None = None

    @property
    def registration_addr(self) -> str:
        return self._registration.address

    @property
    def operator_addr(self) -> str:
        return self._operator.address

    @property
    def running(self) -> bool:
        return self._running is not None

    async def start(self) -> None:
        if self._running:
            return
        registrar = Registrar(self.core, self._authority)
        service = OperatorService(self.core, registrar.renew)
        ports = (
            (self._registration, False, registration_handler(registrar)),
            (self._operator, True, operator_handler(service, registrar, self._operator)),
        )
        async with contextlib.AsyncExitStack() as stack:
            # Mode 0700: the gRPC servers behind the fronts have no TLS of their own.
            directory = Path(tempfile.mkdtemp(prefix="shard-"))
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            stack.push_async_callback(_cancel, asyncio.create_task(self.core.run()))
            for front, mutual, handler in ports:
                backend = directory / ("operator" if mutual else "registration")
                server = grpc.aio.server(handlers=[handler])
                server.add_insecure_port(f"unix:{backend}")
                await server.start()
                stack.push_async_callback(server.stop, None)
                try:
                    await front.start(self._authority.server_context(self._host, mutual=mutual), backend)
                except OSError as error:
                    raise UserError(f"Cannot listen on {front.address}: {error.strerror}.") from None
                stack.push_async_callback(front.stop)
            self._running = stack.pop_all()

    async def stop(self) -> None:
        """Cut every connection and call at once, as a crash would."""
        running, self._running = self._running, None
        if running:
            await running.aclose()

    async def close(self) -> None:
        await self.stop()
        self._registration.release_port()
        self._operator.release_port()
        self.core.store.close()


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
