"""A sandbox whose real operator calls the plugin's Service. A proxy stands in for DNS and kube-proxy."""

import select
import shlex
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.processes import LOOPBACK
from tests.harness.sandbox import MANAGER, Sandbox
from tests.sandbox.tools.programs import path_in


@contextmanager
def service_sandbox(folder):
    """The real operator sees no socket here. The stand-in needs no Service, and is left as it is."""
    routes, operator = {}, folder / "operator.sh"
    with _proxy(routes) as proxy:
        if MANAGER:
            program = shlex.quote(str(path_in("CNPG_MANAGER")))
            settings = f"HTTPS_PROXY={proxy} PLUGIN_SOCKET_DIR=no-sockets"
            operator.write_text(f'#!/bin/sh\n{settings} exec {program} "$@"\n')
            operator.chmod(0o700)
        with Sandbox(folder, operator=MANAGER and operator) as sandbox:
            command = sandbox.plugin_command
            host, port = command[command.index("--server-address") + 1].split(":")
            routes[f"cnpg-nstance.{NAMESPACE}.svc:9090"] = (host, int(port))
            yield sandbox


@contextmanager
def _proxy(routes):
    """Yields its URL. `routes` maps a Service's NAME:PORT to a (host, port), and may be filled later."""

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            with suppress(OSError), socket.create_connection(routes[self.path]) as server:
                self.send_response(200)
                self.end_headers()
                peers = {server: self.connection, self.connection: server}
                while True:
                    for sender in select.select(list(peers), [], [])[0]:
                        if not (data := sender.recv(65536)):
                            return
                        peers[sender].sendall(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{proxy.server_port}"
        finally:
            proxy.shutdown()
