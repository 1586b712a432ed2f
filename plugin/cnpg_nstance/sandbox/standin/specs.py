"""The pods, Jobs, claims and disruption budgets that a Cluster calls for."""

import re

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import (
    CLUSTER_LABEL,
    HOSTNAME_LABEL,
    INSTANCE_LABEL,
    JOB_ROLE_LABEL,
    POD_ROLE_LABEL,
    ROLE_LABEL,
    TABLESPACE_LABEL,
    name_of,
)

SERIAL = "cnpg.io/nodeSerial"
CLAIM_STATUS = "cnpg.io/pvcStatus"
STORED_SPEC = "cnpg.io/podSpec"
_CLAIM_ROLE = "cnpg.io/pvcRole"


def serial_of(instance: str) -> int:
    return int(instance.rpartition("-")[2])


def owner_references(cluster: Json) -> list[Json]:
    identity = {key: cluster["metadata"][key] for key in ("name", "uid")}
    kind = {key: cluster[key] for key in ("apiVersion", "kind")}
    return [{**kind, **identity, "controller": True, "blockOwnerDeletion": True}]


def role_labels(role: str) -> Json:
    return {ROLE_LABEL: role, "role": role}


def pod(cluster: Json, instance: str, operator_version: str, operator_image: str) -> Json:
    labels = {INSTANCE_LABEL: instance, POD_ROLE_LABEL: "instance"}
    annotations = {SERIAL: str(serial_of(instance)), "cnpg.io/operatorVersion": operator_version}
    metadata = _metadata(cluster, instance, labels, annotations)
    spec = _pod_spec(cluster, instance, "postgres")
    spec["initContainers"][0] |= {"image": operator_image} if operator_image else {}
    spec["terminationGracePeriodSeconds"] = cluster["spec"].get("stopDelay", 1800)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def job(cluster: Json, instance: str, role: str) -> Json:
    metadata = _metadata(cluster, f"{instance}-{role}", {INSTANCE_LABEL: instance, JOB_ROLE_LABEL: role})
    labels = metadata["labels"] | (role_labels("primary") if role == "major-upgrade" else {})
    template = {
        "metadata": {"labels": labels},
        "spec": {**_pod_spec(cluster, instance, role), "restartPolicy": "Never"},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": template}}


def bootstrap_role(cluster: Json) -> str:
    bootstrap = cluster["spec"].get("bootstrap", {})
    if "recovery" in bootstrap:
        return "snapshot-recovery" if "volumeSnapshots" in bootstrap["recovery"] else "full-recovery"
    if "pg_basebackup" in bootstrap:
        return "pgbasebackup"
    return "import" if "import" in bootstrap.get("initdb", {}) else "initdb"


def claims(cluster: Json, instance: str) -> list[Json]:
    found = []
    for suffix, kind, storage in _storage(cluster):
        spec = {"accessModes": ["ReadWriteOnce"], **storage.get("pvcTemplate", {})}
        if "size" in storage or "resources" not in spec:
            spec["resources"] = {"requests": {"storage": storage.get("size", "1Gi")}}
        if "storageClass" in storage:
            spec["storageClassName"] = storage["storageClass"]
        labels = {INSTANCE_LABEL: instance, **kind}
        annotations = {SERIAL: str(serial_of(instance)), CLAIM_STATUS: "initializing"}
        metadata = _metadata(cluster, instance + suffix, labels, annotations)
        found.append(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}
        )
    return found


def minimum_available(cluster: Json) -> dict[str, int]:
    """By role, for each role that has a budget."""
    spec = cluster["spec"]
    window = spec.get("nodeMaintenanceWindow", {})
    relaxed = window.get("inProgress") and window.get("reusePVC", True)
    minimums = {}
    if spec.get("enablePDB", True):
        if not (relaxed and spec["instances"] == 1):
            minimums["primary"] = 1
        if not relaxed and spec["instances"] >= 3:
            minimums["replica"] = spec["instances"] - 2
    return minimums


def budget_name(cluster: Json, role: str) -> str:
    return name_of(cluster) + ("-primary" if role == "primary" else "")


