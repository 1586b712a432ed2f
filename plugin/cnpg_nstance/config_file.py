"""Reads the config file and the `NSTANCE_*` variables."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from cnpg_nstance.addresses import split_address
from cnpg_nstance.cnpg.parameters import value_problem, variable_name_problem
from cnpg_nstance.config import (
    Allow,
    Config,
    Defaults,
    Environment,
    Limits,
    ShardConfig,
    ShardMode,
    Streams,
    Timeouts,
)
from cnpg_nstance.documents import parse_documents, read_documents, source_name
from cnpg_nstance.errors import UserError
from cnpg_nstance.wording import listed, nearest, quoted

_CONFIGMAP_KEY = "config.yaml"
_TOP_KEYS = ("cluster_id", "tenant", "shards", "streams", "defaults", "allow", "timeouts", "limits")
_STREAMS: tuple[Streams, ...] = ("auto", "always", "never")
_MODES: tuple[ShardMode, ...] = ("instances", "groups")
_NSTANCE_ID = re.compile(r"(?=.{1,32}$)[a-z0-9]+(-[a-z0-9]+)*")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")
_OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12})?"
_DURATION_PART = re.compile(rf"({_NUMBER})(ms|s|m|h)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}

_Choice = TypeVar("_Choice", bound=str)


def load_config(
    path: str | Path, environ: Mapping[str, str] = os.environ, namespace: str | None = None
) -> Config:
    """`namespace` is the process's own, which NSTANCE_NAMESPACE overrides."""
    source = source_name(path)
    top = _Setting(source, "", _settings_in(read_documents(path), source)).section(*_TOP_KEYS)
    return Config(
        cluster_id=top["cluster_id"].nstance_id(),
        tenant=top["tenant"].nstance_id(),
        shards=_shards(top["shards"]),
        streams=top["streams"].choice(_STREAMS),
        defaults=_defaults(top["defaults"]),
        allow=_allow(top["allow"]),
        timeouts=_timeouts(top["timeouts"]),
        limits=_limits(top["limits"]),
        environment=_environment(environ, namespace),
    )


def _settings_in(documents: list[Any], source: str) -> dict[str, Any]:
    """Joins the documents that are no Kubernetes objects; failing those, the config in a ConfigMap."""
    objects = [document for document in documents if isinstance(document, dict) and "kind" in document]
    parts = [document for document in documents if not (isinstance(document, dict) and "kind" in document)]
    if not parts:
        for item in objects:
            data = item.get("data") if item["kind"] == "ConfigMap" else None
            if isinstance(data, dict) and isinstance(text := data.get(_CONFIGMAP_KEY), str):
                parts += parse_documents(text.encode(), f"{source}, {_CONFIGMAP_KEY}")
    if not parts or not all(isinstance(part, dict) for part in parts):
        raise UserError(f"{source}: expected a mapping with at least cluster_id, tenant and shards.")
    settings: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            if settings.setdefault(key, value) != value:
                raise UserError(f"{source}: the key {quoted(key)} is given in two documents: keep one.")
    return settings


@dataclasses.dataclass(frozen=True)
class _Setting:
    """A value of the file, with the key that messages call it by. None is unset."""

    source: str
    key: str
    value: Any

    def refuse(self, problem: str) -> NoReturn:
        raise UserError(f"{self.source}: {self.key} {problem}.")

    def check(self, problem: str | None) -> None:
        if problem:
            self.refuse(problem)

    def _child(self, name: str, value: Any) -> "_Setting":
        shown = name if re.fullmatch(r"[\w-]{1,80}", name, re.ASCII) else quoted(name)
        return _Setting(self.source, f"{self.key}.{shown}" if self.key else shown, value)

    def entries(self) -> dict[str, "_Setting"]:
        if not isinstance(self.value, dict | None):
            self.refuse("must be a mapping of keys to values")
        return {name: self._child(name, value) for name, value in (self.value or {}).items()}

    def section(self, *keys: str, spellings: Mapping[str, str] | None = None) -> dict[str, "_Setting"]:
        """A setting for each of `keys`, set or not. `spellings` maps other accepted names to them."""
        found: dict[str, _Setting] = {}
        for name, setting in self.entries().items():
            key = (spellings or {}).get(name, name)
            if key not in keys:
                meant = nearest(name, keys)
                hint = f"did you mean {meant}? " if meant else ""
                setting.refuse(
                    f"is an unknown key: {hint}{'T' if meant else 't'}he keys here are {listed(keys)}"
                )
            if key in found:
                setting.refuse(f"is the same key as {found[key].key}: keep one")
            found[key] = setting
        return {key: found.get(key) or self._child(key, None) for key in keys}

    def text(self) -> str:
        if not isinstance(self.value, str | None):
            self.refuse("must be one value, not a list or a mapping")
        return str(self.value or "").strip()

    def required_text(self) -> str:
        return self.text() or self.refuse("is required")

    def vm_value(self) -> str:
        self.check(value_problem(self.text()))
        return self.text()

    def texts(self) -> tuple[str, ...] | None:
        if self.value is None:
            return None
        if not isinstance(self.value, list):
            self.refuse("must be a list, such as [first, second]")
        items = (_Setting(self.source, f"{self.key}[{n}]", item) for n, item in enumerate(self.value))
        return tuple(dict.fromkeys(item.required_text() for item in items))

    def choice(self, choices: tuple[_Choice, ...]) -> _Choice:
        """The first is the default."""
        text = self.text().lower() or choices[0]
        if text not in choices:
            self.refuse(f"must be one of {listed(choices)}, not {quoted(self.text())}")
        return next(choice for choice in choices if choice == text)

    def nstance_id(self) -> str:
        if not _NSTANCE_ID.fullmatch(text := self.required_text()):
            self.refuse(
                f"must be up to 32 lower-case letters, digits and single inner hyphens, not {quoted(text)}"
            )
        return text

    def address(self) -> str:
        text = self.required_text()
        try:
            host, port = split_address(text)
        except ValueError:
            host, port = "", 0
        if not (host and port):
            self.refuse(f"must be HOST:PORT, such as shard.example:8993 or [::1]:8993, not {quoted(text)}")
        return text

    def seconds(self, default: float) -> float:
        if not (text := self.text()):
            return default
        duration = f"{text}s" if re.fullmatch(_NUMBER, text) else text
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(duration))
        if _DURATION_PART.sub("", duration) or seconds <= 0:
            self.refuse(f"must be seconds above 0 or a duration such as 90s or 1h30m, not {quoted(text)}")
        return seconds

    def count(self) -> int | None:
        if not (text := self.text()):
            return None
        if not re.fullmatch(r"[0-9]{1,9}(\.0)?", text):
            self.refuse(f"must be a whole number, 0 or more, not {quoted(text)}")
        return int(float(text))


