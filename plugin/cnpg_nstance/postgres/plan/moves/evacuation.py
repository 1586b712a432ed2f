"""Taking a Cluster's instances out of a zone.

Volumes that can leave the zone follow their instance, as in any planned move. Otherwise a VM is created
elsewhere as a spare, the replica is stopped, and its claims are deleted. CloudNativePG then clones a new
one, which takes the spare. Meanwhile the primary and one more copy must be safe, so a Cluster with fewer
than three instances needs a surge.
"""

from cnpg_nstance.postgres.plan.model.actions import EndEvacuation, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe import fit
from cnpg_nstance.postgres.plan.observe.instances import Instance, successor_of
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.text.wording import listed, quoted

# The primary's, and a spare one.
SAFE_COPIES = 2


def is_due(view: View, instance: Instance, vm: Machine) -> bool:
    """Another cause goes first if it is a repair, has its VM already, or if this one is refused."""
    if not view.is_evacuated(vm):
        return False
    if not view.why_replace(vm):
        return True
    begun = any(view.in_evacuated_zone(m) and not view.why_leave(m) for m in view.assigned(instance))
    stopped_for_it = vm.cordoned_by_us or (vm.cordoned_by_others and spare(view) is not None)
    return (instance.ready or stopped_for_it) and not begun and not refusal(view, instance)


def is_urged(view: View, instance: Instance) -> bool:
    """Whatever the cause of its move, since one that has its VM already goes before the evacuation."""
    zones = set(map(view.config.zone_of, view.cluster.evacuating_now)) & view.wanted.evacuated
    return instance.vm is not None and view.zone(instance.vm) in zones and not refusal(view, instance)


def spare(view: View) -> Machine | None:
    """The VM that was created for the new replica."""
    vm = view.spare_for_a_clone
    return None if vm is None or view.in_evacuated_zone(vm) else vm


def can_take_volumes(view: View, instance: Instance) -> bool:
    return not instance.hosts and any(map(instance.can_live_in, destinations(view, instance)))


def needs_a_surge(view: View, instance: Instance) -> bool:
    return view.cluster.own_instances <= SAFE_COPIES and not can_take_volumes(view, instance)


def refusal(view: View, instance: Instance) -> Wait | None:
    """What only a person can change."""
    if can_take_volumes(view, instance) or not (cause := _why_no_rebuild(view, instance)):
        return None
    return Wait(Reason.CANNOT_EVACUATE, f"{instance.name} cannot leave its zone: {cause}")


def _why_no_rebuild(view: View, instance: Instance) -> str:
    """With the remedy."""
    if not any(map(successor_of(view.snapshot, instance).can_live_in, destinations(view, instance))):
        return "`shards`, the affinity, the anti-affinity and the storage class leave no other. Allow one"
    if (name := class_that_binds_at_once(view, instance)) is not None:
        return (
            f"its storage class {quoted(name)} could put the new volume there again. "
            "It needs volumeBindingMode: WaitForFirstConsumer"
        )
    if needs_a_surge(view, instance) and not view.wanted.surge:
        return (
            "no spare copy would be left while it is rebuilt. "
            "Raise `instances` to 3, or set moveStrategy: surge"
        )
    return ""


def class_that_binds_at_once(view: View, instance: Instance) -> str | None:
    """A storage class of the instance that chooses a new volume's zone before any VM has been chosen."""
    classes = view.snapshot.storage_classes
    used = sorted({claim.storage_class for claim in instance.claims})
    return next((name for name in used if name not in classes or not classes[name].binds_late), None)


def finish(view: View) -> tuple[EndEvacuation, ...]:
    """Not before the last new replica is Ready, so that none is placed in the zone again."""
    cluster, present = view.cluster, view.members
    if cluster.evacuating_now and not cluster.evacuating:
        return (EndEvacuation(cluster),)  # or a later evacuation of that zone would not wait either
    if not (cluster.evacuating and view.wants_vms) or len(present) != cluster.instances or cluster.surge:
        return ()
    if not all(each.ready and each.home and not view.in_evacuated_zone(each.home) for each in present):
        return ()
    why = Why("Evacuated", f"No instance is left in {listed(sorted(view.wanted.evacuated))}")
    return (EndEvacuation(cluster, why=why),)


def destinations(view: View, instance: Instance) -> set[str]:
    others = view.others(instance) if view.cluster.one_per_zone else ()
    return fit.open_zones(view) - view.wanted.evacuated - {view.zone(each.vm) for each in others if each.vm}
