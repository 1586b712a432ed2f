"""Keys of the config's `templates` that are probably misspelt, and so would renew nothing."""

import re
from collections.abc import Collection

from cnpg_nstance.config.model import Config
from cnpg_nstance.text.wording import nearest, quoted


def known_templates(config: Config, in_use: Collection[str]) -> set[str]:
    teams = (config.top_level, *config.teams)
    named = {name for team in teams for name in (team.defaults.template, *(team.allow.templates or ()))}
    return {*in_use, *named} - {""}


def misspelt_templates(config: Config, in_use: Collection[str]) -> dict[str, str]:
    """Keys of `templates` that nothing uses, each with a template that has no key and is spelt almost so."""
    known = known_templates(config, in_use)
    found = {
        name: nearest(name, known - {*config.templates}, 0.8) for name in config.templates.keys() - known
    }
    return {name: meant for name, meant in sorted(found.items()) if meant and not _are_siblings(name, meant)}


def _are_siblings(one: str, other: str) -> bool:
    """As postgres16 and postgres17, or postgres and postgres-arm, are: one may be ready for later use."""
    shorter, longer = sorted((one, other), key=len)
    return re.sub(r"\d", "", one) == re.sub(r"\d", "", other) or longer.startswith(f"{shorter}-")


def misspelling(name: str, meant: str) -> str:
    return (
        f"The config's `templates` has {quoted(name)}, which nothing uses, and lacks {quoted(meant)}. "
        "So those VMs are not renewed: correct the name"
    )
