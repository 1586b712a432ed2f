"""An instance that did not start on its new VM goes back to where it ran. Nothing holds that."""

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.moves import stages, stop, target
from cnpg_nstance.postgres.plan.moves.move import Cause, Move, Policy, Strategy
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View


def find(view: View, instance: Instance) -> Move | None:
    vm = instance.vm
    if not (view.wants_vms and vm and vm.spec.failure):
        return None
    if instance.extra and not view.is_primary(instance):
        return None  # it has nowhere to go back to, and is removed
    move = target.to_own_vm(view, instance, Cause.ROLLBACK, POLICY, view.why_leave(vm))
    move = replace(move, strategy=Strategy.REATTACH)  # a rollback never deletes a volume
    # An instance that was being adopted returns to a Node that is not ours.
    return stages.staged(view, target.without_vm(move) if vm.notes.fallback_node else move)


POLICY = Policy(
    begin=lambda view, step: replace(step, cordons_source=True),
    skips_switchover=lambda view, step: not step.move.instance.ready,
    stop=stop.fence_and_delete,
)
