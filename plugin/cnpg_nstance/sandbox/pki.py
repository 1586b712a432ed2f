"""Throwaway certificates for the API server and the real operator's webhook port."""

from collections.abc import Sequence
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

from cnpg_nstance.certificates import self_signed
from cnpg_nstance.sandbox.processes import LOOPBACK


def write_server_pair(cert: Path, key: Path, addresses: Sequence[str] = (LOOPBACK,)) -> None:
    """Self-signed."""
    certificate, private = self_signed("localhost", ExtendedKeyUsageOID.SERVER_AUTH, addresses)
    cert.write_bytes(certificate)
    # Not PKCS 8: the API server could not take its service accounts' public key from that.
    key.touch(0o600)
    key.write_bytes(
        private.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
