"""Cluster manifests as people save them, and what can be wrong with one."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Cluster, Stanza, read_cluster
from cnpg_nstance.cnpg.parameters import ParameterError, parse_parameters
from cnpg_nstance.commands.preview.apply import applied
from cnpg_nstance.config.model import Config
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import CLUSTERS, Json
from cnpg_nstance.kube.scheduling import read_quantities
from cnpg_nstance.postgres.plan.vms.supply import MAX_INSTANCES
from cnpg_nstance.text.typed import as_object
from cnpg_nstance.text.wording import nearest, quoted
from cnpg_nstance.text.yaml_loader import Unquoted

_GROUP = CLUSTERS.api_version.partition("/")[0]
_STANZA_KEYS = ("name", "enabled", "isWALArchiver", "parameters")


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
        # No other kind of CloudNativePG's has plugins.
        has_plugins = isinstance(spec := document.get("spec"), dict) and "plugins" in spec
        is_cluster = has_plugins or nearest(kind, [CLUSTERS.kind], cutoff=0.85)
        return bool(is_cluster and nearest(group, [_GROUP], cutoff=0.85))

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


def as_cluster(manifest: Json) -> Cluster:
    return read_cluster(applied(None, manifest))


def parameter_faults(cluster: Cluster, config: Config | None) -> list[str]:
    """One for each bad parameter, where the plugin stops at the first."""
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
    if cluster.instances > MAX_INSTANCES:
        faults.append(
            f"It has instances: {cluster.instances}, but no Cluster gets more than {MAX_INSTANCES} VMs."
        )
    return list(dict.fromkeys(faults))


def _with_a_template(config: Config, namespace: str) -> Config:
    """So that a parameter on its own is not refused for the lack of one. No Cluster can name this one."""
    team = config.team_of(namespace)
    defaults = replace(team.defaults, template=team.defaults.template or "?")
    return replace(config, teams=(replace(team, glob=team.glob or "*", defaults=defaults),))


def slips(document: Json) -> Iterator[str]:
    """What keeps our stanza, or its parameters, from counting. For one that `read_manifest` accepts."""
    stanzas = document["spec"].get("plugins") or ()
    ours = [stanza for stanza in stanzas if stanza["name"] == names.PLUGIN]
    if len(ours) > 1:
        yield f"spec.plugins lists {names.PLUGIN} twice. Keep one."
    for key in (key for stanza in ours for key in stanza if key not in _STANZA_KEYS):
        meant = nearest(key, _STANZA_KEYS)
        advice = f"did you mean {meant}?" if meant else "parameters go under `parameters`."
        yield f"A stanza of spec.plugins has no field {quoted(key)}: {advice}"
    if ours and "parameters" in document["spec"]:
        yield "spec.parameters is no field of a Cluster: indent it, so that it is in the stanza."
    written = {key: value for key, value in document.items() if key != "status"}
    for path in _mentions(written, ()):
        if path != ("spec", "plugins"):
            yield f"The stanza is under {quoted('.'.join(path))}, but belongs in spec.plugins."


def _mentions(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Where something has the form of our stanza."""
    if isinstance(value, list):
        for item in value:
            yield from _mentions(item, path)
    elif isinstance(value, dict):
        if value.get("name") == names.PLUGIN:
            yield path
        for key, item in value.items():
            yield from _mentions(item, (*path, key))


def unquoted(document: Json) -> Iterator[str]:
    """Numbers and booleans where Kubernetes takes only text. For one that `read_manifest` accepts."""
    places = [("parameter", stanza.get("parameters")) for stanza in document["spec"].get("plugins") or ()]
    places += [(what, document["metadata"].get(f"{what}s")) for what in ("annotation", "label")]
    for what, values in places:
        for key, value in values.items() if isinstance(values, dict) else ():
            if isinstance(value, Unquoted):
                yield f"Kubernetes takes only text for the {what} {quoted(key)}: write {quoted(value)}."


def doubts(document: Json) -> Iterator[str]:
    """For one that `read_manifest` accepts."""
    for name in (stanza["name"] for stanza in document["spec"].get("plugins") or ()):
        if name != names.PLUGIN and nearest(name, [names.PLUGIN], cutoff=0.7):
            yield f"The plugin {quoted(name)} is not ours: did you mean {names.PLUGIN}?"


def limit_faults(clusters: Iterable[Cluster], config: Config) -> Iterator[str]:
    """The limits that these Clusters exceed by themselves, whatever else runs."""
    wanted = Counter[tuple[str, int, str]]()
    for cluster in (each for each in clusters if each.stanza is Stanza.ENABLED and not each.hibernating):
        namespace = cluster.meta.namespace
        team = config.team_of(namespace)
        each = team.limits.get("machines_per_namespace", config.limits.machines_per_namespace)
        for rule, limit, whose in (
            ("limits.machines", config.limits.machines, "The Clusters"),
            (
                team.key("limits", "machines"),
                team.limits.get("machines"),
                f"The Clusters of {quoted(team.glob)}",
            ),
            (team.key("limits", "machines_per_namespace"), each, f"The Clusters of namespace {namespace}"),
        ):
            if limit is not None:
                wanted[rule, limit, whose] += cluster.instances
    for (rule, limit, whose), count in wanted.items():
        if count > limit:
            yield f"{whose} need {count} VMs, but {rule} is {limit}. Lower `instances`, or raise the limit."
