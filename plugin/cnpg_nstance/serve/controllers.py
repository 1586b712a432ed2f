"""Wiring of everything behind the hooks: caches, Leases, the shard connection and the controllers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from cnpg_nstance import names
from cnpg_nstance.config.model import Config
from cnpg_nstance.config.templates import misspelt_templates
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.lease import Lease, looks_held, new_identity
from cnpg_nstance.kube.resources import LEASES
from cnpg_nstance.nstance.fleet import Fleet
from cnpg_nstance.nstance.streams import Streams
from cnpg_nstance.nstance.types import Notice, ShardFault
from cnpg_nstance.postgres.controller.caches import Caches
from cnpg_nstance.postgres.controller.gauges import inventory
from cnpg_nstance.postgres.controller.loop import Controller
from cnpg_nstance.serve.admission_rules import keep_published
from cnpg_nstance.serve.config_file import ConfigFile
from cnpg_nstance.serve.lease_note import Report
from cnpg_nstance.telemetry import metrics
from cnpg_nstance.text.wording import quoted

log = logging.getLogger(__name__)

RESTART_SECONDS = 2
STOCK_OPERATOR_POLL_SECONDS = 3
IDENTITY_POLL_SECONDS = 5


class App:
    def __init__(
        self,
        api: KubeApi,
        namespace: str,
        file: ConfigFile,
        caches: Caches | None,
        *,
        leader_elect: bool,
        cluster_api: bool,
    ) -> None:
        """Without `caches`, only the Cluster API controllers run."""
        self._api, self._namespace, self._file = api, namespace, file
        self._config = self._from_the_file()
        self.caches, postgres = caches, caches is not None
        own_lease = (
            Lease(api, namespace, names.LEASE, new_identity(elected=leader_elect)) if postgres else None
        )
        if own_lease:
            own_lease.note = self._report
        self._obstacle = ""
        # `status` and `wait` read the Lease, so it is kept even where nothing depends on holding it.
        self._announcement = None if leader_elect else own_lease
        self._stock_lease = (
            Lease(api, namespace, names.STOCK_OPERATOR_LEASE, new_identity()) if cluster_api else None
        )
        # With both controllers in one process, the stock operator's Lease covers only the Cluster API ones.
        self._main_lease = (own_lease if leader_elect else None) if postgres else self._stock_lease
        self.fleet = self._new_fleet()
        self._former_fleets: list[Fleet] = []  # a create that one of them began may still be in flight
        self._rewired = asyncio.Event()
        self._has_reloaded = False
        self._controller: Controller | None = None
        # The Cluster API controllers' streams, while they run here.
        self._shared_streams: Streams | None = None

    async def run(self) -> None:
        """Until cancelled. Nothing that fails in here may end the process, which also serves the hooks."""
        try:
            async with asyncio.TaskGroup() as group:
                if self.caches:
                    await self._check_identity()
                    group.create_task(keep_running(self._keep_checking_identity))
                if self._announcement:
                    group.create_task(keep_running(self._announcement.announce))
                group.create_task(keep_running(self._lead))
        finally:
            for fleet in (*self._former_fleets, self.fleet):
                await fleet.drain_calls()

    def objection(self, config: Config) -> str:
        """Why a valid config may not replace the one in force. Empty if it may."""
        has_vms = not self.caches.records.is_empty if self.caches else self.fleet.certificate_expiry
        for key in ("cluster_id", "tenant") if has_vms else ():
            if (old := getattr(self._config, key)) != getattr(config, key):
                return f"{key} cannot change while VMs exist under {quoted(old)}: put that back."
        return ""

    def take_up_config(self) -> None:
        """The controllers go on with it. With other shards they start again, and the Lease is kept."""
        before, self._config = self._config, self._from_the_file()
        if self._wiring(before) != self._wiring(self._config):
            self._former_fleets.append(self.fleet)
            self.fleet = self._new_fleet()
            self.fleet.succeed(self._former_fleets[-1])
            self._rewired.set()
        elif self._controller:
            self._controller.use(self._config)
        self._has_reloaded = True
        self._tell_doubts()

    def _from_the_file(self) -> Config:
        config = self._file.config
        assert config is not None
        return replace(config, environment=replace(config.environment, namespace=self._namespace))

    def _wiring(self, config: Config) -> object:
        """The part of a config that the shard connections and the Cluster API controllers are built on."""
        addresses = {name: (s.registration_addr, s.operator_addr) for name, s in config.shards.items()}
        of_cluster_api = (config.shards, config.timeouts) if self._stock_lease else ()
        return config.cluster_id, config.tenant, addresses, of_cluster_api

    def _new_fleet(self) -> Fleet:
        return Fleet(
            self._config,
            self._api,
            may_write=self.acting,
            on_error=lambda shard, rpc, _: metrics.SHARD_ERRORS.labels(shard, rpc).inc(),
        )

    def acting(self) -> bool:
        return self._main_lease is None or self._main_lease.held()

    def identity_problem(self) -> str:
        """Why this process can call no shard, or could not if it led."""
        if self.fleet.ready.is_set():
            return ""
        return self._obstacle or (self.fleet.problem if self.acting() else "")

    async def _check_identity(self) -> None:
        """Without a certificate a leader still lifts gates and fences, so it stands in for a better one."""
        with suppress(KubeError):  # that says nothing about the certificate
            self._obstacle = await self.fleet.obstacle()
        if self._main_lease:
            self._main_lease.stand_in = bool(self._obstacle)

    async def _keep_checking_identity(self) -> None:
        while True:
            await asyncio.sleep(IDENTITY_POLL_SECONDS)
            await self._check_identity()
            self._tell_doubts()

    def _tell_doubts(self) -> None:
        if self._controller:
            self._controller.conditions.note_doubts(self.identity_problem(), self._misspelt())

    def _misspelt(self) -> dict[str, str]:
        records = self.caches.records.values() if self.caches and self._config.templates else ()
        return misspelt_templates(self._config, {record.spec.settings.template for record in records})

    def _report(self) -> str:
        file, controller = self._file, self._controller
        is_replanning = self._has_reloaded and (
            self._rewired.is_set() or controller is None or controller.is_catching_up
        )
        unread = file.is_unread() or is_replanning
        digest = file.digest if file.is_in_a_pod else ""
        return Report(self.identity_problem(), digest, unread, file.refusal, self._misspelt()).encode()

    def inventory(self) -> Iterable[metrics.MachineInfo]:
        """Empty on a standby, so that a sum over all replicas counts each VM once."""
        controller, caches = self._controller, self.caches
        if controller and caches and caches.synced.is_set() and self.acting():
            return inventory(caches, self._config, controller.cluster_waits())
        return ()

    async def _lead(self) -> None:
        await (self._main_lease.lead(self._keep_acting) if self._main_lease else self._keep_acting())

    async def _keep_acting(self) -> None:
        while True:
            self._rewired.clear()
            async with _in_background(self._act):
                await self._rewired.wait()

    async def _act(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.fleet.run())
            if not self.caches:
                await self._run_cluster_api()
                return
            if self._stock_lease:
                group.create_task(self._stock_lease.lead(self._run_cluster_api))
            await self._run_postgres(self.caches)

    async def _run_postgres(self, caches: Caches) -> None:
        controller = Controller(self._api.fenced(self.acting), self._config, caches, self.fleet.shards)
        self._controller = controller
        self._tell_doubts()
        metrics.LEADER.set(1)
        publish = partial(keep_published, self._api.fenced(self.acting), lambda: self._config)
        try:
            async with _in_background(controller.run), _in_background(partial(keep_running, publish)):
                await self._follow_streams(controller)
        finally:
            self._controller = None
            metrics.LEADER.set(0)
            metrics.MOVING.set(0)

    async def _run_cluster_api(self) -> None:
        from cnpg_nstance.clusterapi.manager import Manager  # only those who use it pay for it

        assert self._stock_lease is not None
        streams = self._new_streams()
        manager = Manager(
            self._api.fenced(self._stock_lease.held),
            self._config,
            self.fleet.shards,
            streams,
            cordon_databases=self.caches is None,
        )
        self._shared_streams = streams
        try:
            async with _in_background(streams.run):
                await manager.run()
        finally:
            self._shared_streams = None

    def _new_streams(self) -> Streams:
        streams = Streams(self.fleet.shards, self._config.tenant)
        if self.caches:
            streams.on_notice(self._on_notice)
            streams.on_fault(self._on_fault)
        return streams

    def _on_notice(self, notice: Notice) -> None:
        if self._controller:
            self._controller.on_notice(notice)

    def _on_fault(self, fault: ShardFault) -> None:
        if self._controller:
            self._controller.on_fault(fault)

    async def _follow_streams(self, controller: Controller) -> None:
        """A shard serves one subscriber, so we subscribe only while nobody else should."""
        held_by_other: bool | None = None  # not known yet

        async def decide() -> bool:
            nonlocal held_by_other
            if self._config.streams == "auto":
                try:
                    lease = await self._api.get(
                        LEASES, self._config.environment.namespace, names.STOCK_OPERATOR_LEASE
                    )
                    ours = self._stock_lease is not None and self._stock_lease.is_ours(lease)
                    held_by_other = not ours and looks_held(lease, time.time())
                except KubeError as error:
                    log.warning("cannot tell whether the stock Nstance operator runs: %s", error)
            else:
                held_by_other = self._config.streams == "never"
            controller.read_cordons_as_notices(bool(held_by_other))
            return held_by_other is False and self._shared_streams is None

        while True:
            if await decide():
                log.info("subscribing to the shards' streams")
                async with _in_background(self._new_streams().run):
                    while True:
                        await asyncio.sleep(STOCK_OPERATOR_POLL_SECONDS)
                        if not await decide():
                            break
                log.info("leaving the shards' streams to the holder of %s", names.STOCK_OPERATOR_LEASE)
            await asyncio.sleep(STOCK_OPERATOR_POLL_SECONDS)


@asynccontextmanager
async def _in_background(work: Callable[[], Coroutine[None, None, None]]) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as group:
        task = group.create_task(work())
        yield
        task.cancel()


async def keep_running(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except Exception:
            log.exception("starting again after an unexpected error")
        await asyncio.sleep(RESTART_SECONDS)
