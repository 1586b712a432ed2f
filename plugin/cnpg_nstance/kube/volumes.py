"""PersistentVolumes and StorageClasses: where a volume can be used, and whether it dies with a Node."""

from collections.abc import Iterable
from enum import Enum, auto
from sys import intern

from msgspec import Struct

from cnpg_nstance import names
from cnpg_nstance.kube.meta import Meta, annotations_of, read_meta
from cnpg_nstance.kube.replicas import LONGHORN, MAYASTOR
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import (
    HOSTNAME_LABEL,
    NAME_FIELD,
    Requirement,
    Terms,
    may_name_a_node,
    read_terms,
)
from cnpg_nstance.text.values import parse_time

_STATIC = "local-volume-provisioner"
# A new volume is Available within this time.
_FIRST_PHASE_SECONDS = 10
# On a PersistentVolume: every Node that it admits sees the same data, so that is on none of them.
SHARED_ANNOTATION = f"{names.PLUGIN}/shared"
# The sources of a PersistentVolume whose data is on no Node.
_NETWORK_SOURCES = frozenset(
    {
        "awsElasticBlockStore",
        "azureDisk",
        "azureFile",
        "cephfs",
        "cinder",
        "fc",
        "flocker",
        "gcePersistentDisk",
        "glusterfs",
        "iscsi",
        "nfs",
        "photonPersistentDisk",
        "portworxVolume",
        "quobyte",
        "rbd",
        "scaleIO",
        "storageos",
        "vsphereVolume",
    }
)
# CSI drivers that can be set up to write no affinity, though they use the Node's own disks.
_HOST_DRIVERS = ("hostpath.csi.k8s.io", "kubevirt.io.hostpath-provisioner")
# CSI drivers that serve a volume to any Node that they run on, unless its affinity names Nodes.
_NETWORK_DRIVERS = (LONGHORN, MAYASTOR)


class Source(Enum):
    HOST = auto()  # the disks of the Node that uses it; also any source that we do not know
    NETWORK = auto()
    DRIVER = auto()  # a CSI driver, so only its affinity can tell


class Volume(Struct, frozen=True, gc=False):
    """As read, `hosts` has only what the affinity gives as host names. `locality.locate` finds the rest."""

    name: str
    terms: Terms = ()
    hosts: frozenset[str] = frozenset()  # empty for a network volume
    bound: bool = True
    retained: bool = False
    released: bool = False  # its claim is gone
    driver: str = ""  # of a CSI volume
    source: Source = Source.DRIVER
    labels: tuple[tuple[str, str], ...] = ()  # those of its affinity that could single out a Node
    maybe_on: frozenset[str] = frozenset()  # the one Node that it admits, if new Nodes may be admitted too
    inferred: bool = False  # the volume alone does not say where it is, so that has to be remembered
    unpinned: bool = False  # the scheduler would let its pod go to a Node that lacks the data

    @property
    def holds_data(self) -> bool:
        return self.bound or self.retained

    @property
    def roaming_drivers(self) -> set[str]:
        """Its driver, if it has data and does not say on which Node."""
        return {self.driver} if self.driver and self.holds_data and not self.hosts else set()

    def holds_data_on(self, hosts: Iterable[str]) -> bool:
        """Whether deleting the Node with these names would, or might, destroy it."""
        return self.holds_data and not (self.hosts | self.maybe_on).isdisjoint(hosts)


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
    needs = [(n.key, value) for term in terms for n in term if n.operator == "In" for value in n.values]
    hosts = frozenset(value for key, value in needs if key in (HOSTNAME_LABEL, NAME_FIELD))
    driver = spec.get("csi", {}).get("driver", "")
    return Volume(
        name=obj["metadata"]["name"],
        terms=terms,
        hosts=hosts,
        # The phase lags behind a new binding.
        bound="claimRef" in spec and not released,
        released=released,
        retained=spec.get("persistentVolumeReclaimPolicy") == "Retain" and not _is_spare_disk(obj, terms),
        driver=intern(driver),
        source=_source(obj, driver),
        labels=() if hosts else tuple(need for need in needs if may_name_a_node(*need)),
    )


def _source(obj: Json, driver: str) -> Source:
    shared = annotations_of(obj).get(SHARED_ANNOTATION, "").strip().lower() == "true"
    if shared or driver in _NETWORK_DRIVERS or not _NETWORK_SOURCES.isdisjoint(obj["spec"]):
        return Source.NETWORK
    return Source.DRIVER if driver and driver not in _HOST_DRIVERS else Source.HOST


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
