"""The JSON patch that puts a Pod, or a Job's pods, on their instance's VM.

Operations are written directly, since diffing costs more than the rest of the call. Each only adds what is
missing, so other plugins' edits survive and a second pass gives an empty patch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from cnpg_nstance import names
from cnpg_nstance.cnpg.payloads import Cluster, PayloadError, PodSpec, Toleration, Workload
from cnpg_nstance.cnpg.placement import Placement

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


def build_patch(cluster: Cluster, workload: Workload, placement: Placement) -> list[Operation]:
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
        if cluster.temporary_tablespaces and workload.main_container == "postgres":
            patch += _prepare_tablespaces(cluster, workload)
        # A gated pod is never Unschedulable, so CloudNativePG will not take its volumes away.
        if placement is not Placement.READY or cluster.discards_volumes_of_unschedulable_pods:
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


def _prepare_tablespaces(cluster: Cluster, workload: Workload) -> Iterator[Operation]:
    """The container mounts no other tablespace, so that a missing one of those stays an error."""
    spec = workload.spec
    main = next((each for each in spec.containers if each.name == workload.main_container), None)
    if main is None or any(each.name == _PREPARE for each in spec.init_containers or ()):
        return
    paths = {
        _PGDATA.removesuffix("/pgdata"),
        *(f"{_TABLESPACES}/{name}" for name in cluster.temporary_tablespaces),
    }
    copied = {
        "image": main.image,
        "imagePullPolicy": main.image_pull_policy,
        "resources": main.resources,
        "securityContext": main.security_context,
    }
    container = {
        "name": _PREPARE,
        # Kubernetes expands $(NAME) in a command, and $$ is its escape.
        "command": ["sh", "-c", _PREPARE_SCRIPT.replace("$", "$$"), _PREPARE, _PGDATA],
        "volumeMounts": [
            {"name": each.name, "mountPath": each.mount_path}
            for each in main.volume_mounts or ()
            if each.mount_path in paths
        ],
        **{key: value for key, raw in copied.items() if (value := msgspec.json.decode(raw))},
    }
    yield _append(f"{workload.spec_pointer}/initContainers", spec.init_containers, container)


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
