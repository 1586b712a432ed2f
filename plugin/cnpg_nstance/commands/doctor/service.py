"""Checks of the Service through which CloudNativePG finds the plugin, and of its two certificates."""

import base64
from collections.abc import Iterator
from contextlib import suppress

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from cnpg_nstance import names
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, failure, ok, warning
from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.text.values import format_time

LABEL = "cnpg.io/pluginName"
SERVER_SECRET = "cnpg.io/pluginServerSecret"
CLIENT_SECRET = "cnpg.io/pluginClientSecret"
PORT = "cnpg.io/pluginPort"
SERVER_NAME = "cnpg.io/pluginServerName"

SOON_SECONDS = 14 * 86400
_REAPPLY = "Apply the Service of manifests/service or of the chart again."
_REISSUE = "Issue it again: see Certificates in docs/install.md."


def check_service(facts: Facts) -> Iterator[Finding]:
    install = facts.install
    if facts.services == [] and install and install.over_service:
        yield failure(f"No Service has the label {LABEL}={names.PLUGIN}.", _REAPPLY)
    nearby = [each for each in facts.services or () if each["metadata"]["namespace"] == facts.namespace]
    for service in nearby or facts.services or ():
        yield from _check_one(facts, service)


def _check_one(facts: Facts, service: Json) -> Iterator[Finding]:
    namespace, annotations = service["metadata"]["namespace"], annotations_of(service)
    title = f"Service {namespace}/{service['metadata']['name']}"
    if namespace in facts.operator_namespaces:
        yield ok(f"{title} is in the operator's namespace.")
    elif facts.operator_namespaces:
        yield failure(
            f"{title} is outside the operator's namespace, the only one in which it looks.",
            f"Install the plugin in {' or '.join(facts.operator_namespaces)}.",
        )
    elif facts.installs is not None:
        yield warning(
            "Found no CloudNativePG operator.", f"Check that it runs in {namespace}, as {title} needs."
        )
    if missing := [key for key in (SERVER_SECRET, CLIENT_SECRET, PORT) if not annotations.get(key)]:
        yield failure(f"{title} lacks the annotation {', '.join(missing)}.", _REAPPLY)
        return
    if annotations[PORT] not in (str(port["port"]) for port in service["spec"].get("ports", ())):
        yield failure(f"{title} has no port {annotations[PORT]}, which {PORT} names.", _REAPPLY)
    for annotation in (SERVER_SECRET, CLIENT_SECRET):
        name = annotations[annotation]
        if (secret := facts.secrets[namespace, name]) is None:
            continue
        title, chain = f"Secret {namespace}/{name}", certificates_in(secret, "tls.crt")
        if problem := _unusable(secret, chain):
            yield failure(f"{title} {problem}.", _REISSUE)
            continue
        yield _check_dates(title, chain, facts.now)
        if annotation == SERVER_SECRET:
            yield from _check_server(facts, service, title, chain[0])
        else:
            yield from _check_client(facts, title, chain)


def _unusable(secret: Json, chain: list[x509.Certificate]) -> str:
    if not secret:
        return "does not exist"
    if not chain:
        return "has no certificate in tls.crt"
    try:
        key = load_pem_private_key(_value(secret, "tls.key"), None)
        if key.public_key() != chain[0].public_key():
            return "has a tls.key that is not its certificate's"
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return "has no unencrypted key in tls.key"
    curve = key.curve.name if isinstance(key, ec.EllipticCurvePrivateKey) else ""
    if not (isinstance(key, rsa.RSAPrivateKey) or curve in ("secp256r1", "secp384r1")):
        return "has a key that is not RSA, P-256 or P-384"
    return ""


def _check_dates(title: str, chain: list[x509.Certificate], now: float) -> Finding:
    start = max(each.not_valid_before_utc.timestamp() for each in chain)
    end = min(each.not_valid_after_utc.timestamp() for each in chain)
    if now >= end:
        return failure(f"The certificate in {title} expired {format_time(end)}.", _REISSUE)
    if now < start:
        return failure(
            f"The certificate in {title} is not valid before {format_time(start)}.", "Check the clocks."
        )
    message = f"The certificate in {title} lasts until {format_time(end)}."
    # cert-manager renews with a third left, so a short-lived one is not late until after that.
    return warning(message, _REISSUE) if end - now < min(SOON_SECONDS, (end - start) / 4) else ok(message)


def _check_server(facts: Facts, service: Json, title: str, leaf: x509.Certificate) -> Iterator[Finding]:
    annotations = annotations_of(service)
    wanted, hosts = annotations.get(SERVER_NAME) or service["metadata"]["name"], []
    with suppress(x509.ExtensionNotFound, ValueError):
        alternatives = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        hosts = alternatives.get_values_for_type(x509.DNSName)
    if {wanted.lower(), f"*.{wanted.lower().partition('.')[2]}"}.isdisjoint(map(str.lower, hosts)):
        yield failure(
            f"The certificate in {title} is not for the name {wanted}, which the operator expects.",
            f"Issue it with that DNS name, or give the Service the annotation {SERVER_NAME}.",
        )
    mounted = facts.install and facts.install.server_cert
    if mounted and mounted.name != annotations[SERVER_SECRET]:
        yield failure(
            f"The operator trusts {title}, but the plugin presents Secret {mounted.name}.",
            f"Name the same Secret in {facts.install} and in the Service's {SERVER_SECRET}.",
        )


def _check_client(facts: Facts, title: str, chain: list[x509.Certificate]) -> Iterator[Finding]:
    source = facts.install and facts.install.client_trust
    if not source or (secret := facts.secrets[facts.namespace, source.name]) is None:
        return
    where = f"{source.key} of Secret {facts.namespace}/{source.name}"
    fix = "Put the client certificate's CA there, or the certificate itself if it is self-signed."
    if not (trusted := certificates_in(secret, source.key)):
        yield failure(f"The plugin trusts {where}, which holds no certificate.", fix)
    elif not _leads_to(chain, trusted):
        yield failure(f"The plugin trusts {where}, which did not sign the certificate in {title}.", fix)


def _leads_to(chain: list[x509.Certificate], trusted: list[x509.Certificate]) -> bool:
    first, *rest = chain
    if any(first == root or _signed(first, root) for root in trusted):
        return True
    return bool(rest) and _signed(first, rest[0]) and _leads_to(rest, trusted)


def _signed(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def certificates_in(secret: Json, key: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_value(secret, key))
    except (ValueError, x509.InvalidVersion):
        return []


def _value(secret: Json, key: str) -> bytes:
    return base64.b64decode((secret.get("data") or {}).get(key) or "")
