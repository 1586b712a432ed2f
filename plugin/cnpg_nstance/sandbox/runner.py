"""`sandbox up`: starts every part, watches over them, and removes them."""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import yaml

from cnpg_nstance import names
from cnpg_nstance.certificates import CertificateFiles, generate_certificates
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.resources import CRDS, Json
from cnpg_nstance.kube.transport import connect
from cnpg_nstance.nstance.types import Generation
from cnpg_nstance.sandbox import control, realoperator
from cnpg_nstance.sandbox.actions import Actions
from cnpg_nstance.sandbox.controlplane import ControlPlane, control_plane
from cnpg_nstance.sandbox.folder import Folder
from cnpg_nstance.sandbox.hookclient import GrpcPlugin
from cnpg_nstance.sandbox.objects import condition
from cnpg_nstance.sandbox.processes import LOOPBACK, START_TIMEOUT, Child
from cnpg_nstance.sandbox.shards import Shards
from cnpg_nstance.sandbox.simulated.postgres import Postgres
from cnpg_nstance.sandbox.simulation import Simulation
from cnpg_nstance.sandbox.standin.plugins import PluginError
from cnpg_nstance.sandbox.statusports import StatusPorts
from cnpg_nstance.sandbox.world import World
from cnpg_nstance.text.files import write_whole

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# The API server holds up, by two seconds, each create of a kind whose CRD is younger than this.
_NEW_CRD_SECONDS = 5


@dataclass(frozen=True)
class Options:
    boot_seconds: float
    no_plugin: bool
    operator: Path | None
    shard_generation: Generation
    cloud: str | None
    other_plugins: tuple[Path, ...] = ()  # sockets, each named after its plugin
    actions: type[Actions] = Actions
    postgres: type[Postgres] = Postgres


def up(folder: Folder, options: Options, on_ready: Callable[[Json], None]) -> None:
    """Returns after SIGINT or SIGTERM. `on_ready` gets the content of sandbox.json."""

    def interrupt(*_: object) -> None:
        _handle_signals(signal.SIG_IGN)  # a second signal must not cut the clean-up short
        raise KeyboardInterrupt

    _handle_signals(interrupt)
    with suppress(KeyboardInterrupt), folder.claimed(), control_plane(folder.state, folder.logs) as plane:
        asyncio.run(_Sandbox(folder, options, plane).run(on_ready))


def _handle_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


class _Sandbox:
    def __init__(self, folder: Folder, options: Options, plane: ControlPlane) -> None:
        self._folder = folder
        self._options = options
        self._plane = plane
        self._plugin: Child | None = None
        self._plugin_command: list[str] = []

    async def run(self, on_ready: Callable[[Json], None]) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(self._run(on_ready))

        def stop(*_: object) -> None:
            _handle_signals(signal.SIG_IGN)
            loop.call_soon_threadsafe(task.cancel)

        _handle_signals(stop)
        try:
            await task
        except* asyncio.CancelledError:
            pass
        except* UserError as group:
            raise group.exceptions[0] from None
        finally:
            _handle_signals(signal.SIG_IGN)

    async def _run(self, on_ready: Callable[[Json], None]) -> None:
        folder, options = self._folder, self._options
        async with AsyncExitStack() as stack:
            api = await stack.enter_async_context(connect(self._plane.kubeconfig))
            address = _reserve_address(stack)
            certificates = generate_certificates(folder.state / "certs")
            self._plugin_command = self._command(address, certificates)
            plugins = {path.name: GrpcPlugin.over_socket(path) for path in options.other_plugins}
            plugins[names.PLUGIN] = GrpcPlugin.over_tls(address, certificates)
            for plugin in plugins.values():
                stack.push_async_callback(plugin.close)

            for_stand_in = None if options.operator else plugins
            simulation = Simulation(
                World(api), options.boot_seconds, for_stand_in, options.cloud, options.postgres
            )
            shards = await stack.enter_async_context(Shards(simulation.cloud, options.shard_generation))
            await shards.publish_credentials(api)
            folder.config.write_text(yaml.safe_dump(shards.plugin_config(), sort_keys=False))
            stack.callback(StatusPorts(simulation, folder.state).close)
            group = await stack.enter_async_context(asyncio.TaskGroup())
            group.create_task(simulation.run())
            await simulation.started.wait()

            await self._start_programs(plugins[names.PLUGIN])
            stack.callback(
                (await control.serve(folder.control_socket, options.actions(simulation, shards))).close
            )
            await self._outwait_new_crds(api)
            on_ready(self._write_summary())
            await self._supervise()

    def _command(self, address: str, certificates: CertificateFiles) -> list[str]:
        flags = {
            "--config": self._folder.config,
            "--kubeconfig": self._plane.plugin_kubeconfig,
            "--server-address": address,
            "--server-cert": certificates.server_cert,
            "--server-key": certificates.server_key,
            "--client-cert": certificates.client_cert,
            "--plugin-path": self._folder.plugin_sockets,
        }
        words = [str(word) for flag in flags.items() for word in flag]
        return [sys.executable, "-P", "-m", "cnpg_nstance", "serve", *words]

    def _start_plugin(self) -> Child:
        # The user's own NSTANCE_* settings are for their real installation.
        env = {name: value for name, value in os.environ.items() if not name.startswith("NSTANCE_")}
        return self._plane.children.start("plugin", self._plugin_command, env=env)

    async def _start_programs(self, hooks: GrpcPlugin) -> None:
        async def plugin_ready() -> bool:
            with suppress(PluginError):
                await hooks.probe()
                return True
            return False

        async def manager_ready() -> bool:
            return realoperator.manager_ready(manager)

        if program := self._options.operator:
            manager = realoperator.start_manager(
                program, self._plane, self._folder, self._options.other_plugins
            )
        if not self._options.no_plugin:
            self._plugin = self._start_plugin()
            await _until(plugin_ready, self._plugin)
        if program:
            await _until(manager_ready, manager)

    async def _outwait_new_crds(self, api: KubeApi) -> None:
        established = [
            condition(crd, "Established").get("lastTransitionTime") for crd in await api.list(CRDS)
        ]
        latest = datetime.fromisoformat(max(filter(None, established))).timestamp()
        await asyncio.sleep(min(latest - time.time(), 0) + _NEW_CRD_SECONDS)

    def _write_summary(self) -> Json:
        summary = {
            "kubeconfig": str(self._plane.kubeconfig),
            "kubectl": str(self._plane.kubectl),
            "plugin_command": self._plugin_command,
        }
        write_whole(self._folder.summary, json.dumps(summary, indent=2).encode() + b"\n")
        return summary

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self._plugin and self._plugin.process.poll() is not None:
                log.warning("the plugin exited and is started again; see %s", self._plugin.log)
                self._plugin = self._start_plugin()
            self._plane.children.check(but="plugin")


def _reserve_address(stack: AsyncExitStack) -> str:
    """Bound and not listening: the plugin can listen there, and nothing else is handed the port."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind((LOOPBACK, 0))
    return f"{LOOPBACK}:{holder.getsockname()[1]}"


async def _until(ready: Callable[[], Awaitable[bool]], child: Child) -> None:
    try:
        async with asyncio.timeout(START_TIMEOUT):
            while not await ready():
                child.check()
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise child.too_slow() from None
