"""Telling the user: each record's phase and reason, and a note on the pod of an instance without a record."""

from collections.abc import Mapping

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.postgres.plan.agenda import Agenda
from cnpg_nstance.postgres.plan.model.actions import Action, AnnotatePod, Report, Why
from cnpg_nstance.postgres.plan.model.reasons import ROUTINE, WARNINGS, Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import fencing, holds, maintenance
from cnpg_nstance.postgres.plan.moves.move import Cause, Step
from cnpg_nstance.postgres.plan.observe import copies, fit, restarts, starts, wal
from cnpg_nstance.postgres.plan.observe.build import needs_a_vm
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.observe.wanted import in_words
from cnpg_nstance.postgres.plan.vms.roles import IN_USE, Role
from cnpg_nstance.postgres.plan.vms.supply import Supply
from cnpg_nstance.postgres.record import Phase, Status
from cnpg_nstance.text.wording import printable

PLUGIN_DISABLED = Wait(Reason.PLUGIN_DISABLED, "Nothing moves while the stanza has enabled: false")
_UNUSED_PHASES = {Role.BACKOFF: Phase.FAILED, Role.FROZEN: Phase.RETAINED, Role.KEEPS_DATA: Phase.RETAINED}
# A move that shows one of these waits for something else to happen first.
_FOR_OTHERS = (Reason.CLUSTER_UNHEALTHY, Reason.NOT_ITS_TURN, Reason.SURGING)


def explain(
    view: View,
    agenda: Agenda,
    supply: Supply,
    roles: Mapping[str, Role],
    places: Mapping[str, Machine],
    machine_waits: Mapping[str, list[Wait]],
    gate_waits: Mapping[str, list[Wait]],
) -> tuple[list[Action], list[Action], list[Wait]]:
    """The statuses that change, the notes on pods that do, and the waits of the Cluster as a whole."""
    waits = {name: list(found) for name, found in machine_waits.items()}
    phases = {step.move.source.name: step.phase for step in agenda.steps if step.move.source and step.phase}
    step_of = {step.move.instance.name: step for step in agenda.steps}
    problem = [Wait(Reason.BAD_PARAMETERS, view.wanted.problem)] if view.wanted.problem else []
    notes: list[Action] = []
    cluster_waits = [*problem, *supply.cluster_waits]

    for instance in view.instances:
        step, vm = step_of.get(instance.name), places.get(instance.name)
        no_vm = supply.waits.get(instance.name)
        wait = _wait_of(view, instance, step, no_vm, gate_waits[instance.name])
        if instance.extra:
            wait = wait or agenda.sizing.wait
        target = step.move.target if step and step.keeps_target else None
        shown_on = vm or instance.stranded_on or target or supply.given.get(instance.name)
        if shown_on and wait:
            # That its Node is silent is no news once a person has asked for the cure.
            cure = step and step.move.cause is Cause.HUNG and wait in (step.wait, no_vm)
            waits[shown_on.name].insert(0 if cure or shown_on.lost else len(waits[shown_on.name]), wait)
        if vm and view.cluster.hibernated and instance.hosts:
            phases.setdefault(vm.name, Phase.RETAINED)
        note = None if shown_on else wait
        notes += _note_on_pods(instance, note)
        if note and not instance.pods:
            cluster_waits.append(note)
        for machine in view.machines:
            kept_for_it = machine.spec.instance == instance.name and roles[machine.name] in (
                Role.FALLBACK,
                Role.PLACEHOLDER,
            )
            if wait and wait.reason == Reason.COMMITS_AT_RISK and machine.spec.instance == instance.name:
                waits[machine.name].insert(0, wait)  # on a Failed record too, which may be all that it has
            elif wait and kept_for_it and machine is not shown_on:
                waits[machine.name].append(wait)

    # Alerts read the records, so a fault in the Cluster's own spec shows on them too.
    problem += [wait for wait in supply.cluster_waits if wait.reason == Reason.TOO_MANY_INSTANCES]
    statuses, housing = [], {vm.name for vm in places.values()}
    for machine in view.machines:
        # A doubt outranks all else: what the record waits for may never come.
        found = sorted([*waits[machine.name], *problem], key=lambda wait: wait.reason != Reason.SHARD_DOUBTED)
        phase = _phase(machine, roles[machine.name], phases.get(machine.name))
        outdated = _why_outdated(view, machine) if machine.name in housing else ""
        statuses += _report(machine, phase, next(iter(found), None), outdated)
    for machine in view.snapshot.machines:
        if not machine.record.genuine and not machine.deleting:
            message = (
                f"{machine.name} was copied or edited, so the VM that it names is left alone. Delete it."
            )
            statuses += _report(machine, Phase.FOREIGN, Wait(Reason.FOREIGN_RECORD, message))
    return statuses, notes, cluster_waits


