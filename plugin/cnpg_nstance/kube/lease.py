"""Leader election with a hard deadline.

The holder may act only until `ACT_SECONDS` after it *sent* its last successful renewal, and others
wait `LEASE_SECONDS` after they *saw* it. Both use their own monotonic clock, so neither skew, a
hanging API server nor a paused process lets two act at once.

A process that can do only part of the work holds the Lease as a *stand-in*. One that can do all of it takes
the Lease from a stand-in, and acts once the stand-in's time has run out.
"""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress

from cnpg_nstance import names
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Conflict, KubeError
from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import LEASES, Json
from cnpg_nstance.text.values import format_time, parse_time

log = logging.getLogger(__name__)

LEASE_SECONDS = 15
ACT_SECONDS = 10
RENEW_SECONDS = 2
POLL_SECONDS = 1
CALL_SECONDS = 3
SKEW_SECONDS = 5
# How long a stand-in leaves a free Lease to the others.
HEAD_START_SECONDS = 3
# Both begin with their writer's identity, since a holder that does not know them leaves them in place.
_STAND_IN = f"{names.PLUGIN}/stand-in"
_NOTE = f"{names.PLUGIN}/note"
# Tells our processes from the stock Nstance operator, whose Lease they may hold.
_IDENTITY_PREFIX = "cnpg-nstance_"
# A holder with this ending acts with or without the Lease, so anyone may take it at once.
_UNELECTED = "_unelected"


def new_identity(*, elected: bool = True) -> str:
    return f"{_IDENTITY_PREFIX}{socket.gethostname()}_{secrets.token_hex(4)}{'' if elected else _UNELECTED}"


def held_by_this_program(lease: Json) -> bool:
    return str(lease.get("spec", {}).get("holderIdentity")).startswith(_IDENTITY_PREFIX)


def looks_held(lease: Json | None, now: float) -> bool:
    """By the holder's own timestamps: good for knowing who runs, not for taking the Lease."""
    spec = (lease or {}).get("spec", {})
    renewed = parse_time(spec.get("renewTime")) or 0
    return (
        bool(spec.get("holderIdentity"))
        and now < renewed + spec.get("leaseDurationSeconds", 0) + SKEW_SECONDS
    )


def note_on(lease: Json) -> str:
    """What the holder tells the commands. While there is none, what the last process left."""
    writer, _, note = annotations_of(lease).get(_NOTE, "").partition(" ")
    return note if _holder(lease) in ("", writer) else ""


def _holder(lease: Json) -> str:
    return str(lease.get("spec", {}).get("holderIdentity") or "")


def _annotated(lease: Json, changes: dict[str, str]) -> Json:
    annotations = {key: value for key, value in (annotations_of(lease) | changes).items() if value}
    return {**lease, "metadata": lease["metadata"] | {"annotations": annotations}}


class _LeaseWatcher:
    """Tells whether a Lease is being renewed, from how long it has looked the same."""

    def __init__(self) -> None:
        self._version = ""
        self._seen_at = 0.0

    def is_held(self, lease: Json | None) -> bool:
        holder = (lease or {}).get("spec", {}).get("holderIdentity")
        if lease is None or not holder or holder.endswith(_UNELECTED):
            return False
        now = asyncio.get_running_loop().time()
        if lease["metadata"]["resourceVersion"] != self._version:
            self._version, self._seen_at = lease["metadata"]["resourceVersion"], now
        return bool(now - self._seen_at < lease["spec"].get("leaseDurationSeconds", LEASE_SECONDS))