def _shards(setting: _Setting) -> dict[str, ShardConfig]:
    shards = {}
    for name, entry in setting.entries().items():
        shard_id = dataclasses.replace(entry, value=name).nstance_id()
        if shard_id in shards:
            entry.refuse("is given twice: keep one")
        shard = entry.section("registration_addr", "operator_addr", "zone", "mode")
        zone = shard["zone"].text() or shard_id
        if not _LABEL_VALUE.fullmatch(zone):
            shard["zone"].refuse(f"must be the Nodes' topology.kubernetes.io/zone label, not {quoted(zone)}")
        shards[shard_id] = ShardConfig(
            shard["registration_addr"].address(),
            shard["operator_addr"].address(),
            zone,
            shard["mode"].choice(_MODES),
        )
    return shards or setting.refuse("must name at least one shard")


def _defaults(setting: _Setting) -> Defaults:
    spellings = {"instance_type": "instanceType", "subnet_pool": "subnetPool"}
    defaults = setting.section("template", "instanceType", "subnetPool", "vars", spellings=spellings)
    variables = defaults["vars"].entries()
    for name, variable in variables.items():
        variable.check(variable_name_problem(name))
    return Defaults(
        template=defaults["template"].vm_value(),
        instance_type=defaults["instanceType"].vm_value(),
        subnet_pool=defaults["subnetPool"].vm_value(),
        vars={name: variable.vm_value() for name, variable in variables.items()},
    )


def _allow(setting: _Setting) -> Allow:
    allow = setting.section("templates", "instance_types", "vars")
    variables = allow["vars"].texts() or ()
    for name in variables:
        if problem := variable_name_problem(name):
            allow["vars"].refuse(f"lists {quoted(name)}, which {problem}")
    return Allow(allow["templates"].texts(), allow["instance_types"].texts(), variables)


def _timeouts(setting: _Setting) -> Timeouts:
    timeouts = setting.section("node_join", "volume_detach")
    return Timeouts(
        node_join=timeouts["node_join"].seconds(Timeouts.node_join),
        volume_detach=timeouts["volume_detach"].seconds(Timeouts.volume_detach),
    )


def _limits(setting: _Setting) -> Limits:
    limits = setting.section("machines", "machines_per_namespace", "concurrent_moves")
    moves = limits["concurrent_moves"].count()
    return Limits(
        machines=limits["machines"].count(),
        machines_per_namespace=limits["machines_per_namespace"].count(),
        concurrent_moves=Limits.concurrent_moves if moves is None else moves,
    )


def _environment(environ: Mapping[str, str], namespace: str | None) -> Environment:
    values = {"namespace": namespace} if namespace else {}
    for field in dataclasses.fields(Environment):
        variable = f"NSTANCE_{field.name.upper()}"
        if value := environ.get(variable, "").strip():
            if field.name != "capi_endpoint" and not _OBJECT_NAME.fullmatch(value):
                raise UserError(f"{variable} must be the name of a Kubernetes object, not {quoted(value)}.")
            values[field.name] = value
    return Environment(**values)
