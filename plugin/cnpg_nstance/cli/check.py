"""`cnpg-nstance check`."""

from collections.abc import Sequence

import click

from cnpg_nstance.commands.check import Check
from cnpg_nstance.commands.preview.show import counted
from cnpg_nstance.text.wording import printable


@click.command("check")
@click.argument("files", metavar="FILE...", nargs=-1)
@click.option(
    "--config", "config_file", metavar="F", help="The plugin's config. Default: the one among the files."
)
@click.option("-n", "--namespace", default="default", show_default=True, help="Of manifests that name none.")
def command(files: Sequence[str], config_file: str | None, namespace: str) -> None:
    """Validate Clusters and the plugin's config, offline. Exits with 1 on a fault.

    Each FILE is YAML or JSON, or - for standard input. Objects of other kinds are skipped.
    """
    if not (files or config_file):
        raise click.UsageError("Name the files to check.")
    check = Check()
    for file in dict.fromkeys([*filter(None, [config_file]), *files]):
        check.read(file, is_config=file == config_file)
    config = check.config_for_clusters(config_file)
    for source, document in check.clusters:
        check.cluster(source, document, config, namespace)
    if config:
        check.together(config)

    for warning in check.warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)
    for fault in check.faults:
        click.echo(printable(fault), err=True)
    checked = f"Checked {counted(len(check.clusters), 'Cluster')} and {counted(len(check.configs), 'config')}"
    passed = f"no fault, but {counted(len(check.warnings), 'warning')}" if check.warnings else "all is valid"
    click.echo(f"{checked}: {counted(len(check.faults), 'fault') if check.faults else passed}.")
    if check.clusters and config is None:
        click.echo("With no valid config, types, templates and shards were not checked against one.")
    if check.faults:
        raise SystemExit(1)
