"""`cnpg-nstance wait`."""

import click

from cnpg_nstance.cli.common import (
    all_namespaces_option,
    kubeconfig_options,
    namespace_option,
    with_kubernetes,
)
from cnpg_nstance.cli.completion import cluster_names
from cnpg_nstance.cli.output import output_option, say
from cnpg_nstance.cli.status import print_rows
from cnpg_nstance.commands.status import overview
from cnpg_nstance.commands.wait import wait_until_as_wanted
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.text.values import parse_duration
from cnpg_nstance.text.wording import quoted


def _seconds(context: click.Context, parameter: click.Parameter, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError:
        raise click.BadParameter(f"{quoted(text)} is no duration. Write it as 90s, 10m or 1h30m.") from None


@click.command("wait")
@click.argument("cluster", default="", metavar="[CLUSTER]", shell_complete=cluster_names)
@namespace_option
@click.option("--all", "every", is_flag=True, help="Every Cluster of the namespace that uses the plugin.")
@all_namespaces_option
@click.option(
    "--timeout",
    metavar="DURATION",
    default="30m",
    show_default=True,
    callback=_seconds,
    help="As in 90s, 10m or 1h30m. With 0 it only checks.",
)
@output_option
@kubeconfig_options
def command(
    cluster: str, namespace: str | None, every: bool, all_namespaces: bool, timeout: float, output: str
) -> None:
    """Block until a Cluster's VMs are as wanted.

    Exits with 0 once they are, and with 1 if the time runs out or waiting cannot help. With -o it then
    prints what `status` does.
    """
    if bool(cluster) == (every or all_namespaces):
        raise click.UsageError("Either name a CLUSTER, or give --all or -A.")

    async def work(api: KubeApi, namespace: str) -> None:
        await wait_until_as_wanted(api, namespace, cluster, timeout, lambda line: say(line, aside=True))
        if output == "text":
            say(f"The VMs of {cluster or 'every Cluster'} are as wanted.")
        else:
            print_rows(await overview(api, namespace, cluster), output, namespaces=all_namespaces)

    with_kubernetes("" if all_namespaces else namespace or None, work)
