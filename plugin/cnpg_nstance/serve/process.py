"""The life of the `serve` process once its hooks listen: endpoints, connecting, and shutting down."""

import asyncio
import gc
import logging
import resource
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from os import environ
from typing import TYPE_CHECKING

from prometheus_client import REGISTRY, generate_latest

from cnpg_nstance import names
from cnpg_nstance.cnpg.placement import LOADING_SECONDS
from cnpg_nstance.errors import UserError
from cnpg_nstance.hooks.listeners import Listeners
from cnpg_nstance.hooks.relay import Relay
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.serve.config_file import ConfigFile
from cnpg_nstance.serve.endpoints import Page, serving
from cnpg_nstance.telemetry import metrics

if TYPE_CHECKING:
    from cnpg_nstance.postgres.controller.caches import Caches
    from cnpg_nstance.serve.controllers import App

log = logging.getLogger(__name__)

RETRY_SECONDS = 2
CONFIG_POLL_SECONDS = 1


@dataclass(frozen=True)
class Options:
    kubeconfig: str | None
    context: str | None
    leader_elect: bool
    cluster_api: bool
    health: tuple[str, int] | None
    metrics: tuple[str, int] | None


def run(
    file: ConfigFile, options: Options, hooks: Listeners | None, relay: Relay, stopping: threading.Event
) -> None:
    """Returns once `stopping` is set, the Lease is handed over and no VM's create is in flight."""
    # A hook's thread needs the interpreter several times per call, and waits this long for it each time.
    sys.setswitchinterval(0.001)
    # We hold a connection to each primary's VM, and many containers start with room for only 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    process = _Process(file, options, hooks, relay)
    pages: dict[tuple[str, int], dict[str, Page]] = {}
    if options.health:
        pages[options.health] = {
            "/healthz": lambda: (200, b"ok\n"),
            "/readyz": lambda: _readiness(hooks, stopping, process),
        }
    if options.metrics:
        relay.observer = lambda rpc, seconds: metrics.HOOK_SECONDS.labels(rpc).observe(seconds)
        if hooks is None:
            REGISTRY.unregister(metrics.LEADER)  # its absence is what tells that no process serves hooks
        metrics.SERVES_HOOKS.set_function(lambda: bool(hooks and not hooks.waiting))
        metrics.CONFIG_REFUSED.set_function(lambda: bool(file.refusal))
        REGISTRY.register(metrics.State(process))
        pages.setdefault(options.metrics, {})["/metrics"] = lambda: (200, generate_latest())
    with ExitStack() as endpoints:
        for address, served in pages.items():
            endpoints.enter_context(serving(address, served))
        asyncio.run(process.run_until(stopping))


def _readiness(hooks: Listeners | None, stopping: threading.Event, process: "_Process") -> tuple[int, bytes]:
    """A Service must not send CloudNativePG to a replica that cannot answer."""
    if stopping.is_set():
        return 503, b"stopping\n"
    if hooks and process.is_loading():
        return 503, b"loading\n"
    return (200, b"ok\n") if hooks is None or hooks.answers else (503, b"no usable certificate\n")


