"""Planned moves: one instance at a time, its new VM first, replicas before the primary."""

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.postgres.plan import fit, guards, steps
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason, Wait
from cnpg_nstance.postgres.record import Phase

# Waits that end with the move itself. Under any other, the Cluster lets another have its turn.
_IN_MOTION = (Reason.NEW_VM, Reason.SWITCHOVER, Reason.STOPPING)


def plan_moves(draft: Draft, cluster: Cluster) -> None:
    queue: list[Instance] = []
    unmovable_replica = ""
    for instance in draft.instances:
        if not cause_of(draft, instance):
            continue
        hold = guards.volume_block(draft, instance, deadline=False)
        if hold and instance.current:
            draft.phases[instance.current.name] = Phase.BLOCKED
        if not hold and _is_stopped(instance):
            _say(draft, instance, _finish_stopped(draft, cluster, instance))
        elif hold := hold or guards.lacks_approval(draft, cluster, instance):
            _say(draft, instance, hold)
            unmovable_replica = unmovable_replica if draft.is_primary(instance) else instance.name
        else:
            queue.append(instance)

    queue.sort(key=lambda each: (draft.is_primary(each), not steps.find_successor(draft, each, planned=True)))
    for instance in queue:
        asked_for = bool(instance.current and (instance.current.spec.replace or instance.current.deleting))
        before = queue[0].name if instance is not queue[0] else ""
        if draft.is_primary(instance) and not asked_for:
            before = before or unmovable_replica
        if before:
            _say(draft, instance, Wait(Reason.NOT_ITS_TURN, f"{instance.name} moves after {before}"))
        else:
            _say(draft, instance, _move(draft, cluster, instance))
    # The Cluster keeps its turn until the last old VM is gone.
    draft.moving |= draft.snapshot.holds_move_slot and bool(_still_releasing(draft))


def cause_of(draft: Draft, instance: Instance) -> str:
    """Why the instance is due for a planned move, if it is."""
    if instance.departing:
        return ""
    if instance.elsewhere:
        return f"Node {instance.elsewhere} is not a VM of its own" if draft.wanted.from_parameters else ""
    current = instance.current
    return draft.why_leave(current) if current and not draft.notice(current) else ""


def _say(draft: Draft, instance: Instance, wait: Wait | None) -> None:
    # An instance that is yet to get its VM learns the better reason from buying it.
    if wait and not any(demand.instance is instance for demand in draft.demands):
        draft.wait(instance, wait.reason, wait.message)
    if instance.current and instance.successor:
        draft.phases[instance.current.name] = Phase.MOVING


def _is_stopped(instance: Instance) -> bool:
    """It is not running, and cannot start where it is. Moving it disturbs nothing more."""
    current = instance.current
    if instance.running:
        return False
    if current is None or (current.node and current.node.cordoned_by_us):
        return True
    return any(pod.unschedulable or fit.obstacle(instance, current, pod) for pod in instance.pending)


def _finish_stopped(draft: Draft, cluster: Cluster, instance: Instance) -> Wait | None:
    if hold := guards.standstill(draft, cluster):
        return hold
    if not instance.hosts:
        return steps.prepare(draft, instance, planned=True)  # the new VM then becomes its current one
    if not draft.has_healthy_primary_besides(instance):
        # Our cordon goes, so that the pod can come back to its data.
        return Wait(
            Reason.NO_HEALTHY_PRIMARY, f"{instance.name} is rebuilt once another is a healthy primary"
        )
    if instance.elsewhere and not steps.find_successor(draft, instance, planned=True):
        return None  # it was not we who stopped it, and its pod is free to return
    if wait := steps.prepare(draft, instance, planned=True):
        return wait
    draft.moving |= draft.snapshot.holds_move_slot
    if instance.current and not steps.cordon(draft, instance.current):
        return None
    return steps.rebuild(draft, instance, cause_of(draft, instance))


def _move(draft: Draft, cluster: Cluster, instance: Instance) -> Wait | None:
    current = instance.current
    instance.successor = steps.find_successor(draft, instance, planned=True)
    stopping = instance.pod is not None and instance.pod.meta.deleting
    hold = guards.standstill(draft, cluster) or guards.bad_moment(draft, cluster) or _crowded(draft, instance)
    if hold:
        passing = hold.reason in (Reason.CLUSTER_UNHEALTHY, Reason.NOT_ITS_TURN)
        draft.moving |= passing and draft.snapshot.holds_move_slot
        # A step that is under way makes the Cluster unhealthy itself, and is not taken back.
        if (passing or stopping) and instance.successor and fit.is_labelled(instance.successor, instance):
            usable = not steps.prepare(draft, instance, planned=True)
            if usable and current and current.node and current.node.cordoned_by_us:
                steps.cordon(draft, current)
        return hold

    wait = steps.prepare(draft, instance, planned=True) or _hand_over(draft, cluster, instance)
    draft.moving |= wait.reason in _IN_MOTION
    return wait


def _hand_over(draft: Draft, cluster: Cluster, instance: Instance) -> Wait:
    leads = draft.is_primary(instance) and bool(draft.others(instance))
    if leads and instance.current is None:
        return Wait(
            Reason.NEEDS_PROMOTION,
            f"The primary is on Node {instance.elsewhere}, which is not ours to cordon. Run `kubectl cnpg "
            f"promote {cluster.meta.name} {draft.others(instance)[0].name} -n {cluster.meta.namespace}`",
        )
    if instance.current and not steps.cordon(draft, instance.current):
        return Wait(Reason.STOPPING, f"Cordoning the Node of {instance.name}")
    return (
        steps.await_switchover(draft, instance)
        if leads
        else steps.stop(draft, instance, cause_of(draft, instance))
    )


def _crowded(draft: Draft, instance: Instance) -> Wait | None:
    for other in draft.others(instance):
        if other.current and draft.notice(other.current):
            return Wait(Reason.NOT_ITS_TURN, f"{instance.name} moves after {other.name}")
    if instance.successor is None and (old := _still_releasing(draft)):
        return Wait(Reason.NOT_ITS_TURN, f"{instance.name} moves once the VM of {old} is gone")
    if not (draft.snapshot.holds_move_slot or draft.snapshot.move_slot_free):
        draft.look_again(2)
        return Wait(Reason.TOO_MANY_MOVES, "As many Clusters as limits.concurrent_moves allows are moving")
    return None


def _still_releasing(draft: Draft) -> str:
    """An old VM that is about to go. One that is retained, or out of reach, holds nothing up."""
    in_use = {m.name for each in draft.instances for m in (each.current, each.successor) if m}
    for machine in draft.usable:
        going = machine.name not in in_use and machine.ready and draft.why_leave(machine)
        if going and not machine.local_volumes and machine.spec.shard not in draft.snapshot.shards_down:
            return machine.name
    return ""
