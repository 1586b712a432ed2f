"""Questions about Kubernetes objects, as plain dictionaries."""

import json
from contextlib import suppress

from cnpg_nstance.kube.meta import condition as condition
from cnpg_nstance.kube.meta import key_of as key_of
from cnpg_nstance.kube.resources import Json

Key = tuple[str, str]

CLUSTER_LABEL = "cnpg.io/cluster"
INSTANCE_LABEL = "cnpg.io/instanceName"
JOB_ROLE_LABEL = "cnpg.io/jobRole"
POD_ROLE_LABEL = "cnpg.io/podRole"
ROLE_LABEL = "cnpg.io/instanceRole"
FENCE_ANNOTATION = "cnpg.io/fencedInstances"
ZONE_LABEL = "topology.kubernetes.io/zone"
HOSTNAME_LABEL = "kubernetes.io/hostname"
TABLESPACE_LABEL = "cnpg.io/tablespaceName"
LVM_NODE_LABEL = "topology.topolvm.io/node"
# The simulation's own note of where a hostPath volume was first used. No real volume says so.
FIRST_HOST_ANNOTATION = "sandbox.cnpg.nstance.dev/first-host"


def name_of(obj: Json) -> str:
    return str(obj["metadata"]["name"])


def label(obj: Json, name: str) -> str:
    return str(obj["metadata"].get("labels", {}).get(name, ""))


def annotation(obj: Json, name: str) -> str:
    return str(obj["metadata"].get("annotations", {}).get(name, ""))


def deleting(obj: Json) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def phase(obj: Json) -> str:
    return str(obj.get("status", {}).get("phase", ""))


def ready(obj: Json) -> bool:
    return condition(obj, "Ready").get("status") == "True"


def owner(obj: Json, kind: str) -> Json | None:
    return next((each for each in obj["metadata"].get("ownerReferences", ()) if each["kind"] == kind), None)


def finished(pod: Json) -> bool:
    return phase(pod) in ("Succeeded", "Failed")


def active(pod: Json) -> bool:
    return phase(pod) == "Running" and not deleting(pod)


def node_of(pod: Json) -> str:
    return str(pod["spec"].get("nodeName", ""))


def claim_names(pod_spec: Json) -> list[str]:
    volumes = pod_spec.get("volumes", ())
    return [each["persistentVolumeClaim"]["claimName"] for each in volumes if "persistentVolumeClaim" in each]


def taint_keys(node: Json) -> set[str]:
    return {taint["key"] for taint in node["spec"].get("taints", ())}


def out_of_service(node: Json) -> bool:
    return "node.kubernetes.io/out-of-service" in taint_keys(node)


def local_host(volume: Json) -> str:
    """The Node that holds this volume's data. Empty for a network volume."""
    terms = volume["spec"].get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", ())
    rules = (rule for term in terms for rule in term.get("matchExpressions", ()))
    pins = (rule for rule in rules if rule["key"] in (HOSTNAME_LABEL, LVM_NODE_LABEL))
    hosts = (host for rule in pins for host in rule.get("values", ()))
    return next(hosts, annotation(volume, FIRST_HOST_ANNOTATION))


def is_instance(pod: Json) -> bool:
    return label(pod, POD_ROLE_LABEL) == "instance"


def fenced(cluster: Json, instance: str) -> bool:
    return not fences(cluster).isdisjoint(("*", instance))


def fences(cluster: Json) -> set[str]:
    """The names of the fenced instances, or "*"."""
    if listed := annotation(cluster, FENCE_ANNOTATION):
        with suppress(ValueError, TypeError):
            return set(json.loads(listed))
    return set()


def is_replica_cluster(cluster: Json) -> bool:
    if not (replica := cluster["spec"].get("replica")):
        return False
    return bool(replica.get("enabled", (replica.get("self") or name_of(cluster)) != replica.get("primary")))


def synchronous(cluster: Json) -> Json:
    return dict(cluster["spec"].get("postgresql", {}).get("synchronous") or {})


def primaries(cluster: Json) -> tuple[str, str]:
    """The current and the target primary."""
    status = cluster.get("status", {})
    return status.get("currentPrimary", ""), status.get("targetPrimary", "")
