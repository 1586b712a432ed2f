"""Self-signed certificates for the hook listener, in the form that CloudNativePG expects."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from cnpg_nstance.errors import UserError
from cnpg_nstance.text.files import write_whole

# CloudNativePG checks the server certificate against the bare name of the Service.
SERVER_NAME = "cnpg-nstance"
CLIENT_NAME = "cnpg-nstance-client"
# Nothing renews these, and no Cluster fails over once they have expired.
LIFETIME = timedelta(days=3650)
_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class CertificateFiles:
    server_cert: Path
    server_key: Path
    client_cert: Path
    client_key: Path

    @classmethod
    def under(cls, directory: Path) -> "CertificateFiles":
        server, client = directory / "server", directory / "client"
        return cls(server / "tls.crt", server / "tls.key", client / "tls.crt", client / "tls.key")


def generate_certificates(directory: Path, *, overwrite: bool = False) -> CertificateFiles:
    """Write `{server,client}/tls.{crt,key}`. Unless `overwrite`, nothing is written if one of them exists."""
    files = CertificateFiles.under(directory)
    server_cert, server_key = self_signed(SERVER_NAME, ExtendedKeyUsageOID.SERVER_AUTH)
    client_cert, client_key = self_signed(CLIENT_NAME, ExtendedKeyUsageOID.CLIENT_AUTH)
    contents = {
        files.server_key: (private_key_pem(server_key), 0o600),
        files.server_cert: (server_cert, 0o644),
        files.client_key: (private_key_pem(client_key), 0o600),
        files.client_cert: (client_cert, 0o644),
    }
    existing = [path for path in contents if os.path.lexists(path)]
    if existing and not overwrite:
        raise UserError(
            f"{existing[0]} already exists. Choose another directory, or pass --force to replace the keys."
        )
    try:
        for path in contents:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, (content, mode) in contents.items():
            write_whole(path, content, mode)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename or directory}: {error.strerror}.") from None
    return files


def self_signed(
    name: str, purpose: x509.ObjectIdentifier, addresses: Sequence[str] = ()
) -> tuple[bytes, ec.EllipticCurvePrivateKey]:
    """The certificate in PEM, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())  # gRPC's TLS library cannot sign with Ed25519
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    hosts = [x509.DNSName(name), *(x509.IPAddress(ip_address(each)) for each in addresses)]
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        # Key identifiers tell an old and a new certificate of one name apart in a trust bundle.
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM), key


def private_key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
