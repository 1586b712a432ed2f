"""The kinds that we read or write, and where the API server keeps them."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

Json = dict[str, Any]


@dataclass(frozen=True)
class Resource:
    api_version: str
    kind: str
    plural: str
    namespaced: bool = True

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        parts = ["/apis" if "/" in self.api_version else "/api", self.api_version]
        if self.namespaced and namespace:
            parts += ["namespaces", quote(namespace, safe="")]
        parts += [self.plural, quote(name, safe=""), subresource]
        return "/".join(part for part in parts if part)


CONFIG_MAPS = Resource("v1", "ConfigMap", "configmaps")
EVENTS = Resource("v1", "Event", "events")
NAMESPACES = Resource("v1", "Namespace", "namespaces", namespaced=False)
NODES = Resource("v1", "Node", "nodes", namespaced=False)
PODS = Resource("v1", "Pod", "pods")
CLAIMS = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
VOLUMES = Resource("v1", "PersistentVolume", "persistentvolumes", namespaced=False)
SECRETS = Resource("v1", "Secret", "secrets")
SERVICES = Resource("v1", "Service", "services")
SERVICE_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts")
JOBS = Resource("batch/v1", "Job", "jobs")
DAEMON_SETS = Resource("apps/v1", "DaemonSet", "daemonsets")
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases")
DISRUPTION_BUDGETS = Resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
STORAGE_CLASSES = Resource("storage.k8s.io/v1", "StorageClass", "storageclasses", namespaced=False)
CSI_NODES = Resource("storage.k8s.io/v1", "CSINode", "csinodes", namespaced=False)
VOLUME_ATTACHMENTS = Resource("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments", namespaced=False)
CRDS = Resource(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", namespaced=False
)

CLUSTERS = Resource("postgresql.cnpg.io/v1", "Cluster", "clusters")
POOLERS = Resource("postgresql.cnpg.io/v1", "Pooler", "poolers")
BACKUPS = Resource("postgresql.cnpg.io/v1", "Backup", "backups")
POSTGRES_MACHINES = Resource("cnpg.nstance.dev/v1alpha1", "PostgresMachine", "postgresmachines")
POSTGRES_HISTORIES = Resource("cnpg.nstance.dev/v1alpha1", "PostgresHistory", "postgreshistories")
PARAMETER_RULES = Resource("cnpg.nstance.dev/v1alpha1", "ParameterRules", "parameterrules", namespaced=False)
