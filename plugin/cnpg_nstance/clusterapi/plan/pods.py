"""What an on-demand Pod asks for, and the objects and patches that give it its VM."""

import hashlib

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.objects import is_deleting, owner_of, reference_to, status_of, uid_of
from cnpg_nstance.kube.meta import annotations_of, key_of, labels_of
from cnpg_nstance.kube.resources import PODS, Json
from cnpg_nstance.kube.scheduling import Terms, read_terms

# Cluster API puts a Machine's name in labels.
NAME_LIMIT = 63


def group_of(pod: Json) -> str:
    return _annotation(pod, kinds.POD_GROUP_ANNOTATIONS)


def instance_type_of(pod: Json) -> str:
    return _annotation(pod, kinds.POD_TYPE_ANNOTATIONS)


def _annotation(pod: Json, spellings: tuple[str, ...]) -> str:
    return next(filter(None, map(annotations_of(pod).get, spellings)), "")


def stock_machine_name(pod: str) -> str:
    return f"on-demand-{pod}"


def machine_name(pod: str) -> str:
    """Unlike the stock operator's, it always fits into a label."""
    name = stock_machine_name(pod)
    if len(name) <= NAME_LIMIT:
        return name
    return f"{name[: NAME_LIMIT - 11].rstrip('.-')}-{hashlib.sha256(pod.encode()).hexdigest()[:10]}"


def pod_of(machine: Json) -> tuple[str, str]:
    """The name and UID of the Pod that a Machine or NstanceMachine was made for, or empty ones."""
    name, _, uid = annotations_of(machine).get(kinds.POD_ANNOTATION, "").partition("/")
    owner = owner_of(machine, PODS)
    return (name, uid) if uid else (owner.get("name", ""), owner.get("uid", ""))


def node_of(pod: Json) -> str:
    return str(pod["spec"].get("nodeName", ""))


def is_gated(pod: Json) -> bool:
    return {"name": kinds.ON_DEMAND} in pod["spec"].get("schedulingGates", ())


def is_pinned(pod: Json) -> bool:
    return kinds.NODE_POD_LABEL in pod["spec"].get("nodeSelector", {})


def has_ended(pod: Json) -> bool:
    """A deleted Pod runs until its kubelet cuts the grace period to zero."""
    stopped = not node_of(pod) or pod["metadata"].get("deletionGracePeriodSeconds") == 0
    return status_of(pod).get("phase") in ("Succeeded", "Failed") or (is_deleting(pod) and stopped)


def needs_vm(pod: Json) -> bool:
    """Removing the annotation cancels the request only while the Pod can still go elsewhere."""
    return not has_ended(pod) and bool(group_of(pod) or node_of(pod) or is_pinned(pod))


def claims_of(pod: Json) -> list[str]:
    volumes = pod["spec"].get("volumes", ())
    named = [
        each["persistentVolumeClaim"]["claimName"] for each in volumes if "persistentVolumeClaim" in each
    ]
    return named + [f"{key_of(pod)[1]}-{each['name']}" for each in volumes if "ephemeral" in each]


def terms_of(pod: Json) -> Terms:
    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    return read_terms(required, pod["spec"].get("nodeSelector"))


def machine_for(pod: Json, cluster: str, shard: str) -> Json:
    metadata = _metadata(pod, cluster)
    spec = kinds.machine_spec(cluster, kinds.NSTANCE_MACHINES, metadata["name"])
    return {"metadata": metadata, "spec": spec | ({"failureDomain": shard} if shard else {})}


def nstance_machine_for(pod: Json, cluster: str, machine: Json) -> Json:
    metadata = _metadata(pod, cluster)
    metadata["ownerReferences"].append(reference_to(kinds.MACHINES, machine))
    spec = {"group": group_of(pod), "instanceType": instance_type_of(pod)}
    return {"metadata": metadata, "spec": {name: value for name, value in spec.items() if value}}


def _metadata(pod: Json, cluster: str) -> Json:
    namespace, name = key_of(pod)
    return {
        "namespace": namespace,
        "name": machine_name(name),
        "labels": {kinds.CLUSTER_LABEL: cluster},
        "annotations": {kinds.POD_ANNOTATION: f"{name}/{uid_of(pod)}"},
        # Not as controller: Cluster API must be free to make the Machine that.
        "ownerReferences": [reference_to(PODS, pod)],
    }


def reservation(node: Json, pod: Json) -> Json:
    """A patch that keeps the Node for the Pod, empty if it is kept already."""
    taints = node.get("spec", {}).get("taints") or []
    others = [each for each in taints if each["key"] != kinds.ON_DEMAND]
    if others != taints and labels_of(node).get(kinds.NODE_POD_LABEL) == uid_of(pod):
        return {}
    return {
        "metadata": {"labels": {kinds.NODE_POD_LABEL: uid_of(pod)}},
        "spec": {"taints": [*others, {"key": kinds.ON_DEMAND, "effect": "NoSchedule"}]},
    }


def ungating(pod: Json) -> Json:
    gates = [each for each in pod["spec"]["schedulingGates"] if each["name"] != kinds.ON_DEMAND]
    return {"schedulingGates": gates or None}


def pinning(pod: Json) -> Json:
    """One patch, since a selector can be added to only while the Pod is gated."""
    toleration = {"key": kinds.ON_DEMAND, "operator": "Exists", "effect": "NoSchedule"}
    return {
        **ungating(pod),
        "nodeSelector": {kinds.NODE_POD_LABEL: uid_of(pod)},
        "tolerations": [*pod["spec"].get("tolerations", ()), toleration],
    }
