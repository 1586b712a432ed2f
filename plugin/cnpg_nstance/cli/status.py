"""`cnpg-nstance status`."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence

import click
import msgspec

from cnpg_nstance.cli.common import kubeconfig_option, namespace_option, warn, with_kubernetes
from cnpg_nstance.cnpg.sizing import in_words
from cnpg_nstance.commands.cluster_objects import no_such_cluster, read_listings
from cnpg_nstance.commands.plugin_state import Leader, read_leader
from cnpg_nstance.commands.status import Row, overview
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Throttled, Unavailable
from cnpg_nstance.postgres.record import joint_revision
from cnpg_nstance.text.tables import table
from cnpg_nstance.text.values import parse_time
from cnpg_nstance.text.wording import printable

WATCH_SECONDS = 1
# A look at a large fleet takes long. Resting for this many times as long spares the API server.
WATCH_REST = 4
COLUMNS = (
    *("NAMESPACE", "CLUSTER", "INSTANCE", "ROLE", "POD", "MACHINE", "VM", "TYPE", "REVISION"),
    *("ZONE", "NODE", "AGE", "PHASE", "REASON"),
)


@click.command("status")
@click.argument("cluster", default="", metavar="[CLUSTER]")
@namespace_option
@click.option("-A", "--all-namespaces", is_flag=True)
@click.option("--outdated", is_flag=True, help="Only the instances that are due to leave their VM.")
@click.option("-w", "--watch", is_flag=True, help="Print it again at each change, until interrupted.")
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table")
@kubeconfig_option
def command(
    cluster: str,
    namespace: str | None,
    all_namespaces: bool,
    outdated: bool,
    watch: bool,
    output: str,
    kubeconfig: str | None,
) -> None:
    """Show each instance's VM, and why anything waits."""

    async def look(api: KubeApi, namespace: str) -> tuple[list[Row], Leader | None]:
        rows, leader = await overview(api, namespace, cluster), await read_leader(api, time.time())
        return [row for row in rows if row.outdated or not outdated], leader

    def show(rows: list[Row], warnings: list[str]) -> None:
        if output == "json":
            click.echo(as_json(rows))
        elif rows:
            click.echo(as_text(rows, namespaces=all_namespaces) + "\n" * watch)
        elif outdated:
            if not warnings:
                click.echo("Nothing is outdated.", err=True)  # so that a script can test for no output
        elif cluster:
            click.echo(f"Cluster {printable(cluster)} has no VM, and asks for none.")
        else:
            where = "." if all_namespaces else " in this namespace. Try -A."
            click.echo(f"No Cluster uses the plugin{where}")

    async def work(api: KubeApi, namespace: str) -> None:
        rows, leader = await look(api, namespace)
        warnings = _warnings(leader)
        if cluster and not rows and not await read_listings(api, namespace, cluster):
            raise await no_such_cluster(api, namespace, cluster)
        show(rows, warnings)
        for warning in warnings:
            warn(warning)
        if outdated and leader and any(leader.doubts()) and not (rows or watch):
            raise UserError("It cannot be told whether anything is outdated.")
        took = 0.0
        while watch:
            await asyncio.sleep(max(WATCH_SECONDS, WATCH_REST * took))
            shown, warned, began = rows, warnings, time.monotonic()
            try:
                rows, leader = await look(api, namespace)
                warnings, took = _warnings(leader), time.monotonic() - began
            except (Unavailable, Throttled) as error:
                warnings = [str(error)]
            if rows != shown:
                show(rows, warnings)
            for warning in warnings:
                if warning not in warned:
                    warn(warning)

    with_kubernetes(kubeconfig, "" if all_namespaces else namespace, work)


def _warnings(leader: Leader | None) -> list[str]:
    return list(filter(None, (leader.trouble, *leader.doubts()))) if leader else []


def as_json(rows: Sequence[Row]) -> str:
    """In ASCII, since msgspec would leave direction marks and some control characters as they are."""
    return json.dumps(msgspec.to_builtins(rows), indent=2)


def as_text(rows: Sequence[Row], *, namespaces: bool = False) -> str:
    first = 0 if namespaces else 1
    lines = table(COLUMNS[first:], (_cells(row)[first:] for row in rows))
    notes = [f"{r.namespace}/{r.instance or r.machine or r.cluster}: {n}" for r in rows for n in _notes(r)]
    return "\n".join([*lines, "", *map(printable, notes)] if notes else lines)


def _cells(row: Row) -> tuple[str, ...]:
    return (
        *(row.namespace, row.cluster, row.instance, row.role, row.pod, row.machine, row.vm),
        f"{row.type}(fallback)" if row.fallback else row.type,
        joint_revision(row.revision, row.template_revision),
        *(row.zone, row.node, age(row), row.phase, row.reason),
    )


def _notes(row: Row) -> Iterator[str]:
    if row.outdated:
        yield f"Outdated: {row.outdated}"
    if row.fallback:
        wanted = row.instead_of or "the template's own"
        yield f"{row.machine} is of the fallback type {row.type}, in place of {wanted}"
    if row.sizing:
        yield f"Sizing: {in_words(row.sizing)}"
    if row.message:
        yield row.message


def age(row: Row) -> str:
    if not row.created:
        return ""
    seconds = max(int(time.time() - (parse_time(row.created) or 0)), 0)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
