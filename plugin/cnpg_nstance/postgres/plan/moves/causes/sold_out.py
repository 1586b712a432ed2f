"""A replica whose zone has no VM to give is rebuilt in another zone, while the primary is a safe copy.

Its own zone is still tried meanwhile. Its volumes are discarded only once a VM elsewhere is Ready.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from cnpg_nstance.kube.scheduling import ZONE_LABEL, Requirement
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import discard, evacuation, holds, stages
from cnpg_nstance.postgres.plan.moves.move import (
    BEFORE_ANY_HARM,
    Cause,
    Check,
    Hold,
    Move,
    Policy,
    Stage,
    Step,
    Strategy,
)
from cnpg_nstance.postgres.plan.observe import copies, quorum, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance, successor_of
from cnpg_nstance.postgres.plan.observe.view import View

# How long its own zone gets, since a clone costs more than a short wait. Less while commits wait for it.
PATIENCE_SECONDS = 300
QUORUM_PATIENCE_SECONDS = 30


def find(view: View, instance: Instance) -> Move | None:
    primary = copies.healthy_primary(view, instance)
    if not (view.wants_vms and primary and primary.home and _is_shut_out(view, instance)):
        return None
    patience = QUORUM_PATIENCE_SECONDS if quorum.is_short(view) else PATIENCE_SECONDS
    # The instance has no VM, so the primary's record keeps the timer.
    if not view.clock.waited(primary.home, Timer.SOLD_OUT, patience, instance.name):
        return None
    clone = _in_another_zone(view, instance)
    has_a_zone = any(map(clone.can_live_in, evacuation.destinations(view, instance)))
    if not has_a_zone or evacuation.class_that_binds_at_once(view, instance) is not None:
        return None
    spares = (m for m in view.free if m.notes.planned and not m.spec.instance and view.in_reach(clone, m))
    why = "no VM can be had in the zone of its volumes"
    move = Move(instance, Cause.SOLD_OUT, POLICY, why, Strategy.RELOCATE, newcomer=clone, down=True)
    return stages.staged(view, replace(move, target=next(spares, None)))


def _is_shut_out(view: View, instance: Instance) -> bool:
    """Every try to get it a VM has failed so far, or no shard of its zone answers."""
    if not (instance.complete and instance.bound_to_zone) or instance.running or instance.hosts:
        return False
    if (instance.vm and instance.vm.joined) or view.is_primary(instance) or view.cluster.surge:
        return False
    own = [name for name, shard in view.config.shards.items() if instance.can_live_in(shard.zone)]
    failed = any(m.spec.failure and not m.joined and m.spec.shard in own for m in view.machines)
    return failed or (bool(own) and all(name in view.snapshot.shards_down for name in own))


def _in_another_zone(view: View, instance: Instance) -> Instance:
    """The replica that takes its place, in any zone but its own."""
    own = tuple(sorted({s.zone for s in view.config.shards.values() if instance.can_live_in(s.zone)}))
    clone = successor_of(view.snapshot, instance)
    return replace(clone, network_terms=(*clone.network_terms, ((Requirement(ZONE_LABEL, "NotIn", own),),)))


def _no_slot(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    """A zone that sells out hits many Clusters at once, so they take turns unless their commits wait."""
    return None if quorum.is_short(view) else holds.no_slot(view, move, before)


def _await_proof(view: View, step: Step) -> Step | None:
    vm = step.move.instance.vm
    if vm and vm.spec.provider_id:  # its own zone has given one after all
        return replace(step, wait=Wait(Reason.NEW_VM, f"Waiting for {vm.name} to join"))
    since = discard.stopped_at(view, step.move)
    if waiting := discard.await_safe_primary(view, step, since):
        return waiting
    # The cloud calls a hung VM running, so the primary itself has to answer too.
    asked = wal.have_answered(view, within=wal.FRESH_SECONDS, since=since)
    wait = wal.why_primary_is_silent(view) or (None if asked else Wait(Reason.STOPPING, "Asking the primary"))
    return replace(step, wait=wait) if wait else None


POLICY = Policy(
    holds=(holds.BY_AN_ADMIN, Hold(_no_slot, stages=BEFORE_ANY_HARM, even_if_down=True)),
    begin=lambda view, step: replace(step, uses_slot=True),
    checks=(Check(_await_proof, frozenset({Stage.DISCARD})),),
)
