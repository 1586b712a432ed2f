"""Moves of an instance that is down already: its VM is lost or hung, or it did not start on its new one."""

from collections.abc import Iterator

from msgspec.structs import replace

from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import Call, DeleteClaim, Edit, Effect, Stop, StopPod, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves import steps, stop, vm_deletion
from cnpg_nstance.postgres.plan.moves.move import Cause, Move, Stage, Step, Strategy
from cnpg_nstance.postgres.plan.observe import copies, extra, liveness
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Phase

# A Node that falters for less than this keeps its VM, even after `replace`.
HUNG_SECONDS = 30
# If CloudNativePG has not failed over by then, as under `failoverQuorum`, a hung primary itself is moved.
FAILOVER_SECONDS = 90


def rebuild_stranded(view: View, move: Move) -> Step:
    """Its local volumes went with its VM, so deleting their claims discards nothing."""
    instance = move.instance
    if loss := copies.total_loss(view, instance):
        return Step(move, loss, keeps_target=False)
    if not view.wants_vms:
        return Step(move, keeps_target=False)
    replaced = extra.raised(view) and extra.replica(view) and instance is extra.leaving(view)
    step = Step(move, keeps_target=False) if replaced else steps.prepare_target(view, Step(move))
    if instance.running:
        # On a new VM with the lost one's host name, a pod finds no data and only holds the rebuild up.
        astray = [pod for pod in instance.running if move.source and pod.node != move.source.node_name]
        stops = tuple(StopPod(pod, Stop.DELETE) for pod in astray if not (pod.ready or pod.meta.deleting))
        return replace(
            step, effects=stops, wait=Wait(Reason.STOPPING, f"Waiting for the pods of {instance.name} to go")
        )

    # CloudNativePG makes one pod at a time, the primary's first, and this one would wait for ever.
    shuts_out = all(o.lacks_a_pod and not view.is_primary(o) for o in copies.intact_others(view, instance))
    # A PGDATA that has only lost its WAL or a tablespace is worth more than a copy that may be gone too.
    dispensable = instance.name in instance.local_claims or any(
        not other.hosts or (other.home and other.home.ready and copies.deadline(other) is None)
        for other in copies.intact_others(view, instance)
    )
    stuck = shuts_out and bool(instance.pending) and not view.cluster.hibernating
    if (stuck and dispensable) or copies.healthy_primary(view, instance):
        return steps.discard(view, step)
    message = f"{instance.name} is rebuilt once another is a healthy primary"
    return replace(step, wait=Wait(Reason.NO_HEALTHY_PRIMARY, message))


def finish_discards(view: View, taken: list[Step]) -> Iterator[Effect]:
    """After a crash between two claims there is no way back, whatever has become of the move.

    The instance's pod could never start, and while it is Pending CloudNativePG makes no other.
    """
    going = {each.claim.meta.uid for step in taken for each in step.effects if isinstance(each, DeleteClaim)}
    for machine in (each for each in view.machines if each.notes.discarding):
        noted = set(machine.notes.discarding)
        instance = next((i for i in view.instances if any(c.meta.uid in noted for c in i.claims)), None)
        left = {claim.meta.uid for claim in instance.claims} if instance else set()
        if instance is None or left & going or view.is_primary(instance):
            continue
        if noted <= left:
            yield Edit(machine.name, notes={"discarding": ()})  # it never began
        elif not instance.running:
            has_pgdata = any(claim.meta.name == instance.name for claim in instance.claims)
            if not (has_pgdata and copies.why_keep(view, instance)):
                why = "some of them are gone already"
                move = Move(instance, Cause.OUTDATED, Strategy.REBUILD, Stage.DISCARD, why)
                yield from steps.discard(view, Step(move)).effects


