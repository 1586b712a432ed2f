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
from cnpg_nstance.values import parse_time

_STATIC = "local-volume-provisioner"
# A new volume is Available within this time.
_FIRST_PHASE_SECONDS = 10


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
    return Volume(
        name=obj["metadata"]["name"],
        terms=terms,
        hosts=frozenset(host for term in terms for host in _hosts_in(term)),
        # The phase lags behind a new binding.
        bound="claimRef" in spec and not released,
        released=released,
        retained=spec.get("persistentVolumeReclaimPolicy") == "Retain" and not _is_spare_disk(obj, terms),
        driver=intern(spec.get("csi", {}).get("driver", "")),
    )


def _is_spare_disk(obj: Json, terms: Terms) -> bool:
    """It has never had a claim. A volume that a person has freed to bind it again is Available too."""
    annotations, status = annotations_of(obj), obj.get("status", {})
    # A driver makes its volumes for a claim, and has its own words for them and for their Node.
    plain = "csi" not in obj["spec"] and any(need.key == HOSTNAME_LABEL for term in terms for need in term)
    static = plain and annotations.get("pv.kubernetes.io/provisioned-by", _STATIC).startswith(_STATIC)
    idle_since = parse_time(status.get("lastPhaseTransitionTime")) or 0
    return (
        static
        and "claimRef" not in obj["spec"]
        and "pv.kubernetes.io/bound-by-controller" not in annotations
        and status.get("phase") in (None, "Pending", "Available")
        and idle_since < read_meta(obj).created + _FIRST_PHASE_SECONDS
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
