"""A TCP connection that carries nothing, held only to learn when its peer is gone.

The kernel sends the keepalives and counts their answers, so a held connection costs the process no work.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable

Address = tuple[str, int]
# Calls back once it is connected, and returns when the connection ends. Raises OSError if there was none.
Hold = Callable[[Address, Callable[[], None]], Awaitable[None]]

CONNECT_SECONDS = 2
# A silent peer is missed within two seconds. A single lost packet only costs a new connection.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: 1}


async def hold(address: Address, connected: Callable[[], None]) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    class Silence(asyncio.Protocol):
        def connection_lost(self, exc: Exception | None) -> None:
            ended.set()

    async with asyncio.timeout(CONNECT_SECONDS):
        transport, _ = await loop.create_connection(Silence, *address)
    try:
        connection = transport.get_extra_info("socket")
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connected()
        await ended.wait()
    finally:
        transport.abort()
