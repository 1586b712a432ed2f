"""What planning needs to know of the pods, Jobs, claims and Backups of a Cluster."""

from collections.abc import Mapping
from functools import lru_cache
from sys import intern

import msgspec
from msgspec import Struct

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import CLUSTER_LABEL
from cnpg_nstance.cnpg.pod_spec import (
    BOOTSTRAP,
    MAIN_CONTAINER,
    RESTARTED_AT,
    Built,
    Resources,
    built_of,
    main_container,
    operator_version,
    read_resources,
)
from cnpg_nstance.cnpg.sizing import Sized, read_sized
from cnpg_nstance.kube.meta import Meta, annotations_of, condition, holds, labels_of, read_meta
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import Terms, Toleration, read_requests, read_terms
from cnpg_nstance.text.values import parse_time

INSTANCE_LABEL = "cnpg.io/instanceName"
ROLE_LABEL = "cnpg.io/instanceRole"
JOB_ROLE_LABEL = "cnpg.io/jobRole"
CLAIM_STATUS = "cnpg.io/pvcStatus"
# A status of our own, only ever in place of "ready". CloudNativePG creates no pod for a claim with it.
PARKED = "waiting-for-vm"
# Poolers carry the Cluster's label too, but no instance name.
OF_AN_INSTANCE = f"{CLUSTER_LABEL},{INSTANCE_LABEL}"


class Member(Struct, frozen=True, gc=False):
    meta: Meta
    cluster: str
    instance: str


class Needs(Struct, frozen=True, gc=False):
    """What a pod asks of a Node, apart from our own labels, taint and requests."""

    requests: tuple[tuple[str, int], ...] = ()
    terms: Terms = ()
    tolerations: tuple[Toleration, ...] = ()
    beside: tuple[tuple[str, int], ...] = ()  # the part of the requests that the Cluster does not decide


class Pod(Member, frozen=True, gc=False):
    of_job: bool = False
    node: str = ""
    ready: bool = False
    ready_since: float = 0  # or since when it has not been
    takes_writes: bool = False  # it has the label by which the -rw Service selects
    initialising: bool = False  # it has a Node, and its phase is still Pending
    finished: bool = False
    pinned_to: str = ""  # the Cluster UID in its node selector
    gates: tuple[str, ...] = ()
    unschedulable: bool = False
    scheduler_says: str = ""  # why, while it is unschedulable
    ip: str = ""
    grace: int = 0  # seconds, once it is being deleted
    claims: tuple[str, ...] = ()
    needs: Needs = Needs()
    replace_asked: bool = False
    urged: bool = False  # past a pause and a window
    nudged_at: float = 0
    wait_note: str = ""
    restarts: int = 0  # of all its containers together, init containers included
    started_at: float = 0  # when its `postgres` container began to run; 0 if it does not run now
    restoring: bool = False  # a restore created it, and has yet to fill its volumes through it
    has_role: bool = True  # CloudNativePG has labelled it as a primary or a replica
    given_up: bool = False  # a person has asked CloudNativePG to discard the instance
    image: str = ""
    restarted_at: str = ""
    resources: Resources = Resources()  # of PostgreSQL's container, as admitted
    built: Built | None = None
    operator: tuple[int, ...] = ()  # the version of CloudNativePG that created it
    sized: Sized | None = None

    @property
    def gated(self) -> bool:
        return names.GATE in self.gates

    @property
    def runs_postgres(self) -> bool:
        """False for a pod that only carries an instance's labels, such as a copy made for debugging."""
        return self.of_job or self.meta.name == self.instance


class Job(Member, frozen=True, gc=False):
    role: str = "join"
    finished: bool = False
    failed: bool = False
    pinned: bool = True
    claims: tuple[str, ...] = ()


class Claim(Member, frozen=True, gc=False):
    volume: str = ""
    storage_class: str = ""
    initialised: bool = True
    of_primary: bool = False
    detached: bool = False  # as `kubectl cnpg destroy --keep-pvc` leaves it
    parked: bool = False
    selected_node: str = ""  # the Node that its volume was provisioned for
    size: int = 0  # requested, in thousandths


class Backup(Struct, frozen=True, gc=False):
    meta: Meta
    cluster: str


