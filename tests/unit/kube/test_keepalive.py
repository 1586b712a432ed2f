"""A held connection, over real sockets. The real stack's tests cover a peer that just goes silent."""

import asyncio
import socket

import pytest

from cnpg_nstance.kube.keepalive import hold


def test_it_sends_nothing_and_lasts_until_its_peer_closes():
    async def play():
        peers = asyncio.Queue()
        async with await asyncio.start_server(lambda *peer: peers.put_nowait(peer), "127.0.0.1", 0) as server:
            connected = asyncio.Event()
            holding = asyncio.create_task(hold(server.sockets[0].getsockname(), connected.set))
            reader, writer = await peers.get()
            await connected.wait()
            assert not holding.done()
            writer.write_eof()
            await asyncio.wait_for(holding, 30)
            assert await reader.read() == b""
            writer.close()

    asyncio.run(play())


def test_a_refusal_is_no_connection():
    connections = []
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError):
            asyncio.run(hold(unused.getsockname(), lambda: connections.append(1)))
    assert connections == []
