"""How the clouds differ: what they call a VM and its Node, and who removes a dead Node."""

import itertools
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

    def identify(self, number: int, zone: str, name: str, taken: Container[str]) -> Identity:
        """For the `number`th VM, launched as `name`, while other VMs hold the provider ids in `taken`."""
        provider_id = f"i-{number * 0x9E3779B97F4A7C15F % 16**17:017x}"
        hostname = f"ip-10-{number >> 16}-{number >> 8 & 255}-{number & 255}"
        return Identity(provider_id, hostname, f"aws:///{zone}/{provider_id}")


class Aws(Habits):
    deletes_dead_nodes = True


class Gcp(Habits):
    deletes_dead_nodes = True

    def identify(self, number: int, zone: str, name: str, taken: Container[str]) -> Identity:
        return Identity(name, name, f"gce://sandbox/{zone}/{name}")


class Proxmox(Habits):
    """A guest never learns its VMID, and a deleted VM's VMID is handed out again."""

    has_instance_types = False

    def identify(self, number: int, zone: str, name: str, taken: Container[str]) -> Identity:
        vmid = next(each for each in map(str, itertools.count(100)) if each not in taken)
        return Identity(vmid, name, "")


CLOUDS = {"aws": Aws(), "gcp": Gcp(), "proxmox": Proxmox()}


def habits_of(cloud: str | None) -> Habits:
    return CLOUDS[cloud] if cloud else Habits()
