"""Suspecting a primary's VM within seconds, at no cost while it runs.

We hold a connection to its kubelet. Once that has broken, we read the Leases that the primary and the kubelet
renew. A VM is a suspect for as long as the connection is down and both are late. A connection that never
stood, or a Lease that cannot be read, raises no suspicion.
"""

import asyncio
import logging
import resource
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec import Struct

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.cnpg.status import STATUS_PORT
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.keepalive import CONNECT_SECONDS, Address, Hold
from cnpg_nstance.kube.nodes import LEASE_NAMESPACE
from cnpg_nstance.kube.resources import LEASES
from cnpg_nstance.postgres.controller.caches import Key
from cnpg_nstance.postgres.plan.model.actions import Probe
from cnpg_nstance.telemetry import metrics
from cnpg_nstance.telemetry.logs import about_vm

log = logging.getLogger(__name__)

RECONNECT = Backoff(0.25, 60)
# One that ends sooner was turned away, as by a proxy, and says nothing of the VM.
HELD_SECONDS = 1
# A renewal is late by this share of its period.
LATE = 1.25
# After this many renewals by the kubelet, only our way to it is blocked. A read that fails counts as one.
RENEWALS = 5
READ_AGAIN_SECONDS = 1
# By then Kubernetes has missed a silent kubelet by itself.
INQUIRY_SECONDS = 120
# A fault in our own network breaks every connection at once.
CONCURRENT_READS = 8
# How often a primary's status port is tried, while it is open and while it is not.
OPEN_SECONDS, BLOCKED_SECONDS = 3600, 60


class Lateness(Struct, frozen=True):
    seconds: float  # for which neither Lease has changed, at the least
    stepped_down: bool  # the primary has given its Lease up, as it does after a clean shutdown
    probed_for: float  # the age of its probe


class _Renewals(Struct, frozen=True):
    """We compare their versions for equality alone, so no other machine's clock is trusted."""

    of_kubelet: str
    period: float  # of the Lease that is renewed most often
    of_primary: str = ""
    stepped_down: bool = False


class Probes:
    def __init__(
        self, api: KubeApi, hold: Hold, suspect: Callable[[Key, str, Lateness | None], None]
    ) -> None:
        """`suspect` gets the Cluster and a VM's instance id, with None once that VM is a suspect no more."""
        self._api, self._hold, self._suspect = api, hold, suspect
        self._tasks: dict[Key, dict[Probe, asyncio.Task[None]]] = {}
        self._suspects: dict[tuple[Key, Probe], _Renewals] = {}
        self._reading = asyncio.Semaphore(CONCURRENT_READS)
        # The hooks must never run out of file descriptors.
        self._sockets = asyncio.Semaphore(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    def keep(self, key: Key, probes: tuple[Probe, ...]) -> None:
        """These of the Cluster's VMs, and no other."""
        old = self._tasks.pop(key, {})
        for probe in probes:
            task = old.pop(probe) if probe in old else asyncio.create_task(self._run(key, probe))
            self._tasks.setdefault(key, {})[probe] = task
        for probe, task in old.items():
            task.cancel()
            self._acquit(key, probe)

    @property
    def suspects(self) -> int:
        return len(self._suspects)

    async def confirm(self, key: Key) -> None:
        """Before a step with consequences: a suspect whose Leases have been renewed since is none."""
        for probe in list(self._tasks.get(key, ())):
            if (known := self._suspects.get((key, probe))) and await self._read(key, probe) != known:
                self._acquit(key, probe)

    async def cancel_all(self) -> None:
        tasks = [task for probes in self._tasks.values() for task in probes.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, key: Key, probe: Probe) -> None:
        inquiry: asyncio.Task[None] | None = None
        began, connected_at, failures, held = _now(), 0.0, 0, ExitStack()

        def connected() -> None:
            nonlocal connected_at
            connected_at = _now()
            held.enter_context(metrics.PROBES_HELD.track_inprogress())
            if inquiry:
                inquiry.cancel()
            self._acquit(key, probe)

        with metrics.PROBES.track_inprogress():
            async with self._sockets, asyncio.TaskGroup() as group:
                if probe.pod_ip:
                    group.create_task(self._try_status_port((probe.pod_ip, STATUS_PORT)))
                while True:
                    with suppress(OSError), held:
                        await self._hold(probe.kubelet, connected)
                        if _now() - connected_at >= HELD_SECONDS:
                            inquiry, failures = group.create_task(self._inquire(key, probe, began)), 0
                    await asyncio.sleep(RECONNECT.delay(failures))
                    failures += 1

    async def _try_status_port(self, address: Address) -> None:
        """Nothing is asked at rest, so otherwise a blocked port would first show in a failover."""
        while True:
            if await self._can_connect(address):
                await asyncio.sleep(OPEN_SECONDS)
            else:
                with metrics.STATUS_PORTS_BLOCKED.track_inprogress():
                    await asyncio.sleep(BLOCKED_SECONDS)

    async def _can_connect(self, address: Address) -> bool:
        connected = asyncio.Event()
        with suppress(OSError):
            async with self._sockets, asyncio.timeout(CONNECT_SECONDS):
                await self._hold(address, connected.set)
        return connected.is_set()

    async def _inquire(self, key: Key, probe: Probe, began: float) -> None:
        """A primary's renewals do not end it: in an orderly stop, PostgreSQL outlives its kubelet."""
        ends, renewals = _now() + INQUIRY_SECONDS, 0
        known, since = await self._read(key, probe), _now()
        while renewals < RENEWALS and _now() < ends:
            await asyncio.sleep(known.period * LATE if known else READ_AGAIN_SECONDS)
            asked_at, latest = _now(), await self._read(key, probe)
            if latest is None or latest != known:
                renewals += not (known and latest) or known.of_kubelet != latest.of_kubelet
                known, since = latest, _now()
                self._acquit(key, probe)
            elif (key, probe) not in self._suspects:
                with about_vm(probe.instance_id):
                    log.warning("Node %s is out of reach, and its Leases are late", probe.node)
                self._suspects[key, probe] = latest
                late = Lateness(asked_at - since, latest.stepped_down, _now() - began)
                self._suspect(key, probe.instance_id, late)
        self._acquit(key, probe)

    async def _read(self, key: Key, probe: Probe) -> _Renewals | None:
        try:
            async with self._reading:
                of_node, of_cluster = await asyncio.gather(
                    self._api.get(LEASES, LEASE_NAMESPACE, probe.node), self._api.get(LEASES, *key)
                )
        except KubeError as error:
            with about_vm(probe.instance_id):
                log.warning("cannot tell whether Node %s is alive: %s", probe.node, error)
            return None
        if of_node is None:
            return None
        # A kubelet renews four times in its Lease's duration. CloudNativePG has no Lease before 1.30.
        period = of_node.get("spec", {}).get("leaseDurationSeconds", 40) / 4
        of_kubelet = of_node["metadata"]["resourceVersion"]
        holder = of_cluster.get("spec", {}).get("holderIdentity") or "" if of_cluster else None
        if not of_cluster or holder not in (probe.pod, ""):
            return _Renewals(of_kubelet, period)
        of_primary = of_cluster["metadata"]["resourceVersion"]
        return _Renewals(of_kubelet, min(period, probe.renewal_seconds), of_primary, not holder)

    def _acquit(self, key: Key, probe: Probe) -> None:
        if self._suspects.pop((key, probe), None):
            self._suspect(key, probe.instance_id, None)


def _now() -> float:
    return asyncio.get_running_loop().time()
