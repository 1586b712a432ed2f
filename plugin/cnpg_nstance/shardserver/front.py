"""Ed25519 TLS in front of a plain gRPC server, which grpcio cannot do itself.

Each connection reaches the server from a Unix socket with a name of its own, in a private directory.
The kernel reports that name as the call's peer, so no byte from the client can claim an identity.
"""

import asyncio
import contextlib
import itertools
import socket
import ssl
from pathlib import Path

from cryptography import x509

from cnpg_nstance.nstance.tunnel import Connections, Peer, splice


class TlsFront:
    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        # While it is clear, no byte passes either way.
        self.flowing = asyncio.Event()
        self.flowing.set()
        self._numbers = itertools.count()
        self._certificates: dict[str, x509.Certificate] = {}
        self._connections = Connections(self._carry)
        self._reservation: socket.socket | None = None
        self._server: asyncio.Server | None = None
        self._backend = Path()

    @property
    def address(self) -> str:
        return f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"

    def certificate_of(self, peer: str) -> x509.Certificate | None:
        return self._certificates.get(peer.rpartition("/")[2])

    async def start(self, context: ssl.SSLContext, backend: Path) -> None:
        self._backend = backend
        if self._reservation is None:
            # Bound but never listening: while we are down, clients are refused and the port stays ours.
            self._reservation = self._bind()
            self._port = self._reservation.getsockname()[1]
        self._server = await asyncio.start_server(self._connections, sock=self._bind(), ssl=context)

    async def stop(self) -> None:
        if self._server:
            self._server.close()
        await self._connections.cut()

    def release_port(self) -> None:
        if self._reservation:
            self._reservation.close()
            self._reservation = None

    def _bind(self) -> socket.socket:
        bound = socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            bound.bind((self._host, self._port))
        except OSError:
            bound.close()
            raise
        return bound

    async def _carry(self, client: Peer) -> None:
        source = self._backend.with_name(f"{self._backend.name[0]}{next(self._numbers)}")
        tls = client[1].get_extra_info("ssl_object")
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if tls and (verified := tls.getpeercert(binary_form=True)):
                self._certificates[source.name] = x509.load_der_x509_certificate(verified)
                stack.callback(self._certificates.pop, source.name)
            link = stack.enter_context(socket.socket(socket.AF_UNIX))
            link.bind(str(source))
            stack.callback(source.unlink, missing_ok=True)
            link.setblocking(False)
            await asyncio.get_running_loop().sock_connect(link, str(self._backend))
            server = await asyncio.open_unix_connection(sock=link.dup())
            stack.callback(server[1].transport.abort)
            await splice(client, server, self.flowing.wait)
