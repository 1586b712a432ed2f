"""What holds a move back: one table, read from the top."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import HEALTHY
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Brake, Machine
from cnpg_nstance.postgres.plan.moves import evacuation, maintenance
from cnpg_nstance.postgres.plan.moves.move import PLANNED, Cause, Held, Move, Stage, Strategy
from cnpg_nstance.postgres.plan.observe import copies, extra, quorum, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.text.wording import listed

# A move that is past these stages is finished rather than held.
BEFORE_THE_STOP = frozenset(stage for stage in Stage if stage < Stage.SHUTDOWN)
# Stopping a local replica can still be taken back, so what forbids its rebuild holds it once more.
BEFORE_ANY_HARM = BEFORE_THE_STOP | {Stage.DISCARD}
# A replica that has just started, or has a new primary, gets this long before its lag is worth a Warning.
CATCH_UP_SECONDS = 30


@dataclass(frozen=True)
class Hold:
    # It gets the move, and those whose turn comes before.
    check: Callable[[View, Move, Sequence[Move]], Wait | None]
    causes: frozenset[Cause] = PLANNED
    stages: frozenset[Stage] = BEFORE_THE_STOP
    even_if_down: bool = False
    keeps_slot: bool = False  # it passes soon, so the Cluster keeps its turn
    # Until a person acts or a window opens. So no VM is kept for the move, and other replicas go ahead.
    lasts: bool = False

    def applies_to(self, move: Move) -> bool:
        return (
            move.cause in self.causes and move.stage in self.stages and (self.even_if_down or not move.down)
        )


def first_hold(view: View, move: Move, before: Sequence[Move]) -> Held | None:
    for hold in HOLDS:
        if hold.applies_to(move) and (wait := hold.check(view, move, before)):
            return Held(wait, hold.keeps_slot, hold.lasts)
    return None


def admin_hold(view: View) -> Wait | None:
    if view.snapshot.being_removed:
        return Wait(Reason.BEING_DELETED, "The namespace or the PostgresMachine CRD is being deleted")
    if view.cluster.reconciliation_disabled:
        return Wait(Reason.RECONCILIATION_DISABLED, "The Cluster has cnpg.io/reconciliationLoop: disabled")
    if view.cluster.paused:  # last, since it alone has exceptions
        return Wait(Reason.PAUSED, f"The Cluster has the annotation {names.PAUSE_ANNOTATION}")
    return None


def stopped_rollout(view: View) -> Wait | None:
    remedy = "Fix the template and change `revision`, or delete the Failed PostgresMachines to try again"
    if failed := view.failures(Reason.NEVER_READY):
        instance = failed[0].spec.instance
        what = f"{instance} did not become Ready on {failed[0].name}, and went back"
        if all(each.name != instance for each in extra.members(view)):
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
            machine.pods or machine.holds_data or "drain" in machine.notes.timers or machine.notes.disowned
        )
        going = machine.name not in in_use and machine.ready and view.why_leave(machine)
        if going and not waits and machine.spec.shard not in view.snapshot.shards_down:
            return machine
    return None


def _bad_parameters(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return (
        Wait(Reason.BAD_PARAMETERS, view.wanted.problem) if view.wanted.problem and not move.repairs else None
    )


def _local_volume(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    instance = move.instance
    if move.strategy is not Strategy.REBUILD:
        return None
    # While another is being made, a planned move merely waits for it.
    if view.cluster.instances == 1 and (alone := copies.only_copy(view, instance)):
        return alone
    return None if move.cause in (Cause.HUNG, Cause.UNSTARTABLE) else _rebuild_not_allowed(view, move)


def _rebuild_not_allowed(view: View, move: Move) -> Wait | None:
    if view.wanted.rebuild_replicas:
        return None
    return Wait(
        Reason.LOCAL_VOLUME,
        f"{move.instance.name} cannot take its node-local volume ({listed(move.instance.local_claims)}) "
        'along. The parameter rebuildReplicas: "true" allows rebuilding it from the primary',
    )


def approval(view: View, instance: Instance, *, surges: bool = False) -> Wait | None:
    """A move that stops writes needs a person's word."""
    cluster = view.cluster
    vms = [instance.vm] if instance.vm else [m for m in view.machines if m.spec.instance == instance.name]
    if any(vm.spec.replace for vm in vms) or (instance.pod and instance.pod.replace_asked):
        return None
    others = len(view.others(instance))
    if cluster.supervised and view.is_primary(instance):
        cause = "it is the primary, and primaryUpdateStrategy is supervised"
    elif surges:
        return None
    elif instance.elsewhere and not others:
        cause = "it is the only instance, so moving restarts the database"
    elif quorum.is_needed(view, instance):
        cause = "writes would stop without it, as the synchronous quorum needs it"
    else:
        return None
    command = f"cnpg-nstance replace {instance.name} -n {cluster.meta.namespace}"
    return Wait(Reason.NEEDS_APPROVAL, f"{instance.name} moves only after `{command}`: {cause}")


