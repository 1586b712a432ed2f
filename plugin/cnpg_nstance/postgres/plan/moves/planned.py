"""A planned move, such as one instance's part of a resize, stage by stage.

NEED_VM     A VM of the wanted kind is bought, in the zone of the instance's volumes.
PREPARE     It boots. If the pod would fit there, its Node is labelled for the instance.
CORDON      The old Node is cordoned, so that the next pod can only go to the new one.
SWITCHOVER  For a primary, the cordon makes CloudNativePG promote a replica.
STOP        The pod is evicted. A single instance is fenced, and its pod deleted.
SHUTDOWN    PostgreSQL stops.
DISCARD     Local volumes cannot follow, so their claims are deleted, and a new replica is cloned.
START       The pod starts on the new VM. The old one is kept until it is Ready, as the way back.

`find.py` derives the stage from the facts, and `holds.py` says whether the move may go on.
`surge.py` and `evacuation.py` have what differs in those.
"""

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.model.actions import Edit, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves import steps, stop, surge
from cnpg_nstance.postgres.plan.moves.move import Cause, Held, Move, Stage, Step, Strategy
from cnpg_nstance.postgres.plan.observe import fit, starts, wal
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Failure, Phase
from cnpg_nstance.text.values import format_time

NO_POD = "CloudNativePG has made no pod for it. Its log says whether a quota or a policy refuses that"


def advance(view: View, move: Move) -> Step:
    step = Step(move, phase=Phase.MOVING if move.stage > Stage.NEED_VM else None)
    if move.held:
        return _hold(view, step, move.held)
    if move.stage is Stage.START:
        return _start(view, step)

    # NEED_VM and PREPARE. The fit is checked at every later stage too, and a misfit takes the cordon back.
    if move.stage is Stage.NEED_VM and not _is_cleared(view, move, wal.KNOWN_SECONDS):
        waiting = replace(step, wait=Wait(Reason.NEW_VM, "Waiting for a new VM"))
        return _within_its_time(view, waiting, uses_slot=True)
    lacks_extra = move.strategy is Strategy.SURGE and move.stage <= Stage.PREPARE
    step = surge.prepare(view, step) if lacks_extra else steps.prepare_target(view, step)
    if step.wait:
        passing = step.wait.reason in (Reason.NEW_VM, Reason.SURGING) or bool(
            move.target and fit.untolerated_taint(move.instance, move.target)
        )
        return _within_its_time(view, step, uses_slot=passing)
    step = replace(step, effects=(*_remember_the_way_back(move), *_count_drains(view, move)))

    disturbs = move.stage in (Stage.CORDON, Stage.STOP, Stage.DISCARD)
    if disturbs and not _is_cleared(view, move, wal.FRESH_SECONDS):
        asking = Wait(Reason.STOPPING, f"Checking that {move.instance.name} can be stopped")
        step = replace(step, cordons_source=move.stage > Stage.CORDON, wait=asking)
    elif move.discards and not move.instance.running:
        step = _discard(view, step)
    elif move.stage is Stage.CORDON:
        step = replace(
            step,
            cordons_source=True,
            wait=Wait(Reason.STOPPING, f"Cordoning the Node of {move.instance.name}"),
        )
    elif move.stage is Stage.SWITCHOVER:
        step = _switch_over(view, replace(step, cordons_source=True))
    else:
        step = _stop(view, replace(step, cordons_source=True))
    in_motion = step.wait is None or step.wait.reason in (Reason.SWITCHOVER, Reason.STOPPING)
    return _within_its_time(view, step, uses_slot=in_motion)


def _is_cleared(view: View, move: Move, within: float) -> bool:
    """Whether `holds.py` has judged the move on answers that are recent enough for its next step."""
    if move.down and not move.discards:
        return True
    # Only answers from after its stop show that the others have every commit that it has acknowledged.
    since = steps.discard_began(view, move) if move.stage is Stage.DISCARD else 0
    return wal.is_cleared_to_go(view, move.instance, within=within, since=since)


def _count_drains(view: View, move: Move) -> tuple[Edit, ...]:
    if move.cause is not Cause.DRAINED or move.source is None or move.target is None:
        return ()
    return (Edit(move.target.name, notes={"drains": view.recent_drains(move.source) + 1}),)


