"""Minimal CRDs for CloudNativePG's and Cluster API's kinds: they store anything and validate little."""

import os
from pathlib import Path
from typing import Any

import yaml

from cnpg_nstance.errors import UserError

OVERRIDE_VARIABLE = "CNPG_NSTANCE_CRDS"

_CNPG_KINDS = (
    "Backup",
    "ClusterImageCatalog",
    "Database",
    "DatabaseRole",
    "FailoverQuorum",
    "ImageCatalog",
    "Pooler",
    "Publication",
    "ScheduledBackup",
    "Subscription",
)
_CLUSTER_DEFAULTS = {
    "instances": 1,
    "enablePDB": True,
    "enableSuperuserAccess": False,
    "failoverDelay": 0,
    "logLevel": "info",
    "maxSyncReplicas": 0,
    "minSyncReplicas": 0,
    "postgresGID": 26,
    "postgresUID": 26,
    "primaryUpdateMethod": "restart",
    "primaryUpdateStrategy": "unsupervised",
    "smartShutdownTimeout": 180,
    "startDelay": 3600,
    "stopDelay": 1800,
    "switchoverDelay": 3600,
}
_TYPES = {bool: "boolean", int: "integer", str: "string"}


def foreign_crds() -> list[dict[str, Any]]:
    """Ours, each replaced by the one of its name in the folder that the override variable names."""
    crds = [
        _cnpg_cluster(),
        *(_crd("postgresql.cnpg.io", "v1", kind) for kind in _CNPG_KINDS),
        _crd("cluster.x-k8s.io", "v1beta2", "Cluster"),
        _crd("cluster.x-k8s.io", "v1beta2", "Machine"),
        _crd("cluster.x-k8s.io", "v1beta2", "MachinePool", _object({"replicas": 1}), scaled_by="replicas"),
        *_overrides(),
    ]
    return list({crd["metadata"]["name"]: crd for crd in crds}.values())


def read_manifests(folder: Path) -> list[dict[str, Any]]:
    files = (file for file in sorted(folder.glob("*.yaml")) if file.name != "kustomization.yaml")
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return [each for file in files for each in yaml.load_all(file.read_bytes(), loader) if each]


def _overrides() -> list[dict[str, Any]]:
    folder = os.environ.get(OVERRIDE_VARIABLE)
    if not folder:
        return []
    try:
        found = read_manifests(Path(folder))
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{OVERRIDE_VARIABLE}: {error}") from None
    crds = [
        each for each in found if isinstance(each, dict) and each.get("kind") == "CustomResourceDefinition"
    ]
    if not crds:
        raise UserError(f"{OVERRIDE_VARIABLE} names {folder}, which holds no CRD in a *.yaml file.")
    return crds


def _object(defaults: dict[str, Any] | None = None, **properties: Any) -> dict[str, Any]:
    for name, value in (defaults or {}).items():
        properties[name] = {"type": _TYPES[type(value)], "default": value}
    return {"type": "object", "x-kubernetes-preserve-unknown-fields": True, "properties": properties}


def _cnpg_cluster() -> dict[str, Any]:
    plugin = _object(
        {"enabled": True, "isWALArchiver": False},
        name={"type": "string"},
        parameters={"type": "object", "additionalProperties": {"type": "string"}},
    )
    spec = _object(
        _CLUSTER_DEFAULTS,
        plugins={"type": "array", "items": plugin | {"required": ["name"]}},
        nodeMaintenanceWindow=_object({"inProgress": False, "reusePVC": True}),
    )
    spec["properties"]["instances"]["minimum"] = 1
    crd = _crd("postgresql.cnpg.io", "v1", "Cluster", spec, scaled_by="instances")
    version = crd["spec"]["versions"][0]
    version["schema"]["openAPIV3Schema"]["required"] = ["spec"]
    version["additionalPrinterColumns"] = [
        {"name": "Instances", "type": "integer", "jsonPath": ".status.instances"},
        {"name": "Ready", "type": "integer", "jsonPath": ".status.readyInstances"},
        {"name": "Status", "type": "string", "jsonPath": ".status.phase"},
        {"name": "Primary", "type": "string", "jsonPath": ".status.currentPrimary"},
    ]
    return crd


def _crd(
    group: str, version: str, kind: str, spec: dict[str, Any] | None = None, scaled_by: str = ""
) -> dict[str, Any]:
    plural = f"{kind.lower()}s"
    subresources: dict[str, Any] = {"status": {}}
    if scaled_by:
        subresources["scale"] = {
            "specReplicasPath": f".spec.{scaled_by}",
            "statusReplicasPath": f".status.{scaled_by}",
        }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster" if kind == "ClusterImageCatalog" else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {
                    "name": version,
                    "served": True,
                    "storage": True,
                    "subresources": subresources,
                    "schema": {"openAPIV3Schema": _object(spec=spec or _object(), status=_object())},
                }
            ],
        },
    }
