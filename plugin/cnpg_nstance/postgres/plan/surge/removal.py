"""Ending a surge that has not replaced its instance, without losing the copy that has the last commits.

CloudNativePG's own scale-down removes the replica with the highest number, which need not be the extra one.
"""

from msgspec.structs import replace

from cnpg_nstance.cnpg.surge_record import Progress, Surge
from cnpg_nstance.postgres.plan.model.actions import (
    DeleteClaim,
    DeleteJob,
    Effect,
    Scale,
    SetSurge,
    Stop,
    StopPod,
    Why,
)
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves import discard, holds
from cnpg_nstance.postgres.plan.observe import copies, restarts, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.surge import facts
from cnpg_nstance.postgres.plan.surge.sizing import Sizing


def give_up(view: View, surge: Surge, cause: str) -> Sizing:
    """Lowers `instances` once the Cluster can spare a replica: CloudNativePG may remove any Ready one."""
    present, new = view.members, facts.replica(view)
    if len(present) > surge.instances:
        replicas = [each for each in present if not view.is_primary(each)]
        spared = new if new and not view.is_primary(new) else next(iter(replicas), present[-1])
        if waiting := _await_sparing(view, surge, spared):
            return waiting
        if not wal.have_answered(view):
            return _without(new, surge)
        if spared.complete and spared is new and replicas[-1:] != [new] and not wal.has_caught_up(view, new):
            return _remove_first(view, surge, new, cause)
    if surge.progress is Progress.LOWERING:
        return _without(new, surge, Scale(view.cluster, surge.instances))
    return _without(new, surge, _announcement(view, replace(surge, progress=Progress.LOWERING), cause))


def clear_away(view: View, surge: Surge, *, forget: bool) -> Sizing:
    """Removes an extra replica that is not Ready, since CloudNativePG then scales nothing down."""
    new, done = facts.replica(view), (SetSurge(view.cluster, None),) if forget else ()
    if new is None or new.ready or view.is_primary(new):
        return Sizing(surge.instances, done)
    return _await_sparing(view, surge, new) or _without(new, surge, *_removal(new), *done)


def _without(instance: Instance | None, surge: Surge, *effects: Effect) -> Sizing:
    return Sizing(surge.instances, effects, frozenset([instance.name] if instance else ()))


def _announcement(view: View, lowering: Surge, cause: str) -> SetSurge:
    why = Why("SurgeEnded", f"Setting `instances` back to {lowering.instances}: {cause}")
    return SetSurge(view.cluster, lowering, why=why)


def _remove_first(view: View, surge: Surge, new: Instance, cause: str) -> Sizing:
    """CloudNativePG would remove another replica, whose commits the extra one may lack."""
    staying = tuple(other.name for other in view.others(new))
    noted = replace(surge, leaving=new.name, staying=staying, progress=Progress.LOWERING)
    if noted != surge:
        return _without(new, surge, _announcement(view, noted, cause))
    # A running replica could be promoted with its claims half deleted.
    stops = tuple(StopPod(pod, Stop.DELETE) for pod in new.running if not pod.meta.deleting)
    return _without(new, surge, *(stops or _removal(new)))


def _removal(new: Instance) -> tuple[Effect, ...]:
    why = Why("SurgeEnded", f"Removing {new.name}, the extra replica", warning=True)
    stop = [StopPod(new.pod, Stop.DELETE)] if new.pod and not new.pod.meta.deleting else []
    # The claims go last. While one is left, a plan after a crash still finds the replica.
    return (*map(DeleteJob, new.jobs), *stop, *(DeleteClaim(claim, why=why) for claim in new.claims))


def _await_sparing(view: View, surge: Surge, instance: Instance) -> Sizing | None:
    """None once the Cluster can do without this replica."""
    cluster = view.cluster
    # A clone that has begun may end, and be the only copy, before the plugin hears of it.
    begun = (instance.joining or instance.unfinished_jobs) and not instance.pending
    if instance.extra and not (instance.complete or (begun and not facts.delays_a_switchover(view))):
        return None
    settled = (instance.extra and not instance.ready) or (
        restarts.is_healthy(view) and copies.is_safe(instance)
    )
    if not (settled and facts.others_are_safe(view, instance)) or cluster.fences.instances:
        message = f"`instances` returns to {surge.instances} once every instance is up, and under no notice"
        return Sizing(surge.instances, wait=Wait(Reason.SURGING, message))
    if instance.ready and (wait := holds.admin_hold(view) or wal.why_others_are_behind(view, instance)):
        return Sizing(surge.instances, wait=wait)
    doubt = discard.doubt(view, instance)
    return replace(_without(instance, surge, *doubt.questions), wait=doubt.wait) if doubt else None
