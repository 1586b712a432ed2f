"""`cnpg-nstance wait`."""

import click

from cnpg_nstance.cli.common import kubeconfig_option, namespace_option, with_kubernetes
from cnpg_nstance.commands.wait import wait_until_as_wanted
from cnpg_nstance.text.values import parse_duration
from cnpg_nstance.text.wording import printable, quoted


def _seconds(context: click.Context, parameter: click.Parameter, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError:
        raise click.BadParameter(f"{quoted(text)} is no duration. Write it as 90s, 10m or 1h30m.") from None


@click.command("wait")
@click.argument("cluster")
@namespace_option
@click.option(
    "--timeout",
    metavar="DURATION",
    default="30m",
    show_default=True,
    callback=_seconds,
    help="As in 90s, 10m or 1h30m. With 0 it only checks.",
)
@kubeconfig_option
def command(cluster: str, namespace: str | None, timeout: float, kubeconfig: str | None) -> None:
    """Block until a Cluster's VMs are as wanted.

    Exits with 0 once they are, and with 1 if the time runs out or waiting cannot help.
    """
    with_kubernetes(
        kubeconfig,
        namespace or None,
        lambda api, ns: wait_until_as_wanted(api, ns, cluster, timeout, lambda s: click.echo(s, err=True)),
    )
    click.echo(f"The VMs of {printable(cluster)} are as wanted.")