class Lease:
    def __init__(
        self, api: KubeApi, namespace: str, name: str, identity: str, clock: Callable[[], float] = time.time
    ) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._identity = identity
        self._clock = clock
        self._watcher = _LeaseWatcher()
        self._loop = asyncio.get_running_loop()
        self._not_before = self._deadline = 0.0
        self._free_since: float | None = None
        self.stand_in = False
        self.note: Callable[[], str] = lambda: ""

    def held(self) -> bool:
        """Ask right before every write."""
        return self._not_before <= self._loop.time() < self._deadline

    async def lead(self, act: Callable[[], Coroutine[None, None, None]]) -> None:
        """Run `act` whenever we hold the Lease, cancelling it when we no longer do. Hands over on exit."""
        try:
            while True:
                while not (await self._claim() and self.held()):
                    await asyncio.sleep(POLL_SECONDS)
                log.info("holding Lease %s", self._name)
                async with asyncio.TaskGroup() as group:
                    acting = group.create_task(act())
                    await self._renew_while_held()
                    acting.cancel()
                log.warning("lost Lease %s: standing by", self._name)
        finally:
            await self._hand_over()

    async def announce(self) -> None:
        """For a process that acts without an election: the Lease only tells others that it runs."""
        try:
            while True:
                await self._claim()
                await asyncio.sleep(RENEW_SECONDS)
        finally:
            await self._hand_over()

    async def leave_note(self, note: str, *, replace: bool) -> bool:
        """For a process that cannot act at all: it never takes the Lease, and writes only to a free one."""
        lease = await self._api.get(LEASES, self._namespace, self._name)
        if self._watcher.is_held(lease) or looks_held(lease, self._clock()):
            return False
        if lease is None or replace or _holder(lease) or not note_on(lease):
            await self._write(lease, {"holderIdentity": ""}, {_NOTE: f"{self._identity} {note}"})
        return True

    async def _renew_while_held(self) -> None:
        while self.held():
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._deadline):
                    await asyncio.sleep(RENEW_SECONDS)
                    await self._claim()

    async def _claim(self) -> bool:
        sent = self._loop.time()
        try:
            async with asyncio.timeout(CALL_SECONDS):
                lease = await self._api.get(LEASES, self._namespace, self._name)
                if not self.is_ours(lease) and not self._may_take(lease):
                    self._deadline = 0
                    return False
                await self._write_claim(lease)
        except Conflict:
            return False
        except (KubeError, TimeoutError) as error:
            log.warning("cannot claim Lease %s: %s", self._name, str(error) or "no answer in time")
            return False
        self._deadline = sent + ACT_SECONDS
        return True

    def _may_take(self, lease: Json | None) -> bool:
        now = self._loop.time()
        if lease and self._watcher.is_held(lease):
            self._free_since = None
            if self.stand_in or annotations_of(lease).get(_STAND_IN) != _holder(lease):
                return False
            self._not_before = now + ACT_SECONDS
            return True
        if self._free_since is None:
            self._free_since = now
        return not self.stand_in or now - self._free_since >= HEAD_START_SECONDS

    async def _write_claim(self, lease: Json | None) -> None:
        now = format_time(self._clock(), micro=True)
        spec = dict((lease or {}).get("spec", {}))
        if not self.is_ours(lease):
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        note, stand_in = self.note(), self._identity if self.stand_in else ""
        await self._write(lease, spec, {_STAND_IN: stand_in, _NOTE: note and f"{self._identity} {note}"})

    async def _write(self, lease: Json | None, spec: Json, annotations: dict[str, str]) -> None:
        before = lease or {"metadata": {"namespace": self._namespace, "name": self._name}}
        after = _annotated(before, annotations) | {"spec": before.get("spec", {}) | spec}
        await (self._api.replace if lease else self._api.create)(LEASES, after)

    async def _hand_over(self) -> None:
        self._deadline = 0
        if self._loop.time() < self._not_before:
            return  # the stand-in may still be acting, so the next holder has to wait too
        with suppress(KubeError, TimeoutError):  # then it expires instead
            async with asyncio.timeout(CALL_SECONDS):
                lease = await self._api.get(LEASES, self._namespace, self._name)
                if lease and self.is_ours(lease):
                    await self._write(lease, {"holderIdentity": ""}, {_STAND_IN: "", _NOTE: ""})

    def is_ours(self, lease: Json | None) -> bool:
        return lease is not None and lease.get("spec", {}).get("holderIdentity") == self._identity
