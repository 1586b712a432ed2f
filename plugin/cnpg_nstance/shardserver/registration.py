"""Who a client is: nonces in, certificates out, and the check of a certificate on every call."""

import hashlib

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.x509.oid import NameOID

from cnpg_nstance.shardserver.core import ShardCore
from cnpg_nstance.shardserver.pki import DAY, PRINTABLE_STRING, ROLE_EXTENSION, YEAR, Authority
from cnpg_nstance.shardserver.refusal import Refusal


class Registrar:
    def __init__(self, core: ShardCore, authority: Authority) -> None:
        self._core = core
        self._authority = authority

    def register(self, nonce: str, public_key: bytes) -> tuple[bytes, float]:
        """Return a certificate and its expiry."""
        self._core.log_call("RegisterOperator", "")
        self._require_leader(public_key)
        tenant = self._tenant_of_nonce(nonce)
        issued = self._issue(tenant, public_key, DAY)
        # The signed part only: a signature has more than one spelling in base64.
        digest = hashlib.sha256(nonce.rpartition(".")[0].encode()).hexdigest()
        first_key = self._core.store.use_nonce(digest, public_key)
        if first_key is not None and (self._core.old or first_key != public_key):
            raise Refusal("UNAUTHENTICATED", "nonce validation failed: nonce already used")
        return issued

    def renew(self, tenant: str, public_key: bytes) -> tuple[bytes, float]:
        self._require_leader(public_key)
        return self._issue(tenant, public_key, YEAR)

    def authenticate(self, certificate: x509.Certificate | None) -> str:
        """Return the tenant. TLS has checked the signature, but only when the connection was made."""
        if certificate is None:
            raise Refusal("UNAUTHENTICATED", "no client certificate")
        if self._core.clock() > certificate.not_valid_after_utc.timestamp():
            raise Refusal("UNAUTHENTICATED", "invalid client certificate: certificate has expired")
        tenants = certificate.subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)
        roles = [e.value.public_bytes() for e in certificate.extensions if e.oid == ROLE_EXTENSION]
        if len(tenants) != 1 or not roles:
            raise Refusal("UNAUTHENTICATED", "invalid client certificate: it needs one tenant and a role")
        role = roles[0][2:] if roles[0][:1] == bytes([PRINTABLE_STRING]) else roles[0]
        if role != b"operator":
            found = role.decode(errors="replace")
            raise Refusal("PERMISSION_DENIED", f"insufficient permissions: need operator, got {found}")
        return str(tenants[0].value)

    def _require_leader(self, public_key: bytes) -> None:
        if not self._core.cluster_leader:
            raise Refusal("FAILED_PRECONDITION", "not the cluster leader")
        if not public_key:
            raise Refusal("INVALID_ARGUMENT", "public_key_pem is required")

    def _tenant_of_nonce(self, nonce: str) -> str:
        try:
            claims = self._authority.read_nonce(nonce)
            if claims.get("kind") != "operator" or not claims.get("tenant"):
                raise ValueError("it must be of kind operator and name a tenant")
        except ValueError as error:
            raise Refusal("UNAUTHENTICATED", f"invalid registration nonce: {error}") from None
        checked = ("cluster_id",) if self._core.old else ("cluster_id", "sub")
        if any(claims.get(claim) != self._core.settings.cluster_id for claim in checked):
            raise Refusal("INVALID_ARGUMENT", "cluster_id mismatch")
        return str(claims["tenant"])

    def _issue(self, tenant: str, public_key: bytes, default_lifetime: float) -> tuple[bytes, float]:
        try:
            key = serialization.load_pem_public_key(public_key)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PublicKey):
            raise Refusal("INTERNAL", "failed to generate certificate")
        lifetime = self._core.settings.certificate_lifetime or default_lifetime
        issued = self._authority.issue_client(key, tenant, lifetime)
        return issued.public_bytes(serialization.Encoding.PEM), issued.not_valid_after_utc.timestamp()
