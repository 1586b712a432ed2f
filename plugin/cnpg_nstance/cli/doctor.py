"""`cnpg-nstance doctor`."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cnpg_nstance.cli.common import kubeconfig_options, with_kubernetes
from cnpg_nstance.cli.output import addressed, encoded, is_for_programs, output_option
from cnpg_nstance.kube.api import KubeApi

if TYPE_CHECKING:
    from cnpg_nstance.commands.doctor.facts import Facts


@click.command("doctor")
@click.option(
    "--config",
    "config_file",
    type=click.Path(path_type=Path),
    help="The plugin's config. Default: the ConfigMap that the install mounts.",
)
@click.option("-n", "--namespace", help="The plugin's namespace. Default: where the install is found.")
@click.option("--uninstall", is_flag=True, help="List what stands in the way of removing the plugin.")
@output_option
@kubeconfig_options
def command(config_file: Path | None, namespace: str | None, uninstall: bool, output: str) -> None:
    """Check an installation and name each fix. Changes nothing; exits with 1 if a check fails."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Imported here, so that --help need not load gRPC.
    from cnpg_nstance.commands.doctor.findings import Level
    from cnpg_nstance.commands.doctor.reading import Reader
    from cnpg_nstance.commands.doctor.report import HEALTH, UNINSTALL, as_data, as_text, count, run

    async def read(api: KubeApi, fallback: str) -> "Facts":
        return await Reader(api, os.environ, time.time()).read(namespace or None, fallback, config_file)

    found = run(UNINSTALL if uninstall else HEALTH, with_kubernetes(None, read))
    click.echo(encoded(as_data(found), output) if is_for_programs(output) else addressed(as_text(found)))
    if count(found, Level.FAILURE):
        raise SystemExit(1)
