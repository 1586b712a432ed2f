"""The Cluster as applying a manifest would leave it. A dry run would need the permission to write."""

import json
from contextlib import suppress
from typing import Any

from cnpg_nstance.kube.merge_patch import merged
from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import Json

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def applied(live: Json | None, manifest: Json) -> Json:
    """A field that the manifest leaves out stays, unless an earlier apply set it. A list is taken whole."""
    metadata = manifest["metadata"]
    if live is None:
        live = {"metadata": {"name": metadata["name"], "namespace": metadata["namespace"]}}
    edited = merged(_without(live, _editable(_applied_before(live))), _editable(manifest))
    return {"spec": {}, **_without_nulls(edited)}


def _editable(obj: Json) -> Json:
    """All else, such as the status and the UID, comes from the live object."""
    annotations = (obj.get("metadata") or {}).get("annotations") or {}
    return {"metadata": {"annotations": annotations}, "spec": obj.get("spec") or {}}


def _applied_before(live: Json) -> Json:
    """By kubectl's annotation, or else by the one manager that applies on the server's side."""
    with suppress(KeyError, ValueError):
        if isinstance(last := json.loads(annotations_of(live)[_LAST_APPLIED]), dict):
            return last
    entries = [each for each in live["metadata"].get("managedFields") or () if not each.get("subresource")]
    appliers = [each for each in entries if each.get("operation") == "Apply"]
    if len(appliers) != 1:
        return {}
    owned = _fields(appliers[0]["fieldsV1"]) or {}
    for other in (each for each in entries if each is not appliers[0]):
        owned = _without(owned, _fields(other.get("fieldsV1", {})) or {}, whole=False)
    return owned


def _fields(managed: Json) -> Json | None:
    """In the shape of the object, with None for each value."""
    return {key[2:]: _fields(value) for key, value in managed.items() if key.startswith("f:")} or None


def _without(obj: Json, fields: Json, *, whole: bool = True) -> Json:
    """Unless `whole`, a mapping stays if `fields` names nothing inside it."""
    kept = {}
    for key, value in obj.items():
        if isinstance(value, dict) and isinstance(fields.get(key), dict):
            kept[key] = _without(value, fields[key], whole=whole)
        elif key not in fields or (isinstance(value, dict) and not whole):
            kept[key] = value
    return kept


def _without_nulls(value: Any) -> Any:
    """The API server drops them inside lists too, which a merge patch takes as they are."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
