"""PersistentVolumes and StorageClasses: where a volume can be used, and whether it dies with a Node."""

from msgspec import Struct

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import Requirement, Terms, names_a_node, read_terms


class Volume(Struct, frozen=True, gc=False):
    name: str
    terms: Terms = ()
    hosts: frozenset[str] = frozenset()  # empty for a network volume
    bound: bool = True
    retained: bool = False

    @property
    def holds_data(self) -> bool:
        return self.bound or self.retained


class StorageClass(Struct, frozen=True, gc=False):
    name: str
    binds_late: bool = True
    terms: Terms = ()


def read_volume(obj: Json) -> Volume:
    spec = obj["spec"]
    terms = read_terms(spec.get("nodeAffinity", {}).get("required"))
    return Volume(
        name=obj["metadata"]["name"],
        terms=terms,
        hosts=frozenset(
            value
            for term in terms
            for need in term
            if need.operator == "In"
            for value in need.values
            if names_a_node(need.key, value)
        ),
        # The phase lags behind a new binding.
        bound="claimRef" in spec and obj.get("status", {}).get("phase") not in ("Released", "Failed"),
        retained=spec.get("persistentVolumeReclaimPolicy") == "Retain",
    )


def read_storage_class(obj: Json) -> StorageClass:
    return StorageClass(
        name=obj["metadata"]["name"],
        binds_late=obj.get("volumeBindingMode") == "WaitForFirstConsumer",
        terms=tuple(
            tuple(
                Requirement(e["key"], "In", tuple(e["values"])) for e in term.get("matchLabelExpressions", ())
            )
            for term in obj.get("allowedTopologies", ())
        ),
    )
