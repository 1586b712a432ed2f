"""`cnpg-nstance check`."""

from collections.abc import Sequence
from pathlib import Path

import click

from cnpg_nstance.cli.folders import PATH, filename_option, files_in, recursive_option
from cnpg_nstance.cli.output import encoded, is_for_programs, output_option
from cnpg_nstance.commands.check import Check
from cnpg_nstance.commands.preview.show import counted
from cnpg_nstance.text.wording import printable


@click.command("check")
@click.argument("files", metavar="FILE...", nargs=-1, type=PATH)
@filename_option("more", help="As FILE.")
@recursive_option
@click.option(
    "--config", "config_file", metavar="F", help="The plugin's config. Default: the one among the files."
)
@click.option("-n", "--namespace", default="default", show_default=True, help="Of manifests that name none.")
@output_option
def command(
    files: Sequence[str],
    more: Sequence[str],
    recursive: bool,
    config_file: str | None,
    namespace: str,
    output: str,
) -> None:
    """Validate Clusters and the plugin's config, offline. Exits with 1 on a fault.

    Each FILE is YAML or JSON, a folder of such files, or - for standard input.
    Objects of other kinds are skipped.
    """
    if not (files or more or config_file):
        raise click.UsageError("Name the files to check.")
    check, named = Check(), files_in([*files, *more], recursive=recursive)
    # The config may be in a folder too, under another spelling of its path.
    config_path = config_file and Path(config_file).absolute()
    named = [each for each in named if Path(each).absolute() != config_path]
    for file in dict.fromkeys([*filter(None, [config_file]), *named]):
        check.read(file, is_config=file == config_file)
    config = check.config_for_clusters(config_file)
    for source, document in check.clusters:
        check.cluster(source, document, config, namespace)
    if config:
        check.together(config)

    if is_for_programs(output):
        counts = {"clusters": len(check.clusters), "configs": len(check.configs)}
        click.echo(encoded(counts | {"faults": check.faults, "warnings": check.warnings}, output))
    else:
        _print(check, has_config=config is not None)
    if check.faults:
        raise SystemExit(1)


def _print(check: Check, *, has_config: bool) -> None:
    for warning in check.warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)
    for fault in check.faults:
        click.echo(printable(fault), err=True)
    checked = f"Checked {counted(len(check.clusters), 'Cluster')} and {counted(len(check.configs), 'config')}"
    passed = f"no fault, but {counted(len(check.warnings), 'warning')}" if check.warnings else "all is valid"
    click.echo(f"{checked}: {counted(len(check.faults), 'fault') if check.faults else passed}.")
    if check.clusters and not has_config:
        click.echo("With no valid config, types, templates and shards were not checked against one.")
