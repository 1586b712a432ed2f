"""A replica whose zone has no VM to give is rebuilt in another zone, while the primary is a safe copy.

Its own zone is still tried meanwhile. Its volumes are discarded only once a VM elsewhere is Ready.
"""

from msgspec.structs import replace

from cnpg_nstance.kube.scheduling import ZONE_LABEL, Requirement
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves import evacuation, steps
from cnpg_nstance.postgres.plan.moves.move import Cause, Move, Stage, Step, Strategy
from cnpg_nstance.postgres.plan.observe import copies, extra, quorum, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# How long its own zone gets, since a clone costs more than a short wait. Less while commits wait for it.
PATIENCE_SECONDS = 300
QUORUM_PATIENCE_SECONDS = 30


def find(view: View, instance: Instance) -> Move | None:
    primary = copies.healthy_primary(view, instance)
    if not (view.wants_vms and primary and primary.home and _is_shut_out(view, instance)):
        return None
    patience = QUORUM_PATIENCE_SECONDS if quorum.is_short(view) else PATIENCE_SECONDS
    # The instance has no VM to keep the timer on.
    if not view.clock.waited(primary.home, f"sold-out/{instance.name}", patience):
        return None
    newcomer = _newcomer(view, instance)
    has_a_zone = any(map(newcomer.can_live_in, evacuation.destinations(view, instance)))
    if not has_a_zone or evacuation.class_that_binds_at_once(view, instance) is not None:
        return None
    spares = (m for m in view.free if m.notes.planned and not m.spec.instance and view.in_reach(newcomer, m))
    target = next(spares, None)
    stage = Stage.NEED_VM if target is None else Stage.DISCARD if target.ready else Stage.PREPARE
    why = "no VM can be had in the zone of its volumes"
    return Move(instance, Cause.SOLD_OUT, Strategy.RELOCATE, stage, why, None, target, down=True)


def _is_shut_out(view: View, instance: Instance) -> bool:
    """Every try to get it a VM has failed so far, or no shard of its zone answers."""
    if not (instance.complete and instance.bound_to_zone) or instance.running or instance.hosts:
        return False
    if (instance.vm and instance.vm.joined) or view.is_primary(instance) or view.cluster.surge:
        return False
    own = [name for name, shard in view.config.shards.items() if instance.can_live_in(shard.zone)]
    failed = any(m.spec.failure and not m.joined and m.spec.shard in own for m in view.machines)
    return failed or (bool(own) and all(name in view.snapshot.shards_down for name in own))


def _newcomer(view: View, instance: Instance) -> Instance:
    """The replica that takes its place, in any zone but its own."""
    own = tuple(sorted({s.zone for s in view.config.shards.values() if instance.can_live_in(s.zone)}))
    like = extra.like(view, instance)
    return replace(like, network_terms=(*like.network_terms, ((Requirement(ZONE_LABEL, "NotIn", own),),)))


def advance(view: View, move: Move) -> Step:
    instance = move.instance
    if move.held:
        return Step(move, move.held.wait)
    step = steps.prepare_spare(view, Step(move, uses_slot=True), _newcomer(view, instance))
    if step.wait:
        return step
    if instance.vm and instance.vm.spec.provider_id:
        return replace(step, wait=Wait(Reason.NEW_VM, f"Waiting for {instance.vm.name} to join"))
    since = steps.discard_began(view, move)
    if waiting := steps.await_safe_primary(view, step, since):
        return waiting
    # The cloud calls a hung VM running, so the primary itself has to answer too.
    asked = wal.have_answered(view, within=wal.FRESH_SECONDS, since=since)
    if wait := wal.why_primary_is_silent(view) or (not asked and Wait(Reason.STOPPING, "Asking the primary")):
        return replace(step, wait=wait)
    return steps.discard(view, step)