def _hold(view: View, step: Step, held: Held) -> Step:
    move = step.move
    if held.lasts:
        blocked = held.wait.reason in (Reason.LOCAL_VOLUME, Reason.ONLY_COPY)
        return Step(move, held.wait, keeps_target=False, phase=Phase.BLOCKED if blocked else None)
    # A switchover makes the Cluster unhealthy itself, so that hold takes nothing back. Any other lifts the
    # cordon: above all a notice, since this instance may be the one to take over.
    if held.wait.reason == Reason.CLUSTER_UNHEALTHY and move.stage >= Stage.CORDON:
        prepared = steps.prepare_target(view, step)
        cordoned = move.source is not None and move.source.cordoned_by_us
        step = replace(prepared, cordons_source=cordoned and not prepared.wait)
    step = replace(
        step, wait=held.wait, phase=None if held.wait.reason == Reason.OUTSIDE_WINDOW else step.phase
    )
    return _within_its_time(view, step, uses_slot=held.keeps_slot and view.snapshot.holds_move_slot)


def _remember_the_way_back(move: Move) -> tuple[Edit, ...]:
    """Only a place where the instance is Ready is worth going back to."""
    if move.target is None or move.strategy is not Strategy.REATTACH or not move.instance.ready:
        return ()
    way_back = {
        "fallback_vm": move.source.spec.instance_id if move.source else "",
        "fallback_node": move.instance.elsewhere,
    }
    return (Edit(move.target.name, notes={"planned": True, **way_back}),)


def _switch_over(view: View, step: Step) -> Step:
    instance, cluster = step.move.instance, view.cluster
    others = view.others(instance)
    # No one will take over if all are down, or if no one has in all its time to start: see `failoverQuorum`.
    on_its_own = starts.is_late(view, instance) or not any(other.ready for other in others)
    if step.move.down and on_its_own and not cluster.switching and not instance.hosts:
        return stop.fence_and_delete(view, step)
    if step.move.source:
        return steps.await_switchover(view, step)
    message = (
        f"The primary is on Node {instance.elsewhere}, which is not ours to cordon. Run `kubectl cnpg "
        f"promote {cluster.meta.name} {others[0].name} -n {cluster.meta.namespace}`"
    )
    return replace(step, wait=Wait(Reason.NEEDS_PROMOTION, message))


def _stop(view: View, step: Step) -> Step:
    """STOP and SHUTDOWN."""
    move = step.move
    will_discard = move.discards and move.stage is Stage.STOP
    if will_discard and (waiting := steps.await_safe_primary(view, step)):
        return waiting
    # A disruption budget refuses to evict a single instance, and may refuse one that is not Ready.
    if move.down or not view.others(move.instance):
        return stop.fence_and_delete(view, step)
    return stop.evict(view, step)


def _discard(view: View, step: Step) -> Step:
    step = steps.discard_when_safe(view, step)
    # Off our own Nodes a pod can only return unpinned, which it is once no VM waits for it.
    return replace(step, keeps_target=step.cordons_source or step.move.source is not None)


def _start(view: View, step: Step) -> Step:
    instance, source, target = step.move.instance, step.move.source, step.move.target
    assert target is not None
    step = replace(step, cordons_source=True)
    if not starts.is_late(view, instance) or (source and not source.ready):
        return _within_its_time(view, step, uses_slot=True)
    # The failure makes the next plan a rollback, and holds every later move to these settings.
    said = instance.pod.scheduler_says if instance.pod else NO_POD
    message = f"{instance.name} did not become Ready on {target.name}" + (f": {said}" if said else " in time")
    failure = Failure(format_time(view.clock.now), Reason.NEVER_READY, message)
    why = Why("RollingBack", f"{message}. It goes back to where it ran", warning=True)
    notes = {"earlier": (source.spec.settings, source.spec.requested)} if source else {}
    return replace(step, effects=(Edit(target.name, {"failure": failure}, notes, why=why),), uses_slot=True)


def _within_its_time(view: View, step: Step, *, uses_slot: bool) -> Step:
    """A stage that overruns its limit goes on, but lets another Cluster have the slot."""
    move, timeouts = step.move, view.config.timeouts
    anchor = move.source or move.target
    # An instance that is down does not wait for a slot, so it takes none.
    if not uses_slot or (move.down and not view.snapshot.holds_move_slot):
        return step
    if move.stage <= Stage.PREPARE and not move.held:
        timer, limit = "new-vm", 2 * timeouts.node_join
    elif move.stage <= Stage.PREPARE and move.strategy is Strategy.SURGE:
        timer, limit = "extra-replica", 2 * timeouts.instance_start
    elif move.stage is Stage.START:
        timer, limit = "new-pod", timeouts.instance_start + starts.time_to_start(view, move.instance)
    else:
        timer, limit = "hand-over", timeouts.instance_start + view.cluster.smart_shutdown_seconds
    return replace(step, uses_slot=anchor is None or not view.clock.waited(anchor, timer, limit))
