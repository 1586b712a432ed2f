"""The connection to one shard, replaceable without cutting a call that is using it."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from typing import Any

import grpc

from cnpg_nstance.nstance.tunnel import CONNECT_TIMEOUT, Tunnel
from cnpg_nstance.wire.nstance_pb2_grpc import OperatorServiceStub

_State = grpc.ChannelConnectivity
_NO_ANSWER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNKNOWN)


class NoIdentity(Exception):
    """Nothing was sent, and the shard is not to blame."""


class NotConnected(Exception):
    """Nothing was sent."""


class Broken(Exception):
    """The connection ended under a call."""


class _Connection:
    """Dials once. A failed one is thrown away, so gRPC's own slow backoff never applies."""

    def __init__(self, address: str, context: ssl.SSLContext, stub_type: Any) -> None:
        self._address = address
        self._stub_type = stub_type
        self._channel: grpc.aio.Channel | None = None
        self.tunnel = Tunnel(address, context)
        self.stub: Any = None
        self.borrowers = 0
        self.dialled = asyncio.create_task(self._dial())

    @property
    def usable(self) -> bool:
        if not self.dialled.done():
            return True
        return self._channel is not None and self._channel.get_state() == _State.READY

    async def _dial(self) -> str:
        """Return why it failed, or nothing."""
        options = {
            "grpc.default_authority": self._address,
            "grpc.enable_http_proxy": 0,
            "grpc.enable_retries": 0,
            # Shards hang up on clients that ping.
            "grpc.http2.bdp_probe": 0,
            "grpc.max_receive_message_length": 64 << 20,
        }
        try:
            target = await self.tunnel.open()
        except OSError as error:
            return f"cannot make a socket in the temporary directory (set TMPDIR): {error}"
        channel = self._channel = grpc.aio.insecure_channel(target, list(options.items()))
        self.stub = self._stub_type(channel)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_TIMEOUT + 1):
                state = channel.get_state(try_to_connect=True)
                while state in (_State.IDLE, _State.CONNECTING) and not self.tunnel.failure:
                    await channel.wait_for_state_change(state)
                    state = channel.get_state()
                if state == _State.READY:
                    return ""
        failure = self.tunnel.failure or f"cannot connect to {self._address}: no answer"
        if not failure.startswith("cannot connect"):
            # In TLS 1.3 a client learns of this only after its own side of the handshake has succeeded.
            failure += " (right after the TLS handshake: it may not accept our certificate)"
        return failure

    async def close(self) -> None:
        self.dialled.cancel()
        await asyncio.wait([self.dialled])
        if self._channel:
            await self._channel.close(None)
        await self.tunnel.close()


class Link:
    def __init__(
        self, address: str, context: ssl.SSLContext | None = None, stub_type: Any = OperatorServiceStub
    ) -> None:
        self._address = address
        self._stub_type = stub_type
        self._context = context
        self._reason = "the shard certificate has not been loaded yet"
        self._decided = asyncio.Event()
        self._current: _Connection | None = None
        self._closing: set[asyncio.Task[None]] = set()
        if context:
            self._decided.set()

    def use(self, context: ssl.SSLContext) -> None:
        """Later calls connect afresh, with this identity."""
        self._context = context
        self._decided.set()
        self._retire()

    def block(self, reason: str) -> None:
        """Later calls fail, with this reason."""
        self._context, self._reason = None, reason
        self._decided.set()
        self._retire()

    def expect_identity(self) -> None:
        """Later calls wait a moment for `use` or `block`."""
        self._decided.clear()

    async def close(self) -> None:
        """Calls in flight go on, and the last one closes their connection."""
        self.block("the connection is closed")
        await self.settle()

    async def settle(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[Any]:
        """Yield a connected stub."""
        if not self._decided.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    await self._decided.wait()
        if self._context is None:
            raise NoIdentity(self._reason)
        if self._current is None or not self._current.usable:
            self._retire()
            self._current = _Connection(self._address, self._context, self._stub_type)
        connection = self._current
        connection.borrowers += 1
        try:
            if failure := await asyncio.shield(connection.dialled):
                self._abandon(connection)
                raise NotConnected(failure)
            yield connection.stub
        except grpc.aio.AioRpcError as error:
            if error.code() in _NO_ANSWER:
                # After a failover the old connection can stay open and lead nowhere.
                self._abandon(connection)
                if connection.tunnel.failure:
                    raise Broken(connection.tunnel.failure) from None
            raise
        finally:
            connection.borrowers -= 1
            self._close_if_unused(connection)

    def _abandon(self, connection: _Connection) -> None:
        if connection is self._current:
            self._current = None

    def _retire(self) -> None:
        connection, self._current = self._current, None
        if connection:
            self._close_if_unused(connection)

    def _close_if_unused(self, connection: _Connection) -> None:
        if connection is not self._current and not connection.borrowers:
            task = asyncio.create_task(connection.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
