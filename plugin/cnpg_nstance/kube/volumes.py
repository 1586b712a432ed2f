"""PersistentVolumes and StorageClasses: where a volume can be used, and whether it dies with a Node."""

from collections.abc import Iterable

from msgspec import Struct

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import (
    HOSTNAME_LABEL,
    NAME_FIELD,
    Requirement,
    Terms,
    names_a_node,
    read_terms,
)


class Volume(Struct, frozen=True, gc=False):
    name: str
    terms: Terms = ()
    hosts: frozenset[str] = frozenset()  # empty for a network volume
    bound: bool = True
    retained: bool = False
    released: bool = False  # its claim is gone

    @property
    def holds_data(self) -> bool:
        return self.bound or self.retained

    def holds_data_on(self, hosts: Iterable[str]) -> bool:
        """Whether deleting the Node with these names would destroy it."""
        return self.holds_data and not self.hosts.isdisjoint(hosts)


class StorageClass(Struct, frozen=True, gc=False):
    name: str
    binds_late: bool = True
    terms: Terms = ()


def read_volume(obj: Json) -> Volume:
    spec = obj["spec"]
    terms = read_terms(spec.get("nodeAffinity", {}).get("required"))
    released = obj.get("status", {}).get("phase") in ("Released", "Failed")
    return Volume(
        name=obj["metadata"]["name"],
        terms=terms,
        hosts=frozenset(host for term in terms for host in _hosts_in(term)),
        # The phase lags behind a new binding.
        bound="claimRef" in spec and not released,
        released=released,
        retained=spec.get("persistentVolumeReclaimPolicy") == "Retain",
    )


def _hosts_in(term: tuple[Requirement, ...]) -> list[str]:
    named = [(n.key, v) for n in term if n.operator == "In" for v in n.values if names_a_node(n.key, v)]
    # Beside one of Kubernetes' own names, another key may well be one that many Nodes share.
    return [v for key, v in named if key in (HOSTNAME_LABEL, NAME_FIELD)] or [v for _, v in named]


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