def event_for(wait: Wait | None) -> Why | None:
    if wait is None or wait.reason in ROUTINE:
        return None
    return Why(wait.reason, wait.message, wait.reason in WARNINGS)


def _wait_of(
    view: View, instance: Instance, step: Step | None, no_vm: Wait | None, at_gate: list[Wait]
) -> Wait | None:
    """The most telling reason. An instance that is not serving always has one."""
    vm, cluster, of_move = instance.vm, view.cluster, (step.risk or step.wait) if step else None
    late = starts.is_late(view, instance)
    # A risk to the data outranks the lack of a VM.
    if of_move and of_move.reason in (Reason.ONLY_COPY, Reason.DATA_LOST):
        return of_move
    if at_risk := fencing.commits_at_risk(view, instance):
        return at_risk
    if instance.name in cluster.diverged:
        return holds.divergence(view, instance)
    # What ends an outage outranks what a move waits for.
    if obstacle := _probe_blocks(view, instance) or _awaits_promotion(view, instance):
        return obstacle
    if not no_vm and (missing := starts.missing_pod(view, instance)):
        return missing
    if late and of_move and of_move.reason in _FOR_OTHERS:
        of_move = None  # it is what the moves wait for
    if vm and of_move and of_move.reason in _FOR_OTHERS and not instance.ready:
        of_move = _fails_its_probe(view, instance, vm) or of_move
    headless = _no_primary(view)
    if headless and vm and (of_move is None or of_move.reason in _FOR_OTHERS):
        of_move = None if at_gate else headless
    if wait := no_vm or of_move or next(iter(at_gate), None):
        return wait
    if needs_a_vm(view, instance) and instance.pending and instance.claims and not instance.placeable:
        return Wait(Reason.CLAIM_UNBOUND, f"The claims of {instance.name} are not bound yet")
    if vm is None or instance.departing:
        return None
    if cluster.stanza is Stanza.DISABLED and view.why_leave(vm):
        return PLUGIN_DISABLED
    if cluster.hibernated and instance.hosts:
        return Wait(Reason.VOLUME_RETAINED, f"The VM holds the node-local volume of {instance.name}")
    if late:
        return Wait(
            Reason.NEVER_READY,
            f"{instance.name} has not become Ready on {vm.name} within timeouts.instance_start. "
            "See its pod's Events and log. In case the VM is at fault, it gets another now and then",
        )
    if instance.ready or cluster.hibernating:
        if vm.cordoned_by_others and view.wants_vms:
            return fit.cordoned(view, instance, vm).wait
        held = restarts.why_not_restarted(view, instance) or maintenance.restart_waits(view, instance)
        return held or unused_parameter(view, instance, vm)
    if cluster.fences.by_others and cluster.fences.cover(instance.name):
        return Wait(Reason.FENCED, f"{instance.name} is fenced")
    if behind := _fails_its_probe(view, instance, vm):
        return behind
    gated = [other.name for other in view.others(instance) if other.pod and other.pod.gated]
    if gated and instance.lacks_a_pod:
        return Wait(
            Reason.INSTANCE_NOT_READY,
            f"CloudNativePG makes no pod for {instance.name} while that of {gated[0]} is Pending. "
            f"See why {gated[0]} waits",
        )
    return Wait(
        Reason.INSTANCE_NOT_READY,
        f"Waiting for CloudNativePG to start {instance.name}. "
        "If this lasts, see the Cluster's phase, and the pod's Events and log",
    )


def unused_parameter(view: View, instance: Instance, vm: Machine) -> Wait | None:
    """For an instance that has no move, though a parameter looks as if it should move it."""
    if ignored := view.wanted.ignored_by(vm.spec, if_changed=True):
        return Wait(Reason.IGNORED, ignored)
    if view.wanted.from_parameters and view.zone(vm) not in map(view.config.zone_of, view.wanted.shards):
        return Wait(
            Reason.EXCLUDED_ZONE,
            f"{instance.name} is in zone {view.zone(vm)}, which `shards` or allow.shards now excludes. "
            f"`cnpg-nstance evacuate {vm.spec.shard} -n {view.snapshot.namespace}` moves it",
        )
    return None


