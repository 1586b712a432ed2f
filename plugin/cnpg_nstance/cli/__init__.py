"""The `cnpg-nstance` command."""

import importlib
from typing import Any

import click

from cnpg_nstance import __version__
from cnpg_nstance.cli.output import addressed
from cnpg_nstance.errors import UserError
from cnpg_nstance.text.wording import printable

PROGRAM = "cnpg-nstance"
# Each is `command` in the module of its name, imported on use: `serve` must start fast and never
# load the sandbox.
COMMANDS = (
    "serve",
    "status",
    "wait",
    "history",
    "plan",
    "check",
    "replace",
    "evacuate",
    "doctor",
    "render",
    "certs",
    "shard",
    "sandbox",
    "demo",
    "completion",
)
# As with kubectl, these may also stand before the command.
_EARLY_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        count = 0
        while count < len(args) and args[count].partition("=")[0] in _EARLY_FLAGS:
            count += 1 if "=" in args[count] else 2
        early, rest = args[:count], args[count:]
        words = 2 if rest[:1] == ["shard"] else 1  # that name the command
        return super().parse_args(ctx, [*rest[:words], *early, *rest[words:]])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            lines = map(printable, addressed(str(error)).split("\n"))
            raise click.ClickException("\n".join(lines)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name=PROGRAM)
def main() -> None:
    """Give every CloudNativePG instance its own Nstance VM."""


def as_kubectl_plugin() -> None:
    """The program `kubectl-cnpg_nstance`."""
    main(prog_name=f"kubectl {PROGRAM}")
