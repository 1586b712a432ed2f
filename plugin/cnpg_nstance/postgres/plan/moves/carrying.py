"""A move carries the restart that CloudNativePG is due to make, while the hooks hold that back.

This tells the hooks when to stop waiting for a move, and does what a held pass of CloudNativePG would.
"""

from collections.abc import Iterator, Sequence

from cnpg_nstance.cnpg.cluster import PRIMARY_RESTART
from cnpg_nstance.postgres.plan.model.actions import AllowFailover, Edit, Effect, GrowClaim, LabelReplica, Why
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import holds
from cnpg_nstance.postgres.plan.moves.move import Cause, Step
from cnpg_nstance.postgres.plan.observe import copies, restarts, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# An instance has read a change of its settings well within this time.
RELOAD_SECONDS = 15
# In place of a digest of the settings that an instance runs with.
UNKNOWN = "?"


def settle(view: View, steps: Sequence[Step]) -> Iterator[Effect]:
    is_held = restarts.is_held(view)
    for instance in view.members:
        yield from _check_settings(view, instance, is_held=is_held)
        if is_held:
            yield from _stand_in(view, instance)
    anchor = next((each.vm for each in view.members if each.vm), None)
    # CloudNativePG restarts nothing beside such a primary, and only a pass finds that it has hung.
    if anchor and is_held and any(not step.move.policy.planned for step in steps) and _primary_hangs(view):
        view.clock.started(anchor, Timer.PRIMARY_HANGS)
    if anchor and steps and _gives_way(view, steps, anchor, is_held=is_held):
        view.clock.started(anchor, Timer.GIVES_WAY, view.cluster.generation)


def allow_failover(view: View) -> tuple[AllowFailover, ...]:
    """CloudNativePG would wait for ever for a primary that it restarts, whose local volume is gone."""
    primary = view.primary
    if view.cluster.phase != PRIMARY_RESTART or not (primary and primary.stranded_on):
        return ()
    if not copies.intact_others(view, primary):
        return ()
    message = f"{primary.name} cannot return from its restart, so CloudNativePG is to fail over"
    return (AllowFailover(view.cluster, why=Why("RestartAbandoned", message, warning=True)),)


def _check_settings(view: View, instance: Instance, *, is_held: bool) -> Iterator[Edit]:
    """Notes that the instance runs with the Cluster's settings, once that matters and it says so."""
    vm, digest = instance.home, view.cluster.start_settings
    if vm is None or not restarts.due_of(view, instance).settings:
        return
    restarts.needs_a_restart_now(view, instance)
    if vm.notes.started_with not in ("", UNKNOWN):
        # CloudNativePG may restart it now. Its old digest would then hide an edit that reverts the change.
        yield Edit(vm.name, notes={"started_with": UNKNOWN})
    # A former primary has them since its demotion. But its move is to end on the terms that it began on.
    if vm.cordoned_by_us or not (is_held or (view.wanted.window and vm.notes.started_with)):
        return
    read_by = view.clock.started(vm, Timer.NEW_SETTINGS, digest) + RELOAD_SECONDS
    said = wal.answer(view, instance) if instance.ready else None
    if said and said.lsn and not said.pending_restart and wal.survey(view).began >= read_by:
        yield Edit(vm.name, notes={"started_with": digest})


def _stand_in(view: View, instance: Instance) -> Iterator[Effect]:
    """A full volume cannot wait for a move, and the replicas' disruption budget selects by the label."""
    for claim in instance.claims:
        size = view.cluster.volume_sizes.get(claim.meta.name.removeprefix(instance.name), 0)
        if instance.ready and 0 < claim.size < size and not claim.meta.deleting:
            yield GrowClaim(claim, size, why=Why("GrowingClaim", f"Growing claim {claim.meta.name}"))
    pod = instance.pod
    if pod and instance.ready and not pod.has_role and view.primary and not view.is_primary(instance):
        yield LabelReplica(pod)


def _primary_hangs(view: View) -> bool:
    return bool(wal.why_primary_is_silent(view)) and any(
        wal.tells_its_position(view, i) for i in view.members
    )


def _gives_way(view: View, steps: Sequence[Step], anchor: Machine, *, is_held: bool) -> bool:
    """Whether CloudNativePG is to restart the instances where they are, as no move is coming."""
    survey = view.snapshot.survey
    if survey and any(survey.refusals.values()):
        return False  # it would stop a pod whose next one is refused
    if any(map(_advances, steps)):
        return False
    all_up = all(each.ready for each in view.members)
    if all_up and _waits_for_long(view, steps, is_held=is_held):
        return True
    # Once it runs, this timer outlasts the restarts that it lets through.
    stuck = (
        (is_held or not restarts.is_healthy(view))
        and all_up
        and not (view.clock.awaits_slot or view.snapshot.backups)
    )
    if not (stuck or Timer.NO_PROGRESS in anchor.notes.timers):
        return False
    return view.clock.waited(anchor, Timer.NO_PROGRESS, view.config.timeouts.node_join)


def _advances(step: Step) -> bool:
    move = step.move
    has_a_vm = move.newcomer is None or (move.target is not None and bool(move.target.spec.provider_id))
    return has_a_vm and (step.uses_slot or (not step.stalled and move.held is None))


def _waits_for_long(view: View, steps: Sequence[Step], *, is_held: bool) -> bool:
    dues = [restarts.due_of(view, each) for each in view.members]
    if view.clock.awaits_slot:
        # A fleet's patch can queue for hours, and its old VMs are as large as the new.
        return any(each.at_once for each in dues) and all(s.move.cause is not Cause.OUTDATED for s in steps)
    held = [step.move.held for step in steps]
    if not (all(held) and any(each and (each.lasts or each.by is holds.BY_AN_ADMIN) for each in held)):
        return False
    # An instance's answer about its settings may yet lift that hold.
    known = (restarts.needs_a_restart_now(view, each) for each in view.members)
    return not is_held or all(sure or not due.at_once for due, sure in zip(dues, known, strict=True))