def _why_outdated(view: View, machine: Machine) -> str:
    """What differs, or else why the VM is to be left all the same."""
    if not view.wants_vms or not (why := view.why_leave(machine)):
        return ""
    return in_words(view.wanted.changes(machine.spec)) or printable(why)


def _awaits_promotion(view: View, instance: Instance) -> Wait | None:
    """A former primary that has not been rewound waits for its successor, even if that one is lost."""
    cluster = view.cluster
    held = cluster.hibernating or cluster.fences.cover(instance.name)
    if held or not (instance.running and copies.has_no_one_to_follow(view, instance)):
        return None
    # Deleting the pod would not do: CloudNativePG then takes the promotion back.
    where = f"{instance.name} -n {cluster.meta.namespace}"
    return Wait(
        Reason.INSTANCE_NOT_READY,
        f"The primary's data is lost, and {instance.name} has not started. If its log keeps waiting for "
        f"the new primary, run `kubectl cnpg promote {cluster.meta.name} {where}`, then restart its "
        f"container: `kubectl exec {where} -c postgres -- sh -c 'kill 1'`",
    )


def _probe_blocks(view: View, instance: Instance) -> Wait | None:
    """CloudNativePG neither promotes nor makes a pod while the most advanced replica runs unready."""
    cluster, primary = view.cluster, view.primary
    if not (cluster.probes_lag and instance.running and copies.has_data(instance)) or instance.ready:
        return None
    returns = primary is not None and copies.has_data(primary) and not primary.lacks_a_pod
    if returns or cluster.switching or not cluster.current_primary:
        return None
    return Wait(
        Reason.INSTANCE_NOT_READY,
        f"The primary is down, and a streaming probe keeps {instance.name} from becoming Ready, which can "
        "hold CloudNativePG up. If this lasts, remove that from the Cluster's probes until a primary serves",
    )


def _fails_its_probe(view: View, instance: Instance, vm: Machine) -> Wait | None:
    """Under a streaming probe, a replica that is behind does not become Ready."""
    if not (view.cluster.probes_lag and instance.running and copies.healthy_primary(view, instance)):
        return None
    is_slow = view.clock.waited(vm, Timer.PROBE, holds.CATCH_UP_SECONDS)
    behind = wal.why_behind(view, instance) if is_slow else None
    return behind if behind and behind.reason == Reason.REPLICA_BEHIND else None


def _no_primary(view: View) -> Wait | None:
    """Nothing is left of the primary, and `failoverQuorum` can keep a Ready replica from taking over."""
    cluster, ready = view.cluster, [each.name for each in view.members if each.ready]
    # An instance that joins can get the lost primary's name.
    remains = view.primary is not None and view.primary.complete
    if remains or cluster.switching or not (cluster.current_primary and ready):
        return None
    heir = ready[0] if len(ready) == 1 else "INSTANCE"
    return Wait(
        Reason.NO_HEALTHY_PRIMARY,
        f"The primary, {cluster.current_primary}, is gone. If CloudNativePG promotes no replica, as under "
        f"failoverQuorum, run `kubectl cnpg promote {cluster.meta.name} {heir} -n {cluster.meta.namespace}`. "
        "Commits that this replica lacks are then lost",
    )


def _phase(machine: Machine, role: Role, of_move: Phase | None) -> Phase:
    if role is Role.PLACEHOLDER or (machine.lost and not machine.deleting and role is not Role.BACKOFF):
        return Phase.LOST
    if role not in IN_USE:
        return _UNUSED_PHASES.get(role, Phase.RELEASING)
    if of_move:
        return of_move
    if machine.joined:
        return Phase.READY if machine.ready else Phase.NOT_READY
    return Phase.JOINING if machine.spec.provider_id else Phase.PROVISIONING


def _report(machine: Machine, phase: Phase, wait: Wait | None, outdated: str = "") -> list[Action]:
    record, old = machine.record, machine.record.status
    status = Status(
        phase, machine.node_name, wait.reason if wait else "", wait.message if wait else "", outdated
    )
    ready = machine.ready and machine.joined and not machine.lost
    if (status, ready) == (old, record.ready):
        return []
    news = (status.reason, status.message) != (old.reason, old.message)
    return [Report(record, status, ready, why=event_for(wait) if news else None)]


def _note_on_pods(instance: Instance, wait: Wait | None) -> list[Action]:
    note = f"{wait.reason}: {wait.message}" if wait else ""
    return [
        AnnotatePod(pod, names.WAIT_ANNOTATION, note or None, why=event_for(wait))
        for pod in instance.pods
        if pod.wait_note != note and not pod.meta.deleting
    ]
