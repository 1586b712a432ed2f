"""What planning needs to know of a CloudNativePG Cluster."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from sys import intern

from msgspec import Struct

from cnpg_nstance import names
from cnpg_nstance.cnpg import settings, sizing
from cnpg_nstance.cnpg.fences import Fences, read_fences
from cnpg_nstance.cnpg.pod_spec import RESTARTED_AT, Resources, read_resources
from cnpg_nstance.cnpg.surge_record import Surge, read_surge
from cnpg_nstance.config.vm_values import split_names
from cnpg_nstance.kube.meta import Meta, annotations_of, condition, holds, read_meta
from cnpg_nstance.kube.ownership import Owner, owners_of
from cnpg_nstance.kube.pod_rules import Kind, PodRule, read_rule
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, Terms, is_zone_key, read_terms, topology_key
from cnpg_nstance.text.values import parse_quantity, parse_time

CLUSTER_LABEL = "cnpg.io/cluster"
HIBERNATION = "cnpg.io/hibernation"  # the annotation, and the condition
HEALTHY = "Cluster in healthy state"
MAJOR_UPGRADE = "Upgrading Postgres major version"
IN_PLACE_RESTART = "Primary instance is being restarted in-place"
# CloudNativePG fails nothing over in this phase, and leaves it only once every instance is Ready.
PRIMARY_RESTART = "Primary instance is being restarted without a switchover"
INACTIVE = "Waiting for the instances to become active"
# Any other value holds: whoever sets the annotation at all most likely wants that.
_NOT_PAUSED = ("false", "off", "no", "0", "disabled")
_COMMITS_THAT_WAIT = ("on", "true", "yes", "1", "remote_write", "remote_apply")
_SIZE_SETTINGS = (*sizing.SETTINGS, "max_connections")


class Stanza(Enum):
    ENABLED = auto()
    DISABLED = auto()
    ABSENT = auto()


class Settled(Struct, frozen=True, gc=False):
    """Our condition on the Cluster."""

    holds: bool
    reason: str
    message: str
    generation: int


class Cluster(Struct, frozen=True, gc=False):
    meta: Meta
    stanza: Stanza = Stanza.ENABLED
    parameters: Mapping[str, str] = {}
    instances: int = 1
    instances_owners: tuple[Owner, ...] = ()
    fewest_instances: int = 1  # that CloudNativePG accepts with the synchronous settings
    generation: int = 0  # it rises with each change of the spec
    phase: str = HEALTHY
    phase_reason: str = ""
    unready_since: float = 0  # when its Ready condition became False; zero while it is not
    settled: Settled | None = None
    current_primary: str = ""
    target_primary: str = ""
    chosen_at: float = 0  # when the target primary was named
    promoted_at: float = 0
    primary_ip: str = ""  # where the current primary answered CloudNativePG's last poll, if it did

    hibernation_waits: bool = False  # asked for, but CloudNativePG begins only once the Cluster is healthy
    hibernating: bool = False  # asked for, and not waiting
    hibernated: bool = False  # asked for, and done
    paused: bool = False
    evacuating: tuple[str, ...] = ()  # the shards whose zones it is to leave
    evacuating_now: tuple[str, ...] = ()  # of those, the ones that no pause or window holds
    fences: Fences = Fences()
    surge: Surge | None = None
    reconciliation_disabled: bool = False
    upgrading: bool = False
    supervised: bool = False
    discards_unschedulable: bool = False  # CloudNativePG deletes an Unschedulable pod with its volumes
    synchronous_replicas: int = 0  # how many of its own replicas a commit waits for
    replicates_every_commit: bool = False  # before the client is told that it is done
    # By instance, where only replicas in another failure domain than the primary's count for the quorum.
    failure_domains: Mapping[str, frozenset[tuple[str, str]]] = {}
    diverged: frozenset[str] = frozenset()  # replicas that CloudNativePG has found unable to follow
    is_replica: bool = False  # it follows another database, and takes no commits of its own
    probes_lag: bool = False  # a new replica is Ready only once it has caught up
    start_delay: int = 3600  # the seconds that PostgreSQL may take to start
    failover_delay: int = 0
    smart_shutdown_seconds: int = 180
    lease_renewal_seconds: int = 2  # how often the primary renews the Cluster's Lease

    node_terms: Terms = ()
    one_per_zone: bool = False
    max_zone_skew: int | None = None
    pod_rules: tuple[PodRule, ...] = ()
    scratch_suffixes: tuple[str, ...] = ()  # of the claims of temporary tablespaces
    volume_sizes: Mapping[str, int] = {}  # by the suffix of their claims, if they may grow while in use
    # What its next pods get.
    image: str = ""
    resources: Resources = Resources()
    restarted_at: str = ""
    start_settings: str = ""  # a digest of the PostgreSQL settings that take a restart
    size_settings: Mapping[str, str] = {}  # those that `sizing: auto` sets or reads
    changes_major: bool = False  # that image is of another major version than the data
    restarts_for_spec: bool = True  # CloudNativePG restarts a pod that it would now build otherwise

    @property
    def switching(self) -> bool:
        return self.current_primary != self.target_primary

    @property
    def restarts_in_place(self) -> bool:
        """The primary does. Its pod stays Ready through the smart shutdown."""
        return self.phase == IN_PLACE_RESTART

    @property
    def own_instances(self) -> int:
        """The number that its owner asks for, without one that the plugin has added."""
        return self.surge.instances if self.surge else self.instances

    @property
    def instances_edited(self) -> bool:
        """The number is known to be someone else's write. We write it only through the scale subresource."""
        owners = self.instances_owners
        return bool(owners) and all(
            o.subresource != "scale" or o.manager.startswith("kubectl") for o in owners
        )

    def is_primary(self, instance: str) -> bool:
        return instance in (self.current_primary, self.target_primary)

    def role_of(self, instance: str) -> str:
        """Of the VM of that instance, or of none."""
        return "spare" if not instance else "primary" if self.is_primary(instance) else "replica"


