"""`cnpg-nstance replace`."""

import click

from cnpg_nstance.cli.common import kubeconfig_option, namespace_option, with_kubernetes
from cnpg_nstance.postgres.replace import ask_for_replacement


@click.command("replace")
@click.argument("instance")
@namespace_option
@click.option(
    "--assume-lost",
    is_flag=True,
    help="Your word that the VM is off, when its shard cannot say. Its volumes are detached by force: "
    "if it still runs, they can be corrupted.",
)
@kubeconfig_option
def command(instance: str, namespace: str | None, assume_lost: bool, kubeconfig: str | None) -> None:
    """Ask for, or approve, an instance's move to a fresh VM."""
    click.echo(
        with_kubernetes(
            kubeconfig,
            namespace,
            lambda api, ns: ask_for_replacement(api, ns, instance, assume_lost=assume_lost),
        )
    )
