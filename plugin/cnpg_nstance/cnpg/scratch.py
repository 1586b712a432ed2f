"""A new claim for a temporary tablespace. CloudNativePG creates a missing one only for a running pod."""

from cnpg_nstance.cnpg.cluster import read_cluster
from cnpg_nstance.cnpg.objects import CLAIM_STATUS, INSTANCE_LABEL
from cnpg_nstance.kube.meta import annotations_of, labels_of
from cnpg_nstance.kube.resources import Json

_SERIAL = "cnpg.io/nodeSerial"


def scratch_claim(cluster: Json, pgdata: Json, name: str) -> Json | None:
    """Built from the Cluster and the instance's PGDATA claim. None if the Cluster has no such tablespace."""
    temporary = [each for each in cluster["spec"].get("tablespaces") or () if each.get("temporary")]
    instance, suffixes = labels_of(pgdata)[INSTANCE_LABEL], read_cluster(cluster).scratch_suffixes
    tablespace = dict(zip(suffixes, temporary, strict=True)).get(name.removeprefix(instance))
    if tablespace is None:
        return None
    storage = tablespace.get("storage", {})
    spec = dict(storage.get("pvcTemplate") or {})
    spec["accessModes"] = spec.get("accessModes") or ["ReadWriteOnce"]
    if "storageClass" in storage:
        spec["storageClassName"] = storage["storageClass"]
    if storage.get("size"):
        spec["resources"] = {**spec.get("resources", {}), "requests": {"storage": storage["size"]}}
    role = {"cnpg.io/pvcRole": "PG_TABLESPACE", "cnpg.io/tablespaceName": tablespace["name"]}
    metadata = {
        "name": name,
        "namespace": pgdata["metadata"]["namespace"],
        "labels": labels_of(pgdata) | role,
        "annotations": {_SERIAL: annotations_of(pgdata).get(_SERIAL, ""), CLAIM_STATUS: "ready"},
        "ownerReferences": [
            # To block the Cluster's deletion would take a permission on its finalizers.
            owner | {"blockOwnerDeletion": False}
            for owner in pgdata["metadata"].get("ownerReferences", ())
        ],
    }
    return {"metadata": metadata, "spec": spec}
