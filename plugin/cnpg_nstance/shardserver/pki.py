"""A cluster's certificate authority and nonce signer, Ed25519 throughout as in Nstance."""

import contextlib
import ipaddress
import os
import secrets
import ssl
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from cnpg_nstance.certificates import private_key_pem
from cnpg_nstance.errors import UserError
from cnpg_nstance.nstance.tunnel import load_key_pair, require_tls13

ROLE_EXTENSION = x509.ObjectIdentifier("1.3.6.1.4.1.999999.1")
PRINTABLE_STRING = 0x13
DAY = 24 * 3600.0
YEAR = 365 * DAY
NONCE_LIFETIME = 3 * 3600.0


class Authority:
    def __init__(
        self, certificate: x509.Certificate, key: Ed25519PrivateKey, clock: Callable[[], float] = time.time
    ) -> None:
        self._certificate = certificate
        self._key = key
        self.clock = clock
        self.cluster_id = str(certificate.subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)[0].value)
        self.ca_pem = certificate.public_bytes(serialization.Encoding.PEM).decode()

    @classmethod
    def create(cls, cluster_id: str, clock: Callable[[], float] = time.time) -> "Authority":
        key, name = Ed25519PrivateKey.generate(), _name("Nstance cluster CA", cluster_id)
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        certificate = (
            _builder(name, name, key.public_key(), clock(), 10 * YEAR)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(key, None)
        )
        return cls(certificate, key, clock)

    @classmethod
    def load(cls, path: Path) -> "Authority":
        try:
            pem = path.read_bytes()
            key = serialization.load_pem_private_key(pem, None)
            if not isinstance(key, Ed25519PrivateKey):
                raise ValueError("its key is not Ed25519")
            return cls(x509.load_pem_x509_certificate(pem), key)
        except OSError as error:
            raise UserError(f"Cannot read the CA {path}: {error.strerror}.") from None
        except (ValueError, TypeError, IndexError):
            raise UserError(f"{path} does not hold a shard's CA certificate and Ed25519 key.") from None

    @classmethod
    def load_or_create(cls, path: Path, cluster_id: str) -> "Authority":
        """Shards that start together on one path end up with the same CA."""
        if not path.exists():
            fresh = cls.create(cluster_id)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
                file.write(fresh.ca_pem.encode() + private_key_pem(fresh._key))
                os.fsync(file.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(file.name, path)
        authority = cls.load(path)
        if authority.cluster_id != cluster_id:
            raise UserError(f"{path} is the CA of cluster {authority.cluster_id!r}, not of {cluster_id!r}.")
        return authority

    def mint_nonce(self, tenant: str, lifetime: float = NONCE_LIFETIME, **overrides: str) -> str:
        now = self.clock()
        claims = {
            "kind": "operator",
            "sub": self.cluster_id,
            "cluster_id": self.cluster_id,
            "tenant": tenant,
            "jti": secrets.token_hex(16),
            "nbf": int(now),
            "exp": int(now + lifetime),
        }
        return jwt.encode(claims | overrides, self._key, algorithm="EdDSA")

    def read_nonce(self, nonce: str) -> dict[str, Any]:
        """Raises ValueError."""
        try:
            # PyJWT would judge the dates by the machine's clock, not ours.
            claims: dict[str, Any] = jwt.decode(
                nonce, self._key.public_key(), ["EdDSA"], {"verify_exp": False, "verify_nbf": False}
            )
        except jwt.InvalidTokenError as error:
            raise ValueError(str(error)) from None
        now = self.clock()
        if now >= claims.get("exp", float("inf")):
            raise ValueError("token is expired")
        if now < claims.get("nbf", 0):
            raise ValueError("token is not valid yet")
        return claims

    def issue_client(
        self, key: Ed25519PublicKey, tenant: str, lifetime: float, role: str = "operator"
    ) -> x509.Certificate:
        role_der = bytes([PRINTABLE_STRING, len(role)]) + role.encode()
        return self._issue(
            _name(self.cluster_id, tenant),
            key,
            lifetime,
            [
                x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]),
                x509.UnrecognizedExtension(ROLE_EXTENSION, role_der),
            ],
        )

    def server_context(self, host: str, *, mutual: bool) -> ssl.SSLContext:
        """With a fresh key, as at each start of a real server."""
        key = Ed25519PrivateKey.generate()
        hosts = dict.fromkeys(("nstance-server", "localhost", "127.0.0.1", "::1", host))
        certificate = self._issue(
            _name("nstance-server", self.cluster_id),
            key.public_key(),
            YEAR,
            [
                x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
                x509.SubjectAlternativeName([_alternative_name(name) for name in hosts]),
            ],
        )
        context = require_tls13(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        load_key_pair(context, certificate.public_bytes(serialization.Encoding.PEM), private_key_pem(key))
        if mutual:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=self.ca_pem)
        return context

    def _issue(
        self,
        subject: x509.Name,
        key: Ed25519PublicKey,
        lifetime: float,
        extensions: Sequence[x509.ExtensionType],
    ) -> x509.Certificate:
        builder = _builder(subject, self._certificate.subject, key, self.clock(), lifetime)
        issuer_key = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        for extension in (*extensions, issuer_key):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, None)


def _name(common_name: str, organization: str) -> x509.Name:
    parts = ((NameOID.ORGANIZATION_NAME, organization), (NameOID.COMMON_NAME, common_name))
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in parts])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: Ed25519PublicKey, now: float, lifetime: float
) -> x509.CertificateBuilder:
    # Not backdated. The hair of slack is for OpenSSL, whose coarse clock can lag ours by a tick.
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.fromtimestamp(int(now - 0.05), UTC),
        not_valid_after=datetime.fromtimestamp(int(now + lifetime), UTC),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
