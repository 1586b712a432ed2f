"""The Cluster's `instances` during a surge: raising it, lowering it, and taking a surge back.

CloudNativePG's own scale-down would remove the replica with the highest number, which can be the new one.
So it only gets to choose when a surge is taken back.
"""

from msgspec import Struct
from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import HEALTHY
from cnpg_nstance.cnpg.surge_record import Progress, Surge
from cnpg_nstance.postgres.plan.model.actions import (
    DeleteClaim,
    DeleteJob,
    Edit,
    Effect,
    Scale,
    SetSurge,
    Stop,
    StopPod,
    Why,
)
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves import holds, steps
from cnpg_nstance.postgres.plan.moves.move import Cause, Move, Stage, Step, Strategy
from cnpg_nstance.postgres.plan.observe import copies, extra, fit, starts, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Failure
from cnpg_nstance.text.values import format_time

# Between the tries of a rescue, so that a sync which reverts each at once does not flood the API server.
RAISE_AGAIN_SECONDS = 1


class Scaling(Struct, frozen=True):
    """What becomes of the Cluster's number of instances."""

    size: int  # how many are to have a VM
    effects: tuple[Effect, ...] = ()
    unwanted: str = ""  # an extra replica that is about to go
    wait: Wait | None = None  # why it has not gone yet


def settle(view: View, taken: list[Step]) -> Scaling:
    """At most one write to the Cluster, since each names the version that it read."""
    cluster, surge = view.cluster, view.cluster.surge
    ready = next((step.move for step in taken if step.surges), None)
    if surge is None:
        return Scaling(cluster.instances, (_begin(view, ready),) if ready else ())
    if rest := _finish_discard(view, taken):
        return Scaling(cluster.instances if extra.raised(view) is None else surge.instances, rest)
    if extra.raised(view):
        return _carry_on(view, surge, [step.move for step in taken])
    if cluster.instances != surge.instances:
        why = Why(
            "SurgeEnded", f"Someone else has changed the Cluster, so it keeps {cluster.instances} instances"
        )
        return Scaling(cluster.instances, (SetSurge(cluster, None, why=why),))

    if extra.was_reset(view):
        if ready and ready.cause is Cause.NOTICE:  # a rescue begins again, whoever keeps undoing it
            if ready.source and not view.clock.waited(ready.source, "raise-again", RAISE_AGAIN_SECONDS):
                return Scaling(surge.instances + 1)
            staying = surge.staying if surge.leaving == ready.instance.name else None
            return Scaling(surge.instances + 1, (_begin(view, ready, staying),))
        due = any(s.move.strategy is Strategy.SURGE or s.move.instance.name == surge.leaving for s in taken)
        lasts = bool(view.wanted.problem) or (due and view.wanted.surge)
        if lasts and surge.progress is not Progress.RESET:
            return Scaling(surge.instances, (SetSurge(cluster, replace(surge, progress=Progress.RESET)),))
        return _clear_away(view, surge, forget=not lasts)
    unchanged = (surge.progress, surge.generation) == (Progress.RAISING, cluster.generation)
    if unchanged and ready and ready.instance.name == surge.leaving:
        why = Why("SurgeStarted", f"Raising `instances` by one to replace {surge.leaving}: {ready.why}")
        return Scaling(surge.instances, (Scale(cluster, surge.instances + 1, why=why),))
    return _clear_away(view, surge, forget=True)


def _begin(view: View, move: Move, staying: tuple[str, ...] | None = None) -> SetSurge:
    cluster, others = view.cluster, tuple(other.name for other in view.others(move.instance))
    surge = Surge(cluster.instances, move.instance.name, others if staying is None else staying)
    noted = replace(
        surge, generation=cluster.generation, uid=cluster.meta.uid, owners=cluster.instances_owners
    )
    return SetSurge(cluster, noted)


def _finish_discard(view: View, taken: list[Step]) -> tuple[Effect, ...]:
    """After a crash between two claims there is no way back, whatever has become of the move."""
    old = extra.leaving(view)
    if (
        old is None
        or not extra.is_half_discarded(old)
        or holds.admin_hold(view)
        or copies.why_keep(view, old)
    ):
        return ()
    if any(isinstance(e, DeleteClaim) and e.claim in old.claims for step in taken for e in step.effects):
        return ()
    move = Move(old, Cause.OUTDATED, Strategy.SURGE, Stage.DISCARD, "some of them are gone already")
    return steps.discard(view, Step(move)).effects


