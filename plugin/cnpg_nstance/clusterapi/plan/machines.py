"""Whose VM an NstanceMachine may touch, and where a new one goes."""

import zlib
from collections.abc import Collection, Iterable

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.objects import oldest, status_of, title_of, uid_of
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.resources import Json


def claim_of(machine: Json, instance_id: str) -> str:
    """Kubernetes gives every copy a new UID, so no copy's claim is valid."""
    return f"{uid_of(machine)}/{instance_id}"


def has_valid_claim(machine: Json) -> bool:
    status = status_of(machine)
    return status.get("claim") == claim_of(machine, status.get("instanceID", ""))


def why_not_its_vm(machine: Json, everyone: Iterable[Json]) -> str:
    """For one without a valid claim. Empty if it may adopt the VM, as those of the stock operator do."""
    status = status_of(machine)
    if status.get("claim"):
        return (
            "Its status was copied or edited, so the VM is left alone. "
            "If the original is gone for good, remove status.claim to adopt the VM."
        )
    rivals = [each for each in everyone if status_of(each).get("instanceID") == status["instanceID"]]
    unclaimed = [machine, *(each for each in rivals if not status_of(each).get("claim"))]
    holder = next(filter(has_valid_claim, rivals), None) or oldest(unclaimed, kinds.MACHINE_FINALIZER)
    return "" if uid_of(holder) == uid_of(machine) else f"Its VM belongs to {title_of(holder)}."


def shards_in(config: Config, failure_domain: str) -> list[str]:
    """A failure domain names a shard, or else a zone."""
    if failure_domain in config.shards:
        return [failure_domain]
    return [name for name, shard in config.shards.items() if failure_domain in ("", shard.zone)]


def choose_shard(candidates: Collection[str], name: str, refusals: int = 0) -> str:
    """The same for the same name, spread over different ones, and the next after each refusal."""
    return sorted(candidates)[(zlib.crc32(name.encode()) + refusals) % len(candidates)]
