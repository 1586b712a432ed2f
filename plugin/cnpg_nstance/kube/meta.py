"""What every object has."""

from sys import intern

from msgspec import Struct

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.text.values import parse_time


class Meta(Struct, frozen=True, gc=False):
    name: str
    namespace: str = ""
    uid: str = ""
    version: str = ""
    created: float = 0
    deleting: bool = False
    owner_uid: str = ""


def read_meta(obj: Json) -> Meta:
    metadata = obj["metadata"]
    owners = metadata.get("ownerReferences") or ()
    owner = next((each for each in owners if each.get("controller")), None)
    return Meta(
        name=metadata["name"],
        namespace=intern(metadata.get("namespace", "")),
        uid=metadata.get("uid", ""),
        version=metadata.get("resourceVersion", ""),
        created=parse_time(metadata.get("creationTimestamp")) or 0,
        deleting="deletionTimestamp" in metadata,
        owner_uid=intern(owner["uid"]) if owner else "",
    )


def key_of(obj: Json) -> tuple[str, str]:
    return obj["metadata"].get("namespace", ""), obj["metadata"]["name"]


def labels_of(obj: Json) -> dict[str, str]:
    return obj["metadata"].get("labels") or {}


def annotations_of(obj: Json) -> dict[str, str]:
    return obj["metadata"].get("annotations") or {}


def condition(obj: Json, kind: str) -> Json:
    """The status condition of that type, or an empty one."""
    conditions = obj.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] == kind), {})


def holds(obj: Json, kind: str) -> bool:
    return condition(obj, kind).get("status") == "True"
