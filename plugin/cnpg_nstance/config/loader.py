"""Reads the config from its file or ConfigMap, and from the `NSTANCE_*` variables."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from cnpg_nstance.config.fields import UNKNOWN, Section
from cnpg_nstance.config.model import Config, Environment, Team
from cnpg_nstance.errors import UserError
from cnpg_nstance.text.documents import parse_documents, read_documents, source_name
from cnpg_nstance.text.wording import listed, nearest, quoted

S = TypeVar("S", bound=Section)

CONFIGMAP = "cnpg-nstance-config"
CONFIGMAP_KEY = "config.yaml"
_REQUIRED = ("cluster_id", "tenant", "shards")
_OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_MODEL = TypeAdapter(Config)
# By the type of pydantic's error. Any other is about a mapping.
_PROBLEMS = {"missing": "is required", "tuple_type": "must be a list of names, such as [a, b]"}


class BadConfig(UserError):
    """Its message is the first of its faults."""

    def __init__(self, source: str, problems: Sequence[str]) -> None:
        self.faults = [f"{source}: {problem}." for problem in problems]
        super().__init__(self.faults[0])


def load_config(
    path: str | Path, environ: Mapping[str, str] = os.environ, namespace: str | None = None
) -> Config:
    """`namespace` is the process's own, which NSTANCE_NAMESPACE overrides."""
    return read_config(read_documents(path), source_name(path), environ, namespace)


def read_config(
    documents: list[Any], source: str, environ: Mapping[str, str] = os.environ, namespace: str | None = None
) -> Config:
    settings = _settings_in(documents, source)
    settings.pop("sleep", None)  # the stock operator's policy for putting a tenant to sleep
    try:
        config = _MODEL.validate_python(settings)
    except ValidationError as error:
        # A misspelt key comes first, since it explains the key that is missing.
        errors = sorted(error.errors(), key=lambda each: each["type"] == "missing")
        raise BadConfig(source, [_in_words(each) for each in errors]) from None
    if contradictions := list(_contradictions(config)):
        raise BadConfig(source, contradictions)
    teams = tuple(_inheriting(team, config) for team in config.teams)
    return dataclasses.replace(config, teams=teams, environment=_environment(environ, namespace))


def config_among(documents: list[Any]) -> list[Any]:
    """Those that are the config, in a file that may hold anything. Other programs have a config.yaml too."""
    mappings = [document for document in documents if isinstance(document, dict)]
    if any("kind" not in each and each.keys() & set(_REQUIRED) for each in mappings):
        return [each for each in mappings if "kind" not in each]
    return list(filter(_is_our_configmap, mappings))


def _is_our_configmap(document: dict[str, Any]) -> bool:
    match document:
        case {"kind": "ConfigMap", "metadata": {"name": str(name)}} if name.startswith(CONFIGMAP):
            return True
        case {"kind": "ConfigMap", "data": {"config.yaml": str(text)}}:
            return all(key in text for key in _REQUIRED)
    return False


def _settings_in(documents: list[Any], source: str) -> dict[str, Any]:
    """Joins the documents that are no Kubernetes objects; failing those, the config in a ConfigMap."""
    parts = [document for document in documents if not (isinstance(document, dict) and "kind" in document)]
    for document in documents if not parts else ():
        match document:
            case {"kind": "ConfigMap", "data": {"config.yaml": str(text)}}:
                parts += parse_documents(text.encode(), f"{source}, {CONFIGMAP_KEY}")
    if not parts or not all(isinstance(part, dict) for part in parts):
        raise UserError(f"{source}: expected a mapping with at least cluster_id, tenant and shards.")
    settings: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            if settings.setdefault(key, value) != value:
                raise UserError(f"{source}: the key {quoted(key)} is given in two documents: keep one.")
    return settings


def _in_words(error: ErrorDetails) -> str:
    keys = [key for key in error["loc"] if isinstance(key, str) and key != "[key]"]
    if error["type"] == "unexpected_keyword_argument":
        keys[-1], valid = keys[-1].removeprefix(UNKNOWN), error["input"]
        hint = f"did you mean {meant}? The" if (meant := nearest(keys[-1], valid)) else "the"
        return f"{_path(*keys)} is an unknown key: {hint} keys here are {listed(valid)}"
    if error["type"] == "value_error":
        entry = f"lists {quoted(str(error['input']))}, which " if isinstance(error["loc"][-1], int) else ""
        return f"{_path(*keys)} {entry}{error['ctx']['error']}"
    return f"{_path(*keys)} {_PROBLEMS.get(error['type'], 'must be a mapping of keys to values')}"


def _path(*keys: str) -> str:
    return ".".join(key if re.fullmatch(r"[\w-]{1,80}", key, re.ASCII) else quoted(key) for key in keys)


def _contradictions(config: Config) -> Iterator[str]:
    for above, allow in (
        ((), config.allow),
        *((("namespaces", each.glob), each.allow) for each in config.teams),
    ):
        path = _path(*above, "allow", "shards")
        if allow.shards == ():
            yield f"{path} must name at least one shard. Leave it out to allow all"
        for name in sorted(set(allow.shards or ()) - config.shards.keys()):
            yield f"{path} lists the unknown shard {quoted(name)}: there are {listed(sorted(config.shards))}"
    for driver in sorted(set(config.storage.on_vms) & set(config.storage.not_on_vms)):
        yield f"storage lists {quoted(driver)} under on_vms and not_on_vms: keep one"


def _inheriting(team: Team, config: Config) -> Team:
    """A team overrides the top level key by key, and its variables name by name."""
    variables = {**config.defaults.vars, **team.defaults.vars}
    defaults = dataclasses.replace(_over(config.defaults, team.defaults), vars=variables)
    return dataclasses.replace(team, defaults=defaults, allow=_over(config.allow, team.allow))


def _over(inherited: S, own: S) -> S:
    return dataclasses.replace(inherited, given=own.given, **{name: getattr(own, name) for name in own.given})


def _environment(environ: Mapping[str, str], namespace: str | None) -> Environment:
    values = {"namespace": namespace} if namespace else {}
    for field in dataclasses.fields(Environment):
        variable = f"NSTANCE_{field.name.upper()}"
        if value := environ.get(variable, "").strip():
            if field.name != "capi_endpoint" and not _OBJECT_NAME.fullmatch(value):
                raise UserError(f"{variable} must be the name of a Kubernetes object, not {quoted(value)}.")
            values[field.name] = value
    return Environment(**values)
