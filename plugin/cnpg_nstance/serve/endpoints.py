"""The health and metrics endpoints. They have threads of their own, and depend on nothing outside."""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

from cnpg_nstance.errors import UserError

# A path's status and text.
Page = Callable[[], tuple[int, bytes]]


@contextmanager
def serving(address: tuple[str, int], pages: Mapping[str, Page]) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            page = pages.get(self.path.partition("?")[0])
            status, body = page() if page else (404, b"not found\n")
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Probes would fill the log."""

    host, port = address

    class Server(ThreadingHTTPServer):
        both_families = not host and socket.has_dualstack_ipv6()
        address_family = socket.AF_INET6 if both_families or ":" in host else socket.AF_INET

        def server_bind(self) -> None:
            """Without HTTPServer's look-up of our own name, which would wait for DNS."""
            TCPServer.server_bind(self)

        def handle_error(self, *_: object) -> None:
            """A prober that hangs up is no news."""

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another address."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, name="endpoints", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
