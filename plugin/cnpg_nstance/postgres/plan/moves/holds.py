"""What holds a planned move: the table at the end of this file, read from the top."""

from collections.abc import Sequence

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.kube.resources import POOLERS
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait, missing_permission
from cnpg_nstance.postgres.plan.model.snapshot import Brake, Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import evacuation, maintenance, switchover
from cnpg_nstance.postgres.plan.moves.move import (
    BEFORE_ANY_HARM,
    BEFORE_SHUTDOWN,
    Cause,
    Hold,
    Keeps,
    Move,
    Stage,
    Strategy,
)
from cnpg_nstance.postgres.plan.observe import copies, quorum, restarts, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Failed, Phase
from cnpg_nstance.text.wording import listed

# A replica that has just started, or has a new primary, gets this long before its lag is worth a Warning.
CATCH_UP_SECONDS = 30
# For a cause whose end no event tells of.
RECHECK_SECONDS = 10


def pause(cluster: Cluster) -> Wait | None:
    return (
        Wait(Reason.PAUSED, f"The Cluster has the annotation {names.PAUSE_ANNOTATION}")
        if cluster.paused
        else None
    )


def not_reconciled(cluster: Cluster) -> Wait | None:
    message = "The Cluster has cnpg.io/reconciliationLoop: disabled"
    return Wait(Reason.RECONCILIATION_DISABLED, message) if cluster.reconciliation_disabled else None


def hibernation(cluster: Cluster) -> Wait | None:
    if cluster.hibernating:
        return Wait(Reason.HIBERNATING, "The Cluster is hibernating")
    return (
        Wait(Reason.HIBERNATING, "The Cluster hibernates once it is healthy")
        if cluster.hibernation_waits
        else None
    )


def admin_hold(view: View) -> Wait | None:
    return hold_on_repairs(view) or _paused_by_config(view)


def hold_on_repairs(view: View) -> Wait | None:
    """The config's pause is none: it may stand over a whole fleet for weeks, with nobody watching."""
    return _frozen(view) or pause(view.cluster)


def _paused_by_config(view: View) -> Wait | None:
    key = view.config.paused_by(view.snapshot.namespace)
    return Wait(Reason.PAUSED, f"The plugin's config has {key}: true") if key else None


def _frozen(view: View) -> Wait | None:
    if view.snapshot.being_removed:
        return Wait(Reason.BEING_DELETED, "The namespace or the PostgresMachine CRD is being deleted")
    return not_reconciled(view.cluster)


def stopped_rollout(view: View) -> Wait | None:
    remedy = "Fix the template and change `revision`, or delete the Failed PostgresMachines to try again"
    if failed := view.failures(Failed.NEVER_READY):
        instance = failed[0].spec.instance
        what = f"{instance} did not become Ready on {failed[0].name}, and went back"
        if all(each.name != instance for each in view.members):
            what = f"A new replica failed on {failed[0].name}, and was removed"
        return Wait(Reason.ROLLOUT_STOPPED, f"{what}. {remedy}")
    ours = f"{view.snapshot.namespace}/{view.snapshot.name}"
    for brake in view.snapshot.brakes:
        # A Cluster whose own VMs fail has a limit of its own, and a reason that says more.
        if _is_braked(view, brake) and ours not in brake.clusters:
            message = "Moves to the same settings have failed in other Clusters: `status -A` shows which"
            return Wait(Reason.ROLLOUT_STOPPED, f"{message}. {remedy}")
    return None


def _is_braked(view: View, brake: Brake) -> bool:
    wanted, settings = view.wanted, brake.settings
    if not brake.of_template:
        return settings == wanted.settings
    in_use = (wanted.settings, *(machine.spec.settings for machine in view.usable))
    is_ours = any(each and each.template == settings.template for each in in_use)
    return is_ours and wanted.template_of(settings).revision == settings.revision


def lacks_a_slot(view: View) -> bool:
    return not (view.snapshot.holds_move_slot or view.snapshot.move_slot_free)


