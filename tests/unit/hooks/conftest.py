import tempfile
from pathlib import Path

import pytest

from cnpg_nstance.certificates import generate_certificates
from cnpg_nstance.hooks.server import HookServer, TlsListener
from tests.harness.hooks import CONFIG, Controller, Operator


@pytest.fixture
def plugin_path():
    with tempfile.TemporaryDirectory(prefix="hooks-") as short:
        yield Path(short)


@pytest.fixture
def controller():
    return Controller()


@pytest.fixture
def files(tmp_path):
    return generate_certificates(tmp_path / "served")


@pytest.fixture
def serve(controller):
    servers = []

    def start(files=None, address="127.0.0.1:0", **options):
        tls = files and TlsListener(address, files.server_cert, files.server_key, files.client_cert)
        servers.append(HookServer(CONFIG, controller, tls=tls, **options))
        servers[-1].start()
        return servers[-1]

    yield start
    for server in servers:
        server.stop(0)


@pytest.fixture
def operator(serve, plugin_path):
    serve(plugin_path=plugin_path)
    with Operator.over_socket(plugin_path) as client:
        yield client
