"""TLS for gRPC, done by Python: grpcio cannot use the Ed25519 keys that shards require.

gRPC speaks plain HTTP/2 to a Unix socket, and the tunnel carries the bytes over TLS 1.3. Whoever can
open that socket speaks as us, so it lives in a directory of mode 0700.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import ssl
import tempfile
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from cnpg_nstance.text.addresses import split_address

Peer = tuple[asyncio.StreamReader, asyncio.StreamWriter]

CONNECT_TIMEOUT = 5.0


def require_tls13(context: ssl.SSLContext) -> ssl.SSLContext:
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols(["h2"])
    return context


def load_key_pair(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    """`ssl` reads keys only from files. Where it can, this gives it one that is on no disk."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("key-pair"), "wb", buffering=0) as file:
            file.write(certificate + b"\n" + key)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as named:
            named.write(certificate + b"\n" + key)
            context.load_cert_chain(named.name)


def client_context(ca: str, certificate: bytes = b"", key: bytes = b"") -> ssl.SSLContext:
    context = require_tls13(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    context.load_verify_locations(cadata=ca)
    if certificate:
        load_key_pair(context, certificate, key)
    return context


async def splice(near: Peer, far: Peer, gate: Callable[[], Awaitable[object]] | None = None) -> None:
    """Copy both ways until either side ends, and raise what ended it. Each step awaits `gate`."""

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            data = await reader.read(1 << 16)
            if gate:
                await gate()
            if not data:
                return
            writer.write(data)
            await writer.drain()

    pumps = [asyncio.create_task(pump(far[0], near[1])), asyncio.create_task(pump(near[0], far[1]))]
    try:
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in pumps:
            task.cancel()
        outcomes = await asyncio.gather(*pumps, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


class Connections:
    """A server's callback that keeps hold of its connections, so that they can all be cut."""

    def __init__(self, serve: Callable[[Peer], Coroutine[Any, Any, None]]) -> None:
        self._serve = serve
        self._tasks: set[asyncio.Task[None]] = set()

    def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve((reader, writer)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.transport.abort())

    async def cut(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class Tunnel:
    def __init__(self, address: str, context: ssl.SSLContext) -> None:
        self._address = address
        self._context = context
        self._connections = Connections(self._carry)
        self._directory: Path | None = None
        self._server: asyncio.Server | None = None
        # gRPC sees only a closed socket. This is why it closed.
        self.failure = ""

    async def open(self) -> str:
        """Return the target for gRPC to dial."""
        self._directory = Path(tempfile.mkdtemp(prefix="nstance-"))
        path = self._directory / "tunnel"
        self._server = await asyncio.start_unix_server(self._connections, path)
        return f"unix:{path}"

    async def close(self) -> None:
        if self._server:
            self._server.close()
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)
        await self._connections.cut()

    async def _carry(self, near: Peer) -> None:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                far = await asyncio.open_connection(*split_address(self._address), ssl=self._context)
        except (OSError, ValueError) as error:
            self.failure = f"cannot connect to {self._address}: {_describe(error)}"
            return
        try:
            _notice_dead_peers(far[1])
            await splice(near, far)
            self.failure = f"{self._address} closed the connection"
        except OSError as error:
            self.failure = f"the connection to {self._address} broke: {_describe(error)}"
        finally:
            far[1].transport.abort()


def _notice_dead_peers(writer: asyncio.StreamWriter) -> None:
    """Shards hang up on frequent gRPC pings, but never see TCP's own."""
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 6)):
        with contextlib.suppress(AttributeError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def _describe(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS: its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return f"TLS: {(error.reason or str(error)).lower().replace('_', ' ')}"
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, OSError) and error.errno:
        return (os.strerror(error.errno) if error.errno > 0 else str(error.strerror)).lower()
    return str(error) or "closed during the TLS handshake"