def read_cluster(obj: Json) -> Cluster:
    spec, status, annotations = obj.get("spec", {}), obj.get("status", {}), annotations_of(obj)
    stanza = next((each for each in spec.get("plugins") or () if each.get("name") == names.PLUGIN), None)
    affinity, window = spec.get("affinity", {}), spec.get("nodeMaintenanceWindow", {})
    hibernating = annotations.get(HIBERNATION) == "on"
    waits = hibernating and hibernation_waits(obj)
    required = affinity.get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    reported = status.get("instancesReportedState", {}).get(status.get("currentPrimary"), {})
    return Cluster(
        meta=read_meta(obj),
        stanza=_stanza_state(stanza),
        parameters=(stanza or {}).get("parameters") or {},
        instances=spec.get("instances", 1),
        instances_owners=owners_of(obj, "spec", "instances"),
        fewest_instances=max(_own_standbys(spec), spec.get("maxSyncReplicas", 0)) + 1,
        generation=obj["metadata"].get("generation", 0),
        phase=status.get("phase", ""),
        phase_reason=status.get("phaseReason", ""),
        unready_since=0
        if holds(obj, "Ready")
        else parse_time(condition(obj, "Ready").get("lastTransitionTime")) or 0,
        settled=_settled(condition(obj, names.SETTLED_CONDITION)),
        current_primary=status.get("currentPrimary", ""),
        target_primary=status.get("targetPrimary", ""),
        chosen_at=parse_time(status.get("targetPrimaryTimestamp")) or 0,
        promoted_at=parse_time(status.get("currentPrimaryTimestamp")) or 0,
        primary_ip=reported.get("ip", "") if reported.get("isPrimary") or is_replica_cluster(obj) else "",
        hibernation_waits=waits,
        hibernating=hibernating and not waits,
        hibernated=hibernating and holds(obj, HIBERNATION),
        paused=annotations.get(names.PAUSE_ANNOTATION, "false").strip().lower() not in _NOT_PAUSED,
        evacuating=split_names(annotations.get(names.EVACUATE_ANNOTATION, "")),
        evacuating_now=split_names(annotations.get(names.EVACUATE_NOW_ANNOTATION, "")),
        fences=read_fences(annotations),
        surge=read_surge(annotations, obj["metadata"].get("uid", "")),
        reconciliation_disabled=annotations.get("cnpg.io/reconciliationLoop") == "disabled",
        upgrading=status.get("phase") == MAJOR_UPGRADE or bool(status.get("targetPgDataImageInfo")),
        supervised=spec.get("primaryUpdateStrategy") == "supervised",
        discards_unschedulable=window.get("reusePVC") is False,
        synchronous_replicas=_synchronous_replicas(spec),
        replicates_every_commit=_replicates_every_commit(spec) and not is_replica_cluster(obj),
        failure_domains=_failure_domains(spec, status),
        diverged=frozenset(map(str, status.get("divergedInstances") or ())),
        is_replica=is_replica_cluster(obj),
        start_delay=spec.get("startDelay") or 3600,
        probes_lag=_probes_lag(spec),
        failover_delay=spec.get("failoverDelay", 0),
        smart_shutdown_seconds=spec.get("smartShutdownTimeout", 180),
        lease_renewal_seconds=spec.get("primaryLease", {}).get("retryPeriodSeconds", 2),
        node_terms=read_terms(required, affinity.get("nodeSelector")),
        one_per_zone=_one_per_zone(obj["metadata"]["name"], affinity),
        max_zone_skew=min(
            (
                constraint.get("maxSkew", 1)
                for constraint in spec.get("topologySpreadConstraints") or ()
                if is_zone_key(topology_key(constraint))
                and constraint.get("whenUnsatisfiable") == "DoNotSchedule"
            ),
            default=None,
        ),
        pod_rules=_pod_rules(obj),
        scratch_suffixes=tuple(
            _suffix_of(each) for each in spec.get("tablespaces") or () if each.get("temporary")
        ),
        volume_sizes=_volume_sizes(spec),
        image=intern(status.get("image", "")),
        resources=read_resources(spec),
        restarted_at=annotations.get(RESTARTED_AT, ""),
        start_settings=intern(settings.digest(spec)),
        size_settings={k: v for k, v in settings.settings_of(spec).items() if k in _SIZE_SETTINGS},
        changes_major=status.get("pgDataImageInfo", status).get("image") != status.get("image"),
        restarts_for_spec=annotations.get("cnpg.io/reconcilePodSpec") != "disabled",
    )