def _admin(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    # A pause would only buy a VM for an instance that has none, and has been replaced.
    replaced = move.strategy is Strategy.SURGE and move.stage is Stage.DISCARD and move.source is None
    wait, evicted = admin_hold(view), move.repairs and move.cause is Cause.DRAINED
    return None if wait and wait.reason == Reason.PAUSED and (replaced or move.urged or evicted) else wait


def _window(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    # A pause outlasts the window, so it is the reason to show.
    return (
        None if admin_hold(view) else maintenance.wait_for_window(view, move, lead=maintenance.LEAD_SECONDS)
    )


def _window_opens_soon(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return maintenance.wait_for_window(view, move)


def _cannot_evacuate(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return None if move.instance is extra.leaving(view) else evacuation.refusal(view, move.instance)


def _spare_copy(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return (
        evacuation.lack_of_a_spare_copy(view, move.instance) if move.strategy is Strategy.RELOCATE else None
    )


def _approval(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    # A replica that waits for the primary's surge will have the extra one to keep the quorum.
    covered = any(
        each.strategy is Strategy.SURGE
        and each.instance is extra.due_primary(view)
        and not (each.held and each.held.lasts and each.held.wait.reason != Reason.OUTSIDE_WINDOW)
        for each in before
    )
    return approval(view, move.instance, surges=covered or move.strategy is Strategy.SURGE)


def _surge_reset(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if move.strategy is not Strategy.SURGE or not extra.was_reset(view):
        return None
    cluster = view.cluster
    pinned = json.dumps(
        {
            "apiVersion": CLUSTERS.api_version,
            "kind": CLUSTERS.kind,
            "metadata": {"name": cluster.meta.name, "namespace": cluster.meta.namespace},
            "spec": {"instances": cluster.instances},
        },
        separators=(",", ":"),
    )
    return Wait(
        Reason.SURGE_RESET,
        f"Someone set `instances` back to {cluster.instances} during the surge. With Argo CD, list "
        "/spec/instances under ignoreDifferences, and set the sync option RespectIgnoreDifferences=true. "
        f"With Flux, first run `echo '{pinned}' | kubectl apply --server-side --field-manager=instances "
        "-f -`, and only then take `instances` out of the manifest: otherwise it falls to 1, and replicas "
        "are deleted. Then run `kubectl annotate "
        f"clusters.postgresql.cnpg.io {cluster.meta.name} -n {cluster.meta.namespace} "
        f"{names.SURGE_ANNOTATION}-`, or set moveStrategy: restart",
    )


def _surge(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    surge, name = extra.raised(view), move.instance.name
    if surge is None or (move.down and move.strategy is not Strategy.SURGE):
        return None
    if extra.covers_for(view, move.instance):
        return None
    if name != surge.leaving:
        return Wait(Reason.NOT_ITS_TURN, f"{name} moves after {surge.leaving}")
    if cause := extra.why_give_up(view):
        return Wait(Reason.SURGING, f"`instances` returns to {surge.instances}: {cause}")
    if move.stage <= Stage.PREPARE:
        return Wait(Reason.SURGING, f"Waiting for the replica that takes the place of {name} to be Ready")
    if move.stage is Stage.DISCARD and not extra.others_are_safe(view, move.instance):
        return Wait(Reason.SURGING, f"{name} stays until every other instance is up, and under no notice")
    return None


def _turn(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    # The primary goes last even after replicas that cannot move, unless a person asked for it.
    after_all = view.is_primary(move.instance) and move.cause not in (Cause.REQUESTED, Cause.DRAINED)
    # A refused evacuation must not keep a Cluster from being patched.
    due = (m for m in before if not (m.held and m.held.wait.reason == Reason.CANNOT_EVACUATE))
    ahead = (m for m in due if m.cause in PLANNED and (after_all or not (m.held and m.held.lasts)))
    return _after(move, next(ahead, None))


def _urgent_move(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return _after(move, next((each for each in before if each.cause not in PLANNED), None))


def _after(move: Move, first: Move | None) -> Wait | None:
    if first is None:
        return None
    if first.strategy is Strategy.SURGE and first.stage <= Stage.PREPARE:
        return Wait(Reason.NOT_ITS_TURN, f"{move.instance.name} waits for the surge of {first.instance.name}")
    return Wait(Reason.NOT_ITS_TURN, f"{move.instance.name} moves after {first.instance.name}")


def _busy(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    cluster = view.cluster
    if cluster.hibernating:
        return Wait(Reason.HIBERNATING, "The Cluster is hibernating")
    if cluster.hibernation_waits:
        return Wait(Reason.HIBERNATING, "The Cluster hibernates once it is healthy")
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
    if sound and cluster.phase == HEALTHY and not cluster.switching:
        return None
    return Wait(Reason.CLUSTER_UNHEALTHY, "Waiting for every instance to be Ready and the Cluster healthy")


def _extra_vm(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if old := old_vm_going(view):
        return Wait(Reason.NOT_ITS_TURN, f"{move.instance.name} moves once the VM of {old.name} is gone")
    return None


def _no_slot(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if not lacks_a_slot(view):
        return None
    view.clock.look_again(2)
    return Wait(
        Reason.TOO_MANY_MOVES, f"As many Clusters are moving as are allowed: {view.snapshot.slot_rule}"
    )


def _no_slot_to_repair(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    """A zone that sells out hits many Clusters at once, so they take turns unless their writes wait."""
    return None if quorum.is_short(view) else _no_slot(view, move, before)


def _unsafe_to_stop(view: View, move: Move, seconds: float) -> Wait | None:
    """What the instances' answers, or a dry run of the next pod, have shown for at least that long."""
    if move.down and not move.discards:
        return None
    wait = wal.why_others_are_behind(view, move.instance) or wal.refusal(view, move.instance)
    anchor = move.source or move.target
    return wait if wait and (anchor is None or view.clock.waited(anchor, "unsafe", seconds)) else None


def _unsafe_for_long(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return _unsafe_to_stop(view, move, view.config.timeouts.instance_start)


def _unsafe(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return _unsafe_to_stop(view, move, CATCH_UP_SECONDS)


def _catching_up(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if (wait := _unsafe_to_stop(view, move, 0)) is None or wait.reason == Reason.POD_REFUSED:
        return wait
    wal.survey(view, wal.HURRIED_SECONDS)
    return Wait(Reason.CLUSTER_UNHEALTHY, "Waiting for every replica to catch up with the primary")


def _rollout(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    if move.strategy is Strategy.SURGE and extra.raised(view):
        return None  # the extra replica shows whether the settings work here
    if move.repairs:
        return None
    if wait := stopped_rollout(view):
        view.clock.look_again(10)  # nothing tells us when another Cluster's failure is dismissed
    return wait


_AND_HUNG = PLANNED | {Cause.HUNG}
_SOLD_OUT = frozenset({Cause.SOLD_OUT})

HOLDS = (
    Hold(_bad_parameters, stages=BEFORE_ANY_HARM, even_if_down=True),
    Hold(_local_volume, _AND_HUNG, BEFORE_ANY_HARM, even_if_down=True, lasts=True),
    Hold(_cannot_evacuate, frozenset({Cause.EVACUATED}), BEFORE_ANY_HARM, even_if_down=True, lasts=True),
    Hold(_approval, lasts=True),
    Hold(_surge_reset, lasts=True),
    Hold(_rollout, even_if_down=True, lasts=True),
    Hold(_window, lasts=True),
    Hold(_turn),
    Hold(_admin, _AND_HUNG | _SOLD_OUT, BEFORE_ANY_HARM, even_if_down=True),
    Hold(_surge, stages=BEFORE_ANY_HARM, even_if_down=True, keeps_slot=True),
    Hold(_urgent_move, keeps_slot=True),
    Hold(_busy),
    Hold(_unhealthy, keeps_slot=True),
    Hold(_spare_copy, stages=BEFORE_ANY_HARM, even_if_down=True, keeps_slot=True),
    Hold(_extra_vm, stages=frozenset({Stage.NEED_VM}), keeps_slot=True),
    Hold(_no_slot),
    Hold(_no_slot_to_repair, _SOLD_OUT, BEFORE_ANY_HARM, even_if_down=True),
    # These come after the slot, so that the instances of a Cluster that only queues are not asked.
    Hold(_unsafe_for_long, stages=BEFORE_ANY_HARM, even_if_down=True, lasts=True),
    Hold(_unsafe, stages=BEFORE_ANY_HARM, even_if_down=True),
    Hold(_catching_up, stages=BEFORE_ANY_HARM, even_if_down=True, keeps_slot=True),
    Hold(_window_opens_soon, stages=BEFORE_THE_STOP - {Stage.NEED_VM}, keeps_slot=True),
)
