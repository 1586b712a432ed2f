"""The forms of the config's values. Each arrives as text. A ValueError ends a sentence about its key."""

import dataclasses
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, ClassVar, get_args

from pydantic import ConfigDict, PlainValidator, model_validator

from cnpg_nstance import names
from cnpg_nstance.config import vm_values
from cnpg_nstance.config.window import Window, parse_window
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, ZONE_ID_LABEL, is_zone_key
from cnpg_nstance.text.addresses import split_address
from cnpg_nstance.text.values import parse_duration
from cnpg_nstance.text.wording import listed, quoted

# Marks a key that a section lacks, so that pydantic refuses it even if a derived field has that name.
UNKNOWN = "?"
# The loader fills these fields in, so the file cannot set them.
_DERIVED = ("given", "glob", "environment")
_LABEL = "[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_OWN_LABELS = (
    *(names.NODE_CLUSTER_LABEL, names.NODE_INSTANCE_LABEL, names.NODE_NAMESPACE_LABEL),
    *(names.NODE_CLUSTER_NAME_LABEL, HOSTNAME_LABEL, ZONE_ID_LABEL),
)


@dataclasses.dataclass(frozen=True)
class Section:
    """A mapping of the file. A key with no value is unset."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid")
    # The names of the fields that the file sets.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, kw_only=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, found: dict[str, Any] | None) -> Any:
        if not isinstance(found := {} if found is None else found, dict):
            return found
        config: Any = cls.__pydantic_config__
        key_of = config.get("alias_generator", str)
        fields = {key_of(each.name): each for each in dataclasses.fields(cls) if each.name not in _DERIVED}
        values: dict[str, Any] = {}
        for written, value in found.items():
            is_a_name = config.get("validate_by_name") and any(written == f.name for f in fields.values())
            key = key_of(written) if is_a_name else written
            if key != written and key in found:
                raise ValueError(f"has both {key} and {written}, which are the same key: keep one")
            if key not in fields:
                values[UNKNOWN + key] = list(fields)  # the error then carries the valid keys
            elif not _is_unset(fields[key].type, value):
                values[key] = value
        return values | {"given": {fields[key].name for key in values if key in fields}}


def _is_unset(kind: Any, value: Any) -> bool:
    """Empty text is no list: taking it for an unset one would allow everything."""
    is_scalar = any(isinstance(each, PlainValidator) for each in get_args(kind))
    return value is None or (is_scalar and isinstance(value, str) and not value.strip())


def _scalar(convert: Callable[[str], Any]) -> PlainValidator:
    def validate(value: Any) -> Any:
        if not isinstance(value, str | None):
            raise ValueError("must be one value")
        return convert((value or "").strip())

    return PlainValidator(validate)


def _form(description: str, pattern: str = ".*", convert: Callable[[str], Any] = str) -> PlainValidator:
    def validate(text: str) -> Any:
        with suppress(ValueError):
            if re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
                return convert(text)
        raise ValueError(f"must be {description}, not {quoted(text)}")

    return _scalar(validate)


def _free_of(problem_of: Callable[[str], str | None]) -> PlainValidator:
    def validate(text: str) -> str:
        if problem := problem_of(text):
            raise ValueError(problem)
        return text

    return _scalar(validate)


def one_of(choices: Any) -> PlainValidator:
    return _form(f"one of {listed(get_args(choices))}", f"(?i){'|'.join(get_args(choices))}", str.lower)


def _address(text: str) -> str:
    if not all(split_address(text)):
        raise ValueError
    return text


def _label_key_problem(key: str) -> str | None:
    if not re.fullmatch(rf"((?=.{{1,253}}/){_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_LABEL}", key):
        return "must be a label's key, such as example.com/tier"
    is_own = key in _OWN_LABELS or is_zone_key(key)
    return "differs from Node to Node, so it cannot be set here: remove it" if is_own else None


def _types(value: Any) -> tuple[str, ...]:
    """A list, or the parameter's own form."""
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in items):
        raise ValueError("must be a list of names, such as [a, b]")
    types = vm_values.split_names(",".join(items))
    if problem := vm_values.types_problem(types):
        raise ValueError(problem)
    return types


_ID = r"(?=.{1,32}\Z)[a-z0-9]+(-[a-z0-9]+)*"
_TIME_OUT = r"(?=.*[1-9])[^d]*"
_A_TIME_OUT = "seconds above 0, or a duration such as 90s or 1h30m"

Id = Annotated[str, _form("up to 32 lower-case letters, digits and single inner hyphens", _ID)]
Name = Annotated[str, _form("a name", ".+")]
Address = Annotated[str, _form("HOST:PORT, such as shard.example:8993 or [::1]:8993", convert=_address)]
Glob = Annotated[
    str, _form('a namespace, or a pattern in lower case such as "team-*"', r"[a-z0-9*?!\[\]-]{1,253}")
]
Revision = Annotated[str, _form("one value of up to 200 characters", ".{0,200}")]
Flag = Annotated[bool, _form("true or false", "(?i)true|false", lambda text: text.lower() == "true")]
COUNT = _form("a whole number, 0 or more", r"\d{1,9}(\.0)?", lambda text: int(float(text)))
DURATION = _form(_A_TIME_OUT, _TIME_OUT, parse_duration)
Duration = Annotated[float, DURATION]
DurationOrNever = Annotated[
    float | None,
    _form(
        f"{_A_TIME_OUT}, or never",
        f"never|{_TIME_OUT}",
        lambda text: None if text == "never" else parse_duration(text),
    ),
]
# Whoever writes 30 means days, and would have the whole fleet replaced without end.
Age = Annotated[
    float | None,
    _form("an age with its unit, such as 30d or 12h", r"[1-9]\d{3,}|(?=.*[1-9]).*[\d][smhd]", parse_duration),
]
Zone = Annotated[str, _form("the Nodes' topology.kubernetes.io/zone label", _LABEL)]
LabelKey = Annotated[str, _free_of(_label_key_problem)]
LabelValue = Annotated[
    str, _form("a label's value: up to 63 letters and digits, with ._- between them", f"|{_LABEL}")
]
VmValue = Annotated[str, _free_of(vm_values.value_problem)]
VariableName = Annotated[str, _free_of(vm_values.variable_name_problem)]
FallbackTypes = Annotated[tuple[str, ...], PlainValidator(_types)]
MaintenanceWindow = Annotated[Window | None, _scalar(parse_window)]
