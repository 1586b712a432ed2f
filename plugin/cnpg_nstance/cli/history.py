"""`cnpg-nstance history`."""

import click

from cnpg_nstance.cli.common import kubeconfig_options, namespace_option, with_kubernetes
from cnpg_nstance.cli.completion import cluster_names
from cnpg_nstance.cli.output import encoded, is_for_programs, output_option, say
from cnpg_nstance.commands.history import read_history
from cnpg_nstance.postgres.history.stored import Entry
from cnpg_nstance.text.tables import table
from cnpg_nstance.text.values import parse_time

_HEADER = ("STARTED", "INSTANCE", "CAUSE", "OUTCOME", "TOOK", "NO PRIMARY", "FROM", "TO")


def _a_name(context: click.Context, parameter: click.Parameter, text: str) -> str:
    if not text:
        raise click.BadParameter("name a Cluster.")
    return text


@click.command("history")
@click.argument("cluster", shell_complete=cluster_names, callback=_a_name)
@namespace_option
@output_option
@kubeconfig_options
def command(cluster: str, namespace: str | None, output: str) -> None:
    """Show a Cluster's moves and losses, with the seconds that it had no primary."""
    entries = with_kubernetes(namespace or None, lambda api, within: read_history(api, within, cluster))
    if is_for_programs(output):
        click.echo(encoded(entries, output))
    elif entries:
        click.echo("\n".join(table(_HEADER, map(_cells, entries))))
    else:
        say(f"No instance of {cluster} has moved or lost its VM.")


def _cells(entry: Entry) -> tuple[str, ...]:
    started, ended = parse_time(entry.started), parse_time(entry.ended)
    took = f"{ended - started:.0f}s" if started and ended else ""
    down = f"{entry.seconds_without_primary:g}s"
    return entry.started, entry.instance, entry.cause, entry.outcome, took, down, entry.source, entry.target
