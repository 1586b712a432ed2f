"""`cnpg-nstance status`."""

import json
import time
from collections.abc import Sequence

import click
import msgspec

from cnpg_nstance.cli.common import kubeconfig_option, namespace_option, with_kubernetes
from cnpg_nstance.postgres.overview import Row, overview
from cnpg_nstance.values import parse_time
from cnpg_nstance.wording import printable


@click.command("status")
@namespace_option
@click.option("-A", "--all-namespaces", is_flag=True)
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table")
@kubeconfig_option
def command(namespace: str | None, all_namespaces: bool, output: str, kubeconfig: str | None) -> None:
    """Show each instance's VM, and why anything waits."""
    rows = with_kubernetes(kubeconfig, "" if all_namespaces else namespace, overview)
    if output == "json":
        click.echo(as_json(rows))
    elif rows:
        click.echo(as_text(rows, namespaces=all_namespaces))
    else:
        click.echo("No Cluster uses the plugin" + ("." if all_namespaces else " in this namespace. Try -A."))


def as_json(rows: Sequence[Row]) -> str:
    """In ASCII, since msgspec would leave direction marks and some control characters as they are."""
    return json.dumps(msgspec.to_builtins(rows), indent=2)


def as_text(rows: Sequence[Row], *, namespaces: bool = False) -> str:
    """Plain columns that are never cut short, so that ids can be copied and lines searched."""
    header = (
        "NAMESPACE",
        "CLUSTER",
        "INSTANCE",
        "ROLE",
        "VM",
        "TYPE",
        "ZONE",
        "NODE",
        "AGE",
        "PHASE",
        "REASON",
    )
    cells = [
        (r.namespace, r.cluster, r.instance, r.role, r.vm, r.type, r.zone, r.node, age(r), r.phase, r.reason)
        for r in rows
    ]
    table = [[printable(cell) or "-" for cell in line[0 if namespaces else 1 :]] for line in (header, *cells)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    notes = [f"{r.namespace}/{r.instance or r.machine or r.cluster}: {r.message}" for r in rows if r.message]
    return "\n".join([*lines, "", *map(printable, notes)] if notes else lines)


def age(row: Row) -> str:
    if not row.created:
        return ""
    seconds = max(int(time.time() - (parse_time(row.created) or 0)), 0)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
