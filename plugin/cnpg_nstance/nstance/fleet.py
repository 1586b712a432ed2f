"""All configured shards, and the one certificate that opens them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError, Refused
from cnpg_nstance.nstance.errors import ShardError
from cnpg_nstance.nstance.keys import Identity, public_key_of, trust_only
from cnpg_nstance.nstance.link import Link
from cnpg_nstance.nstance.secrets import IdentityProblem, IdentitySecrets
from cnpg_nstance.nstance.shard import OnError, Shard, register

log = logging.getLogger(__name__)

_STANDBY_ADVICE = (
    ". The cluster leader is a standby server, or a shard that the config lacks. If that lasts, "
    "make the certificate with `nstance-admin cluster register-operator`"
)

# How soon we see a certificate or CA that someone else has stored.
REREAD_EVERY = 300.0
BACKOFF = Backoff(0.5, 15)


class Fleet:
    def __init__(
        self,
        config: Config,
        api: KubeApi,
        *,
        may_write: Callable[[], bool] = lambda: True,
        on_error: OnError = lambda shard, rpc, error: None,
    ) -> None:
        self._config = config
        self._secrets = IdentitySecrets(api, config.environment, config.tenant)
        self._identity: Identity | None = None
        self._read_only = False
        self._links = {name: Link(shard.operator_addr) for name, shard in config.shards.items()}
        self.shards: Mapping[str, Shard] = {
            name: Shard(name, link, may_write=lambda: not self._read_only and may_write(), on_error=on_error)
            for name, link in self._links.items()
        }
        # Set while `run` has a certificate in use.
        self.ready = asyncio.Event()
        # What last kept the certificate from being loaded, renewed or stored. Empty when all is well.
        self.problem = ""

    @property
    def certificate_expiry(self) -> float | None:
        return self._identity.expiry if self._identity else None

    def succeed(self, earlier: "Fleet") -> None:
        """Takes over its certificate, which may not be stored yet."""
        if earlier._config.tenant == self._config.tenant:
            self._identity = earlier._identity

    async def run(self) -> None:
        """Keep the identity, until cancelled. Creates in flight survive that: see `drain_calls`."""
        retries = 0
        for link in self._links.values():
            link.expect_identity()
        try:
            if identity := self._valid(self._identity):
                self._adopt(identity)
            while True:
                try:
                    identity = await self._tend()
                except (IdentityProblem, KubeError) as error:
                    self._report(error)
                    pause, retries = BACKOFF.delay(retries), retries + 1
                else:
                    self.problem, retries = "", 0
                    pause = min(max(identity.half_life - time.time(), 1), REREAD_EVERY)
                await asyncio.sleep(pause)
        finally:
            await self._disconnect()

    async def obstacle(self) -> str:
        """What in Kubernetes keeps this process from having a certificate. It only reads."""
        if self._valid(self._identity):
            return ""
        try:
            if not self._valid(await self._secrets.identity(await self._secrets.ca())):
                await self._secrets.nonce()
        except (IdentityProblem, Refused) as problem:
            return str(problem)
        return ""

    async def drain_calls(self) -> None:
        """Wait for the creates in flight. A process that exits under one can leak its VM."""
        for name, shard in self.shards.items():
            await shard.drain_calls()
            await self._links[name].settle()

    @contextlib.asynccontextmanager
    async def read_only(self) -> AsyncIterator[Identity]:
        """In place of `run`: use the stored certificate and change nothing, here or on a shard.

        Raises IdentityProblem, a UserError, or KubeError.
        """
        stored = await self._secrets.identity(await self._secrets.ca())
        if stored is None or self._valid(stored) is None:
            raise IdentityProblem(self._why_unusable(stored))
        self._read_only = True
        self._adopt(stored)
        try:
            yield stored
        finally:
            await self._disconnect()
            self._read_only = False

    async def _tend(self) -> Identity:
        try:
            ca = await self._secrets.ca()
            stored = await self._secrets.identity(ca)
        except (IdentityProblem, KubeError):
            # Trouble with Kubernetes must not let a working certificate run out.
            if identity := self._valid(self._identity):
                await self._renew_if_due(identity)
            raise
        ours = self._identity and Identity.parse(ca, self._identity.certificate, self._identity.key)
        usable = [identity for identity in (stored, ours) if identity and self._valid(identity)]
        identity = max(usable, key=lambda each: each.expiry) if usable else await self._register(ca, stored)
        if identity != self._identity or not self.ready.is_set():
            self._adopt(identity)
        unrenewed = None
        try:
            identity = await self._renew_if_due(identity)
        except IdentityProblem as problem:
            unrenewed = problem
        if identity != stored:
            await self._secrets.save(identity)
        if unrenewed:
            raise unrenewed
        return identity

    async def _register(self, ca: str, stored: Identity | None) -> Identity:
        try:
            nonce = await self._secrets.nonce()
            key = await self._secrets.ensure_key()
            trust, public_key = trust_only(ca), public_key_of(key)
            identity = await self._ask_the_leader(
                ca,
                key,
                (
                    register(name, shard.registration_addr, trust, nonce, public_key)
                    for name, shard in self._config.shards.items()
                ),
            )
        except IdentityProblem as problem:
            before = f"{self._why_unusable(stored)}, and " if stored else ""
            raise IdentityProblem(f"{before}registration failed: {problem}") from None
        log.info("Registered with Nstance; the certificate lasts until %s", _date(identity.expiry))
        return identity

    async def _renew_if_due(self, identity: Identity) -> Identity:
        if time.time() < identity.half_life:
            return identity
        public_key = public_key_of(identity.key)
        try:
            renewed = await self._ask_the_leader(
                identity.ca,
                identity.key,
                (each.renew_certificate(public_key) for each in self.shards.values()),
            )
        except IdentityProblem as problem:
            expiry = _date(identity.expiry)
            raise IdentityProblem(f"cannot renew the certificate, which ends {expiry}: {problem}") from None
        log.info("Renewed the shard certificate until %s", _date(renewed.expiry))
        self._adopt(renewed)
        return renewed

    async def _ask_the_leader(
        self, ca: str, key: bytes, requests: Iterable[Coroutine[Any, Any, bytes]]
    ) -> Identity:
        """Ask all shards at once, so that a dead one delays nothing. Only the cluster leader signs."""
        tasks = [asyncio.create_task(request) for request in requests]
        failures = []
        try:
            for answer in asyncio.as_completed(tasks):
                try:
                    return Identity.parse(ca, await answer, key)
                except (ShardError, ValueError) as error:
                    failures.append(str(error))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        advice = f". {self._secrets.nonce_advice}" if any("nonce" in text for text in failures) else ""
        if all("not the cluster leader" in text for text in failures):
            advice = _STANDBY_ADVICE
        raise IdentityProblem("; ".join(sorted(failures)) + advice)

    def _valid(self, identity: Identity | None) -> Identity | None:
        return identity if identity and time.time() < identity.expiry and identity.signed_by_ca() else None

    def _why_unusable(self, stored: Identity | None) -> str:
        where = self._secrets.certificate_secret
        if stored is None:
            return f"{where} holds no certificate: the plugin has not registered yet"
        if not stored.signed_by_ca():
            return f"the certificate in {where} is from another CA"
        return f"the certificate in {where} expired {_date(stored.expiry)}"

    def _adopt(self, identity: Identity) -> None:
        self._identity = identity
        context = identity.context()
        for link in self._links.values():
            link.use(context)
        self.ready.set()

    def _report(self, error: IdentityProblem | KubeError) -> None:
        problem = str(error)
        if isinstance(error, KubeError):
            problem = f"cannot read or store the certificate in Kubernetes: {problem}"
        if problem != self.problem:
            log.warning("Nstance identity: %s", problem)
        self.problem = problem
        if not self._valid(self._identity):
            self.ready.clear()
            for link in self._links.values():
                link.block(f"not registered yet: {problem}")

    async def _disconnect(self) -> None:
        self.ready.clear()
        await asyncio.gather(*(link.close() for link in self._links.values()))


def _date(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
