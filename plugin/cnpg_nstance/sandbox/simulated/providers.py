"""How the clouds differ: what they call a VM and its Node, how each ends, and how they fail."""

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    provider_id: str
    """What the shard knows the VM by."""
    hostname: str
    node_provider_id: str
    """The Node's `spec.providerID`, or empty."""


class Habits:
    """The sandbox's own cloud. It names things as AWS does, and has no cloud controller."""

    deletes_dead_nodes = False
    has_instance_types = True
    # What the cloud calls a VM that has died, and one that was deleted. Empty is that it knows none.
    killed_state = "deleted"
    deleted_state = "deleted"
    # What is left of a spot notice when the shard passes it on, whatever deadline the shard names.
    spot_seconds = math.inf
    sold_out = "InsufficientInstanceCapacity: {zone} has no {kind} left"
    sold_out_leaves_a_vm = False
    calls_any_error_not_found = False

    def identify(self, number: int, zone: str, name: str, taken: Container[str]) -> Identity:
        """For the `number`th VM, launched as `name`, while other VMs hold the provider ids in `taken`."""
        provider_id = f"i-{number * 0x9E3779B97F4A7C15F % 16**17:017x}"
        hostname = f"ip-10-{number >> 16}-{number >> 8 & 255}-{number & 255}"
        return Identity(provider_id, hostname, f"aws:///{zone}/{provider_id}")


class Aws(Habits):
    deletes_dead_nodes = True
    spot_seconds = 60  # of 120: an agent reports once a minute


class Gcp(Habits):
    """A VM that it calls deleted is only powered off."""

    deletes_dead_nodes = True
    deleted_state = ""
    spot_seconds = 30
    sold_out = "failed waiting for instance creation: ZONE_RESOURCE_POOL_EXHAUSTED: no {kind} in {zone}"
    calls_any_error_not_found = True

    def identify(self, number: int, zone: str, name: str, taken: Container[str]) -> Identity:
        return Identity(name, name, f"gce://sandbox/{zone}/{name}")


class Proxmox(Habits):
    """A guest never learns its VMID, and a deleted VM's VMID is handed out again."""

    has_instance_types = False
    killed_state = "stopped"
    deleted_state = ""
    sold_out = "failed to upload cloud-init: no space left on device"  # after the clone
    sold_out_leaves_a_vm = True

    def identify(self, number: int, zone: str, name: str, taken: Container[str]) -> Identity:
        vmid = next(each for each in map(str, itertools.count(100)) if each not in taken)
        return Identity(vmid, name, "")


CLOUDS = {"aws": Aws(), "gcp": Gcp(), "proxmox": Proxmox()}


def habits_of(cloud: str | None) -> Habits:
    return CLOUDS[cloud] if cloud else Habits()