def old_vm_going(view: View) -> Machine | None:
    """One that is about to be deleted. A VM that waits for someone else holds nothing up."""
    in_use = {instance.vm.name for instance in view.instances if instance.vm}
    for machine in view.usable:
        waits = (
            machine.pods
            or machine.holds_data
            or Timer.DRAIN in machine.notes.timers
            or machine.notes.disowned
        )
        going = machine.name not in in_use and machine.ready and view.why_leave(machine)
        if going and not waits and machine.spec.shard not in view.snapshot.shards_down:
            return machine
    return None


def _bad_parameters(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return (
        Wait(Reason.BAD_PARAMETERS, view.wanted.problem) if view.wanted.problem and not move.repairs else None
    )


def _only_copy(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    """While a second instance is being cloned, a planned move merely waits for it."""
    alone = move.strategy is Strategy.REBUILD and view.cluster.instances == 1
    return copies.only_copy(view, move.instance) if alone else None


def _local_volume(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if (
        move.strategy is not Strategy.REBUILD
        or move.cause is Cause.UNSTARTABLE
        or view.wanted.rebuild_replicas
    ):
        return None
    return Wait(
        Reason.LOCAL_VOLUME,
        f"{move.instance.name} cannot take its node-local volume ({listed(move.instance.local_claims)}) "
        'along. The parameter rebuildReplicas: "true" allows rebuilding it from the primary',
    )


def approval(view: View, instance: Instance, *, surges: bool = False) -> Wait | None:
    """A move that stops writes needs a person's approval."""
    cluster = view.cluster
    vms = [instance.vm] if instance.vm else [m for m in view.machines if m.spec.instance == instance.name]
    if any(vm.spec.replace for vm in vms) or (instance.pod and instance.pod.replace_asked):
        return None
    others = len(view.others(instance))
    if cluster.supervised and view.is_primary(instance):
        cause = "it is the primary, and primaryUpdateStrategy is supervised"
    elif surges or (restarts.is_carried(view, instance) and _keeps_its_volumes(view, instance)):
        return None
    elif instance.elsewhere and not others:
        cause = "it is the only instance, so moving restarts the database"
    elif quorum.is_needed(view, instance):
        cause = "writes would stop without it, as the synchronous quorum needs it"
    else:
        return None
    command = f"cnpg-nstance replace {instance.name} -n {cluster.meta.namespace}"
    return Wait(Reason.NEEDS_APPROVAL, f"{instance.name} moves only after `{command}`: {cause}")


def _keeps_its_volumes(view: View, instance: Instance) -> bool:
    """Then its move is no longer than a restart. A rebuild takes a whole clone."""
    return not (instance.hosts or (instance.vm and view.is_evacuated(instance.vm)))


def _admin(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    # Ignore the pause if a surge has replaced this instance and its VM is gone. Waiting would create a VM
    # that nobody needs.
    replaced = move.strategy is Strategy.SURGE and move.stage is Stage.DISCARD and move.source is None
    evicted = move.repairs and move.cause is Cause.DRAINED
    if replaced or evicted or move.urged:
        return _frozen(view)
    return admin_hold(view) if move.policy.planned and not move.repairs else hold_on_repairs(view)


def _permission(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    missing = view.snapshot.missing_permissions
    needed = [each for each in missing if each.resource != POOLERS.plural or view.wanted.pause_poolers]
    if not needed:
        return None
    view.clock.look_again(RECHECK_SECONDS)
    return missing_permission(needed[0])


def _window(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    # A pause outlasts the window, so it is the reason to show.
    return (
        None if admin_hold(view) else maintenance.wait_for_window(view, move, lead=maintenance.LEAD_SECONDS)
    )


def _window_opens_soon(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return maintenance.wait_for_window(view, move)


def _cannot_evacuate(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    unbegun = move.cause is Cause.EVACUATED and not move.terms.outgoing
    return evacuation.refusal(view, move.instance) if unbegun else None


def _spare_copy(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if move.strategy is not Strategy.RELOCATE:
        return None
    instance = move.instance
    if sum(map(copies.is_safe, view.others(instance))) >= evacuation.SAFE_COPIES and not move.terms.committed:
        return None
    message = f"{instance.name} keeps its data until the primary and another replica are up, under no notice"
    return Wait(Reason.NO_SPARE_COPY, message)


def _approval(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    """A replica that waits for the primary's surge will have the extra replica to keep the quorum."""
    coming = (each for each in before if not (each.held and each.held.lasts and not each.held.by.scheduled))
    covered = any(each.terms.covers_others for each in coming)
    return approval(view, move.instance, surges=covered or move.strategy is Strategy.SURGE)


def _turn(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    # The primary goes last even after replicas that cannot move, unless a person asked for it.
    after_all = view.is_primary(move.instance) and move.cause not in (Cause.REQUESTED, Cause.DRAINED)
    due = (each for each in before if each.policy.planned and not (each.held and each.held.by.skipped))
    ahead = (each for each in due if after_all or not (each.held and each.held.lasts))
    return _after(move, next(ahead, None))


def _urgent_move(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return _after(move, next((each for each in before if not each.policy.planned), None))


def _after(move: Move, first: Move | None) -> Wait | None:
    if first is None:
        return None
    if first.strategy is Strategy.SURGE and first.stage <= Stage.PREPARE:
        return Wait(Reason.NOT_ITS_TURN, f"{move.instance.name} waits for the surge of {first.instance.name}")
    return Wait(Reason.NOT_ITS_TURN, f"{move.instance.name} moves after {first.instance.name}")


def _busy(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    cluster = view.cluster
    if asleep := hibernation(cluster):
        return asleep
    if diverged := next((each for each in view.instances if each.name in cluster.diverged), None):
        return divergence(view, diverged)
    if cluster.fences.by_others:
        return Wait(Reason.FENCED, "The Cluster has fenced instances")
    if cluster.upgrading:
        return Wait(Reason.MAJOR_UPGRADE, "A major upgrade is under way")
    if jobs := [job.meta.name for instance in view.instances for job in instance.unfinished_jobs]:
        return Wait(Reason.JOB_RUNNING, f"Job {jobs[0]} is not finished")
    if joining := [instance.name for instance in view.instances if instance.joining]:
        return Wait(Reason.JOB_RUNNING, f"{joining[0]} has not finished joining")
    if view.snapshot.backups:
        return Wait(Reason.BACKUP_RUNNING, f"Backup {min(view.snapshot.backups)} is not finished")
    return None


def divergence(view: View, replica: Instance) -> Wait:
    """CloudNativePG fences such a replica, and does so again if the fence is lifted."""
    return Wait(
        Reason.REPLICA_BEHIND,
        f"{replica.name} has commits that the primary lacks, so it cannot follow. Copy what you need, then "
        f"have it cloned again with `{wal.destroy_command(view, replica)}`",
    )


def _unhealthy(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    # The phase can be stale, so the pods must agree.
    cluster, instances = view.cluster, view.instances
    sound = len(instances) == cluster.instances and all(
        each.ready and not each.departing for each in instances
    )
    if sound and restarts.is_healthy(view) and not cluster.switching:
        return None
    if cluster.switching and move.stage is Stage.SWITCHOVER and move.instance.name == cluster.current_primary:
        return switchover.never_ends(view, move) or switchover.under_way(move.instance.name)
    return Wait(Reason.CLUSTER_UNHEALTHY, "Waiting for every instance to be Ready and the Cluster healthy")


def _extra_vm(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if old := old_vm_going(view):
        return Wait(Reason.NOT_ITS_TURN, f"{move.instance.name} moves once the VM of {old.name} is gone")
    return None


def no_slot(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if not lacks_a_slot(view):
        return None
    view.clock.awaits_slot = True
    return Wait(
        Reason.TOO_MANY_MOVES, f"As many Clusters are moving as are allowed: {view.snapshot.slot_rule}"
    )


def _unsafe_for(view: View, move: Move, seconds: float) -> Wait | None:
    """What the instances' answers, or a dry run of the next pod, have shown for at least that long."""
    if move.down and not move.discards:
        return None
    wait = wal.why_others_are_behind(view, move.instance) or wal.refusal(view, move.instance)
    anchor = move.source or move.target
    return wait if wait and (anchor is None or view.clock.waited(anchor, Timer.UNSAFE, seconds)) else None


def _unsafe_for_long(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return _unsafe_for(view, move, view.config.timeouts.instance_start)


def _unsafe(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return _unsafe_for(view, move, CATCH_UP_SECONDS)


def _catching_up(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if not (_unsafe_for(view, move, 0) and wal.why_others_are_behind(view, move.instance)):
        return None
    wal.survey(view, wal.HURRIED_SECONDS)
    return Wait(Reason.CLUSTER_UNHEALTHY, "Waiting for every replica to catch up with the primary")


def _primary_restarts(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    """While a restart is held, the phase does not tell. A lower max_connections is one cause."""
    primary = view.primary
    if primary is None or not restarts.is_held(view) or not (said := wal.answer(view, primary)):
        return None
    # A single instance's move does not depend on its status port, which may be blocked.
    silent = not said.lsn and view.others(primary)
    if not (silent or (said.restarts_itself and not view.cluster.supervised)):
        return None
    return Wait(Reason.CLUSTER_UNHEALTHY, f"Waiting for the primary, {primary.name}, to restart or to answer")


def _just_refused(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return _unsafe_for(view, move, 0)


def _rollout(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    # An extra replica that is already there shows by itself whether the settings work for this Cluster.
    if move.repairs or (move.strategy is Strategy.SURGE and move.terms.committed):
        return None
    if wait := stopped_rollout(view):
        view.clock.look_again(RECHECK_SECONDS)  # for a failure in another Cluster to be dismissed
    return wait


# These two hold some repairs as well.
ONLY_COPY = Hold(_only_copy, Keeps.NOTHING, BEFORE_ANY_HARM, even_if_down=True, phase=Phase.BLOCKED)
BY_AN_ADMIN = Hold(_admin, Keeps.VM, BEFORE_ANY_HARM, even_if_down=True)

OF_PLANNED_MOVES = (
    Hold(_bad_parameters, Keeps.VM, BEFORE_ANY_HARM, even_if_down=True),
    ONLY_COPY,
    Hold(_local_volume, Keeps.NOTHING, BEFORE_ANY_HARM, even_if_down=True, phase=Phase.BLOCKED),
    # A refused evacuation must not keep a Cluster from being patched.
    Hold(_cannot_evacuate, Keeps.NOTHING, BEFORE_ANY_HARM, even_if_down=True, skipped=True),
    Hold(_approval, Keeps.NOTHING),
    Hold(lambda view, move, before: move.terms.refusal, Keeps.NOTHING),
    Hold(_rollout, Keeps.NOTHING, even_if_down=True),
    Hold(_window, Keeps.NOTHING, scheduled=True),
    Hold(_turn, Keeps.VM, of_turns=True),
    BY_AN_ADMIN,
    Hold(
        lambda view, move, before: move.terms.wait,
        Keeps.SLOT,
        BEFORE_ANY_HARM,
        even_if_down=True,
        of_turns=True,
    ),
    Hold(_urgent_move, Keeps.SLOT, of_turns=True),
    Hold(_busy, Keeps.VM),
    Hold(_unhealthy, Keeps.CORDON),
    Hold(_permission, Keeps.VM),
    Hold(_spare_copy, Keeps.SLOT, BEFORE_ANY_HARM, even_if_down=True),
    Hold(_extra_vm, Keeps.SLOT, frozenset({Stage.NEED_VM}), of_turns=True),
    Hold(no_slot, Keeps.VM),
    # These come after the slot, so that the instances of a Cluster that only queues are not asked.
    Hold(_unsafe_for_long, Keeps.NOTHING, BEFORE_ANY_HARM, even_if_down=True),
    Hold(_unsafe, Keeps.VM, BEFORE_ANY_HARM, even_if_down=True),
    Hold(_catching_up, Keeps.CORDON, BEFORE_ANY_HARM, even_if_down=True),
    Hold(_primary_restarts, Keeps.SLOT),
    Hold(_just_refused, Keeps.SLOT, BEFORE_ANY_HARM, even_if_down=True),
    Hold(_window_opens_soon, Keeps.SLOT, BEFORE_SHUTDOWN - {Stage.NEED_VM}, scheduled=True),
)
