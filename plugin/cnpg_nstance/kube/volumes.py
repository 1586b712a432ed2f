"""PersistentVolumes and StorageClasses: where a volume can be used, and whether it dies with a Node."""

from collections.abc import Iterable
from sys import intern

from msgspec import Struct

from cnpg_nstance.kube.meta import Meta, annotations_of, read_meta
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
    driver: str = ""  # of a CSI volume

    @property
    def holds_data(self) -> bool:
        return self.bound or self.retained

    @property
    def roaming_drivers(self) -> set[str]:
        """Its driver, if it has data and does not say on which Node."""
        return {self.driver} if self.driver and self.holds_data and not self.hosts else set()

    def holds_data_on(self, hosts: Iterable[str]) -> bool:
        """Whether deleting the Node with these names would destroy it."""
        return self.holds_data and not self.hosts.isdisjoint(hosts)


class StorageClass(Struct, frozen=True, gc=False):
    name: str
    binds_late: bool = True
    terms: Terms = ()


class Attachment(Struct, frozen=True, gc=False):
    meta: Meta
    node: str


class NodeDrivers(Struct, frozen=True, gc=False):
    """A CSINode: the storage drivers that run on the Node of its name."""

    node: str
    drivers: frozenset[str]


def read_attachment(obj: Json) -> Attachment:
    return Attachment(read_meta(obj), obj["spec"]["nodeName"])


def read_node_drivers(obj: Json) -> NodeDrivers:
    drivers = obj["spec"].get("drivers") or ()
    return NodeDrivers(obj["metadata"]["name"], frozenset(intern(each["name"]) for each in drivers))


def read_volume(obj: Json) -> Volume:
    spec = obj["spec"]
    terms = read_terms(spec.get("nodeAffinity", {}).get("required"))
    released = obj.get("status", {}).get("phase") in ("Released", "Failed")
    # A static provisioner's spare disk has never had a claim. One that a person has freed keeps the mark.
    used = "claimRef" in spec or "pv.kubernetes.io/bound-by-controller" in annotations_of(obj)
    return Volume(
        name=obj["metadata"]["name"],
        terms=terms,
        hosts=frozenset(host for term in terms for host in _hosts_in(term)),
        # The phase lags behind a new binding.
        bound="claimRef" in spec and not released,
        released=released,
        retained=spec.get("persistentVolumeReclaimPolicy") == "Retain" and (used or "csi" in spec),
        driver=intern(spec.get("csi", {}).get("driver", "")),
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
