"""When the extra replica has failed. That ends the surge, and holds every later move to the same settings."""

from cnpg_nstance.postgres.plan.model.actions import Edit, Why
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import holds
from cnpg_nstance.postgres.plan.observe import fit, starts, wal
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.surge import facts
from cnpg_nstance.postgres.record import Failed, Failure
from cnpg_nstance.text.values import format_time


def of_the_extra_replica(view: View) -> tuple[Edit, ...]:
    return _if_late(view) or _if_cut_off(view)


def _if_late(view: View) -> tuple[Edit, ...]:
    cluster, new, vm = view.cluster, facts.replica(view), facts.machine(view)
    if vm is None or not vm.ready or facts.has_arrived(view) or (new and facts.is_cloning(new)):
        return ()
    if not all(each.ready for each in view.members if each is not new) or view.primary is None:
        return ()
    if cluster.reconciliation_disabled or cluster.upgrading or cluster.fences.by_others:
        return ()
    if new and new.vm and any(pod.gated for pod in new.pending) and not fit.obstacle(view, new, vm):
        return ()  # it waits for the plugin to lift its gate
    if new and new.pending and fit.is_too_small(new, vm):
        return ()  # its requests have been raised since, and it starts once they or the type are corrected
    failed = new is not None and facts.has_failed_to_join(new)
    if not failed and not view.clock.waited(vm, Timer.EXTRA_START, starts.time_to_start(view, new)):
        return ()
    job = next((f"Job {job.meta.name}" for job in new.jobs if job.failed), "its join") if new else ""
    message = f"The extra replica did not become Ready on {vm.name}" + (
        f": {job} failed" if failed else " in time"
    )
    # If nothing ever came to run there, other Clusters have no reason to avoid such a VM.
    blameless = not (new and new.vm) or fit.misfits(view, new, vm)
    return (_failure(view, vm, message, blameless=blameless),)


def _if_cut_off(view: View) -> tuple[Edit, ...]:
    """A failover would promote that replica, with whatever it lacks.

    One that catches up from the archive does not stream either, so each advance starts its time again.
    """
    new = facts.replica(view)
    said = wal.answer(view, new) if new and new.complete else None
    if not (new and said and new.vm and wal.gets_no_wal(view, new)):
        return ()
    if not view.clock.waited(new.vm, Timer.EXTRA_STREAM, holds.CATCH_UP_SECONDS, said.lsn):
        return ()
    message = f"The extra replica, {new.name}, runs on {new.vm.name}, but gets no WAL from the primary"
    return (_failure(view, new.vm, message, blameless=True),)


def _failure(view: View, vm: Machine, message: str, *, blameless: bool) -> Edit:
    failure = Failure(format_time(view.clock.now), Failed.NEVER_READY, message)
    why = Why("RollingBack", message, warning=True)
    return Edit(vm.name, {"failure": failure}, {"blameless": blameless}, why=why)
