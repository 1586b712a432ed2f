"""Where the embedded shard gets its VMs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

# The states in which a shard takes a VM for dead. The others are pending, running and unknown.
NOT_RUNNING = frozenset(
    {"stopping", "stopped", "suspending", "suspended", "repairing", "deleting", "deleted"}
)


class ProviderError(Exception):
    """The cloud failed or refused. The text reaches the shard's client."""


class VmMissing(ProviderError):
    def __init__(self, message: str = "instance not found") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Launch:
    """A VM to start, with the defaults of its template and group filled in."""

    shard: str
    instance_id: str
    tenant: str
    group: str
    template: str
    instance_type: str
    subnet_pool: str
    vars: Mapping[str, str]
    on_demand: bool


@dataclass(frozen=True)
class Launched:
    provider_id: str
    status: str = "pending"
    # False for a VM whose agent will never call in, which the shard collects after five minutes.
    agent_registers: bool = True


class Provider(Protocol):
    """Each method may raise ProviderError."""

    async def launch(self, request: Launch) -> Launched:
        """Return once the cloud has accepted the VM, not once it has booted: creates queue behind this."""

    async def status(self, provider_id: str) -> str:
        """Raise VmMissing for a VM that the cloud does not know."""

    async def terminate(self, provider_id: str) -> None:
        """May raise VmMissing, which counts as done."""