def _settled(found: Json) -> Settled | None:
    reason, message = (intern(found.get(key, "")) for key in ("reason", "message"))
    generation = found.get("observedGeneration", 0)
    return Settled(found.get("status") == "True", reason, message, generation) if found else None


def _suffix_of(tablespace: Json) -> str:
    return f"-tbs-{re.sub(r'[_$]', '-', re.sub(r'^_', '1', tablespace['name'])).lower()}"


def _volume_sizes(spec: Json) -> dict[str, int]:
    data = spec.get("storage") or {}
    volumes = {"": data, "-wal": spec.get("walStorage") or {}}
    volumes |= {_suffix_of(each): each.get("storage") or {} for each in spec.get("tablespaces") or ()}
    return {
        suffix: parse_quantity(each["size"]) if each.get("size") else _template_size(each)
        for suffix, each in volumes.items()
        if each and data.get("resizeInUseVolumes") is not False
    }


def _template_size(storage: Json) -> int:
    return dict(read_resources(storage.get("pvcTemplate") or {}).requests).get("storage", 0)


def hibernation_waits(obj: Json) -> bool:
    return condition(obj, HIBERNATION).get("reason") == "WaitingForHealthy"


def _stanza_state(stanza: Json | None) -> Stanza:
    if stanza is None:
        return Stanza.ABSENT
    return Stanza.DISABLED if stanza.get("enabled") is False else Stanza.ENABLED


def is_replica_cluster(obj: Json) -> bool:
    """Its designated primary is a standby too, so it never reports itself as a primary."""
    replica = obj.get("spec", {}).get("replica") or {}
    follows = replica.get("primary") not in (None, "", replica.get("self") or obj["metadata"]["name"])
    return bool(replica.get("enabled", follows))


