"""`cnpg-nstance completion`, and the names that a shell is offered."""

import asyncio
import sys
from collections.abc import Callable, Iterable

import click
from click.shell_completion import ShellComplete, get_completion_class

from cnpg_nstance.cli import PROGRAM, main
from cnpg_nstance.cli.common import with_kubernetes
from cnpg_nstance.commands.cluster_objects import read_listings
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.postgres.standing.listing import Listing

# A shell hangs for this long if Kubernetes does not answer.
PATIENCE_SECONDS = 3
_VARIABLE = "_CNPG_NSTANCE_COMPLETE"
# In kubectl's protocol, the last line says whether the shell may offer files.
_FILES, _NO_FILES = ":0", ":4"

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    """Print the script that makes a shell complete this command.

    For bash, put this into ~/.bashrc: source <(cnpg-nstance completion bash)
    """
    completion = get_completion_class(shell)
    assert completion is not None
    click.echo(completion(main, {}, PROGRAM, _VARIABLE).source())


def for_kubectl() -> None:
    """The program `kubectl_complete-cnpg_nstance`, which kubectl asks to complete `kubectl cnpg-nstance`."""
    *words, start = sys.argv[1:] or [""]
    found = ShellComplete(main, {}, PROGRAM, _VARIABLE).get_completions(words, start)
    plain = [each.value for each in found if each.type == "plain"]
    click.echo("\n".join([*plain, _FILES if len(plain) < len(found) else _NO_FILES]))


def _completer(names_in: Callable[[Listing], Iterable[str]]) -> Completer:
    async def read(api: KubeApi, namespace: str) -> list[Listing]:
        return await asyncio.wait_for(read_listings(api, namespace), PATIENCE_SECONDS)

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        try:
            with context.scope():
                listings = with_kubernetes(context.params.get("namespace"), read)
        except (UserError, TimeoutError):
            return []
        return [
            name for each in listings if each.enabled for name in names_in(each) if name.startswith(start)
        ]

    return complete


cluster_names = _completer(lambda listing: [listing.name])
instance_names = _completer(lambda listing: [pod.instance for pod in listing.instance_pods])
