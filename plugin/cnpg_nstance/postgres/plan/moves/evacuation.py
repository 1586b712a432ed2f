"""Taking a Cluster's instances out of a zone.

Volumes that can leave the zone follow their instance, as in any planned move. Otherwise a VM is bought
elsewhere as a spare, the replica is stopped, and its claims are deleted. CloudNativePG then clones a new
one, which takes the spare. Meanwhile the primary and one more copy must be safe, so a Cluster with fewer
than three instances needs a surge.
"""

from cnpg_nstance.postgres.plan.model.actions import EndEvacuation, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe import copies, extra, fit
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.wording import listed

# The primary's, and a spare one.
SAFE_COPIES = 2


def is_due(view: View, instance: Instance, vm: Machine) -> bool:
    """Another cause goes first if it is a repair, has its VM already, or if this one is refused."""
    if not view.is_evacuated(vm):
        return False
    if not view.why_replace(vm):
        return True
    begun = any(view.in_evacuated_zone(m) and not view.why_leave(m) for m in view.assigned(instance))
    return (instance.ready or vm.cordoned_by_us) and not begun and not refusal(view, instance)


def can_take_volumes(view: View, instance: Instance) -> bool:
    return not instance.hosts and any(map(instance.can_live_in, _destinations(view)))


def needs_a_surge(view: View, instance: Instance) -> bool:
    return extra.own_instances(view) <= SAFE_COPIES and not can_take_volumes(view, instance)


def refusal(view: View, instance: Instance) -> Wait | None:
    """What only a person can change."""
    if not _destinations(view):
        cause, remedy = "`shards` and the affinity allow no other zone", "Allow one"
    elif needs_a_surge(view, instance) and not (view.wanted.surge and not extra.lag_is_unseen(view)):
        cause = "its volumes cannot follow it, and no spare copy would be left while it is rebuilt"
        remedy = "Raise `instances` to 3"
        if not extra.lag_is_unseen(view):
            remedy += ", or set moveStrategy: surge"
    else:
        return None
    return Wait(
        Reason.CANNOT_EVACUATE,
        f"{instance.name} cannot leave its zone: {cause}. {remedy}. "
        "`evacuate --cancel` takes the request back",
    )


def lack_of_a_spare_copy(view: View, instance: Instance) -> Wait | None:
    if sum(map(copies.is_safe, view.others(instance))) >= SAFE_COPIES and not extra.raised(view):
        return None
    message = f"{instance.name} keeps its data until the primary and another replica are up, under no notice"
    return Wait(Reason.NO_SPARE_COPY, message)


def finish(view: View) -> tuple[EndEvacuation, ...]:
    """Not before the last new replica is Ready, so that none is placed in the zone again."""
    cluster, present = view.cluster, extra.members(view)
    if not (cluster.evacuating and view.wants_vms) or len(present) != cluster.instances or cluster.surge:
        return ()
    if not all(each.ready and each.home and not view.in_evacuated_zone(each.home) for each in present):
        return ()
    why = Why("Evacuated", f"No instance is left in {listed(sorted(view.wanted.evacuated))}")
    return (EndEvacuation(cluster, why=why),)


def _destinations(view: View) -> set[str]:
    return fit.open_zones(view) - view.wanted.evacuated