def end_hung_vm(view: View, move: Move) -> Step:
    """No kubelet will ever stop its pod, so the shard ends the VM. It is then a loss like any other."""
    instance, source = move.instance, move.source
    assert source is not None
    if move.held:
        return Step(move, move.held.wait, keeps_target=not move.held.lasts)
    others = copies.intact_others(view, instance)
    if instance.hosts and all(each.hosts and each.home and each.home.silent for each in others):
        copy = "nor does that of any other copy" if others else "and has the only complete copy"
        message = f"The VM of {instance.name} does not answer, {copy}. Bring it back"
        return Step(move, Wait(Reason.NODE_NOT_READY, message), keeps_target=False)
    long_enough = view.clock.waited(source, "hung", HUNG_SECONDS)
    step = steps.prepare_target(view, Step(move, phase=Phase.MOVING))
    if step.wait:
        return step
    # Many silent Nodes may only have lost the API server. That matters no more once another instance leads.
    count = liveness.silent_together(view.snapshot, source)
    if count >= liveness.MANY and copies.why_keep(view, instance):
        message = (
            f"{count} Nodes went silent together, so {instance.name} may still be serving. "
            f"If its VM is off, run `cnpg-nstance replace {instance.name} -n {view.snapshot.namespace} "
            "--assume-lost`"
        )
        return replace(step, wait=Wait(Reason.NODE_NOT_READY, message))
    # In hibernation CloudNativePG neither fails over nor runs a primary.
    asleep = view.cluster.hibernating
    if asleep and instance.hosts:
        message = f"{instance.name} keeps its data until another is a healthy primary. Wake the Cluster first"
        return replace(step, wait=Wait(Reason.HIBERNATING, message))
    has_heir = view.is_primary(instance) and any(each.ready for each in view.others(instance)) and not asleep
    if has_heir and (instance.hosts or not view.clock.waited(source, "failover", FAILOVER_SECONDS)):
        message = f"Waiting for CloudNativePG to fail over from {instance.name}"
        return replace(step, wait=Wait(Reason.NO_HEALTHY_PRIMARY, message))
    if instance.hosts and (waiting := steps.await_safe_primary(view, step)):
        return waiting
    if wait := _someone_elses(instance, source) or vm_deletion.storage_on(view, source):
        return replace(step, wait=wait)
    if source.spec.mode == "groups" and any(
        m.spec.group == source.spec.group and m is not source and not m.spec.gone for m in view.machines
    ):
        return step  # deleting the group would take the other VM too, and the shard is ending this one
    if source.contact.sighting.seen not in (Seen.ALIVE, Seen.OFF) or not long_enough:
        return step  # the shard's answer is shown instead
    why = Why("EndingHungVM", f"Deleting the VM of {source.name}: {move.why}", warning=True)
    wait = Wait(Reason.STOPPING, f"Deleting the hung VM of {instance.name}")
    return replace(step, effects=vm_deletion.end_vm(view, source, Call.DESTROY, why), wait=wait)


def _someone_elses(instance: Instance, hung: Machine) -> Wait | None:
    if volumes := set(hung.local_volumes) - {claim.volume for claim in instance.claims}:
        message = f"The hung VM also holds the node-local volume {min(volumes)}. Delete that first"
        return Wait(Reason.VOLUME_RETAINED, message)
    if pods := set(hung.pods) - {pod.meta.name for pod in instance.pods}:
        return Wait(Reason.PODS_RUNNING, f"Pod {min(pods)} is also on the hung VM. Force-delete it first")
    return None


def roll_back(view: View, move: Move) -> Step:
    """Its old VM, or the Node that it was adopted from, takes it again. Nothing holds this."""
    assert move.source is not None
    step = Step(move, cordons_source=True, uses_slot=view.snapshot.holds_move_slot and bool(move.target))
    if not move.source.notes.fallback_node:
        step = steps.prepare_target(view, step)
    if step.wait or not steps.is_cordoned(step):
        return replace(step, uses_slot=False)
    if move.instance.ready and view.is_primary(move.instance) and view.others(move.instance):
        return steps.await_switchover(view, step)
    return stop.fence_and_delete(view, step)
