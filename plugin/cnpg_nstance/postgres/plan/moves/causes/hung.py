"""A VM that hangs. No kubelet will ever stop its pod, so the shard deletes the VM, which is then a loss."""

from collections.abc import Sequence

from msgspec.structs import replace

from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import Call, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import discard, holds, stages, target, vm_deletion
from cnpg_nstance.postgres.plan.moves.move import Cause, Check, Hold, Keeps, Move, Policy, Stage, Step
from cnpg_nstance.postgres.plan.observe import copies, liveness
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Phase

# A Node that is silent for less than this keeps its VM, even after `replace`.
HUNG_SECONDS = 30
# If CloudNativePG has not failed over by then, as under `failoverQuorum`, a hung primary itself is moved.
FAILOVER_SECONDS = 90


def find(view: View, instance: Instance) -> Move | None:
    vm = instance.home
    if not (view.wants_vms and vm and vm.silent):
        return None
    if not (vm.spec.replace or vm.deleting or vm.spec.failure or _has_hung(view, vm)):
        return None
    return _move(view, instance, POLICY, f"its Node {vm.spec.node_name} does not answer")


def find_former_primary(view: View, instance: Instance) -> Move | None:
    """One that is only cut off goes on taking commits from the clients that reach it, and those are lost.

    So its VM is deleted as soon as another primary serves, unless its data would go with it.
    """
    vm = instance.home
    if not (view.wants_vms and vm and view.others(instance)) or view.config.timeouts.node_hung is None:
        return None
    if instance.hosts or vm.lost or not _went_silent_as_the_primary(view, instance, vm):
        return None
    if not (vm.silent and copies.healthy_primary(view, instance)):
        return None
    # An old shard only queues a deletion, and cannot be asked whether it took place. No pause holds a notice.
    if vm.spec.mode == "groups" or (vm.spec.notice and holds.hold_on_repairs(view)):
        return None
    why = f"{instance.name} was the primary, does not answer, and may still take commits"
    return _move(view, instance, FORMER_PRIMARY, why)


def _went_silent_as_the_primary(view: View, instance: Instance, vm: Machine) -> bool:
    """Nothing else tells which instance led before a failover, so a timer runs until its VM is back."""
    # After a failover that we have hastened, the Node is still Ready. But no kubelet ends the pod.
    unheard = vm.silent or vm.contact.suspected_at
    if Timer.SILENT_PRIMARY in vm.notes.timers:
        went_silent = bool(unheard or (instance.pod and instance.pod.meta.deleting))
    else:
        went_silent = bool(unheard) and instance.name == view.cluster.current_primary
    if went_silent:
        view.clock.started(vm, Timer.SILENT_PRIMARY)
    return went_silent


def _move(view: View, instance: Instance, policy: Policy, why: str) -> Move:
    move = target.to_own_vm(view, instance, Cause.HUNG, policy, why)
    # Neither a cordon nor a switchover reaches it, and its volumes are discarded only once it is lost.
    stage = stages.stage_of(view, move)
    return replace(move, stage=stage if stage <= Stage.PREPARE or stage is Stage.SHUTDOWN else Stage.STOP)


def _has_hung(view: View, vm: Machine) -> bool:
    """For a silent VM. Only one that the cloud calls running is hung: any other is dealt with as a loss."""
    limit = view.config.timeouts.node_hung
    if limit is None or not view.clock.waited(vm, Timer.SILENT, limit):
        return False
    return vm.contact.sighting.seen is Seen.ALIVE or Timer.HUNG in vm.notes.timers


