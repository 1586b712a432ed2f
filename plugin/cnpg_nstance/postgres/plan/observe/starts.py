"""An instance's first start on a VM: whether it is under way, and whether it has taken too long."""

from cnpg_nstance.postgres.plan.observe import copies
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# The scheduler has given its answer by then, and seldom changes it.
UNSCHEDULABLE_SECONDS = 30


def is_arriving(view: View, instance: Instance) -> bool:
    """A planned move has brought it to its VM, and the place that it came from can still take it back."""
    vm = instance.vm
    if vm is None or vm.spec.failure or (vm.silent and (vm.spec.replace or vm.deleting)):
        return False
    back = next((m for m in view.assigned(instance) if m.spec.instance_id == vm.notes.fallback_vm), None)
    if back is None:
        return bool(vm.notes.fallback_node)
    # A Node that falters for a while is still the way back.
    return back.ready or not view.clock.waited(back, "way-back", view.config.timeouts.instance_start)


def is_late(view: View, instance: Instance) -> bool:
    """It has had its time to become Ready on an untried VM, and nothing else is to blame."""
    vm, pod, cluster = instance.vm, instance.pod, view.cluster
    if vm is None or pod is None or instance.ready or pod.meta.deleting or not vm.joined or instance.joining:
        return False
    arriving = is_arriving(view, instance)
    if not arriving and (pod.gated or not vm.notes.untried):
        return False
    if (
        cluster.hibernating
        or cluster.upgrading
        or cluster.reconciliation_disabled
        or cluster.fences.by_others
    ):
        return False
    if not view.is_primary(instance) and not copies.healthy_primary(view, instance):
        return False
    limit = view.config.timeouts.instance_start
    refused = pod.unschedulable and view.clock.waited(vm, "unschedulable", min(UNSCHEDULABLE_SECONDS, limit))
    return view.clock.waited(vm, "start", limit) or refused