def _carry_on(view: View, surge: Surge, moves: list[Move]) -> Scaling:
    cluster, old, new = view.cluster, extra.leaving(view), extra.replica(view)
    if old is None and len(extra.members(view)) <= surge.instances:
        why = Why("SurgeEnded", f"{surge.leaving} is replaced, so `instances` is {surge.instances} again")
        return Scaling(surge.instances, (Scale(cluster, surge.instances, why=why),))
    if surge.progress is Progress.RAISING:
        return Scaling(cluster.instances, (SetSurge(cluster, replace(surge, progress=Progress.RAISED)),))

    due = {m.instance.name for m in moves if m.strategy is Strategy.SURGE or m.cause is Cause.NOTICE}
    over = surge.leaving not in due and not view.wanted.problem
    if (
        over
        and old
        and old.ready
        and new
        and new.ready
        and new is not old
        and new.name in due
        and view.wanted.surge
    ):
        # The wish was taken back, so the two change places.
        swapped = replace(surge, leaving=new.name, progress=Progress.RAISED)
        return Scaling(cluster.instances, (SetSurge(cluster, swapped),))
    if cause := extra.why_give_up(view) or ("its move is no longer due" if over else ""):
        return _take_back(view, surge, cause)
    return Scaling(cluster.instances, _fail_if_late(view) or _fail_if_cut_off(view))


def _fail_if_late(view: View) -> tuple[Edit, ...]:
    cluster, new, vm = view.cluster, extra.replica(view), extra.machine(view)
    if vm is None or not vm.ready or extra.has_arrived(view) or (new and extra.is_cloning(new)):
        return ()
    if not all(each.ready for each in extra.members(view) if each is not new) or view.primary is None:
        return ()
    if cluster.reconciliation_disabled or cluster.upgrading or cluster.fences.by_others:
        return ()
    if new and new.vm and any(pod.gated for pod in new.pending) and not fit.obstacle(view, new, vm):
        return ()  # it waits for us
    if new and new.pending and fit.is_too_small(new, vm):
        return ()  # its requests have been raised since, and it starts once they or the type are corrected
    failed = new is not None and extra.has_failed_to_join(new)
    if not failed and not view.clock.waited(vm, "extra-start", starts.time_to_start(view, new)):
        return ()
    job = next((f"Job {job.meta.name}" for job in new.jobs if job.failed), "its join") if new else ""
    message = f"The extra replica did not become Ready on {vm.name}" + (
        f": {job} failed" if failed else " in time"
    )
    # If nothing ever came to run there, other Clusters have no reason to avoid such a VM.
    blameless = not (new and new.vm) or fit.misfits(view, new, vm)
    return (_failure(view, vm, message, blameless=blameless),)


def _fail_if_cut_off(view: View) -> tuple[Edit, ...]:
    """A failover would promote that replica, with whatever it lacks.

    One that catches up from the archive does not stream either, so each advance starts its time again.
    """
    new = extra.replica(view)
    said = wal.answer(view, new) if new and new.complete else None
    if not (new and said and new.vm and wal.gets_no_wal(view, new)):
        return ()
    if not view.clock.waited(new.vm, f"extra-stream/{said.lsn}", holds.CATCH_UP_SECONDS):
        return ()
    message = f"The extra replica, {new.name}, runs on {new.vm.name}, but gets no WAL from the primary"
    return (_failure(view, new.vm, message, blameless=True),)


def _failure(view: View, vm: Machine, message: str, *, blameless: bool) -> Edit:
    """It ends the surge, and holds every later move to these settings."""
    failure = Failure(format_time(view.clock.now), Reason.NEVER_READY, message)
    why = Why("RollingBack", message, warning=True)
    return Edit(vm.name, {"failure": failure}, {"blameless": blameless}, why=why)