def _probes_lag(spec: Json) -> bool:
    probes = ((spec.get("probes") or {}).get(kind) or {} for kind in ("startup", "readiness"))
    return any(each.get("type") == "streaming" and each.get("maximumLag") is not None for each in probes)


def _synchronous_replicas(spec: Json) -> int:
    quorum = spec.get("postgresql", {}).get("synchronous") or {}
    # Under minSyncReplicas, as under "preferred", CloudNativePG lowers the quorum to the Ready replicas.
    return 0 if quorum.get("dataDurability") == "preferred" else _own_standbys(spec)


def _replicates_every_commit(spec: Json) -> bool:
    level = settings.settings_of(spec).get("synchronous_commit", "on").strip("' ").lower()
    return _synchronous_replicas(spec) > 0 and level in _COMMITS_THAT_WAIT


def _failure_domains(spec: Json, status: Json) -> dict[str, frozenset[tuple[str, str]]]:
    quorum = spec.get("postgresql", {}).get("synchronous") or {}
    if not (quorum.get("nodeFailureDomainKeys") or quorum.get("podFailureDomainKeys")):
        return {}
    found = status.get("topology", {}).get("instances") or {}
    return {instance: frozenset((labels or {}).items()) for instance, labels in found.items()}


def _own_standbys(spec: Json) -> int:
    quorum = spec.get("postgresql", {}).get("synchronous") or {}
    outside = len(quorum.get("standbyNamesPre") or ()) + len(quorum.get("standbyNamesPost") or ())
    return max(int(quorum.get("number", 0)) - outside, 0)


def instance_labels(cluster: str) -> dict[str, str]:
    """Those that every instance pod of the Cluster has."""
    return {CLUSTER_LABEL: cluster, "cnpg.io/podRole": "instance"}


def _pod_rules(obj: Json) -> tuple[PodRule, ...]:
    """Less CloudNativePG's own anti-affinity by host, which always holds, or by zone: see `one_per_zone`."""
    spec, labels = obj.get("spec", {}), instance_labels(obj["metadata"]["name"])
    affinity, required = spec.get("affinity", {}), "requiredDuringSchedulingIgnoredDuringExecution"
    apart = list(affinity.get("additionalPodAntiAffinity", {}).get(required) or ())
    key = topology_key(affinity) or HOSTNAME_LABEL
    if _is_kept_apart(affinity) and key != HOSTNAME_LABEL and not is_zone_key(key):
        apart.append({"topologyKey": key, "labelSelector": {"matchLabels": labels}})
    terms = {
        Kind.AFFINITY: affinity.get("additionalPodAffinity", {}).get(required) or (),
        Kind.ANTI_AFFINITY: apart,
        Kind.SPREAD: [
            each
            for each in spec.get("topologySpreadConstraints") or ()
            if each.get("whenUnsatisfiable") == "DoNotSchedule"
        ],
    }
    namespace = obj["metadata"].get("namespace", "")
    return tuple(read_rule(kind, term, namespace, labels) for kind in terms for term in terms[kind])


def _is_kept_apart(affinity: Json) -> bool:
    return (
        affinity.get("enablePodAntiAffinity") is not False
        and affinity.get("podAntiAffinityType") == "required"
    )


def _one_per_zone(name: str, affinity: Json) -> bool:
    built_in = _is_kept_apart(affinity) and is_zone_key(topology_key(affinity))
    added = affinity.get("additionalPodAntiAffinity", {}).get(
        "requiredDuringSchedulingIgnoredDuringExecution"
    )
    return built_in or any(
        is_zone_key(topology_key(term)) and _selects_cluster(term.get("labelSelector") or {}, name)
        for term in added or ()
    )


def _selects_cluster(selector: Json, name: str) -> bool:
    return selector.get("matchLabels", {}).get(CLUSTER_LABEL) == name or any(
        (each["key"], each["operator"]) == (CLUSTER_LABEL, "In") and name in each.get("values", ())
        for each in selector.get("matchExpressions", ())
    )
