"""The parameters of our stanza in a Cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

from cnpg_nstance.config.model import Config, MoveStrategy, OnDrain, Sizing, Team
from cnpg_nstance.config.vm_values import (
    length_problem,
    split_names,
    types_problem,
    value_problem,
    variable_name_problem,
)
from cnpg_nstance.config.window import BadWindow, Window, parse_window
from cnpg_nstance.errors import UserError
from cnpg_nstance.text.wording import listed, nearest, quoted

_VARS = "vars."
_KEYS = (
    "template",
    "instanceType",
    "subnetPool",
    "shards",
    "revision",
    "rebuildReplicas",
    "moveStrategy",
    "pausePoolers",
    "maintenanceWindow",
    "fallbackTypes",
    "onDrain",
    "sizing",
)


class ParameterError(UserError):
    """The Cluster's stanza has to change, or the plugin's config has to allow it."""


@dataclass(frozen=True)
class Parameters:
    """Only what the Cluster itself says: with the defaults merged in, a change of them would move VMs."""

    template: str = ""
    instance_type: str = ""
    subnet_pool: str = ""
    shards: tuple[str, ...] = ()
    vars: Mapping[str, str] = field(default_factory=dict)
    revision: str = ""
    rebuild_replicas: bool = False
    move_strategy: str = ""
    pause_poolers: bool | None = None
    maintenance_window: Window | None = None
    fallback_types: tuple[str, ...] = ()
    on_drain: str = ""
    sizing: str = ""


@dataclass(frozen=True)
class AllowList:
    values: frozenset[str]
    team: Team
    rule: str

    @property
    def source(self) -> str:
        """Where the config says so, as the end of a sentence."""
        given = listed(getattr(self.team.allow, self.rule))
        return f"{self.team.key('allow', self.rule)} in the plugin's config, which lists {given}"


def parse_parameters(raw: Mapping[str, str], config: Config | None, namespace: str = "") -> Parameters:
    """Without a config, the checks that need one are skipped."""
    variables = {}
    for key, value in sorted(raw.items()):
        if key.startswith(_VARS):
            name = key.removeprefix(_VARS)
            problem = variable_name_problem(name) or value_problem(value)
            variables[name] = value
        elif key in _KEYS:
            problem = length_problem(value)
        else:
            raise ParameterError(_unknown_key(key))
        if problem:
            raise ParameterError(f"Parameter {quoted(key)} {problem}.")

    parameters = Parameters(
        template=_vm_setting(raw, "template"),
        instance_type=_vm_setting(raw, "instanceType"),
        subnet_pool=_vm_setting(raw, "subnetPool"),
        shards=split_names(raw.get("shards", "")),
        vars=variables,
        revision=raw.get("revision", ""),
        rebuild_replicas=bool(_flag(raw, "rebuildReplicas")),
        move_strategy=_choice(raw, "moveStrategy", get_args(MoveStrategy)),
        pause_poolers=_flag(raw, "pausePoolers"),
        maintenance_window=_window(raw, "maintenanceWindow"),
        fallback_types=_types(raw, "fallbackTypes"),
        on_drain=_choice(raw, "onDrain", get_args(OnDrain)),
        sizing=_choice(raw, "sizing", get_args(Sizing)),
    )
    if config is not None:
        team = config.team_of(namespace)
        if not (parameters.template or team.defaults.template):
            raise ParameterError(
                'No Nstance template: set the parameter "template", '
                "or defaults.template in the plugin's config."
            )
        _check_against(config, team, parameters)
    return parameters


def valid_parameters(raw: Mapping[str, str], config: Config, namespace: str) -> Parameters:
    """Those of a bad stanza that are valid each by itself. A list keeps its valid entries."""

    def is_valid(key: str, value: str) -> bool:
        try:
            _check_against(config, config.team_of(namespace), parse_parameters({key: value}, None))
        except ParameterError:
            return False
        return True

    lists = {
        key: ",".join(each for each in split_names(raw.get(key, "")) if is_valid(key, each))
        for key in ("fallbackTypes", "shards")
    }
    return parse_parameters({k: v for k, v in {**raw, **lists}.items() if is_valid(k, v)}, None)


def sizes_itself(raw: Mapping[str, str], config: Config | None, namespace: str) -> bool:
    """Whatever is wrong with the other parameters."""
    asked = raw.get("sizing", "").strip().lower()
    default = config.team_of(namespace).defaults.sizing if config else ""
    return (asked if asked in get_args(Sizing) else default) == "auto"


def allow_lists(team: Team) -> dict[str, AllowList]:
    """By parameter, and "vars" for the variables' names. A parameter without one takes any value."""
    defaults = team.defaults
    # Naming the default asks for no more than leaving it out.
    rules: dict[str, tuple[str, tuple[str, ...]]] = {
        "template": ("templates", (defaults.template,)),
        "instanceType": ("instance_types", (defaults.instance_type,)),
        "fallbackTypes": ("instance_types", (defaults.instance_type, *defaults.fallback_types)),
        "subnetPool": ("subnet_pools", (defaults.subnet_pool,)),
        "shards": ("shards", ()),
        "vars": ("vars", ()),
    }
    return {
        key: AllowList(frozenset(filter(None, (*allowed, *by_default))), team, rule)
        for key, (rule, by_default) in rules.items()
        if (allowed := getattr(team.allow, rule)) is not None
    }


