"""Reads the config file and the `NSTANCE_*` variables."""

import dataclasses
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from msgspec.structs import asdict

from cnpg_nstance import names
from cnpg_nstance.config import schema as schema
from cnpg_nstance.config.model import (
    Allow,
    Config,
    Defaults,
    Environment,
    Limits,
    ShardConfig,
    ShardMode,
    Storage,
    Streams,
    Template,
    Timeouts,
)
from cnpg_nstance.config.policy import read_allow, read_defaults, read_limits, read_teams, vm_value
from cnpg_nstance.config.schema import BadSetting, read_section, read_value
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, ZONE_ID_LABEL, is_zone_key
from cnpg_nstance.text.addresses import split_address
from cnpg_nstance.text.documents import parse_documents, read_documents, source_name
from cnpg_nstance.text.wording import quoted

CONFIGMAP = "cnpg-nstance-config"
_CONFIGMAP_KEY = "config.yaml"
_REQUIRED = ("cluster_id", "tenant", "shards")
_OWN_LABELS = (
    names.NODE_CLUSTER_LABEL,
    names.NODE_INSTANCE_LABEL,
    names.NODE_NAMESPACE_LABEL,
    names.NODE_CLUSTER_NAME_LABEL,
    HOSTNAME_LABEL,
)
_OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_DURATION_PART = re.compile(rf"({schema.NUMBER})(ms|s|m|h|d|)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "": 1}


def load_config(
    path: str | Path, environ: Mapping[str, str] = os.environ, namespace: str | None = None
) -> Config:
    """`namespace` is the process's own, which NSTANCE_NAMESPACE overrides."""
    return read_config(read_documents(path), source_name(path), environ, namespace)


def read_config(
    documents: list[Any], source: str, environ: Mapping[str, str] = os.environ, namespace: str | None = None
) -> Config:
    try:
        file = read_section(schema.File, _settings_in(documents, source))
        shards = _shards(file.shards)
        defaults, allow = read_defaults(file.defaults, Defaults()), read_allow(file.allow, Allow(), shards)
        config = Config(
            cluster_id=file.cluster_id,
            tenant=file.tenant,
            shards=shards,
            streams=cast(Streams, file.streams.lower() or Config.streams),
            defaults=defaults,
            allow=allow,
            timeouts=_timeouts(file.timeouts),
            limits=Limits(**read_limits(file.limits)),
            environment=_environment(environ, namespace),
            storage=_storage(file.storage),
            templates=_templates(file.templates),
            teams=read_teams(file.namespaces, defaults, allow, shards),
        )
        if file.node_labels is None:
            return config
        return dataclasses.replace(config, node_labels=_node_labels(file.node_labels))
    except BadSetting as error:
        raise UserError(f"{source}: {error}.") from None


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


def config_faults(documents: list[Any], source: str) -> list[str]:
    """The first of each section, where `read_config` stops at the first of all."""
    try:
        settings = _settings_in(documents, source)
    except UserError as error:
        return [str(error)]
    required, faults = {key: settings.get(key) for key in _REQUIRED}, []
    for key, value in settings.items():
        try:
            read_config([required | {key: value}], source, {})
        except UserError as error:
            faults.append(str(error))
    return list(dict.fromkeys(faults))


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


def _shards(section: dict[str, Any]) -> dict[str, ShardConfig]:
    shards = {}
    for name, entry in section.items():
        keys = ("shards", name)
        shard_id = read_value(schema.Id, name, *keys)
        if shard_id in shards:
            raise BadSetting(keys, "is given twice: keep one")
        shard = read_section(schema.Shard, entry, *keys)
        shards[shard_id] = ShardConfig(
            _address(shard.registration_addr, *keys, "registration_addr"),
            _address(shard.operator_addr, *keys, "operator_addr"),
            shard.zone or shard_id,
            cast(ShardMode, shard.mode.lower() or ShardConfig.mode),
            shard.zone_id,
            _seconds(shard.spot_notice) or None,
            shard.cordoned.lower() == "true",
        )
    if not shards:
        raise BadSetting(("shards",), "must name at least one shard")
    return shards


def _address(text: str, *keys: str) -> str:
    with suppress(ValueError):
        if all(split_address(text)):
            return text
    raise BadSetting(keys, f"must be HOST:PORT, such as shard.example:8993 or [::1]:8993, not {quoted(text)}")


def _timeouts(section: dict[str, Any]) -> Timeouts:
    given = asdict(read_section(schema.Timeouts, section, "timeouts"))
    seconds: dict[str, Any] = {
        k: None if text == "never" else _seconds(text) for k, text in given.items() if text
    }
    return Timeouts(**seconds)


def _seconds(duration: str) -> float:
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(duration))


def _templates(section: dict[str, Any]) -> dict[str, Template]:
    templates = {}
    for name, entry in section.items():
        given = read_section(schema.Template, entry, "templates", name)
        templates[vm_value(name.strip(), "templates", name)] = Template(
            given.revision, _seconds(given.max_age) or None
        )
    return templates


def _storage(section: dict[str, Any]) -> Storage:
    given = read_section(schema.Storage, section, "storage")
    if both := set(given.on_vms) & set(given.not_on_vms):
        raise BadSetting(("storage",), f"lists {quoted(min(both))} under on_vms and not_on_vms: keep one")
    return Storage(tuple(given.on_vms), tuple(given.not_on_vms))


def _node_labels(section: dict[str, Any]) -> dict[str, str]:
    labels = {}
    for name, value in section.items():
        keys = ("node_labels", name)
        key = read_value(schema.LabelKey, name, *keys)
        if key in _OWN_LABELS or is_zone_key(key) or key == ZONE_ID_LABEL:
            raise BadSetting(keys, "differs from Node to Node, so it cannot be set here: remove it")
        labels[key] = read_value(schema.LabelValue, "" if value is None else value, *keys)
    return labels


def _environment(environ: Mapping[str, str], namespace: str | None) -> Environment:
    values = {"namespace": namespace} if namespace else {}
    for field in dataclasses.fields(Environment):
        variable = f"NSTANCE_{field.name.upper()}"
        if value := environ.get(variable, "").strip():
            if field.name != "capi_endpoint" and not _OBJECT_NAME.fullmatch(value):
                raise UserError(f"{variable} must be the name of a Kubernetes object, not {quoted(value)}.")
            values[field.name] = value
    return Environment(**values)
