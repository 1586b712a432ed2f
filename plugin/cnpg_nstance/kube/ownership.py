"""Field ownership. Whoever changes a field owns it, and a server-side apply of another value then fails."""

from collections.abc import Sequence
from copy import deepcopy

from msgspec import Struct

from cnpg_nstance.kube.resources import Json

# Kubernetes takes it from our User-Agent.
OUR_MANAGER = "cnpg-nstance"


class Owner(Struct, frozen=True, gc=False, omit_defaults=True):
    manager: str
    operation: str
    subresource: str = ""


def owners_of(obj: Json, *path: str) -> tuple[Owner, ...]:
    entries = obj["metadata"].get("managedFields") or ()
    return tuple(_owner(entry) for entry in entries if f"f:{path[-1]}" in _parent(entry, path))


def handed_back(obj: Json, path: Sequence[str], owners: Sequence[Owner] = ()) -> Json:
    """A patch of the object's metadata that ends our ownership of the field, in favour of those owners.

    It is empty if someone else has taken the field since.
    """
    if all(each.manager != OUR_MANAGER for each in owners_of(obj, *path)):
        return {}
    entries, leaf = deepcopy(obj["metadata"]["managedFields"]), f"f:{path[-1]}"
    for entry in entries:
        if entry["manager"] == OUR_MANAGER:
            _remove(entry["fieldsV1"], [f"f:{key}" for key in path])
    for owner in (each for each in owners if each.manager != OUR_MANAGER):
        # Kubernetes has dropped an owner that had no other field.
        if (entry := next((each for each in entries if _owner(each) == owner), None)) is None:
            entry = {"manager": owner.manager, "operation": owner.operation, "subresource": owner.subresource}
            entries.append(entry := entry | {"apiVersion": obj["apiVersion"], "fieldsType": "FieldsV1"})
        fields = entry.setdefault("fieldsV1", {})
        for key in path[:-1]:
            fields = fields.setdefault(f"f:{key}", {})
        fields[leaf] = {}
    # An empty list would leave them all as they are, and one empty entry clears them.
    return {"managedFields": [entry for entry in entries if entry.get("fieldsV1")] or [{}]}


def _owner(entry: Json) -> Owner:
    return Owner(entry.get("manager", ""), entry.get("operation", ""), entry.get("subresource", ""))


def _parent(entry: Json, path: Sequence[str]) -> Json:
    fields: Json = entry.get("fieldsV1", {})
    for key in path[:-1]:
        fields = fields.get(f"f:{key}", {})
    return fields


def _remove(fields: Json, keys: list[str]) -> None:
    """With the parents that this leaves empty, which would otherwise count as owned themselves."""
    if keys[1:] and keys[0] in fields:
        _remove(fields[keys[0]], keys[1:])
    if not keys[1:] or fields.get(keys[0]) == {}:
        fields.pop(keys[0], None)
