"""The life of the `serve` process once its hooks listen: endpoints, connecting, and shutting down."""

import asyncio
import gc
import logging
import resource
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from os import environ
from typing import TYPE_CHECKING

from prometheus_client import REGISTRY, generate_latest

from cnpg_nstance import metrics
from cnpg_nstance.app.endpoints import Page, serving
from cnpg_nstance.config import Config
from cnpg_nstance.errors import UserError
from cnpg_nstance.hooks import HookServer
from cnpg_nstance.hooks.relay import Relay
from cnpg_nstance.kube.cache import Cache

if TYPE_CHECKING:
    from cnpg_nstance.app.controllers import App

log = logging.getLogger(__name__)

CONNECT_RETRY_SECONDS = 10


@dataclass(frozen=True)
class Options:
    kubeconfig: str | None
    leader_elect: bool
    cluster_api: bool
    health: tuple[str, int] | None
    metrics: tuple[str, int] | None


def run(
    config: Config, options: Options, hooks: HookServer | None, relay: Relay, stopping: threading.Event
) -> None:
    """Returns once `stopping` is set, the Lease is handed over and no VM's create is in flight."""
    # A hook's thread needs the interpreter several times per call, and waits this long for it each time.
    sys.setswitchinterval(0.001)
    # We hold a connection to each primary's VM, and many containers start with room for only 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    process = _Process(config, options, hooks, relay)
    pages: dict[tuple[str, int], dict[str, Page]] = {}
    if options.health:
        pages[options.health] = {
            "/healthz": lambda: (200, b"ok\n"),
            "/readyz": lambda: (503, b"stopping\n") if stopping.is_set() else (200, b"ok\n"),
        }
    if options.metrics:
        relay.observer = lambda rpc, seconds: metrics.HOOK_SECONDS.labels(rpc).observe(seconds)
        if hooks is None:
            REGISTRY.unregister(metrics.LEADER)  # its absence is what tells that no process serves hooks
        REGISTRY.register(metrics.State(process))
        pages.setdefault(options.metrics, {})["/metrics"] = lambda: (200, generate_latest())
    with ExitStack() as endpoints:
        for address, served in pages.items():
            endpoints.enter_context(serving(address, served))
        asyncio.run(process.run_until(stopping))


class _Process:
    def __init__(self, config: Config, options: Options, hooks: HookServer | None, relay: Relay) -> None:
        self._config, self._options, self._hooks, self._relay = config, options, hooks, relay
        self._app: App | None = None

    async def run_until(self, stopping: threading.Event) -> None:
        work = asyncio.create_task(self._connect_and_run())
        work.add_done_callback(lambda _: stopping.set())
        await asyncio.to_thread(stopping.wait)
        log.info("stopping")
        work.cancel()
        with suppress(asyncio.CancelledError):
            await work

    async def _connect_and_run(self) -> None:
        # Imported late: they take most of a second, which the startup probe should not wait for.
        from cnpg_nstance.app.controllers import App
        from cnpg_nstance.kube.transport import connect, default_namespace

        gc.freeze()  # or every full collection walks all those modules while the hooks wait
        options, config = self._options, self._config
        while True:
            try:
                namespace = environ.get("NSTANCE_NAMESPACE") or default_namespace(options.kubeconfig)
                config = replace(config, environment=replace(config.environment, namespace=namespace))
                async with connect(options.kubeconfig) as api:
                    self._app = App(
                        api,
                        config,
                        postgres=self._hooks is not None,
                        leader_elect=options.leader_elect,
                        cluster_api=options.cluster_api,
                    )
                    self._relay.placements = self._app.caches
                    await self._app.run()
            except Exception as error:
                # Exiting would stop CloudNativePG from failing over.
                log.error("no VM is managed for now: %s", error, exc_info=not isinstance(error, UserError))
            await asyncio.sleep(CONNECT_RETRY_SECONDS)

    def machines(self) -> list[tuple[str, str]]:
        records = self._app.caches.records.values() if self._app and self._app.caches else []
        return [(record.status.phase, record.status.reason) for record in records]

    def inventory(self) -> Iterable[metrics.MachineInfo]:
        return self._app.inventory() if self._app else ()

    def watch_ages(self) -> dict[str, float]:
        caches = self._app.caches if self._app else None
        watches = (each for each in vars(caches).values() if isinstance(each, Cache)) if caches else ()
        return {each.resource.plural: each.age for each in watches if not each.refused}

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
