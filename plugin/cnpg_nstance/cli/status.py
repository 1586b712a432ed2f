"""`cnpg-nstance status`."""

import asyncio
import os
import shutil
import sys
import time
from collections.abc import Sequence

import click

from cnpg_nstance.cli.common import (
    all_namespaces_option,
    kubeconfig_options,
    namespace_option,
    with_kubernetes,
)
from cnpg_nstance.cli.completion import cluster_names
from cnpg_nstance.cli.output import addressed, encoded, is_for_programs, output_option, say, warn
from cnpg_nstance.cli.status_text import as_text, progress_text
from cnpg_nstance.commands.cluster_objects import no_such_cluster, read_listings, rest_after
from cnpg_nstance.commands.plugin_state import Leader, read_leader
from cnpg_nstance.commands.progress import Progress, progress_of
from cnpg_nstance.commands.status import overview
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Throttled, Unavailable
from cnpg_nstance.postgres.standing.rows import Row


@click.command("status")
@click.argument("cluster", default="", metavar="[CLUSTER]", shell_complete=cluster_names)
@namespace_option
@all_namespaces_option
@click.option("--outdated", is_flag=True, help="Only the instances that are due to leave their VM.")
@click.option("-w", "--watch", is_flag=True, help="Print it again at each change, until interrupted.")
@output_option
@kubeconfig_options
def command(
    cluster: str, namespace: str | None, all_namespaces: bool, outdated: bool, watch: bool, output: str
) -> None:
    """Show each instance's VM, and why anything waits."""

    async def look(api: KubeApi, namespace: str) -> tuple[list[Row], Progress, Leader | None]:
        rows, leader = await overview(api, namespace, cluster), await read_leader(api, time.time())
        return [row for row in rows if row.outdated or not outdated], progress_of(rows), leader

    def show(rows: list[Row], progress: Progress, warnings: list[str]) -> None:
        if is_for_programs(output):
            print_rows(rows, output)
        elif rows:
            print_rows(rows, output, namespaces=all_namespaces)
            if progress.total > 1 and progress.done < progress.total:
                click.echo(f"\n{progress_text(progress)}")
            click.echo(nl=watch)
        elif outdated:
            if not warnings:
                say("Nothing is outdated.", aside=True)  # so that a script can test for no output
        elif cluster:
            say(f"Cluster {cluster} has no VM, and asks for none.")
        else:
            say("No Cluster uses the plugin" + ("." if all_namespaces else " in this namespace. Try -A."))

    async def work(api: KubeApi, namespace: str) -> None:
        rows, progress, leader = await look(api, namespace)
        warnings = _warnings(leader)
        if cluster and not rows and not await read_listings(api, namespace, cluster):
            raise await no_such_cluster(api, namespace, cluster)
        show(rows, progress, warnings)
        for warning in warnings:
            warn(warning)
        if outdated and leader and (leader.refusal or any(leader.doubts())) and not (rows or watch):
            raise UserError("It cannot be told whether anything is outdated.")
        took = 0.0
        while watch:
            await asyncio.sleep(rest_after(took))
            shown, warned, began = rows, warnings, time.monotonic()
            try:
                rows, progress, leader = await look(api, namespace)
                warnings, took = _warnings(leader), time.monotonic() - began
            except (Unavailable, Throttled) as error:
                warnings = [str(error)]
            if rows != shown:
                show(rows, progress, warnings)
            for warning in warnings:
                if warning not in warned:
                    warn(warning)

    with_kubernetes("" if all_namespaces else namespace, work)


def print_rows(rows: Sequence[Row], output: str, *, namespaces: bool = False) -> None:
    if is_for_programs(output):
        click.echo(encoded(rows, output))
    else:
        # A pipe gets the same columns every time.
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else 0
        click.echo(addressed(as_text(rows, namespaces=namespaces, wide=output == "wide", width=width)))


def _warnings(leader: Leader | None) -> list[str]:
    return list(filter(None, (leader.trouble, leader.refusal, *leader.doubts()))) if leader else []