def budget(cluster: Json, role: str, minimum: int) -> Json:
    selector = {"matchLabels": {CLUSTER_LABEL: name_of(cluster), ROLE_LABEL: role}}
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": _metadata(cluster, budget_name(cluster, role), {}),
        "spec": {"minAvailable": minimum, "selector": selector},
    }


def failover_quorum(cluster: Json) -> Json:
    metadata = _metadata(cluster, name_of(cluster), {})
    return {"apiVersion": cluster["apiVersion"], "kind": "FailoverQuorum", "metadata": metadata}


def _metadata(cluster: Json, name: str, labels: Json, annotations: Json | None = None) -> Json:
    inherited = cluster["spec"].get("inheritedMetadata", {})
    metadata = {
        "name": name,
        "namespace": cluster["metadata"]["namespace"],
        "labels": {**inherited.get("labels", {}), CLUSTER_LABEL: name_of(cluster), **labels},
        "annotations": {**inherited.get("annotations", {}), **(annotations or {})},
    }
    return _without_empty(metadata)


def _storage(cluster: Json) -> list[tuple[str, Json, Json]]:
    """The name's suffix, the labels and the settings of each of an instance's claims."""
    spec = cluster["spec"]
    found = [("", {_CLAIM_ROLE: "PG_DATA"}, spec.get("storage", {}))]
    if "walStorage" in spec:
        found.append(("-wal", {_CLAIM_ROLE: "PG_WAL"}, spec["walStorage"]))
    for tablespace in spec.get("tablespaces", ()):
        suffix = "-tbs-" + re.sub("[_$]", "-", re.sub("^_", "1", tablespace["name"].lower()))
        labels = {_CLAIM_ROLE: "PG_TABLESPACE", TABLESPACE_LABEL: tablespace["name"]}
        found.append((suffix, labels, tablespace["storage"]))
    return found


def _pod_spec(cluster: Json, instance: str, container: str) -> Json:
    spec, placement = cluster["spec"], cluster["spec"].get("affinity", {})
    volumes: list[Json] = [
        {"name": suffix[1:] or "pgdata", "persistentVolumeClaim": {"claimName": instance + suffix}}
        for suffix, _, _ in _storage(cluster)
    ]
    volumes.append({"name": "scratch-data", "emptyDir": {}})
    shared = {
        "image": cluster["status"]["image"],
        "resources": spec.get("resources", {}),
        "volumeMounts": [{"name": each["name"], "mountPath": f"/mnt/{each['name']}"} for each in volumes],
    }
    # A plugin has to add the parent of what it adds: empty lists and maps are left out.
    return _without_empty(
        {
            "hostname": instance,
            "volumes": volumes,
            "initContainers": [{"name": "bootstrap-controller", **shared}],
            "containers": [_without_empty({"name": container, "env": spec.get("env"), **shared})],
            "affinity": _affinity(name_of(cluster), placement),
            "nodeSelector": placement.get("nodeSelector"),
            "tolerations": placement.get("tolerations"),
            **{
                key: spec.get(key)
                for key in ("topologySpreadConstraints", "priorityClassName", "schedulerName")
            },
        }
    )


def _affinity(cluster: str, placement: Json) -> Json:
    apart = dict(placement.get("additionalPodAntiAffinity", {}))
    if placement.get("enablePodAntiAffinity", True):
        wanted = ((CLUSTER_LABEL, cluster), (POD_ROLE_LABEL, "instance"))
        rules = [{"key": key, "operator": "In", "values": [value]} for key, value in wanted]
        term: Json = {
            "labelSelector": {"matchExpressions": rules},
            "topologyKey": placement.get("topologyKey") or HOSTNAME_LABEL,
        }
        if placement.get("podAntiAffinityType") == "required":
            strength = "requiredDuringSchedulingIgnoredDuringExecution"
        else:
            strength = "preferredDuringSchedulingIgnoredDuringExecution"
            term = {"weight": 100, "podAffinityTerm": term}
        apart[strength] = [term, *apart.get(strength, ())]
    return _without_empty(
        {
            "nodeAffinity": placement.get("nodeAffinity"),
            "podAffinity": placement.get("additionalPodAffinity"),
            "podAntiAffinity": apart,
        }
    )


def _without_empty(mapping: Json) -> Json:
    return {key: value for key, value in mapping.items() if value}
