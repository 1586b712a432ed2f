"""A move's new VM: which one it is, asking for one, and whether it can take the instance."""

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves.move import Cause, Demand, Move, Policy, Step, Strategy
from cnpg_nstance.postgres.plan.observe import copies, fit
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View


def to_own_vm(
    view: View, instance: Instance, cause: Cause, policy: Policy, why: str, *, any_kind: bool = True
) -> Move:
    """A move to another VM of the instance's own. An outdated one is taken only with `any_kind`."""
    source = instance.stranded_on or instance.vm
    target = next(iter(candidates(view, instance, any_kind=any_kind)), None)
    strategy = Strategy.REBUILD if instance.hosts else Strategy.REATTACH
    deadline = copies.deadline(instance)
    return Move(instance, cause, policy, why, strategy, source, instance, target, deadline=deadline)


def candidates(view: View, instance: Instance, *, any_kind: bool) -> list[Machine]:
    own = [each for each in view.assigned(instance) if each is not (instance.stranded_on or instance.vm)]
    up_to_date = [each for each in own if not view.why_leave(each)]
    return up_to_date or (own if any_kind else [])


def without_vm(move: Move) -> Move:
    return replace(move, newcomer=None, target=None)


def demand_of(move: Move) -> Demand:
    clone = None if move.newcomer is move.instance else move.newcomer
    return Demand(
        move.instance, move.policy.planned and not move.repairs, clone, move.cause is Cause.EVACUATED
    )


def request(view: View, step: Step) -> Step:
    """Sets `no_vm` until the new VM's Node is Ready, fits the pod, and has the instance's label."""
    move, newcomer, vm = step.move, step.move.newcomer, step.move.target
    if newcomer is None:
        return step
    if vm is None:
        return replace(step, demand=demand_of(move), no_vm=Wait(Reason.NEW_VM, "Waiting for a new VM"))
    if found := fit.obstacle(view, newcomer, vm) or fit.still_starting(view, newcomer, vm):
        passes = found.lack is fit.Lack.STARTING or fit.untolerated_taint(move.instance, vm) is not None
        return replace(step, no_vm=fit.wait_for(view, vm, found), stalled=not passes)
    if newcomer is not move.instance:
        return step
    unlabelled = Wait(Reason.NEW_VM, f"Waiting for {vm.name} to join")
    return replace(step, opens_target=True, no_vm=None if fit.is_labelled(vm, newcomer) else unlabelled)
