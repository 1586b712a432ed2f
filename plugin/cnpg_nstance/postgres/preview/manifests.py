"""Cluster manifests as people save them, and what can be wrong with one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Stanza, read_cluster
from cnpg_nstance.cnpg.parameters import ParameterError, parse_parameters
from cnpg_nstance.config import Config
from cnpg_nstance.documents import Unquoted, as_object
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import CLUSTERS, Json
from cnpg_nstance.kube.scheduling import read_quantities
from cnpg_nstance.postgres.preview.apply import applied
from cnpg_nstance.wording import nearest, quoted

_GROUP = CLUSTERS.api_version.partition("/")[0]


class _Fields(Struct, rename="camel"):
    """Those that we read, with the types that the API server insists on."""


class _Metadata(_Fields):
    name: Annotated[str, Meta(min_length=1)]
    namespace: str | None = None
    annotations: dict[str, str | None] | None = None


class _Stanza(_Fields):
    name: str
    enabled: bool | None = None
    parameters: dict[str, str | None] | None = None


class _Spread(_Fields):
    max_skew: int = 1


class _Spec(_Fields):
    instances: Annotated[int, Meta(ge=1)] | None = None
    smart_shutdown_timeout: int | None = None
    plugins: list[_Stanza] | None = None
    topology_spread_constraints: list[_Spread] | None = None


class _Manifest(_Fields):
    metadata: _Metadata
    spec: _Spec


def clusters_among(documents: list[Any]) -> list[Json]:
    """Other APIs have a Cluster too. One of ours whose kind or API is misspelt counts, to be refused."""

    def is_meant(document: Json) -> bool:
        kind, group = _type_of(document)
        return bool(nearest(kind, [CLUSTERS.kind], cutoff=0.85) and nearest(group, [_GROUP], cutoff=0.85))

    return [each for each in documents if isinstance(each, dict) and is_meant(each)]


def _type_of(document: Json) -> tuple[str, str]:
    return str(document.get("kind")), str(document.get("apiVersion") or _GROUP).partition("/")[0]


def read_manifest(document: Json, namespace: str) -> Json:
    """`namespace` is for one that names none."""
    if _type_of(document) != (CLUSTERS.kind, _GROUP):
        raise UserError(f"It needs kind: {CLUSTERS.kind} and apiVersion: {CLUSTERS.api_version}, so spelt.")
    manifest = as_object(document)
    try:
        metadata = msgspec.convert(manifest, _Manifest).metadata
        manifest["metadata"]["namespace"] = metadata.namespace or namespace
        whole = applied(None, manifest)
        read_cluster(whole)
        for key in ("requests", "limits"):
            read_quantities(whole["spec"].get("resources", {}).get(key, {}))
    except msgspec.ValidationError as error:
        raise UserError(f"{error}. Correct that field.") from None
    except (AttributeError, KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"Its spec is malformed ({error}). `kubectl apply --dry-run=server` names the field."
        ) from None
    return manifest


def title_of(document: Json, namespace: str) -> str:
    """For a message, so whatever the document holds."""
    match document:
        case {"metadata": {"name": str(name)} as metadata}:
            return f"Cluster {metadata.get('namespace') or namespace}/{name}"
    return "A Cluster with no name"


def parameter_faults(manifest: Json, config: Config | None) -> list[str]:
    """One for each bad parameter, where the plugin stops at the first."""
    cluster = read_cluster(applied(None, manifest))
    if cluster.stanza is not Stanza.ENABLED:
        return []
    raw, namespace, faults = cluster.parameters, cluster.meta.namespace, []
    lenient = _with_a_template(config, namespace) if config else None
    trials = [({"template": raw.get("template", "")}, config), *(({k: v}, lenient) for k, v in raw.items())]
    for parameters, against in trials:
        try:
            parse_parameters(parameters, against, namespace)
        except ParameterError as error:
            faults.append(str(error))
    return list(dict.fromkeys(faults))


def _with_a_template(config: Config, namespace: str) -> Config:
    """So that a parameter on its own is not refused for the lack of one. No Cluster can name this one."""
    team = config.team_of(namespace)
    defaults = replace(team.defaults, template=team.defaults.template or "?")
    return replace(config, teams=(replace(team, glob=team.glob or "*", defaults=defaults),))


def doubts(document: Json) -> Iterator[str]:
    """For one that `read_manifest` accepts."""
    for stanza in document["spec"].get("plugins") or ():
        name = stanza["name"]
        if name != names.PLUGIN and nearest(name, [names.PLUGIN], cutoff=0.7):
            yield f"The plugin {quoted(name)} is not ours: did you mean {names.PLUGIN}?"
        for key, value in (stanza.get("parameters") or {}).items() if name == names.PLUGIN else ():
            if isinstance(value, Unquoted):
                yield f"Kubernetes takes only text for the parameter {quoted(key)}: write {quoted(value)}."