def _unknown_key(key: str) -> str:
    prefix, dot, name = key.partition(".")
    if dot and nearest(prefix, ["vars", "variables"]):
        meant = _VARS + name
    else:
        meant = nearest(key, [*_KEYS, "vars.<NAME>"], cutoff=0) or _KEYS[0]
    return (
        f"Unknown parameter {quoted(key)}: the nearest valid one is {quoted(meant)}. "
        f"The parameters are {listed(_KEYS)} and vars.<NAME>."
    )


def _vm_setting(raw: Mapping[str, str], key: str) -> str:
    value = raw.get(key, "").strip()
    if problem := value_problem(value):
        raise ParameterError(f"Parameter {quoted(key)} {problem}.")
    return value


def _flag(raw: Mapping[str, str], key: str) -> bool | None:
    value = _choice(raw, key, ("true", "false"))
    return value == "true" if value else None


def _choice(raw: Mapping[str, str], key: str, choices: tuple[str, ...]) -> str:
    value = raw.get(key, "").strip().lower()
    if value not in ("", *choices):
        either = " or ".join(map(quoted, choices))
        raise ParameterError(f"Parameter {quoted(key)} must be {either}, not {quoted(raw[key])}.")
    return value


def _window(raw: Mapping[str, str], key: str) -> Window | None:
    try:
        return parse_window(raw[key]) if raw.get(key, "").strip() else None
    except BadWindow as problem:
        raise ParameterError(f"Parameter {quoted(key)} {problem}.") from None


def _types(raw: Mapping[str, str], key: str) -> tuple[str, ...]:
    types = split_names(raw.get(key, ""))
    if problem := types_problem(types):
        raise ParameterError(f"Parameter {quoted(key)} {problem}.")
    return types


def _check_against(config: Config, team: Team, parameters: Parameters) -> None:
    for shard in parameters.shards:
        if shard not in config.shards:
            raise ParameterError(
                f'Parameter "shards" names the unknown shard {quoted(shard)}. '
                f"The shards are {listed(sorted(config.shards))}."
            )
    lists = allow_lists(team)
    asked = {
        "template": {parameters.template},
        "instanceType": {parameters.instance_type},
        "fallbackTypes": {*parameters.fallback_types},
        "subnetPool": {parameters.subnet_pool},
        "shards": {*parameters.shards},
    }
    for key, values in asked.items():
        if key in lists and (refused := values - {"", *lists[key].values}):
            raise ParameterError(
                f"Parameter {quoted(key)} may not be {quoted(min(refused))}. "
                f"An administrator can add it to {lists[key].source}."
            )
    for name in parameters.vars:
        if name not in lists["vars"].values:
            raise ParameterError(
                f"Parameter {quoted(_VARS + name)} is not allowed. "
                f"An administrator can add {name} to {lists['vars'].source}."
            )
