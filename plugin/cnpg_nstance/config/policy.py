"""Reads `defaults`, `allow` and `limits`, which stand at the config's top and again under `namespaces`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from msgspec.structs import asdict, fields

from cnpg_nstance.cnpg.parameters import split_names, types_problem, value_problem, variable_name_problem
from cnpg_nstance.config import schema as schema
from cnpg_nstance.config.model import Allow, Defaults, Team
from cnpg_nstance.config.schema import BadSetting, read_section, read_value
from cnpg_nstance.config.window import BadWindow, Window, parse_window
from cnpg_nstance.text.wording import listed, quoted

_OTHER_SPELLINGS = {
    field.name: field.encode_name for field in fields(schema.Defaults) if field.name != field.encode_name
}


def read_teams(
    section: dict[str, Any], defaults: Defaults, allow: Allow, shards: Collection[str]
) -> tuple[Team, ...]:
    """In the file's order, since the first match wins."""
    teams: list[Team] = []
    for name, entry in section.items():
        keys = ("namespaces", name)
        glob, given = read_value(schema.Glob, name, *keys), read_section(schema.Team, entry, *keys)
        teams.append(
            Team(
                glob,
                read_defaults(given.defaults, defaults, *keys),
                read_allow(given.allow, allow, shards, *keys),
                read_limits(given.limits, *keys),
                frozenset(key for key, value in given.allow.items() if value is not None),
            )
        )
    return tuple(teams)


def read_defaults(section: dict[str, Any], inherited: Defaults, *above: str) -> Defaults:
    keys = (*above, "defaults")
    for other, key in _OTHER_SPELLINGS.items():
        if other in section and key in section:
            raise BadSetting((*keys, other), f"is the same key as defaults.{key}: keep one")
    renamed = {_OTHER_SPELLINGS.get(key, key): value for key, value in section.items()}
    given = read_section(schema.Defaults, renamed, *keys)
    values: dict[str, Any] = {
        "template": vm_value(given.template, *keys, "template"),
        "instance_type": vm_value(given.instance_type, *keys, "instanceType"),
        "subnet_pool": vm_value(given.subnet_pool, *keys, "subnetPool"),
        "vars": {**inherited.vars, **_variables(given.vars, *keys, "vars")},
        "move_strategy": given.move_strategy.lower(),
        "pause_poolers": given.pause_poolers and given.pause_poolers.lower() == "true",
        "maintenance_window": given.maintenance_window
        and _window(given.maintenance_window, *keys, "maintenanceWindow"),
        "fallback_types": _types(given.fallback_types, *keys, "fallbackTypes"),
        "on_drain": given.on_drain.lower(),
    }
    return replace(inherited, **{name: value for name, value in values.items() if value != ""})


def _variables(section: dict[str, Any], *above: str) -> dict[str, str]:
    variables = {}
    for name, value in section.items():
        keys = (*above, name)
        if problem := variable_name_problem(name):
            raise BadSetting(keys, problem)
        variables[name] = vm_value(read_value(schema.Text, "" if value is None else value, *keys), *keys)
    return variables


def _window(text: str, *keys: str) -> Window:
    try:
        return parse_window(text)
    except BadWindow as problem:
        raise BadSetting(keys, str(problem)) from None


def _types(given: str | list[str], *keys: str) -> tuple[str, ...] | str:
    """A list, or the parameter's own form. Empty text stays so, and is unset."""
    if given == "":
        return ""
    types = split_names(given if isinstance(given, str) else ",".join(given))
    if problem := types_problem(types):
        raise BadSetting(keys, problem)
    return types


def vm_value(text: str, *keys: str) -> str:
    if problem := value_problem(text):
        raise BadSetting(keys, problem)
    return text


def read_allow(section: dict[str, Any], inherited: Allow, shards: Collection[str], *above: str) -> Allow:
    keys = (*above, "allow")
    given = read_section(schema.Allow, section, *keys)
    for name in given.vars or ():
        if problem := variable_name_problem(name):
            raise BadSetting((*keys, "vars"), f"lists {quoted(name)}, which {problem}")
    if given.shards == []:
        raise BadSetting((*keys, "shards"), "must name at least one shard. Leave it out to allow all")
    for name in given.shards or ():
        if name not in shards:
            known = listed(sorted(shards))
            raise BadSetting((*keys, "shards"), f"lists the unknown shard {quoted(name)}: there are {known}")
    lists: dict[str, Any] = {
        key: tuple(dict.fromkeys(names)) for key, names in asdict(given).items() if names is not None
    }
    return replace(inherited, **lists)


def read_limits(section: dict[str, Any], *above: str) -> dict[str, int]:
    given = asdict(read_section(schema.Limits, section, *above, "limits"))
    return {key: int(float(text)) for key, text in given.items() if text}
