"""`cnpg-nstance sandbox`."""

import logging
import math
import os
import shlex
from pathlib import Path
from typing import Any

import click

from cnpg_nstance.cli.output import encoded, is_for_programs, output_option
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.control import ask
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.folder import Folder
from cnpg_nstance.sandbox.simulated.providers import CLOUDS
from cnpg_nstance.sandbox.tools import MISSING_EXTRA
from cnpg_nstance.text.tables import table

_YEAR = 365 * 24 * 3600


def _seconds(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not (math.isfinite(value) and 0 <= value <= _YEAR):
        raise click.BadParameter(f"must be between 0 and {_YEAR} seconds.")
    return value


_folder = click.option(
    "--dir",
    "root",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The sandbox's folder.",
)


@click.group("sandbox")
def command() -> None:
    """Run the plugin on this machine, with a real Kubernetes API and simulated VMs."""


@command.command()
@_folder
@click.option(
    "--boot-seconds",
    default=1.0,
    show_default=True,
    callback=_seconds,
    help="From a VM's launch to its Node.",
)
@click.option("--no-plugin", is_flag=True, help="Leave starting the plugin to you: see sandbox.json.")
@click.option(
    "--operator",
    type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path),
    help="Run CloudNativePG's own `manager` program in place of the stand-in.",
)
@click.option(
    "--shard-generation",
    type=click.Choice(["old", "new"]),
    default="new",
    show_default=True,
    help="Old shards cannot create on-demand instances.",
)
@click.option(
    "--cloud",
    type=click.Choice(list(CLOUDS)),
    help="Name VMs and Nodes as this cloud does. aws and gcp delete dead Nodes; proxmox sets no providerID.",
)
def up(root: Path, **flags: Any) -> None:
    """Start an empty sandbox, and run it until Ctrl-C or SIGTERM."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC reports each plugin restart on the terminal
    try:
        from cnpg_nstance.sandbox import runner
    except ModuleNotFoundError as error:
        if error.name != "jwt":
            raise
        raise UserError(MISSING_EXTRA) from None
    folder = Folder(root)

    def announce(summary: Json) -> None:
        click.echo("The sandbox is ready. In another terminal:\n")
        click.echo(f"  export KUBECONFIG={shlex.quote(summary['kubeconfig'])}")
        click.echo(f"  alias kubectl={shlex.quote(summary['kubectl'])}")
        if flags["no_plugin"]:
            click.echo(f"  {shlex.join(summary['plugin_command'])}")
        click.echo(f"\nLogs are in {folder.logs}. Ctrl-C stops it.")

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s: %(message)s")
    runner.up(folder, runner.Options(**flags), announce)


@command.command()
@_folder
@output_option
def vms(root: Path, output: str) -> None:
    """List the VMs that exist in the simulated cloud."""
    found = ask(root, "vms")
    if is_for_programs(output):
        click.echo(encoded(found, output))
    elif not found:
        click.echo("No VMs.")
    else:
        header = [field.replace("_", " ").upper() for field in found[0]]
        click.echo("\n".join(table(header, (list(vm.values()) for vm in found))))


@command.command()
@_folder
@click.argument("nodes", metavar="NODE...", nargs=-1, required=True)
@click.option(
    "--deadline",
    default=300.0,
    show_default=True,
    callback=_seconds,
    help="Seconds until the shard deletes the VMs. The clouds aws and gcp take them sooner.",
)
def drain(root: Path, nodes: tuple[str, ...], deadline: float) -> None:
    """Have the shards give notice that these Nodes' VMs will be deleted."""
    ask(root, "drain", nodes=nodes, deadline=deadline)
    click.echo(f"Notice given for {', '.join(nodes)}: at most {deadline:g} s to go.")


@command.command()
@_folder
@click.argument("node")
def kill(root: Path, node: str) -> None:
    """Lose this Node's VM at once, without notice."""
    ask(root, "kill", node=node)
    click.echo(f"The VM of {node} is gone.")


@command.command()
@_folder
@click.argument("name", metavar="NAME", type=click.Choice([each.value for each in Fault]))
@click.argument("scope", required=False)
@click.option("--off", is_flag=True, help="End the fault: for SCOPE, or without one for every scope.")
def fault(root: Path, name: str, scope: str | None, off: bool) -> None:
    """Switch a fault on for SCOPE, or for everything ('*').

    \b
    For a shard, TYPE, SHARD/TYPE, group or instance id:
      sold_out       A VM cannot be launched
      status_error   The cloud cannot say how a VM is
      never_join     A VM launched now never becomes a Node
      bad_image      PostgreSQL never starts on a VM launched now
      hold_boot      A VM does not become a Node yet
      hold_driver    The storage driver does not start on a new Node yet
    For NAMESPACE, or NAMESPACE/NAME of a pod, an instance or a Cluster:
      hold_job       A Job keeps running
      hold_shutdown  A deleted pod stays
      postgres_down  An instance is not Ready and does not answer
      no_streaming   A replica is Ready, but receives no WAL
      no_status      An instance is Ready, but does not answer for its status
    For NAMESPACE, NAMESPACE/CLAIM or a Node:
      hold_detach    A volume stays attached
    For a Node:
      hang           The VM runs, but its kubelet and pods are silent
    For a shard:
      shard_amnesia  It no longer knows the VMs that it had
    """
    scopes = ask(root, "checked_fault", name=name, scope=scope, on=not off)
    click.echo(f"{name} is on for {', '.join(scopes)}." if scopes else f"{name} is off.")
