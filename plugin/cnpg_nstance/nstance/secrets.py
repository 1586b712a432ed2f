"""Where the identity is kept: the stock operator's ConfigMap and Secrets, which it may be using too."""

import base64
import contextlib
import json

from cnpg_nstance.config.model import Environment
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Conflict
from cnpg_nstance.kube.resources import CONFIG_MAPS, SECRETS, Json
from cnpg_nstance.nstance.keys import Identity, new_key, public_key_of, trust_only


class IdentityProblem(UserError):
    """Why we have no certificate to use. Never quotes a key or a nonce."""


class IdentitySecrets:
    def __init__(self, api: KubeApi, names: Environment, tenant: str) -> None:
        self._api = api
        self._names = names
        self._tenant = tenant
        self.certificate_secret = self._secret_called(names.cert_secret)

    async def ca(self) -> str:
        found = await self._api.get(CONFIG_MAPS, self._names.namespace, self._names.ca_configmap)
        ca = str(((found or {}).get("data") or {}).get("ca.crt", ""))
        try:
            trust_only(ca)
        except ValueError:
            raise IdentityProblem(
                f"ConfigMap {self._names.namespace}/{self._names.ca_configmap} must hold "
                "the Nstance cluster's CA certificate, in PEM, under ca.crt"
            ) from None
        return ca

    async def identity(self, ca: str) -> Identity | None:
        return self._identity_in(await self._get(self._names.cert_secret), ca)

    async def save(self, identity: Identity) -> None:
        """Unless someone else has stored a certificate that lasts as long."""
        secret = await self._get(self._names.cert_secret)
        stored = self._identity_in(secret, identity.ca)
        if stored is None or not stored.signed_by_ca() or stored.expiry < identity.expiry:
            data = {"tls.crt": identity.certificate, "tls.key": identity.key}
            await self._put(self._names.cert_secret, secret, data)

    async def ensure_key(self) -> bytes:
        """The stored key. A shard binds the nonce to the first key that it sees, so ours must be safe."""
        name = self._names.key_secret
        secret = await self._get(name)
        if not _value(secret, "private.key"):
            key = new_key()
            with contextlib.suppress(Conflict):
                await self._put(name, secret, {"private.key": key, "public.key": public_key_of(key)})
            secret = await self._get(name)
        try:
            public_key_of(key := _value(secret, "private.key"))
        except ValueError as error:
            raise IdentityProblem(
                f"{self._secret_called(name)} is unusable: {error}. Delete it, and a new key is made"
            ) from None
        return key

    async def nonce(self) -> str:
        where = self._secret_called(self._names.nonce_secret)
        nonce = (
            _value(await self._get(self._names.nonce_secret), "nonce.jwt").decode(errors="replace").strip()
        )
        if not nonce:
            raise IdentityProblem(f"{where} must hold an operator registration nonce under nonce.jwt")
        tenant = _tenant_claimed_by(nonce)
        if tenant and tenant != self._tenant:
            raise IdentityProblem(
                f"the nonce in {where} is for tenant {tenant!r}, but the config says {self._tenant!r}"
            )
        return nonce

    @property
    def nonce_advice(self) -> str:
        return f"Put a fresh nonce in {self._secret_called(self._names.nonce_secret)}"

    def _identity_in(self, secret: Json | None, ca: str) -> Identity | None:
        if not (certificate := _value(secret, "tls.crt")):
            return None
        try:
            identity = Identity.parse(ca, certificate, _value(secret, "tls.key"))
        except ValueError as error:
            raise IdentityProblem(
                f"{self.certificate_secret} is unusable: {error}. Delete it to register again"
            ) from None
        if identity.tenant != self._tenant:
            raise IdentityProblem(
                f"the certificate in {self.certificate_secret} is for tenant {identity.tenant!r}, but the "
                f"config says {self._tenant!r}. Correct the config, or change NSTANCE_CERT_SECRET"
            )
        return identity

    def _secret_called(self, name: str) -> str:
        return f"Secret {self._names.namespace}/{name}"

    async def _get(self, name: str) -> Json | None:
        return await self._api.get(SECRETS, self._names.namespace, name)

    async def _put(self, name: str, secret: Json | None, values: dict[str, bytes]) -> None:
        """Raises Conflict if another process wrote since `secret` was read."""
        data = {key: base64.b64encode(value).decode() for key, value in values.items()}
        if secret is None:
            metadata = {"name": name, "namespace": self._names.namespace}
            await self._api.create(SECRETS, {"metadata": metadata, "type": "Opaque", "data": data})
        else:
            await self._api.replace(SECRETS, {**secret, "data": {**(secret.get("data") or {}), **data}})


def _value(secret: Json | None, key: str) -> bytes:
    return base64.b64decode(((secret or {}).get("data") or {}).get(key) or "")


def _tenant_claimed_by(nonce: str) -> str:
    """Unverified: it only saves spending the nonce on a certificate that we could not use."""
    try:
        return str(json.loads(base64.urlsafe_b64decode(nonce.split(".")[1] + "=="))["tenant"])
    except (ValueError, LookupError, TypeError):
        return ""
