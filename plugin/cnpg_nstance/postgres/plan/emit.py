"""From decisions to a plan: each VM's own next step, then every write in a safe order."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.cnpg.poolers import any_paused_by_us
from cnpg_nstance.postgres.plan import report
from cnpg_nstance.postgres.plan.agenda import Agenda
from cnpg_nstance.postgres.plan.model.actions import (
    Action,
    Amend,
    AskShard,
    Call,
    DeleteClaim,
    Edit,
    EditNode,
    Effect,
    Forget,
    Plan,
    Reissue,
    Release,
    Report,
    lets_clients_in,
)
from cnpg_nstance.postgres.plan.model.reasons import Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe import fit, wal
from cnpg_nstance.postgres.plan.observe.records import edited, why_keep_claims
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.pods import gates, shares
from cnpg_nstance.postgres.plan.vms import boot, failover, loss, node, release
from cnpg_nstance.postgres.plan.vms.roles import IN_USE, Role
from cnpg_nstance.postgres.plan.vms.supply import Supply
from cnpg_nstance.postgres.record import sealed

# CloudNativePG makes an instance's next pod well within this time.
NEXT_POD_SECONDS = 10


def emit(view: View, agenda: Agenda, supply: Supply, roles: Mapping[str, Role]) -> Plan:
    if reissues := [each for each in view.effects if isinstance(each, Reissue)]:
        # Do nothing else yet: the old record's deletion would be read as a request to replace the VM.
        return Plan(tuple(reissues))
    effects = [*view.effects, *agenda.effects, *supply.effects]

    machine_waits: dict[str, list[Wait]] = {}
    for machine in view.machines:
        in_use = roles[machine.name] in IN_USE
        own = boot.bring_up(view, machine) if in_use else release.retire(view, machine, roles, supply)
        machine_waits[machine.name] = _sort_into(effects, (*own, *loss.watch(view, machine)))
        effects += shares.measure(view, machine) if in_use else ()

    cordoned = {step.move.source.name for step in agenda.steps if step.cordons_source and step.move.source}
    places = {i.name: vm for i in view.instances if (vm := i.vm or _given(i.name, supply, roles))}
    open_vms = {name: vm for name, vm in places.items() if vm.name not in cordoned}
    gate_waits = {
        i.name: _sort_into(effects, gates.attend(view, i, open_vms, agenda.sizing.placeholder))
        for i in view.instances
    }
    statuses, notes, waits = report.explain(view, agenda, supply, roles, places, machine_waits, gate_waits)

    # Last, since any of the above may have consulted a timer.
    amendments = _amendments(view, effects)
    open_to = _open_to(view, agenda, places, roles)
    for machine in view.machines:
        role, amendment = roles[machine.name], amendments.get(machine.name)
        drained = role in (Role.SURPLUS, Role.BACKOFF) and release.is_being_drained(machine)
        spec = amendment.spec if amendment else machine.spec
        effects += node.shape(
            view,
            machine,
            node.Shape(role, spec, open_to.get(machine.name), machine.name in cordoned or drained),
        )

    # No rule may delete a claim that unreadable notes may have protected.
    effects = [
        each
        for each in effects
        if not (isinstance(each, DeleteClaim) and why_keep_claims(view.snapshot, each.claim.instance))
    ]
    actions = _in_order(
        amendments, [each for each in effects if not isinstance(each, Edit)], [*notes, *statuses]
    )
    first = _notice_cordons(view, actions)
    # A step whose VM cannot be had must not hold up other Clusters.
    moving = agenda.keeps_slot or any(
        s.uses_slot and s.move.instance.name not in supply.waits for s in agenda.steps
    )
    return Plan(
        actions=first or actions,
        waits=tuple(waits),
        probes=failover.probes(view),
        questions=wal.questions(view),
        recheck=view.clock.recheck,
        moving=moving,
        awaits_slot=view.clock.awaits_slot,
        urgent=any(
            m.spec.notice or m.contact.suspected_at or (m.silent and not m.deleting) or m.lost
            for m in view.machines
            if not m.spec.failure
        )
        or bool(view.cluster.fences.own)
        or any_paused_by_us(view.snapshot.poolers),
        distrusts_caches=not first and (_depends_on_other_pods(view, supply) or _discard_is_overdue(view)),
    )


def _sort_into(effects: list[Effect], found: Iterable[Effect | Wait]) -> list[Wait]:
    waits = []
    for each in found:
        if isinstance(each, Wait):
            waits.append(each)
        else:
            effects.append(each)
    return waits


def _given(instance: str, supply: Supply, roles: Mapping[str, Role]) -> Machine | None:
    spare = supply.given.get(instance)
    return spare if spare and roles[spare.name] is Role.SERVING else None


def _open_to(
    view: View, agenda: Agenda, places: Mapping[str, Machine], roles: Mapping[str, Role]
) -> dict[str, str]:
    """By machine name, the instance whose label its Node carries."""
    found = {m.name: m.spec.instance for m in view.machines if roles[m.name] is Role.FALLBACK}
    for step in agenda.steps:
        if step.move.target and step.opens_target and step.keeps_target:
            found[step.move.target.name] = step.move.instance.name
    for instance in view.instances:
        vm = places.get(instance.name)
        # Once it has the label, the hook lets pods go there without a gate.
        if vm and (instance.home or not fit.broken_rule(view, instance, vm)):
            found[vm.name] = instance.name
    return found


def _amendments(view: View, effects: list[Effect]) -> dict[str, Amend]:
    """One write for each record that is to change, with the timers that this plan kept running."""
    snapshot, ours, amendments = view.snapshot, {machine.name for machine in view.machines}, {}
    edits = [each for each in effects if isinstance(each, Edit)]
    released = {each.record.meta.name for each in effects if isinstance(each, Release)}
    for stored in (machine.record for machine in snapshot.machines if machine.name in ours):
        name = stored.meta.name
        own = [edit for edit in edits if edit.machine == name]
        new, timers = edited(stored, own), view.clock.timers.get(name, {})
        if name in released:
            # A timer must not delay the release: a new instance of the same name could take the VM.
            timers = dict(stored.notes.timers)
        adopt = any(edit.adopt for edit in own)
        unfinalized = not stored.finalized and not stored.meta.deleting
        if (
            adopt
            or unfinalized
            or not stored.labelled
            or (new.spec, new.notes, timers) != (stored.spec, stored.notes, stored.notes.timers)
        ):
            spec = sealed(snapshot.installation, snapshot.namespace, snapshot.name, name, new.spec)
            why = next((edit.why for edit in reversed(own) if edit.why), None)
            amendments[name] = Amend(stored, spec, replace(new.notes, timers=timers), adopt, why=why)
    return amendments


def _in_order(
    amendments: Mapping[str, Amend], actions: list[Action], reports: list[Action]
) -> tuple[Action, ...]:
    """Records first: whatever follows may rely on what they say.

    Then the groups that go: a launch waits for a drop that has begun, but a later drop would take the new VM.
    """
    kept: list[Action] = []
    written, asked = set(amendments), set[str]()
    for action in (*sorted(actions, key=_rank), *reports):
        if isinstance(action, AskShard):
            # One call about a VM at a time.
            taken, name = asked, action.record.spec.instance_id
        elif isinstance(action, Release | Forget | Report):
            # One write to a record in each plan, since each names the version that it read.
            taken, name = written, action.record.meta.name
        else:
            kept.append(action)
            continue
        if name not in taken:
            taken.add(name)
            kept.append(action)
    return (*amendments.values(), *kept)


def _rank(action: Action) -> int:
    # A Node loses an instance's label before a deletion lets CloudNativePG create that instance's next pod.
    if isinstance(action, EditNode) and action.labels.get(names.NODE_INSTANCE_LABEL, "") is None:
        return 0 if action.stands_alone else 1
    return {Call.DROP_GROUP: 0, Call.OBSERVE: 2}.get(action.call, 1) if isinstance(action, AskShard) else 1


def _notice_cordons(view: View, actions: tuple[Action, ...]) -> tuple[Action, ...]:
    """They start the switchover, so they get a plan of their own that waits for no read or other write."""
    cordons = [a for a in actions if isinstance(a, EditNode) and a.cordon and not a.disturbs]
    if not cordons:
        return ()
    # The primary's goes last, or CloudNativePG could switch over to a replica that is leaving too.
    leading = {pod.node for each in view.instances if view.is_primary(each) for pod in each.running}
    cordons.sort(key=lambda cordon: cordon.node.meta.name in leading)
    notes = [a for a in actions if isinstance(a, Amend) and not a.needs_fresh_read]
    # A cordon that is refused again and again must not keep clients out.
    return (*cordons, *notes, *filter(lets_clients_in, actions))


def _depends_on_other_pods(view: View, supply: Supply) -> bool:
    """A cached read would find no misfit, and so take back what the last fresh one decided."""
    misfit = any(Timer.MISFIT in machine.notes.timers for machine in view.machines)
    refused = any(pod.unschedulable and pod.pinned_to for pod in view.snapshot.pods)
    draining = any(
        Timer.DRAIN in m.notes.timers and m.ready and not m.contact.disposal_began for m in view.machines
    )
    return misfit or refused or draining or bool(view.cluster.pod_rules and supply.unmet)


def _discard_is_overdue(view: View) -> bool:
    """It waits for a new pod. If we have missed that, the next relist may come after the VM's deadline."""
    began = [timers[Timer.DISCARD] for timers in view.clock.timers.values() if Timer.DISCARD in timers]
    return bool(began) and view.clock.reached(min(began) + NEXT_POD_SECONDS)