def _no_other_copy_answers(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    instance = move.instance
    others = copies.intact_others(view, instance)
    if not (instance.hosts and all(each.hosts and each.home and each.home.silent for each in others)):
        return None
    copy = "nor does that of any other copy" if others else "and has the only complete copy"
    return Wait(Reason.NODE_NOT_READY, f"The VM of {instance.name} does not answer, {copy}. Bring it back")


def _begin(view: View, step: Step) -> Step:
    _is_silent_for_long(view, step)  # that time runs while the new VM boots
    return replace(step, phase=Phase.MOVING)


def _is_silent_for_long(view: View, step: Step) -> bool:
    return step.move.source is not None and view.clock.waited(step.move.source, Timer.HUNG, HUNG_SECONDS)


def _await_another_primary(view: View, step: Step) -> Step | None:
    if wait := _why_it_may_be_needed(view, step.move):
        return replace(step, wait=wait)
    return discard.await_safe_primary(view, step) if step.move.discards else None


def _why_it_may_be_needed(view: View, move: Move) -> Wait | None:
    instance, source = move.instance, move.source
    assert source is not None
    # Many silent Nodes may only have lost the API server. That matters no more once another instance leads.
    count = liveness.silent_together(view.snapshot, source)
    if count >= liveness.MANY and copies.why_keep(view, instance):
        return Wait(
            Reason.NODE_NOT_READY,
            f"{count} Nodes went silent together, so {instance.name} may still be serving. If its VM is "
            f"off, run `cnpg-nstance replace {instance.name} -n {view.snapshot.namespace} --assume-lost`",
        )
    # In hibernation CloudNativePG neither fails over nor runs a primary.
    asleep = view.cluster.hibernating
    if asleep and instance.hosts:
        message = f"{instance.name} keeps its data until another is a healthy primary. Wake the Cluster first"
        return Wait(Reason.HIBERNATING, message)
    has_heir = view.is_primary(instance) and any(each.ready for each in view.others(instance)) and not asleep
    if has_heir and (instance.hosts or not view.clock.waited(source, Timer.FAILOVER, FAILOVER_SECONDS)):
        return Wait(Reason.NO_HEALTHY_PRIMARY, f"Waiting for CloudNativePG to fail over from {instance.name}")
    return None


def _delete_if_it_hangs(view: View, step: Step) -> Step:
    source = step.move.source
    known = source is not None and source.contact.sighting.seen in (Seen.ALIVE, Seen.OFF)
    return _delete_vm(view, step, is_due=known and _is_silent_for_long(view, step))


def _delete_at_once(view: View, step: Step) -> Step:
    """Also while the cloud gives errors: the shard then deletes nothing, and we ask again."""
    source = step.move.source
    known = source is not None and source.contact.sighting.seen not in (Seen.UNASKED, Seen.ABSENT)
    return _delete_vm(view, step, is_due=known)


def _delete_vm(view: View, step: Step, *, is_due: bool) -> Step:
    instance, source = step.move.instance, step.move.source
    assert source is not None
    if wait := _someone_elses(instance, source) or vm_deletion.storage_on(view, source):
        return replace(step, wait=wait)
    if vm_deletion.shares_its_group(view, source):
        return step  # the shard is deleting this one, since it has started the other in its place
    if not is_due:
        return step  # the shard's answer is shown instead
    why = Why("EndingHungVM", f"Deleting the VM of {source.name}: {step.move.why}", warning=True)
    wait = Wait(Reason.STOPPING, f"Deleting the hung VM of {instance.name}")
    # An error is shown in place of our wait, with its remedy, and is not announced with every try.
    fails = source.contact.sighting.seen in (Seen.UNCLEAR, Seen.UNREACHABLE)
    effects = vm_deletion.end_vm(
        view, source, Call.DESTROY, None if fails and source.contact.disposal_began else why
    )
    return replace(step, effects=effects, wait=None if fails else wait)


def _someone_elses(instance: Instance, hung: Machine) -> Wait | None:
    if volumes := set(hung.local_volumes) - {claim.volume for claim in instance.claims}:
        message = f"The hung VM also holds the node-local volume {min(volumes)}. Delete that first"
        return Wait(Reason.VOLUME_RETAINED, message)
    if pods := set(hung.pods) - {pod.meta.name for pod in instance.pods}:
        return Wait(Reason.PODS_RUNNING, f"Pod {min(pods)} is also on the hung VM. Force-delete it first")
    return None


POLICY = Policy(
    holds=(
        holds.ONLY_COPY,
        holds.BY_AN_ADMIN,
        Hold(_no_other_copy_answers, Keeps.NOTHING, frozenset(Stage), even_if_down=True),
    ),
    begin=_begin,
    checks=(Check(_await_another_primary, frozenset({Stage.STOP, Stage.SHUTDOWN})),),
    stop=_delete_if_it_hangs,
)
FORMER_PRIMARY = Policy(hurried=True, holds=(holds.BY_AN_ADMIN,), begin=_begin, stop=_delete_at_once)
