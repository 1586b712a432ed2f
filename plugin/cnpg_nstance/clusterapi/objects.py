"""Reading this mode's objects, and working out the least that must be written to them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.kube.merge_patch import merge_patch
from cnpg_nstance.kube.meta import annotations_of, key_of
from cnpg_nstance.kube.resources import Json, Resource
from cnpg_nstance.text.values import format_time

MESSAGE_LIMIT = 2000


@dataclass(frozen=True)
class Condition:
    type: str
    holds: bool
    reason: str
    message: str = ""


def not_ready(reason: str, message: str) -> Condition:
    return Condition("Ready", False, reason, message)


def title_of(obj: Json) -> str:
    return "/".join(key_of(obj))


def uid_of(obj: Json) -> str:
    return str(obj["metadata"]["uid"])


def status_of(obj: Json) -> Json:
    return obj.get("status") or {}


def is_deleting(obj: Json) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def finalizers_of(obj: Json) -> list[str]:
    return obj["metadata"].get("finalizers") or []


def owner_of(obj: Json, kind: Resource) -> Json:
    """The reference to an owner of that kind, or an empty one."""
    owners = obj["metadata"].get("ownerReferences") or ()
    return next((each for each in owners if each["kind"] == kind.kind), {})


def reference_to(kind: Resource, obj: Json) -> Json:
    return {"apiVersion": kind.api_version, "kind": kind.kind, "name": key_of(obj)[1], "uid": uid_of(obj)}


def infrastructure_name(obj: Json, kind: Resource) -> str:
    """The name that a Machine or MachinePool refers to, if it refers to that kind."""
    spec = obj.get("spec", {})
    if isinstance(template := spec.get("template"), dict):  # in our own kinds it is a name
        spec = template.get("spec", {})
    reference = spec.get("infrastructureRef", {})
    return str(reference.get("name", "")) if reference.get("kind") == kind.kind else ""


def oldest(rivals: Iterable[Json], finalizer: str) -> Json:
    """Creation times are whole seconds. Within one, whichever we took on first stays in charge."""
    return min(
        rivals,
        key=lambda obj: (
            obj["metadata"]["creationTimestamp"],
            finalizer not in finalizers_of(obj),
            key_of(obj),
        ),
    )


def is_imported(obj: Json) -> bool:
    """Whether an import made it. The stock operator also put its mark on pools that users had made."""
    if annotations_of(obj).get(kinds.MANAGED_BY) != kinds.MANAGED[kinds.MANAGED_BY]:
        return False
    markers, authors = set(), set()
    for entry in obj["metadata"].get("managedFields") or ():
        fields = entry.get("fieldsV1", {})
        if f"f:{kinds.MANAGED_BY}" in fields.get("f:metadata", {}).get("f:annotations", {}):
            markers.add(entry.get("manager"))
        if {"f:group", "f:clusterName"} & fields.get("f:spec", {}).keys():
            authors.add(entry.get("manager"))
    return authors <= markers


def as_reason(text: str, fallback: str) -> str:
    """A shard's own words, such as spot-terminating, in the form that a condition allows."""
    reason = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", text))
    return reason[:128] if reason[:1].isalpha() else fallback


def status_changes(obj: Json, fields: Json, conditions: Iterable[Condition], now: float) -> Json:
    """A merge patch for the status, empty if it says all this already."""
    status = status_of(obj)
    changes = merge_patch({name: status[name] for name in fields if name in status}, fields)
    before = {each["type"]: each for each in status.get("conditions") or ()}
    after = dict(before)
    for condition in conditions:
        old = before.get(condition.type, {})
        same = old.get("status") == str(condition.holds)
        after[condition.type] = {
            "type": condition.type,
            "status": str(condition.holds),
            "reason": condition.reason,
            "message": condition.message[:MESSAGE_LIMIT],
            "observedGeneration": obj["metadata"].get("generation", 0),
            "lastTransitionTime": old["lastTransitionTime"] if same else format_time(now),
        }
    return changes if after == before else {**changes, "conditions": list(after.values())}
