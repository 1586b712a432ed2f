"""Faults and holds that people and tests switch on and off, each for a scope.

A VM is in the scopes SHARD, TYPE, SHARD/TYPE, its group and its instance id. A pod is in NAMESPACE and
in NAMESPACE/NAME, for the name of itself, its instance or its Cluster. A volume is in its claim's
NAMESPACE and NAMESPACE/NAME, and in the Node that it is attached to. A hang is for a Node, and amnesia
for a shard. Everything is in "*".
"""

from collections.abc import Callable, Iterable
from enum import StrEnum

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import CLUSTER_LABEL, INSTANCE_LABEL, key_of, label

EVERYTHING = "*"


class Fault(StrEnum):
    SOLD_OUT = "sold_out"  # a VM cannot be launched
    STATUS_ERROR = "status_error"  # the cloud cannot say how a VM is
    NEVER_JOIN = "never_join"  # a VM launched now never becomes a Node, even once this is off
    BAD_IMAGE = "bad_image"  # PostgreSQL never starts on a VM launched now, even once this is off
    HOLD_BOOT = "hold_boot"  # a VM does not become a Node
    HOLD_DRIVER = "hold_driver"  # the storage driver does not start on a new Node
    HOLD_JOB = "hold_job"  # a Job's pod keeps running
    HOLD_SHUTDOWN = "hold_shutdown"  # a deleted pod stays
    HOLD_DETACH = "hold_detach"  # a volume stays attached
    POSTGRES_DOWN = "postgres_down"  # an instance's pod runs, but is not Ready and does not answer
    NO_STREAMING = "no_streaming"  # a replica runs and is Ready, but receives no WAL
    NO_STATUS = "no_status"  # an instance runs and is Ready, but does not answer for its status
    HANG = "hang"  # the cloud calls a VM running, but its kubelet and its pods are silent
    SHARD_AMNESIA = "shard_amnesia"  # a shard knows none of the VMs that it had, until this is off


class Faults:
    def __init__(self) -> None:
        self._scopes: dict[Fault, set[str]] = {fault: set() for fault in Fault}
        self._listeners: list[Callable[[], None]] = []

    def on_change(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def switch(self, fault: Fault, scope: str, on: bool) -> None:
        (self._scopes[fault].add if on else self._scopes[fault].discard)(scope)
        for listener in self._listeners:
            listener()

    def scopes(self, fault: Fault) -> list[str]:
        return sorted(self._scopes[fault])

    def hits(self, fault: Fault, scopes: Iterable[str]) -> bool:
        return not self._scopes[fault].isdisjoint((EVERYTHING, *scopes))

    def hits_pod(self, fault: Fault, pod: Json) -> bool:
        if not self._scopes[fault]:
            return False
        namespace, name = key_of(pod)
        names = (name, label(pod, INSTANCE_LABEL), label(pod, CLUSTER_LABEL))
        return self.hits(fault, (namespace, *(f"{namespace}/{each}" for each in names)))
