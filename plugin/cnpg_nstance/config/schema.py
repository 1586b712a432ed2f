"""What the config file may hold. msgspec checks it, and we put its errors in the file's own terms."""

import re
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from cnpg_nstance.config.model import MoveStrategy, OnDrain, ShardMode, Streams
from cnpg_nstance.text.wording import listed, nearest, quoted

NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12})?"


def _form(pattern: str, description: str) -> Meta:
    return Meta(pattern=rf"(?a)^(?:{pattern})\Z", description=description)


def _one_of(choices: Any) -> Meta:
    return _form(f"|(?i:{'|'.join(get_args(choices))})", f"one of {listed(get_args(choices))}")


# Every scalar is text, as it was spelt. Where a form allows empty text, that is unset.
Text = Annotated[str, Meta(description="one value")]
Names = Annotated[
    list[Annotated[str, Meta(min_length=1)]], Meta(description="a list of names, such as [a, b]")
]
Id = Annotated[
    str,
    _form(
        r"(?=.{1,32}\Z)[a-z0-9]+(-[a-z0-9]+)*", "up to 32 lower-case letters, digits and single inner hyphens"
    ),
]
_LABEL = "[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
Zone = Annotated[str, _form(f"|{_LABEL}", "the Nodes' topology.kubernetes.io/zone label")]
LabelKey = Annotated[
    str,
    _form(
        rf"((?=.{{1,253}}/){_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_LABEL}",
        "a label's key, such as example.com/tier",
    ),
]
LabelValue = Annotated[
    str, _form(f"|{_LABEL}", "a label's value: up to 63 letters and digits, with ._- between them")
]
_DURATION = f"(?=.*[1-9])({NUMBER}|({NUMBER}(ms|s|m|h))++)"
Duration = Annotated[str, _form(f"|{_DURATION}", "seconds above 0 or a duration such as 90s or 1h30m")]
DurationOrNever = Annotated[
    str, _form(f"|never|{_DURATION}", "seconds above 0, a duration such as 90s or 1h30m, or never")
]
# Whoever writes 30 means days, and would have the whole fleet replaced without end.
Age = Annotated[
    str,
    _form(
        f"|(?=.*[1-9])([1-9][0-9]{{3,11}}|({NUMBER}(s|m|h|d))++)", "an age with its unit, such as 30d or 12h"
    ),
]
Glob = Annotated[
    str, _form(r"[a-z0-9*?!\[\]-]{1,253}", 'a namespace, or a pattern in lower case such as "team-*"')
]
Revision = Annotated[str, Meta(max_length=200, description="one value of up to 200 characters")]
Flag = Annotated[str, _form("|(?i:true|false)", "true or false")]
Count = Annotated[str, _form(r"|[0-9]{1,9}(\.0)?", "a whole number, 0 or more")]
# Its keys are read one by one, since msgspec's errors leave out the key of a mapping.
Section = Annotated[dict[str, Any], Meta(description="a mapping of keys to values")]


class File(Struct):
    cluster_id: Id
    tenant: Id
    shards: Section
    streams: Annotated[str, _one_of(Streams)] = ""
    defaults: Section = {}
    allow: Section = {}
    timeouts: Section = {}
    limits: Section = {}
    storage: Section = {}
    node_labels: Section | None = None
    templates: Section = {}
    namespaces: Section = {}
    # The stock operator's policy for putting a tenant to sleep, which we do not carry out.
    sleep: Section = {}


class Shard(Struct):
    registration_addr: Text
    operator_addr: Text
    zone: Zone = ""
    mode: Annotated[str, _one_of(ShardMode)] = ""
    zone_id: LabelValue = ""
    spot_notice: Duration = ""
    cordoned: Flag = ""


class Template(Struct):
    revision: Revision = ""
    max_age: Age = ""


class Team(Struct):
    defaults: Section = {}
    allow: Section = {}
    limits: Section = {}


class Defaults(Struct, rename="camel"):
    template: Text = ""
    instance_type: Text = ""
    subnet_pool: Text = ""
    vars: Section = {}
    move_strategy: Annotated[str, _one_of(MoveStrategy)] = ""
    pause_poolers: Flag = ""
    maintenance_window: Text = ""
    fallback_types: Annotated[str | list[str], Meta(description="a list of names, such as [a, b]")] = ""
    on_drain: Annotated[str, _one_of(OnDrain)] = ""


class Allow(Struct):
    templates: Names | None = None
    instance_types: Names | None = None
    vars: Names | None = None
    subnet_pools: Names | None = None
    shards: Names | None = None


class Timeouts(Struct):
    node_join: Duration = ""
    volume_detach: Duration = ""
    instance_start: Duration = ""
    drain: Duration = ""
    pooler_pause: Duration = ""
    node_hung: DurationOrNever = ""


class Limits(Struct):
    machines: Count = ""
    machines_per_namespace: Count = ""
    concurrent_moves: Count = ""


class Storage(Struct):
    on_vms: Names = []
    not_on_vms: Names = []


class BadSetting(Exception):
    """`keys` lead to the setting; `problem` is the end of a sentence."""

    def __init__(self, keys: tuple[str, ...], problem: str) -> None:
        shown = (key if re.fullmatch(r"[\w-]{1,80}", key, re.ASCII) else quoted(key) for key in keys)
        super().__init__(f"{'.'.join(shown)} {problem}")


S = TypeVar("S", bound=Struct)


def read_section(kind: type[S], value: Any, *keys: str) -> S:
    """A key with no value is unset. Raises BadSetting."""
    given = read_value(Section, {} if value is None else value, *keys)
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    for key in given:
        if key not in fields:
            meant = nearest(key, fields)
            hint = f"did you mean {meant}? The" if meant else "the"
            raise BadSetting((*keys, key), f"is an unknown key: {hint} keys here are {listed(fields)}")
    values = {}
    for key, field in fields.items():
        if given.get(key) is not None:
            values[field.name] = read_value(field.type, given[key], *keys, key)
        elif field.required:
            raise BadSetting((*keys, key), "is required")
    return kind(**values)


def read_value(kind: Any, value: Any, *keys: str) -> Any:
    """`kind` is one of the annotated types above. Raises BadSetting."""
    try:
        return msgspec.convert(_stripped(value), kind)
    except msgspec.ValidationError:
        found = f", not {quoted(value)}" if isinstance(value, str) else ""
        raise BadSetting(keys, f"must be {_description(kind)}{found}") from None


def _stripped(value: Any) -> Any:
    if isinstance(value, list):
        return [_stripped(item) for item in value]
    return value.strip() if isinstance(value, str) else value


def _description(kind: Any) -> str | None:
    inner, meta = get_args(kind)
    return meta.description if isinstance(meta, Meta) else _description(inner)  # the latter is `X | None`
