"""The hook listener's certificates, read again for each new connection."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from cnpg_nstance.certificates import private_key_pem
from cnpg_nstance.errors import UserError

log = logging.getLogger(__name__)

_MAX_BYTES = 1 << 20
_CURVES = ("secp256r1", "secp384r1")
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Pair:
    key: bytes
    chain: bytes
    expiry: float


@dataclass(frozen=True)
class _Trust:
    roots: bytes
    expiry: float


class Certificates:
    """The server's pair and the trusted client reload apart, so either may be rotated first."""

    def __init__(
        self, server_cert: Path, server_key: Path, client_cert: Path, fallback: Path | None = None
    ) -> None:
        """`fallback` is the client's own certificate, trusted until `client_cert` has been usable."""
        self._lock = threading.Lock()
        self._pair = _LastGood((server_cert, server_key), _parse_pair)
        self._awaited: Path | None = None
        try:
            self._trust = _LastGood((client_cert,), _parse_trust)
        except UserError as error:
            if fallback is None:
                raise
            log.warning("%s Until that is corrected, only the certificate in %s is trusted.", error, fallback)
            self._trust, self._awaited = _LastGood((fallback,), _parse_client), client_cert
        self._served = self._current()

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(
            _configuration(*self._served),
            self._if_changed,  # type: ignore[arg-type]  # the stubs omit that None means unchanged
            require_client_authentication=True,
        )

    def expiry(self) -> dict[str, float]:
        pair, trust = self._current()
        return {"server": pair.expiry, "client": trust.expiry}

    def _current(self) -> tuple[_Pair, _Trust]:
        with self._lock:
            if self._awaited:
                with suppress(UserError):
                    self._trust, self._awaited = _LastGood((self._awaited,), _parse_trust), None
            return self._pair.current(), self._trust.current()

    def _if_changed(self) -> grpc.ServerCertificateConfiguration | None:
        current = self._current()
        if current == self._served:
            return None
        self._served = current
        return _configuration(*current)


@dataclass(frozen=True)
class _File:
    path: Path
    content: bytes

    @classmethod
    def read(cls, path: Path) -> "_File":
        try:
            with open(path, "rb") as file:
                return cls(path, file.read(_MAX_BYTES))
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None

    @property
    def pem(self) -> bytes:
        return self.content.removeprefix(b"\xef\xbb\xbf")


class _LastGood(Generic[_T]):
    """What some files said when they last made sense. They must at first."""

    def __init__(self, paths: tuple[Path, ...], parse: Callable[..., _T]) -> None:
        self._paths = paths
        self._parse = parse
        self._seen = [_File.read(path) for path in paths]
        self._value = parse(*self._seen)
        self._complaint = ""

    def current(self) -> _T:
        try:
            files = [_File.read(path) for path in self._paths]
            if files != self._seen:
                self._seen = files
                self._value = self._parse(*files)
                self._complaint = ""
                log.info("Loaded %s", self._paths[0])
        except UserError as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.warning("%s The last good certificate stays in use.", error)
        return self._value


def _configuration(pair: _Pair, trust: _Trust) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(pair.key, pair.chain)], root_certificates=trust.roots)


def _parse_pair(cert_file: _File, key_file: _File) -> _Pair:
    chain = _parse_certificates(cert_file)
    _check_key_type(chain[0], cert_file.path)
    try:
        key = serialization.load_pem_private_key(key_file.pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise UserError(f"{key_file.path} is not a whole, unencrypted PEM private key.") from None
    if key.public_key() != chain[0].public_key():
        raise UserError(f"{key_file.path} is not the key of the certificate in {cert_file.path}.")
    expiry = min(each.not_valid_after_utc.timestamp() for each in chain)
    return _Pair(private_key_pem(key), _to_pem(chain), expiry)


def _parse_trust(file: _File) -> _Trust:
    roots = _parse_certificates(file)
    # An Ed25519 CA can sign for a usable client, but an Ed25519 client cannot connect.
    if not any(map(_is_ca, roots)):
        _check_key_type(roots[0], file.path)
    # The first is the client itself, or its CA; the rest may be a longer-lived chain.
    return _Trust(_to_pem(roots), roots[0].not_valid_after_utc.timestamp())


def _parse_client(file: _File) -> _Trust:
    """Without the rest of its chain, whose CA may sign for others too."""
    client = _parse_certificates(file)[0]
    _check_key_type(client, file.path)
    return _Trust(_to_pem([client]), client.not_valid_after_utc.timestamp())


def _parse_certificates(file: _File) -> list[x509.Certificate]:
    try:
        certificates = x509.load_pem_x509_certificates(file.pem)
    except (ValueError, x509.InvalidVersion):
        certificates = []
    # The parser ignores a last block that was cut short.
    if not certificates or file.pem.rpartition(b"-----END")[2].count(b"-") != len("-----"):
        raise UserError(f"{file.path} does not hold whole PEM certificates.")
    return certificates


def _is_ca(certificate: x509.Certificate) -> bool:
    try:
        return certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    except (x509.ExtensionNotFound, x509.DuplicateExtension, ValueError):
        return False


def _check_key_type(certificate: x509.Certificate, path: Path) -> None:
    try:
        key = certificate.public_key()
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if isinstance(key, rsa.RSAPublicKey) or (
        isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _CURVES
    ):
        return
    raise UserError(
        f"{path} has a key type that gRPC cannot use. Issue it with RSA, or ECDSA P-256 or P-384."
    )


def _to_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(serialization.Encoding.PEM) for each in certificates)
