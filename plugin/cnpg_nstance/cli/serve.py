"""`cnpg-nstance serve`. The hooks listen first; all that is slow to import comes after."""

import logging
import os
import signal
import threading
from pathlib import Path

import click

from cnpg_nstance.errors import UserError
from cnpg_nstance.hooks.listeners import Listeners
from cnpg_nstance.hooks.relay import Relay
from cnpg_nstance.hooks.server import TlsListener
from cnpg_nstance.serve.config_file import ConfigFile
from cnpg_nstance.telemetry.logs import log_as_json
from cnpg_nstance.text.addresses import split_address

log = logging.getLogger(__name__)

HOOK_GRACE_SECONDS = 10
_FILE = click.Path(path_type=Path)


def _bind_address(_: click.Context, __: click.Parameter, value: str) -> tuple[str, int] | None:
    try:
        return None if value in ("", "0") else split_address(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is not HOST:PORT or :PORT. Use 0 to turn it off.") from None


@click.command("serve")
@click.option(
    "--config", "config_file", type=_FILE, required=True, help="The Nstance operator's config file."
)
@click.option("--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, else the pod's service account.")
@click.option("--context", metavar="NAME", help="Of the kubeconfig. Default: its current one.")
@click.option("--server-address", metavar="HOST:PORT", help="Serve the hooks over mTLS here.")
@click.option("--server-cert", type=_FILE, help="Our certificate.")
@click.option("--server-key", type=_FILE, help="Its key.")
@click.option("--client-cert", type=_FILE, help="The operator's certificate, or the CA that issues it.")
@click.option(
    "--fallback-client-cert",
    type=_FILE,
    help="The operator's certificate, trusted while --client-cert is unusable.",
)
@click.option("--plugin-path", type=_FILE, metavar="DIR", help="Serve the hooks on DIR/cnpg.nstance.dev.")
@click.option(
    "--leader-elect", is_flag=True, help="Act only while holding a Lease. All replicas serve hooks."
)
@click.option("--cluster-api", is_flag=True, help="Run Nstance's Cluster API controllers.")
@click.option(
    "--health-probe-bind-address",
    "health",
    default="0",
    callback=_bind_address,
    help="For /healthz and /readyz.",
)
@click.option("--metrics-bind-address", "metrics", default="0", callback=_bind_address, help="For /metrics.")
@click.option(
    "--log-level", type=click.Choice(["debug", "info", "warning"]), default="info", show_default=True
)
def command(
    config_file: Path,
    kubeconfig: str | None,
    context: str | None,
    server_address: str | None,
    server_cert: Path | None,
    server_key: Path | None,
    client_cert: Path | None,
    fallback_client_cert: Path | None,
    plugin_path: Path | None,
    leader_elect: bool,
    cluster_api: bool,
    health: tuple[str, int] | None,
    metrics: tuple[str, int] | None,
    log_level: str,
) -> None:
    """Run the plugin."""
    tls = None
    if server_address and server_cert and server_key and client_cert:
        tls = TlsListener(server_address, server_cert, server_key, client_cert, fallback_client_cert)
    elif server_address or server_cert or server_key or client_cert:
        raise UserError("mTLS needs all of --server-address, --server-cert, --server-key and --client-cert.")
    if not (tls or plugin_path or cluster_api):
        raise UserError("Nothing to serve: give --server-address with its certificates, or --plugin-path.")
    settings = ConfigFile(config_file, os.environ)
    # A process with hooks goes on without a config, since CloudNativePG fails nothing over without them.
    if settings.problem and not (tls or plugin_path):
        raise UserError(settings.problem)
    log_as_json(log_level)

    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    relay = Relay()
    hooks = Listeners(settings.config, relay, tls, plugin_path) if tls or plugin_path else None
    try:
        if hooks:
            hooks.start()
        from cnpg_nstance.serve.process import Options, run

        options = Options(kubeconfig, context, leader_elect, cluster_api, health, metrics)
        run(settings, options, hooks, relay, stopping)
    finally:
        if hooks:
            hooks.stop(HOOK_GRACE_SECONDS)
