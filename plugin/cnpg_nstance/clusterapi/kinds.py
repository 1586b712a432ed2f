"""The kinds and markers of this mode. Most are the stock operator's, so that its objects carry over."""

import re

from cnpg_nstance import names
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.resources import Json, Resource

INFRASTRUCTURE = "infrastructure.cluster.x-k8s.io"

NSTANCE_CLUSTERS = Resource(f"{INFRASTRUCTURE}/v1beta1", "NstanceCluster", "nstanceclusters")
POOLS = Resource(f"{INFRASTRUCTURE}/v1beta1", "NstanceMachinePool", "nstancemachinepools")
SHARD_GROUPS = Resource(f"{INFRASTRUCTURE}/v1beta1", "NstanceShardGroup", "nstanceshardgroups")
NSTANCE_MACHINES = Resource(f"{INFRASTRUCTURE}/v1beta1", "NstanceMachine", "nstancemachines")
CAPI_CLUSTERS = Resource("cluster.x-k8s.io/v1beta2", "Cluster", "clusters")
MACHINES = Resource("cluster.x-k8s.io/v1beta2", "Machine", "machines")
MACHINE_POOLS = Resource("cluster.x-k8s.io/v1beta2", "MachinePool", "machinepools")

POOL_FINALIZER = f"nstancemachinepool.{INFRASTRUCTURE}/finalizer"
SHARD_GROUP_FINALIZER = f"nstanceshardgroup.{INFRASTRUCTURE}/finalizer"
MACHINE_FINALIZER = f"nstancemachine.{INFRASTRUCTURE}/finalizer"
POD_FINALIZER = f"ondemandpod.{INFRASTRUCTURE}/finalizer"

MANAGED_BY = "nstance.dev/managed-by"
MANAGED = {MANAGED_BY: "nstance-operator"}
GROUP_LABEL = "nstance.dev/group"
SHARD_LABEL = "nstance.dev/shard"
CLUSTER_LABEL = "cluster.x-k8s.io/cluster-name"
PAUSED_ANNOTATION = "cluster.x-k8s.io/paused"
CLONED_ANNOTATION = "cluster.x-k8s.io/cloned-from-name"
TOKEN_EXPIRY_ANNOTATION = "nstance.dev/token-expiry"

POD_GROUP_ANNOTATIONS = ("nstance.dev/on-demand-group", "on-demand.nstance.dev/group")
POD_TYPE_ANNOTATIONS = ("nstance.dev/on-demand-instance-type", "on-demand.nstance.dev/instance-type")
# Both a Pod's scheduling gate and the key of its Node's taint.
ON_DEMAND = "nstance.dev/on-demand"
# On a Node: the UID of the Pod that it is for. A kubelet cannot set labels under this prefix.
NODE_POD_LABEL = "node-restriction.kubernetes.io/nstance-pod-uid"
# On an on-demand Machine and NstanceMachine: NAME/UID of the Pod. An owner reference can be stripped.
POD_ANNOTATION = "nstance.dev/on-demand-pod"

_DATABASE_GROUP = re.compile(re.escape(names.GROUP_PREFIX) + "[0-9a-f]{24}")
RESERVED = "This group belongs to a PostgreSQL Cluster. Use another one."


def is_database_group(key: str) -> bool:
    """Such groups, and their VMs, are the PostgresMachine controller's alone."""
    return _DATABASE_GROUP.match(key) is not None


def cluster_name(config: Config) -> str:
    return f"{config.cluster_id}--{config.tenant}"


def infrastructure_ref(kind: Resource, name: str) -> Json:
    return {"apiGroup": INFRASTRUCTURE, "kind": kind.kind, "name": name}


def machine_spec(cluster: str, kind: Resource, name: str) -> Json:
    # Nstance writes the userdata itself. The empty name tells Cluster API not to wait for any.
    return {
        "clusterName": cluster,
        "bootstrap": {"dataSecretName": ""},
        "infrastructureRef": infrastructure_ref(kind, name),
    }


def machine_pool(cluster: str, namespace: str, name: str, replicas: int, annotations: Json) -> Json:
    """Always with replicas: Cluster API would default them to 1, and so shrink a running group."""
    return {
        "metadata": {"namespace": namespace, "name": name, "annotations": annotations},
        "spec": {
            "clusterName": cluster,
            "replicas": replicas,
            "template": {"spec": machine_spec(cluster, POOLS, name)},
        },
    }
