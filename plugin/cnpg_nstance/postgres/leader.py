"""Whether a replica of the plugin manages VMs, as a command can tell it from the plugin's Lease."""

from dataclasses import dataclass

from cnpg_nstance import names
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.lease import held_by_this_program, looks_held
from cnpg_nstance.kube.resources import LEASES, Json
from cnpg_nstance.values import parse_time

USUAL_NAMESPACE = "cnpg-system"
NOT_LEADING = (
    "No replica of the plugin is leading, so no VM is managed, and phases and reasons may be stale. "
    "Run `cnpg-nstance doctor`"
)


@dataclass(frozen=True)
class Leader:
    """The times are by its own clock."""

    leads: bool = False  # by comparing them with ours
    since: float = 0
    renewed: float = 0  # zero while no one holds the Lease


async def read_leader(api: KubeApi, now: float) -> Leader | None:
    """None without the right to know."""
    if (leases := await _find_leases(api)) is None:
        return None
    # A Cluster of the plugin's name has a Lease of that name too.
    found = (
        Leader(looks_held(lease, now), _time(lease, "acquireTime"), _time(lease, "renewTime"))
        for lease in filter(held_by_this_program, leases)
    )
    return max(found, key=lambda leader: leader.renewed, default=Leader())


async def _find_leases(api: KubeApi) -> list[Json] | None:
    try:
        return await api.list(LEASES, fields=f"metadata.name={names.LEASE}")
    except Refused:
        pass
    try:
        lease = await api.get(LEASES, USUAL_NAMESPACE, names.LEASE)
    except Refused:
        return None
    return [lease] if lease else None


def _time(lease: Json, key: str) -> float:
    return parse_time(lease["spec"].get(key)) or 0
