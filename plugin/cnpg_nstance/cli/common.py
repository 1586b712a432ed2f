"""What the commands that talk to Kubernetes share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.text.wording import printable

T = TypeVar("T")

kubeconfig_option = click.option(
    "--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, else ~/.kube/config."
)
namespace_option = click.option("-n", "--namespace", help="Default: that of the kubeconfig's context.")


def with_kubernetes(
    kubeconfig: str | None, namespace: str | None, work: Callable[[KubeApi, str], Awaitable[T]]
) -> T:
    # Imported here, so that --help need not load the kubernetes package.
    from cnpg_nstance.kube.transport import connect, default_namespace

    async def connected() -> T:
        async with connect(kubeconfig) as api:
            return await work(api, default_namespace(kubeconfig) if namespace is None else namespace)

    try:
        return asyncio.run(connected())
    except KubeError as error:
        raise UserError(f"{printable(str(error))}. Check the kubeconfig and its permissions.") from None
    except KeyboardInterrupt:
        raise click.exceptions.Exit(130) from None


def say(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def warn(text: str) -> None:
    click.echo(f"Warning: {printable(text)}.", err=True)