def _take_back(view: View, surge: Surge, cause: str) -> Scaling:
    """Only while the Cluster can spare a replica, for CloudNativePG may remove any that is Ready."""
    cluster, present = view.cluster, extra.members(view)
    new = extra.replica(view)
    if len(present) > surge.instances:
        spared = new if new and not view.is_primary(new) else None
        spared = spared or next((each for each in present if not view.is_primary(each)), present[-1])
        if waiting := _await_sparing(view, surge, spared):
            return waiting
        if not wal.have_answered(view):
            return Scaling(surge.instances, unwanted=new.name if new else "")
        last = [each for each in present if not view.is_primary(each)][-1:]
        if spared.complete and spared is new and last != [new] and not wal.has_caught_up(view, new):
            return _remove_first(view, surge, new, cause)
    if surge.progress is Progress.LOWERING:
        write: Effect = Scale(cluster, surge.instances)
    else:
        why = Why("SurgeEnded", f"Setting `instances` back to {surge.instances}: {cause}")
        write = SetSurge(cluster, replace(surge, progress=Progress.LOWERING), why=why)
    return Scaling(surge.instances, (write,), new.name if new else "")


def _remove_first(view: View, surge: Surge, new: Instance, cause: str) -> Scaling:
    """CloudNativePG would remove another replica, whose commits the extra one may lack."""
    staying = tuple(other.name for other in view.others(new))
    noted = replace(surge, leaving=new.name, staying=staying, progress=Progress.LOWERING)
    if noted != surge:
        why = Why("SurgeEnded", f"Setting `instances` back to {surge.instances}: {cause}")
        return Scaling(surge.instances, (SetSurge(view.cluster, noted, why=why),), new.name)
    # A running replica could be promoted with its claims half deleted.
    stops = tuple(StopPod(pod, Stop.DELETE) for pod in new.running if not pod.meta.deleting)
    return Scaling(surge.instances, stops or _removal(new), new.name)


def _clear_away(view: View, surge: Surge, *, forget: bool) -> Scaling:
    """CloudNativePG scales nothing down while an instance is not Ready, so we end such an extra one."""
    new, done = extra.replica(view), (SetSurge(view.cluster, None),) if forget else ()
    if new is None or new.ready or view.is_primary(new):
        return Scaling(surge.instances, done)
    if waiting := _await_sparing(view, surge, new):
        return waiting
    return Scaling(surge.instances, (*_removal(new), *done), new.name)


def _removal(new: Instance) -> tuple[Effect, ...]:
    why = Why("SurgeEnded", f"Removing {new.name}, the extra replica", warning=True)
    removal: list[Effect] = [DeleteJob(job) for job in new.jobs]
    if new.pod and not new.pod.meta.deleting:
        removal.append(StopPod(new.pod, Stop.DELETE))
    # The claims go last: they are what brings us back here after a crash.
    removal += (DeleteClaim(claim, why=why) for claim in new.claims)
    return tuple(removal)


def _await_sparing(view: View, surge: Surge, instance: Instance) -> Scaling | None:
    """None once the Cluster can do without this replica."""
    cluster, is_extra = view.cluster, instance is extra.replica(view)
    # A clone that has begun may end, and be the only copy, before we hear of it.
    begun = (instance.joining or instance.unfinished_jobs) and not instance.pending
    if is_extra and not (instance.complete or (begun and not extra.delays_a_switchover(view))):
        return None
    settled = (is_extra and not instance.ready) or (cluster.phase == HEALTHY and copies.is_safe(instance))
    if not (settled and extra.others_are_safe(view, instance)) or cluster.fences.instances:
        message = f"`instances` returns to {surge.instances} once every instance is up, and under no notice"
        return Scaling(surge.instances, wait=Wait(Reason.SURGING, message))
    if (
        hold := (holds.admin_hold(view) or wal.why_others_are_behind(view, instance))
        if instance.ready
        else None
    ):
        return Scaling(surge.instances, wait=hold)
    asking = steps.await_safe_primary(
        view, Step(Move(instance, Cause.OUTDATED, Strategy.SURGE, Stage.DISCARD, ""))
    )
    return Scaling(surge.instances, asking.effects, instance.name, asking.wait) if asking else None
