"""How the commands print: lines for a person, and `-o json|yaml` for a program."""

import json
import re
import shlex

import click
import msgspec

from cnpg_nstance.text.wording import printable

_FOR_PROGRAMS = ("json", "yaml")
# Where a command that we suggest takes --context. A kubectl plugin takes flags only after its name.
_BEFORE_THE_FLAGS = re.compile(
    r"(?<![\w/-])(?<!-- )(kubectl cnpg(?= )|kubectl(?= )"
    r"|cnpg-nstance(?= (status|wait|history|plan|replace|evacuate|doctor)\b))"
)

output_option = click.option(
    "-o",
    "--output",
    # `table` and `text` both name the default.
    callback=lambda context, option, value: "text" if value == "table" else value,
    type=click.Choice([*_FOR_PROGRAMS, "wide", "table", "text"]),
    default="text",
    metavar="json|yaml|wide",
    help="json and yaml are for programs. wide leaves nothing out.",
)


def is_for_programs(output: str) -> bool:
    return output in _FOR_PROGRAMS


def encoded(data: object, output: str) -> str:
    """In ASCII, so that no one's text can act on a terminal."""
    text = json.dumps(msgspec.to_builtins(data), indent=2)
    if output == "json":
        return text
    import yaml  # here, since `serve` must start fast

    return yaml.safe_dump(json.loads(text), sort_keys=False, explicit_start=True).rstrip()


def addressed(text: str) -> str:
    """Gives each command in the text this run's --context and --kubeconfig.

    Pasted without them, it would act on another Kubernetes cluster.
    """
    meta = click.get_current_context().meta
    flags = [word for flag in ("--kubeconfig", "--context") if meta.get(flag) for word in (flag, meta[flag])]
    return _BEFORE_THE_FLAGS.sub(lambda found: " ".join((found[0], *map(shlex.quote, flags))), text)


def say(*lines: str, aside: bool = False) -> None:
    """`aside` is on standard error, which leaves the output to a program."""
    for line in lines:
        click.echo(printable(addressed(line)), err=aside)


def warn(text: str) -> None:
    say(f"Warning: {text}.", aside=True)