def read_pod(obj: Json) -> Pod:
    spec, labels, annotations = obj["spec"], labels_of(obj), annotations_of(obj)
    selector = dict(spec.get("nodeSelector") or {})
    pinned_to = selector.pop(names.NODE_CLUSTER_LABEL, "")
    selector.pop(names.NODE_INSTANCE_LABEL, None)
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    main, sized = main_container(spec), read_sized(obj)
    needs = Needs(
        requests=tuple(sorted(read_requests(_without(spec, sized.requests) if sized else spec).items())),
        beside=tuple(sorted(requests_beside(spec).items())),
        terms=read_terms(affinity.get("requiredDuringSchedulingIgnoredDuringExecution"), selector),
        tolerations=msgspec.convert(spec.get("tolerations") or (), tuple[Toleration, ...]),
    )
    scheduled = condition(obj, "PodScheduled")
    unschedulable = scheduled.get("reason") == "Unschedulable"
    return Pod(
        *_member(obj, labels),
        of_job=JOB_ROLE_LABEL in labels,
        node=spec.get("nodeName", ""),
        ready=holds(obj, "Ready") and "deletionTimestamp" not in obj["metadata"],
        ready_since=parse_time(condition(obj, "Ready").get("lastTransitionTime")) or 0,
        takes_writes=labels.get(ROLE_LABEL) == "primary",
        initialising="nodeName" in spec and obj.get("status", {}).get("phase", "Pending") == "Pending",
        finished=obj.get("status", {}).get("phase") in ("Succeeded", "Failed"),
        pinned_to=intern(pinned_to),
        gates=tuple(gate["name"] for gate in spec.get("schedulingGates") or ()),
        unschedulable=unschedulable,
        scheduler_says=scheduled.get("message", "") if unschedulable else "",
        ip=obj.get("status", {}).get("podIP", ""),
        grace=obj["metadata"].get("deletionGracePeriodSeconds", 0),
        claims=_claims(spec),
        needs=_shared(needs),
        replace_asked=names.REPLACE_ANNOTATION in annotations,
        urged=annotations.get(names.REPLACE_ANNOTATION) == names.REPLACE_NOW,
        nudged_at=_nudged_at(annotations),
        wait_note=annotations.get(names.WAIT_ANNOTATION, ""),
        restarts=sum(container.get("restartCount", 0) for container in _container_statuses(obj)),
        started_at=_started_at(obj),
        restoring=_is_restoring(obj),
        has_role=labels.get(ROLE_LABEL) in ("primary", "replica"),
        given_up=annotations.get("alpha.cnpg.io/unrecoverable") == "true",
        image=intern(main.get("image", "")),
        resources=read_resources(main),
        restarted_at=annotations.get(RESTARTED_AT, ""),
        built=built_of(obj),
        operator=operator_version(obj),
        sized=sized,
    )


def role_labels(role: str) -> dict[str, str]:
    """CloudNativePG keeps an older label in step with the present one."""
    return {ROLE_LABEL: role, "role": role}


def requests_beside(pod_spec: Json) -> dict[str, int]:
    """Those of its sidecars, and of the pod itself."""
    others = {
        key: [each for each in pod_spec.get(key) or () if not _has_the_clusters_resources(each)]
        for key in ("containers", "initContainers")
    }
    return read_requests(pod_spec | others)


def _has_the_clusters_resources(container: Json) -> bool:
    name: str = container["name"]
    return name == MAIN_CONTAINER or name.startswith(BOOTSTRAP)


def _without(pod_spec: Json, ours: tuple[str, ...]) -> Json:
    """Our requests follow the VM, so they say nothing of which VM the instance needs."""
    main = main_container(pod_spec)
    requests = {k: v for k, v in main.get("resources", {}).get("requests", {}).items() if k not in ours}
    own = main | {"resources": {"requests": requests}}
    return pod_spec | {"containers": [own if each is main else each for each in pod_spec["containers"]]}


def read_job(obj: Json) -> Job:
    labels, pod_spec = labels_of(obj), obj["spec"]["template"]["spec"]
    return Job(
        *_member(obj, labels),
        role=labels.get(JOB_ROLE_LABEL, ""),
        finished=bool(obj.get("status", {}).get("succeeded")) or holds(obj, "Failed"),
        failed=holds(obj, "Failed"),
        pinned=names.NODE_CLUSTER_LABEL in (pod_spec.get("nodeSelector") or {}),
        claims=_claims(pod_spec),
    )


def read_claim(obj: Json) -> Claim:
    labels, status = labels_of(obj), annotations_of(obj).get(CLAIM_STATUS)
    return Claim(
        *_member(obj, labels),
        volume=obj["spec"].get("volumeName", ""),
        storage_class=intern(obj["spec"].get("storageClassName") or ""),
        initialised=status != "initializing",
        detached=status == "detached",
        parked=status == PARKED,
        selected_node=annotations_of(obj).get("volume.kubernetes.io/selected-node", ""),
        of_primary=labels.get(ROLE_LABEL) == "primary",
        size=dict(read_resources(obj["spec"]).requests).get("storage", 0),
    )


def read_running_backup(obj: Json) -> Backup | None:
    phase = obj.get("status", {}).get("phase", "")
    if phase not in ("", "pending", "started", "running", "finalizing"):
        return None
    return Backup(read_meta(obj), obj.get("spec", {}).get("cluster", {}).get("name", ""))


def _member(obj: Json, labels: Mapping[str, str]) -> tuple[Meta, str, str]:
    return read_meta(obj), intern(labels.get(CLUSTER_LABEL, "")), intern(labels.get(INSTANCE_LABEL, ""))


def _claims(pod_spec: Json) -> tuple[str, ...]:
    volumes = pod_spec.get("volumes") or ()
    return tuple(v["persistentVolumeClaim"]["claimName"] for v in volumes if "persistentVolumeClaim" in v)


def _container_statuses(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]


def _started_at(pod: Json) -> float:
    for container in _container_statuses(pod):
        if container.get("name") == MAIN_CONTAINER:
            return parse_time(container.get("state", {}).get("running", {}).get("startedAt")) or 0
    return 0


def _is_restoring(pod: Json) -> bool:
    """It has no owner, and an init container that is not CloudNativePG's, such as Velero's restore-wait."""
    if pod["metadata"].get("ownerReferences") or pod.get("status", {}).get("phase", "Pending") != "Pending":
        return False
    return any(
        not container["name"].startswith(BOOTSTRAP) and container.get("restartPolicy") != "Always"
        for container in pod["spec"].get("initContainers") or ()
    )


def _nudged_at(annotations: Mapping[str, str]) -> float:
    try:
        return parse_time(annotations.get(names.NUDGE_ANNOTATION)) or 0
    except ValueError:
        return 0


@lru_cache(maxsize=256)
def _shared(needs: Needs) -> Needs:
    """Most pods ask for the same, so keep one copy."""
    return needs
