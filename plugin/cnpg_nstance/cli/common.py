"""What the commands that talk to Kubernetes share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.text.wording import printable

T = TypeVar("T")


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    context.meta[f"--{option.name}"] = value


def _context_names(context: click.Context, option: click.Parameter, start: str) -> list[str]:
    from cnpg_nstance.kube.transport import context_names

    try:
        return [name for name in context_names(context.meta.get("--kubeconfig")) if name.startswith(start)]
    except UserError:
        return []


def kubeconfig_options(command: Callable[..., T]) -> Callable[..., T]:
    """The command gets neither as an argument: `chosen_kubeconfig` has them."""
    kept: dict[str, Any] = {"callback": _remember, "expose_value": False}
    file = click.option(
        "--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, else ~/.kube/config.", **kept
    )
    context = click.option(
        "--context",
        metavar="NAME",
        help="Of the kubeconfig. Default: its current one.",
        shell_complete=_context_names,
        **kept,
    )
    return file(context(command))


namespace_option = click.option("-n", "--namespace", help="Default: that of the kubeconfig's context.")
all_namespaces_option = click.option("-A", "--all-namespaces", is_flag=True, help="In every namespace.")


def chosen_kubeconfig() -> tuple[str | None, str | None]:
    """The file and the context that the running command was given."""
    meta = click.get_current_context().meta
    return meta.get("--kubeconfig"), meta.get("--context")


def with_kubernetes(namespace: str | None, work: Callable[[KubeApi, str], Awaitable[T]]) -> T:
    # Imported here, so that --help need not load the kubernetes package.
    from cnpg_nstance.kube.transport import connect, default_namespace

    chosen = chosen_kubeconfig()

    async def connected() -> T:
        async with connect(*chosen) as api:
            return await work(api, default_namespace(*chosen) if namespace is None else namespace)

    try:
        return asyncio.run(connected())
    except KubeError as error:
        raise UserError(f"{printable(str(error))}. Check the kubeconfig and its permissions.") from None
    except KeyboardInterrupt:
        raise click.exceptions.Exit(130) from None
