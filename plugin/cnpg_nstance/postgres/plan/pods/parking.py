"""Letting an instance that has a VM get its pod before one that has none.

CloudNativePG creates missing pods one at a time, in the order of their names, and no more while one is
Pending. But it passes over a claim whose status it does not know. So a replica without a VM has its claims
*parked*, and its Pending pod deleted, until the other instance has a pod. The primary is parked only
while our fence stands. Otherwise its pod must come first, or a replica that lacks its last commits could be
promoted.
"""

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.postgres.plan.model.actions import ParkClaim, Why
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# VMs that were created together join within this time of each other, which is not worth parking for.
PATIENCE_SECONDS = 5
# The primary's pod ends an outage, so its VM gets longer.
PRIMARY_PATIENCE_SECONDS = 60
# How long a parked instance whose own VM has come still lets the other go first.
YIELD_SECONDS = 30


def shut_out(view: View, instance: Instance) -> Instance | None:
    """The first replica that has a Ready VM and no pod, if this instance's pod could be in its way."""
    cluster = view.cluster
    if cluster.hibernating or cluster.upgrading or cluster.reconciliation_disabled:
        return None
    lacking = [other for other in view.others(instance) if other.lacks_a_pod]
    if any(view.is_primary(each) and not cluster.fences.standing(each.name) for each in (instance, *lacking)):
        return None
    able = [o for o in lacking if o.vm and o.vm.ready and not (o.vm.cordoned or o.vm.spec.notice)]
    return min((each for each in able if not _is_parked(each)), key=_turn, default=None)


def is_in_the_way(instance: Instance, other: Instance) -> bool:
    """CloudNativePG would create its pod, or create it again, before the other's."""
    return _turn(instance) < _turn(other) and not all(claim.parked for claim in instance.claims)


def settle(view: View, instance: Instance, *, has_a_place: bool) -> list[ParkClaim]:
    other = shut_out(view, instance) if view.cluster.stanza is Stanza.ENABLED else None
    if other and _should_yield(view, instance, other, has_a_place=has_a_place):
        why = Why("Unblocking", f"{instance.name} has no VM, so {other.name} gets its pod first")
        return [ParkClaim(claim, True, why=why) for claim in instance.claims if not claim.parked]
    return [ParkClaim(claim, False) for claim in instance.claims if claim.parked]


def _should_yield(view: View, instance: Instance, other: Instance, *, has_a_place: bool) -> bool:
    filled = bool(instance.claims) and all(
        claim.initialised and not claim.detached for claim in instance.claims
    )
    if instance.running or not filled or _turn(other) < _turn(instance):
        return False
    assert other.vm is not None
    if _is_parked(instance):
        # Without a pod to measure, a VM that is too small looks like a place. So that alone ends nothing.
        return not (
            has_a_place and instance.vm and view.clock.waited(instance.vm, Timer.YIELD, YIELD_SECONDS)
        )
    patience = PRIMARY_PATIENCE_SECONDS if view.is_primary(instance) else PATIENCE_SECONDS
    return not (has_a_place or instance.elsewhere) and view.clock.waited(other.vm, Timer.SHUT_OUT, patience)


def _is_parked(instance: Instance) -> bool:
    return any(claim.parked for claim in instance.claims)


def _turn(instance: Instance) -> tuple[bool, str]:
    """A former primary's claims keep their role label, and with it their priority, until it has a pod."""
    return not any(claim.of_primary for claim in instance.claims), instance.name
