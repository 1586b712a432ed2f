"""What may reach a VM. The config's defaults and a Cluster's parameters share these rules."""

import re

from cnpg_nstance import names
from cnpg_nstance.text.wording import quoted

MAX_LENGTH = 1024
MAX_FALLBACK_TYPES = 8
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
# Nstance puts these values into the VM's boot script unescaped, and root runs it.
_UNSAFE = re.compile(r"[^A-Za-z0-9._:/=,@+-]")


def split_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def types_problem(types: tuple[str, ...]) -> str | None:
    """Why these cannot be the fallback types, as the end of a sentence."""
    if len(types) > MAX_FALLBACK_TYPES:
        return f"lists more than {MAX_FALLBACK_TYPES} types: keep the best"
    if any(len(each.split()) > 1 for each in types):
        return "needs commas between its types"
    return next(filter(None, map(value_problem, types)), None)


def variable_name_problem(name: str) -> str | None:
    """Why a template variable cannot have this name, as the end of a sentence."""
    if name == names.TAINT_VARIABLE:
        return "is reserved: the plugin sets that variable itself"
    if not _VARIABLE_NAME.fullmatch(name):
        return "is no variable name: use up to 128 letters, digits and underscores, and no digit first"
    return None


def value_problem(value: str) -> str | None:
    """Why this value must not reach a VM, as the end of a sentence."""
    if unsafe := _UNSAFE.search(value):
        return (
            f"holds {quoted(unsafe.group())}, but it reaches a root shell on the VM: "
            "use only letters, digits and ._:/=,@+-"
        )
    return length_problem(value)


def length_problem(value: str) -> str | None:
    return f"is longer than {MAX_LENGTH} characters" if len(value) > MAX_LENGTH else None
