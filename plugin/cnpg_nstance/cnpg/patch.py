"""The JSON patch that puts a Pod, or a Job's pods, on their instance's VM.

Operations are written directly, since diffing costs more than the rest of the call. Each only adds what is
missing, so other plugins' edits survive and a second pass gives an empty patch.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from cnpg_nstance import names
from cnpg_nstance.cnpg import sizing
from cnpg_nstance.cnpg.objects import requests_beside
from cnpg_nstance.cnpg.payloads import Cluster, Container, PayloadError, PodSpec, Toleration, Workload
from cnpg_nstance.cnpg.placement import Placement
from cnpg_nstance.cnpg.settings import settings_of
from cnpg_nstance.kube.resources import Json

Operation = dict[str, Any]

_VOLUME = "plugins"
_MOUNT_PATH = "/plugins"
_OUR_TOLERATION = Toleration(names.TAINT, "Exists", "NoSchedule")

_PREPARE = "bootstrap-tablespaces"
_PGDATA = "/var/lib/postgresql/data/pgdata"
_TABLESPACES = "/var/lib/postgresql/tablespaces"
# PostgreSQL creates a tablespace's directory for its version only in CREATE TABLESPACE. On a claim that we
# have replaced, no temporary table could be created without it. A failure here must not stop the instance.
_PREPARE_SCRIPT = """
cd "$1" || exit 0
catalog=$(LC_ALL=C pg_controldata . | while IFS=: read -r key value; do
  [ "$key" = "Catalog version number" ] && echo $value
done)
[ -n "$catalog" ] || exit 0
umask 077
for link in pg_tblspc/*; do
  [ -L "$link" ] && [ ! -e "$link" ] && mkdir -p "$(readlink "$link")/PG_$(cat PG_VERSION)_$catalog"
done
exit 0
"""


class AutoSizing(msgspec.Struct, frozen=True):
    """What `sizing: auto` needs to know."""

    cluster: Json
    pod: Json
    share: sizing.Share | None


def build_patch(
    cluster: Cluster, workload: Workload, placement: Placement, auto: AutoSizing | None = None
) -> list[Operation]:
    if cluster.stanza is None:
        return []
    patch = list(_plugin_volume(workload))
    if workload.instance and placement is not Placement.ELSEWHERE:
        if not cluster.metadata.uid:
            raise PayloadError("The Cluster has no metadata.uid, by which its Nodes are selected.")
        spec, pointer = workload.spec, workload.spec_pointer
        patch += _select_node(spec, pointer, cluster.metadata.uid, workload.instance)
        if _OUR_TOLERATION not in (spec.tolerations or ()):
            toleration = {"key": names.TAINT, "operator": "Exists", "effect": "NoSchedule"}
            patch.append(_append(f"{pointer}/tolerations", spec.tolerations, toleration))
        if workload.main_container != "postgres":
            auto = None  # a Job is not sized
        elif auto or cluster.temporary_tablespaces:
            patch += _prepare_instance(cluster, workload, auto)
        # A gated pod is never Unschedulable, so CloudNativePG will not take its volumes away.
        unsized = auto is not None and auto.share is None
        if placement is not Placement.READY or unsized or cluster.discards_volumes_of_unschedulable_pods:
            patch += _gate(spec, pointer)
    return patch


def _plugin_volume(workload: Workload) -> Iterator[Operation]:
    # Both or neither: other plugins see a volume of this name and then add no mount themselves.
    spec, pointer = workload.spec, workload.spec_pointer
    if all(volume.name != _VOLUME for volume in spec.volumes or ()):
        yield _append(f"{pointer}/volumes", spec.volumes, {"name": _VOLUME, "emptyDir": {}})
    index = next((n for n, each in enumerate(spec.containers) if each.name == workload.main_container), 0)
    mounts = spec.containers[index].volume_mounts
    if all(mount.mount_path.rstrip("/") != _MOUNT_PATH for mount in mounts or ()):
        mount = {"name": _VOLUME, "mountPath": _MOUNT_PATH}
        yield _append(f"{pointer}/containers/{index}/volumeMounts", mounts, mount)


def _prepare_instance(cluster: Cluster, workload: Workload, auto: AutoSizing | None) -> Iterator[Operation]:
    spec = workload.spec
    index = next((n for n, each in enumerate(spec.containers) if each.name == workload.main_container), None)
    if index is None:
        return
    main, present = spec.containers[index], {each.name for each in spec.init_containers or ()}
    added = []
    if cluster.temporary_tablespaces and _PREPARE not in present:
        # It mounts no other tablespace, so that a missing one of those stays an error.
        paths = (f"{_TABLESPACES}/{name}" for name in cluster.temporary_tablespaces)
        added.append(_script_container(main, _PREPARE, _PREPARE_SCRIPT, [], paths))
    if auto and sizing.CONTAINER not in present:
        own = msgspec.json.decode(main.resources) or {}
        added.append(_sizing_container(main, own, auto))
        # Such a Cluster would lose the instance's volumes if the scheduler refused our requests even once.
        may_request = not cluster.discards_volumes_of_unschedulable_pods
        yield from _request_share(f"/spec/containers/{index}/resources", own, auto, may_request=may_request)
    for count, container in enumerate(added):
        yield _append("/spec/initContainers", added if count else spec.init_containers, container)


def _script_container(
    main: Container, name: str, script: str, values: list[str], paths: Iterable[str]
) -> Json:
    """It runs as PostgreSQL does, with PGDATA as its first argument."""
    mounted = {_PGDATA.removesuffix("/pgdata"), *paths}
    copied = {
        "image": main.image,
        "imagePullPolicy": main.image_pull_policy,
        "resources": main.resources,
        "securityContext": main.security_context,
    }
    return {
        "name": name,
        # Kubernetes expands $(NAME) in a command, and $$ is its escape.
        "command": ["sh", "-c", script.replace("$", "$$"), name, _PGDATA, *values],
        "volumeMounts": [
            {"name": each.name, "mountPath": each.mount_path}
            for each in main.volume_mounts or ()
            if each.mount_path in mounted
        ],
        **{key: value for key, raw in copied.items() if (value := msgspec.json.decode(raw))},
    }


def _sizing_container(main: Container, own: Json, auto: AutoSizing) -> Json:
    connections = sizing.connections_of(settings_of(auto.cluster["spec"]))
    pages = "huge-pages" if sizing.uses_huge_pages(own.get("limits") or {}) else "plain-pages"
    values = [sizing.SCRATCH, str(connections), pages]
    # Where the container has no limit, the kubelet gives what the Node can allocate.
    sizes = {"MEMORY_MB": ("limits.memory", "1Mi"), "CORES": ("limits.cpu", "1")}
    env = [
        {
            "name": name,
            "valueFrom": {
                "resourceFieldRef": {"containerName": main.name, "resource": resource, "divisor": unit}
            },
        }
        for name, (resource, unit) in sizes.items()
    ]
    return _script_container(main, sizing.CONTAINER, sizing.SCRIPT, values, [sizing.SCRATCH]) | {"env": env}


def _request_share(pointer: str, own: Json, auto: AutoSizing, *, may_request: bool) -> Iterator[Operation]:
    """Of each resource for which the user has set neither a request nor a limit."""
    spec, requests = auto.pod["spec"], own.get("requests") or {}
    offered = sizing.requests_for(auto.share, requests_beside(spec)) if auto.share and may_request else {}
    taken = {*requests, *(own.get("limits") or ())}
    ours = {} if spec.get("resources") else {key: value for key, value in offered.items() if key not in taken}
    if ours:
        yield _add(pointer, own | {"requests": requests | ours})
    note = msgspec.json.encode(sizing.Sized(auto.share, tuple(ours))).decode()
    annotations = auto.pod["metadata"].get("annotations")
    if annotations is None:
        yield _add("/metadata/annotations", {names.SIZED_ANNOTATION: note})
    else:
        yield _add(f"/metadata/annotations/{names.SIZED_ANNOTATION.replace('/', '~1')}", note)


def _select_node(spec: PodSpec, pointer: str, cluster_uid: str, instance: str) -> Iterator[Operation]:
    ours = {names.NODE_CLUSTER_LABEL: cluster_uid, names.NODE_INSTANCE_LABEL: instance}
    if spec.node_selector is None:
        yield _add(f"{pointer}/nodeSelector", ours)
        return
    for key, value in ours.items():
        # Ours wins over the user's: another value would put the pod on another database's VM.
        if spec.node_selector.get(key) != value:
            yield _add(f"{pointer}/nodeSelector/{key.replace('/', '~1')}", value)


def _gate(spec: PodSpec, pointer: str) -> Iterator[Operation]:
    # The API server refuses a gate on a pod that names its Node.
    if not spec.node_name and all(gate.name != names.GATE for gate in spec.scheduling_gates or ()):
        yield _append(f"{pointer}/schedulingGates", spec.scheduling_gates, {"name": names.GATE})


def _append(pointer: str, present: Sequence[object] | None, item: object) -> Operation:
    return _add(pointer, [item]) if present is None else _add(f"{pointer}/-", item)


def _add(pointer: str, value: object) -> Operation:
    return {"op": "add", "path": pointer, "value": value}
