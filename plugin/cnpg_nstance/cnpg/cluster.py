"""What planning needs to know of a CloudNativePG Cluster."""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from cnpg_nstance import names
from cnpg_nstance.kube.meta import Meta, annotations_of, holds, read_meta
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import Terms, is_zone_key, read_terms

CLUSTER_LABEL = "cnpg.io/cluster"
HEALTHY = "Cluster in healthy state"
MAJOR_UPGRADE = "Upgrading Postgres major version"


class Stanza(Enum):
    ENABLED = auto()
    DISABLED = auto()
    ABSENT = auto()


class Cluster(Struct, frozen=True, gc=False):
    meta: Meta
    stanza: Stanza = Stanza.ENABLED
    parameters: Mapping[str, str] = {}
    instances: int = 1
    phase: str = HEALTHY
    phase_reason: str = ""
    current_primary: str = ""
    target_primary: str = ""

    hibernating: bool = False  # asked for
    hibernated: bool = False  # asked for, and done
    paused: bool = False
    fenced: bool = False
    reconciliation_disabled: bool = False
    upgrading: bool = False
    supervised: bool = False
    discards_unschedulable: bool = False  # CloudNativePG deletes an Unschedulable pod with its volumes
    synchronous_replicas: int = 0  # how many of its own replicas a commit waits for
    smart_shutdown_seconds: int = 180

    node_terms: Terms = ()
    one_per_zone: bool = False
    max_zone_skew: int | None = None

    @property
    def switching(self) -> bool:
        return self.current_primary != self.target_primary

    def is_primary(self, instance: str) -> bool:
        return instance in (self.current_primary, self.target_primary)


def read_cluster(obj: Json) -> Cluster:
    spec, status, annotations = obj.get("spec", {}), obj.get("status", {}), annotations_of(obj)
    stanza = next((each for each in spec.get("plugins") or () if each.get("name") == names.PLUGIN), None)
    affinity, window = spec.get("affinity", {}), spec.get("nodeMaintenanceWindow", {})
    hibernating = annotations.get("cnpg.io/hibernation") == "on"
    required = affinity.get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    return Cluster(
        meta=read_meta(obj),
        stanza=_stanza_state(stanza),
        parameters=(stanza or {}).get("parameters") or {},
        instances=spec.get("instances", 1),
        phase=status.get("phase", ""),
        phase_reason=status.get("phaseReason", ""),
        current_primary=status.get("currentPrimary", ""),
        target_primary=status.get("targetPrimary", ""),
        hibernating=hibernating,
        hibernated=hibernating and holds(obj, "cnpg.io/hibernation"),
        paused=annotations.get(names.PAUSE_ANNOTATION, "").strip().lower() == "true",
        fenced=bool(annotations.get("cnpg.io/fencedInstances", "").strip("[] ")),
        reconciliation_disabled=annotations.get("cnpg.io/reconciliationLoop") == "disabled",
        upgrading=status.get("phase") == MAJOR_UPGRADE or bool(status.get("targetPgDataImageInfo")),
        supervised=spec.get("primaryUpdateStrategy") == "supervised",
        discards_unschedulable=window.get("reusePVC") is False,
        synchronous_replicas=_synchronous_replicas(spec),
        smart_shutdown_seconds=spec.get("smartShutdownTimeout", 180),
        node_terms=read_terms(required, affinity.get("nodeSelector")),
        one_per_zone=_one_per_zone(obj["metadata"]["name"], affinity),
        max_zone_skew=min(
            (
                constraint.get("maxSkew", 1)
                for constraint in spec.get("topologySpreadConstraints") or ()
                if is_zone_key(constraint.get("topologyKey", ""))
                and constraint.get("whenUnsatisfiable") == "DoNotSchedule"
            ),
            default=None,
        ),
    )


def _stanza_state(stanza: Json | None) -> Stanza:
    if stanza is None:
        return Stanza.ABSENT
    return Stanza.DISABLED if stanza.get("enabled") is False else Stanza.ENABLED


def _synchronous_replicas(spec: Json) -> int:
    quorum = spec.get("postgresql", {}).get("synchronous")
    if not quorum:
        return int(spec.get("minSyncReplicas", 0))
    if quorum.get("dataDurability") == "preferred":
        return 0
    outside = len(quorum.get("standbyNamesPre") or ()) + len(quorum.get("standbyNamesPost") or ())
    return max(int(quorum.get("number", 0)) - outside, 0)


def _one_per_zone(name: str, affinity: Json) -> bool:
    built_in = (
        affinity.get("enablePodAntiAffinity") is not False
        and affinity.get("podAntiAffinityType") == "required"
        and is_zone_key(affinity.get("topologyKey", ""))
    )
    added = affinity.get("additionalPodAntiAffinity", {}).get(
        "requiredDuringSchedulingIgnoredDuringExecution"
    )
    return built_in or any(
        is_zone_key(term.get("topologyKey", "")) and _selects_cluster(term.get("labelSelector") or {}, name)
        for term in added or ()
    )


def _selects_cluster(selector: Json, name: str) -> bool:
    return selector.get("matchLabels", {}).get(CLUSTER_LABEL) == name or any(
        (each["key"], each["operator"]) == (CLUSTER_LABEL, "In") and name in each.get("values", ())
        for each in selector.get("matchExpressions", ())
    )
