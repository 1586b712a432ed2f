"""Nodes, and how to find the one that a VM registered."""

from collections.abc import Mapping
from sys import intern

import msgspec
from msgspec import Struct

from cnpg_nstance import names
from cnpg_nstance.kube.meta import Meta, annotations_of, condition, labels_of, read_meta
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import ZONE_LABEL, Taint, may_name_a_node, names_a_node, read_quantities
from cnpg_nstance.text.values import parse_time

DEDICATED = Taint(names.TAINT, "NoSchedule")
# Tells Kubernetes that the machine is off, so that it detaches the volumes without waiting for it.
OUT_OF_SERVICE = Taint("node.kubernetes.io/out-of-service", "NoExecute", "nodeshutdown")

# The same, set while the Node still reads Ready. It evicts nothing, since an eviction first changes the pod,
# and CloudNativePG would then spend 30 s asking the dead instance for its status.
HALTED = Taint(OUT_OF_SERVICE.key, "NoSchedule", names.PLUGIN)
# On a Node: the deadline of a shard's notice that our Cluster API mode has heard, and passed on by a cordon.
NOTICE_ANNOTATION = f"{names.PLUGIN}/notice"
# Where each kubelet renews a Lease that is named after its Node.
LEASE_NAMESPACE = "kube-node-lease"


class Node(Struct, frozen=True, gc=False):
    meta: Meta
    provider_id: str = ""
    ready: bool = False
    cordoned: bool = False
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}  # ours only
    taints: tuple[Taint, ...] = ()
    allocatable: Mapping[str, int] = {}
    attached_volumes: int = 0
    unready_since: float = 0  # by the control plane's clock
    kubelet: tuple[str, int] | None = None  # its address and port

    @property
    def hosts(self) -> set[str]:
        """Every name by which a local volume may refer to this Node."""
        return {self.meta.name, *(value for key, value in self.labels.items() if names_a_node(key, value))}

    @property
    def telling_labels(self) -> list[tuple[str, str]]:
        """Those that could single it out."""
        return [label for label in self.labels.items() if may_name_a_node(*label)]

    @property
    def is_ours(self) -> bool:
        return names.NODE_RECORD_ANNOTATION in self.annotations

    @property
    def zone(self) -> str:
        return self.labels.get(ZONE_LABEL, "")

    @property
    def cordoned_by_us(self) -> bool:
        return self.cordoned and names.NODE_CORDON_ANNOTATION in self.annotations

    @property
    def notice_deadline(self) -> float:
        try:
            return parse_time(self.annotations.get(NOTICE_ANNOTATION)) or 0
        except ValueError:
            return 0

    @property
    def carries_no_storage(self) -> bool:
        return self.annotations.get(names.NODE_NO_STORAGE_ANNOTATION, "").strip().lower() == "true"

    def has_taint(self, taint: Taint) -> bool:
        return any((each.key, each.effect) == (taint.key, taint.effect) for each in self.taints)


def read_node(obj: Json) -> Node:
    spec, status = obj.get("spec", {}), obj.get("status", {})
    ready = condition(obj, "Ready")
    address = next((a["address"] for a in status.get("addresses") or () if a["type"] == "InternalIP"), "")
    port = status.get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port")
    return Node(
        meta=read_meta(obj),
        provider_id=spec.get("providerID", ""),
        ready=ready.get("status") == "True",
        cordoned=spec.get("unschedulable", False),
        labels={intern(key): intern(value) for key, value in labels_of(obj).items()},
        annotations={intern(k): v for k, v in annotations_of(obj).items() if k.startswith(names.PLUGIN)},
        taints=msgspec.convert(spec.get("taints") or (), tuple[Taint, ...]),
        allocatable=read_quantities(status.get("allocatable", {})),
        attached_volumes=len(status.get("volumesAttached") or ()),
        unready_since=0
        if ready.get("status") == "True"
        else parse_time(ready.get("lastTransitionTime")) or 0,
        kubelet=(address, port) if address and port else None,
    )


def provider_keys(node: Node) -> set[str]:
    """The provider ids by which a shard may know this Node's VM.

    Clouds wrap the id in a URL of their own, such as aws:///zone/ID; Proxmox Nodes carry it bare.
    """
    return {node.provider_id, node.provider_id.rstrip("/").rpartition("/")[2]} - {""}


def cordon_patch(cordoned: bool) -> Json:
    """Cordons and marks the cordon as ours, or lifts both. Never use it on someone else's cordon."""
    return {
        "metadata": {"annotations": {names.NODE_CORDON_ANNOTATION: "true" if cordoned else None}},
        "spec": {"unschedulable": cordoned or None},
    }