class _Process:
    def __init__(self, file: ConfigFile, options: Options, hooks: Listeners | None, relay: Relay) -> None:
        self._file, self._options, self._hooks, self._relay = file, options, hooks, relay
        self._app: App | None = None
        self._caches: Caches | None = None
        self._complaints: dict[str, str] = {}  # the last that was logged, by cause
        self._began = time.monotonic()

    def is_loading(self) -> bool:
        """Until then the hooks cannot tell which restarts to hold. No trouble makes this last."""
        synced = self._caches is not None and self._caches.synced.is_set()
        return not (synced or self._complaints) and time.monotonic() - self._began < LOADING_SECONDS

    async def run_until(self, stopping: threading.Event) -> None:
        work = asyncio.create_task(self._work())
        work.add_done_callback(lambda _: stopping.set())
        await asyncio.to_thread(stopping.wait)
        log.info("stopping")
        work.cancel()
        with suppress(asyncio.CancelledError):
            await work

    async def _work(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_config())
            group.create_task(self._connect_and_run())
            while self._hooks and self._hooks.waiting:
                await asyncio.sleep(RETRY_SECONDS)
                try:
                    self._hooks.start()
                except UserError as error:
                    log.error("no hook is served over mTLS for now: %s", error)

    async def _connect_and_run(self) -> None:
        # Imported late: they take most of a second, which the startup probe should not wait for.
        import cnpg_nstance.serve.controllers  # noqa: F401
        from cnpg_nstance.kube.transport import connect, default_namespace

        gc.freeze()  # or every full collection walks all those modules while the hooks wait
        chosen = self._options.kubeconfig, self._options.context
        while True:
            try:
                namespace = environ.get("NSTANCE_NAMESPACE", "").strip() or default_namespace(*chosen)
                async with connect(*chosen) as api:
                    await self._run(api, namespace)
            except Exception as error:
                # Exiting would stop CloudNativePG from failing over.
                self._complain("kubernetes", str(error), bug=not isinstance(error, UserError | KubeError))
            await asyncio.sleep(RETRY_SECONDS)

    async def _run(self, api: KubeApi, namespace: str) -> None:
        from cnpg_nstance.postgres.controller.caches import Caches, installation_of
        from cnpg_nstance.postgres.controller.lookups import Lookups
        from cnpg_nstance.serve.controllers import App, keep_running

        options = self._options
        if self._hooks:
            # A kubeconfig that loads may still be wrong. It is read again until Kubernetes has answered.
            await installation_of(api)
            self._caches = Caches(api)
            self._relay.placements = Lookups(self._caches)
        self._complaints.pop("kubernetes", None)
        async with asyncio.TaskGroup() as group:
            # They need no config, and with them a pod whose VM is Ready starts without a leader.
            if self._caches:
                group.create_task(keep_running(self._caches.run))
            await self._wait_for_config(api, namespace)
            self._app = App(
                api,
                namespace,
                self._file,
                self._caches,
                leader_elect=options.leader_elect,
                cluster_api=options.cluster_api,
            )
            await self._app.run()

    async def _wait_for_config(self, api: KubeApi, namespace: str) -> None:
        from cnpg_nstance.kube.lease import Lease, new_identity
        from cnpg_nstance.serve.lease_note import Report

        lease, told = Lease(api, namespace, names.LEASE, new_identity()), ""
        while self._file.config is None:
            problem = self._file.problem
            with suppress(KubeError):
                if await lease.leave_note(Report(problem).encode(), replace=problem != told):
                    told = problem
            await asyncio.sleep(RETRY_SECONDS)

    async def _follow_config(self) -> None:
        file = self._file
        while True:
            if file.config is None:
                self._complain("config", file.problem)
            await asyncio.sleep(CONFIG_POLL_SECONDS)
            before, refusal = file.config, file.refusal
            file.poll(lambda config: self._app.objection(config) if self._app else "")
            if file.refusal not in ("", refusal):
                log.error("the changed config is refused, and the last good one stays: %s", file.refusal)
            if file.config and file.config is not before:
                log.info("a new config is in force")
                if self._hooks:
                    self._hooks.use(file.config)
                if self._app:
                    self._app.take_up_config()

    def _complain(self, cause: str, problem: str, *, bug: bool = False) -> None:
        if self._complaints.get(cause) != problem:
            log.error("no VM is managed for now: %s", problem, exc_info=bug)
        self._complaints[cause] = problem

    def blocked(self) -> dict[str, bool]:
        unsynced = self._caches is not None and not self._caches.synced.is_set()
        return {
            "config": self._file.config is None,
            "kubernetes": "kubernetes" in self._complaints or unsynced,
            "identity": bool(self._app and self._app.identity_problem()),
        }

    def machines(self) -> list[tuple[str, str]]:
        records = self._caches.records.values() if self._caches else []
        return [(record.status.phase, record.status.reason) for record in records]

    def inventory(self) -> Iterable[metrics.MachineInfo]:
        return self._app.inventory() if self._app else ()

    def unwritable(self) -> Iterable[tuple[str, str, str]]:
        if not (self._caches and self._caches.synced.is_set()):
            return ()
        from cnpg_nstance.postgres.controller.gauges import unwritable

        return unwritable(self._caches)

    def unclaimed_nodes(self) -> Iterable[tuple[str, str]]:
        if not (self._caches and self._caches.synced.is_set()):
            return ()
        from cnpg_nstance.postgres.controller.gauges import unclaimed_nodes

        return unclaimed_nodes(self._caches)

    def watch_ages(self) -> dict[str, float]:
        caches = self._caches
        watches = (each for each in vars(caches).values() if isinstance(each, Cache)) if caches else ()
        return {each.resource.plural: each.age for each in watches if not each.refusal}

    def shards_up(self) -> dict[str, bool]:
        shards = self._app.fleet.shards if self._app and self._app.acting() else {}
        return {name: shard.reachable for name, shard in shards.items()}

    def expiries(self) -> dict[str, float]:
        expiries = {
            f"hook-{name}": at
            for name, at in (self._hooks.certificate_expiry() if self._hooks else {}).items()
        }
        if self._app and self._app.acting() and (expiry := self._app.fleet.certificate_expiry):
            expiries["shard"] = expiry
        return expiries
