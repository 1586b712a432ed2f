"""The client's key and certificate, in the forms that shards and the stock operator use."""

import ssl
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import NameOID

from cnpg_nstance.certificates import private_key_pem
from cnpg_nstance.nstance.tunnel import client_context


def new_key() -> bytes:
    return private_key_pem(Ed25519PrivateKey.generate())


def public_key_of(key_pem: bytes) -> bytes:
    """Raises ValueError."""
    try:
        key = serialization.load_pem_private_key(key_pem, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise ValueError("the key is not an unencrypted Ed25519 key in PEM")
    return key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def trust_only(ca: str) -> ssl.SSLContext:
    """For registration, which needs no certificate of ours. Raises ValueError."""
    try:
        if ca.strip():
            return client_context(ca)
    except (ssl.SSLError, ValueError, TypeError):
        pass
    raise ValueError("the CA is not a certificate in PEM")


@dataclass(frozen=True)
class Identity:
    ca: str
    certificate: bytes
    key: bytes = field(repr=False)
    tenant: str
    issued: float
    expiry: float

    @classmethod
    def parse(cls, ca: str, certificate: bytes, key: bytes) -> "Identity":
        """Raises ValueError."""
        trust_only(ca)
        try:
            leaf = x509.load_pem_x509_certificate(certificate)
        except ValueError:
            raise ValueError("the certificate is not in PEM") from None
        if serialization.load_pem_public_key(public_key_of(key)) != leaf.public_key():
            raise ValueError("the certificate is for another key")
        tenants = leaf.subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)
        tenant = ",".join(str(attribute.value) for attribute in tenants)
        issued, expiry = leaf.not_valid_before_utc.timestamp(), leaf.not_valid_after_utc.timestamp()
        return cls(ca, certificate, key, tenant, issued, expiry)

    @property
    def half_life(self) -> float:
        return (self.issued + self.expiry) / 2

    def signed_by_ca(self) -> bool:
        leaf = x509.load_pem_x509_certificate(self.certificate)
        for authority in x509.load_pem_x509_certificates(self.ca.encode()):
            try:
                leaf.verify_directly_issued_by(authority)
            except (ValueError, TypeError, InvalidSignature):
                continue
            return True
        return False

    def context(self) -> ssl.SSLContext:
        return client_context(self.ca, self.certificate, self.key)
