import contextlib
import shutil
import socket
import ssl
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from cnpg_nstance.certificates import LIFETIME, SERVER_NAME, CertificateFiles, generate_certificates
from cnpg_nstance.cli import main
from cnpg_nstance.errors import UserError
from tests.harness.hooks import DEADLINE, Operator, grpcurl, tls_target

PEM = serialization.Encoding.PEM


def admits(server, trusted, client=None):
    """Whether an operator with these server and client Secrets gets an answer on a new connection."""
    identity = (client.client_key, client.client_cert) if client else ()
    credentials = grpc.ssl_channel_credentials(
        *(each.read_bytes() for each in (trusted.server_cert, *identity))
    )
    options = [*Operator.OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)]
    with Operator(grpc.secure_channel(f"127.0.0.1:{server.port}", credentials, options)) as operator:
        try:
            return operator.probe()
        except grpc.RpcError:
            return False


def admits_go(server, secrets):
    """As `admits`, under Go's rules of trust, which are CloudNativePG's."""
    target = tls_target(server.port, secrets.server_cert, secrets.client_cert, secrets.client_key)
    return grpcurl(target, "cnpgi.identity.v1.Identity/Probe") == {"ready": True}


def issue(name, issuer=None, *, ca=False, key=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    signer_name, signer = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(
            signer_name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(1),
            now + timedelta(1),
        )
        .add_extension(x509.BasicConstraints(ca, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(signer, None if isinstance(signer, ed25519.Ed25519PrivateKey) else hashes.SHA256())
    )
    return certificate, key


def save(directory, server, client, chain=()):
    files = CertificateFiles.under(directory)
    for (certificate, key), path in ((server, files.server_cert), (client, files.client_cert)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(each.public_bytes(PEM) for each in (certificate, *chain)))
        path.with_suffix(".key").write_bytes(
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
    return files


@pytest.fixture
def old(files, tmp_path):
    return CertificateFiles.under(shutil.copytree(files.server_cert.parents[1], tmp_path / "old"))


@pytest.fixture
def new(tmp_path):
    return generate_certificates(tmp_path / "new")


def test_only_the_trusted_client_gets_an_answer(serve, files, new):
    server = serve(files)
    assert admits(server, files, files)
    assert not admits(server, files, new)
    assert not admits(server, files)


def test_self_signed_rsa_as_cert_manager_makes_by_default(serve, tmp_path):
    pairs = (issue(name, key=rsa.generate_private_key(65537, 2048)) for name in (SERVER_NAME, "client"))
    files = save(tmp_path, *pairs)
    assert admits_go(serve(files), files)


@pytest.mark.parametrize("order", [("server", "client"), ("client", "server")])
def test_rotation_in_either_order(serve, files, old, new, order):
    server = serve(files)
    secrets = {"server": old, "client": old}
    for side in order:
        before = dict(secrets)
        shutil.copytree(
            new.server_cert.parents[1] / side, files.server_cert.parents[1] / side, dirs_exist_ok=True
        )
        secrets[side] = new
        assert admits(server, secrets["server"], secrets["client"])
        assert not admits(server, before["server"], before["client"])


def test_under_an_intermediate_ca_neither_side_waits_for_the_other(serve, tmp_path):
    """The chain of certs/: the operator trusts all of tls.crt, and the plugin trusts ca.crt."""
    root = issue("root", ca=True)
    issuer = issue("issuer", root, ca=True)
    old, new = (
        save(tmp_path / each, issue(SERVER_NAME, issuer), issue("client", issuer), [issuer[0]])
        for each in "ab"
    )
    (tmp_path / "ca.crt").write_bytes(root[0].public_bytes(PEM))
    for served, secrets in ((old, new), (new, old)):
        server = serve(CertificateFiles(served.server_cert, served.server_key, tmp_path / "ca.crt", None))
        assert admits_go(server, secrets)
    assert not admits(server, old, generate_certificates(tmp_path / "stranger"))


def test_a_ca_issued_client_can_be_trusted_by_its_own_certificate(serve, tmp_path):
    ca = issue("ca", ca=True)
    files, sibling = (save(tmp_path / each, issue(SERVER_NAME, ca), issue("client", ca)) for each in "ab")
    server = serve(files)
    assert admits_go(server, files)
    assert not admits(server, files, sibling)


@pytest.mark.parametrize("name", ["server_cert", "server_key", "client_cert"])
def test_a_half_written_or_missing_file_keeps_the_last_good_one(serve, files, old, new, name):
    server = serve(files)
    path, whole = getattr(files, name), getattr(new, name).read_bytes()
    for content in (b"", whole[: len(whole) // 2]):
        path.write_bytes(content)
        assert admits(server, old, old)
    path.unlink()
    assert admits(server, old, old)


def test_a_certificate_waits_for_its_key_and_holds_up_no_client_rotation(serve, files, old, new):
    server = serve(files)
    shutil.copy(new.server_cert, files.server_cert)
    shutil.copy(new.client_cert, files.client_cert)
    assert admits(server, old, new)
    shutil.copy(new.server_key, files.server_key)
    assert admits(server, new, new)


def test_expiry_follows_the_files(serve, files, tmp_path):
    server = serve(files)
    in_ten_years = pytest.approx(time.time() + LIFETIME.total_seconds(), abs=3600)
    assert server.certificate_expiry() == {"server": in_ten_years, "client": in_ten_years}
    short = issue("client")[0]
    files.client_cert.write_bytes(short.public_bytes(PEM))
    assert server.certificate_expiry() == {
        "server": in_ten_years,
        "client": short.not_valid_after_utc.timestamp(),
    }


def test_bad_files_at_start_are_named(serve, files, new, tmp_path):
    shutil.copy(new.server_key, files.server_key)
    with pytest.raises(UserError, match=r"tls\.key is not the key"):
        serve(files)
    new.client_cert.unlink()
    with pytest.raises(UserError, match=r"client/tls\.crt"):
        serve(new)
    with pytest.raises(UserError, match="RSA"):
        serve(save(tmp_path, issue(SERVER_NAME, key=ed25519.Ed25519PrivateKey.generate()), issue("client")))


# In a process of its own, as under `serve`: gRPC reads its cipher list once.
SERVE = """
import pathlib, sys
from cnpg_nstance.config.model import Config
from cnpg_nstance.hooks.server import HookServer, TlsListener
tls = TlsListener("127.0.0.1:0", *map(pathlib.Path, sys.argv[1:]))
server = HookServer(Config("c", "t", {}), None, tls=tls)
server.start()
print(server.port, flush=True)
sys.stdin.read()
server.stop(0)
"""


@contextlib.contextmanager
def served_apart(files, first=""):
    command = [sys.executable, "-c", first + SERVE, files.server_cert, files.server_key, files.client_cert]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={}) as process:
        yield int(process.stdout.readline())


def connect(port, files, highest):
    context = ssl.create_default_context(cafile=files.server_cert)
    context.load_cert_chain(files.client_cert, files.client_key)
    context.set_alpn_protocols(["h2"])
    context.maximum_version = highest
    with socket.create_connection(("127.0.0.1", port), DEADLINE) as plain:
        return context.wrap_socket(plain, server_hostname=SERVER_NAME)


def test_only_tls_13_completes_a_handshake(files):
    with served_apart(files) as port:
        with connect(port, files, ssl.TLSVersion.TLSv1_3) as connection:
            assert connection.version() == "TLSv1.3"
        with pytest.raises((ssl.SSLError, ConnectionResetError)):
            connect(port, files, ssl.TLSVersion.TLSv1_2)


def test_tls_12_gets_no_answer_where_grpc_was_in_use_before_the_hooks_started(files):
    """In bare HTTP/2, since no gRPC client here can be held to TLS 1.2."""

    def frame(kind, flags, stream, body=b""):
        return len(body).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + body

    headers = {
        ":method": "POST",
        ":scheme": "https",
        ":path": "/cnpgi.identity.v1.Identity/Probe",
        ":authority": SERVER_NAME,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in headers.items())
    call = frame(4, 0, 0) + frame(1, 4, 1, block.encode()) + frame(0, 1, 1, bytes(5))
    with (
        served_apart(files, first="import grpc; early = grpc.server(None)") as port,
        connect(port, files, ssl.TLSVersion.TLSv1_2) as connection,
    ):
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + call)
        answer = b""
        while b"grpc-status" not in answer and (more := connection.recv(4096)):
            answer += more
    assert b"TLS 1.3 is required" in answer


def test_generate_keeps_keys_private_and_replaces_them_only_when_forced(tmp_path):
    def generate(*flags):
        return CliRunner().invoke(main, ["certs", "generate", str(tmp_path), *flags])

    files = CertificateFiles.under(tmp_path)
    assert generate().exit_code == 0
    assert [each.stat().st_mode & 0o077 for each in (files.server_key, files.client_key)] == [0, 0]
    key = files.client_key.read_bytes()
    shutil.rmtree(files.server_key.parent)
    assert "--force" in generate().stderr
    assert (files.client_key.read_bytes(), files.server_key.exists()) == (key, False)
    assert generate("--force").exit_code == 0
    assert files.client_key.read_bytes() != key
