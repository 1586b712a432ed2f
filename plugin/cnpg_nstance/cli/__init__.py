"""The `cnpg-nstance` command."""

import importlib
from typing import Any

import click

from cnpg_nstance import __version__
from cnpg_nstance.errors import UserError
from cnpg_nstance.text.wording import printable

# Each is `command` in the module of its name, imported on use: `serve` must start fast and never
# load the sandbox.
COMMANDS = (
    "serve",
    "status",
    "wait",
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
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            lines = map(printable, str(error).split("\n"))
            raise click.ClickException("\n".join(lines)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="cnpg-nstance")
def main() -> None:
    """Give every CloudNativePG instance its own Nstance VM."""
