"""Good and bad parameters for our stanza, and a config to judge them by."""

import random
import re
from typing import get_args

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.cnpg.parameters import ParameterError, parse_parameters
from cnpg_nstance.config.loader import read_config
from cnpg_nstance.config.model import MoveStrategy, OnDrain, Sizing
from cnpg_nstance.config.vm_values import MAX_FALLBACK_TYPES, MAX_LENGTH

_CONFIG = """
cluster_id: a
tenant: a
shards:
  b: &shard {registration_addr: "127.0.0.1:1", operator_addr: "127.0.0.1:2"}
  a: *shard
  c: *shard
allow: {vars: [DISK], templates: [pg, other]}
namespaces:
  shop-?:
    defaults: {template: usual, instanceType: tiny, subnetPool: inner, fallbackTypes: spare}
    allow: {instance_types: [small, large], subnet_pools: [], shards: [a, b], vars: [DISK, _x1]}
  "shop-*":
    defaults: {template: usual}
    allow: {instance_types: [huge]}
"""
CONFIG = read_config([yaml.safe_load(_CONFIG)], "config", {})
# One for each team, and one for the top level.
NAMESPACES = ("shop-1", "shop-12", "other")

_SPACES = [chr(code) for code in range(0x3001) if chr(code).isspace()]
_TYPES = [f"t{number}" for number in range(MAX_FALLBACK_TYPES + 1)]
_CHOICES = ["true", "false", *(each for kind in (MoveStrategy, OnDrain, Sizing) for each in get_args(kind))]
_ANY = ["", " ", "a;b", 'a"\\b', "a\nb", "a b", "é", "\u200b", "x" * MAX_LENGTH, "x" * (MAX_LENGTH + 1)]
_DAYS = [
    "Sun",
    "daily",
    "DAILY",
    "mon-FRI",
    "Sat, Sunday",
    "Fri - Mon,wednesday",
    "Tuesday,thursday,Saturday",
]
_BAD_DAYS = ["Tues", "Mon-Tue-Wed", "Mon,", "-Mon", "daily,Mon", "Mon Tue", "Mo1", ""]
_HOURS = ["02:00-06:00", "2:00 - 6:00", "22:00 -01:00", "00:00-24:00", "0:00- 23:59"]
_BAD_HOURS = ["2:00-02:00", "24:00-01:00", "01:00-24:01", "1:0-2:00", "01:60-02:00", "02:00", "1:00-2:000"]
_ZONES = ["", "UTC", "Europe/Berlin", "America/Argentina/Salta", "Etc/GMT+5", "America/Port-au-Prince"]
_BAD_ZONES = ["Mars/Olympus", "Europe", "Europe/Berlim", "CEST", "+02:00", "../UTC", "posix/", "UTC now"]
_WINDOWS = [
    *(f"{days} 02:00-06:00" for days in _DAYS + _BAD_DAYS),
    *(f"Sun {hours}" for hours in _HOURS + _BAD_HOURS),
    *(f"Sun 02:00-06:00 {zone}" for zone in _ZONES + _BAD_ZONES),
    "Tues 02:00-02:00 Mars",
    "Tues 02:00-03:00 Mars",
    "".join(_SPACES).join(["", "Sun", "02:00-06:00", "UTC", ""]),
]
_VALUES = {
    "template": ["pg", "usual", "third"],
    "instanceType": [
        "small",
        "tiny",
        "spare",
        "huge",
        "Az09._:/=,@+-",
        "".join([*_SPACES, "small", *_SPACES]),
    ],
    "subnetPool": ["inner", "outer"],
    "shards": ["a", "a, b,,a", "c", "z, a, y", "c, z", "a b", ","],
    "fallbackTypes": [
        "small, tiny,spare",
        "zeta, small, huge",
        "small large",
        "a;b, c d",
        "small, $x",
        ",".join(_TYPES),
        ",".join(_TYPES[1:] * 3),
        ",".join(["small"] * 100),
    ],
    "maintenanceWindow": _WINDOWS,
    "vars.DISK": ["gp3", " gp3"],
}
_VARIABLES = ["_x1", "OTHER", "", "1a", "a-b", "a\n", "a" * 128, "a" * 129, names.TAINT_VARIABLE]
_UNKNOWN = [
    "instance_type",
    "InstanceType",
    "type",
    "size",
    "shard",
    "window",
    "var.A",
    "Vars.A",
    "variables.A.b",
]


def parser_keys():
    """As the parser itself lists them, so that a new parameter is tried at once."""
    with pytest.raises(ParameterError) as refusal:
        parse_parameters({"?": ""}, None)
    return re.search("The parameters are (.*) and", str(refusal.value))[1].split(", ")


def single_parameters():
    """Each kind of value for each key, as (key, value)."""
    for key in (*parser_keys(), "vars.DISK"):
        own = _VALUES.get(key) or [*_CHOICES, " TRUE ", "Surge", "yes"]
        yield from ((key, value) for value in (*own, *_ANY))
    yield from ((f"vars.{name}", value) for name in _VARIABLES for value in ("a", "a b"))
    yield from ((key, "a") for key in (*_UNKNOWN, *(key[:2] + key[3:] for key in parser_keys())))


def mixed_stanzas(seed, count):
    """Several parameters at once, and windows with one character mistyped."""
    dice, singles = random.Random(seed), list(single_parameters())
    for _ in range(count):
        yield dict(dice.sample(singles, dice.randint(0, 4)))
        window = " ".join(map(dice.choice, (_DAYS, _HOURS, _ZONES)))
        at = dice.randrange(len(window))
        typed = window[:at] + dice.choice(["", *" ,-:0249"]) + window[at + dice.randint(0, 1) :]
        yield {"template": "pg", "maintenanceWindow": typed}
