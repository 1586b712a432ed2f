"""Telling the user: each record's status, and a note on the pod of an instance that has no record."""

from cnpg_nstance import names
from cnpg_nstance.postgres.plan.actions import AnnotatePod, Forget, Release, Report, Why
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import ROUTINE, WARNINGS, Reason, Wait
from cnpg_nstance.postgres.plan.snapshot import Machine
from cnpg_nstance.postgres.record import Phase, Status


def report(draft: Draft) -> None:
    for instance in draft.instances:
        wait = draft.instance_waits.get(instance.name)
        machine = instance.current or instance.stranded_on or instance.successor
        if machine and wait:
            draft.waits.setdefault(machine.name, wait)
        _note_on_pods(draft, instance, None if machine else wait)

    # A record that changes in this plan is reported on in the next.
    changing = {a.record.meta.name for a in draft.actions if isinstance(a, Release | Forget)}
    for machine in draft.snapshot.machines:
        known = machine.name in draft.phases or machine in draft.machines
        if known and machine.name not in changing and machine.name not in draft.amendments:
            _report(draft, machine)


def _report(draft: Draft, machine: Machine) -> None:
    record, wait = machine.record, draft.waits.get(machine.name)
    if wait is None and draft.wanted.problem:
        wait = Wait(Reason.BAD_PARAMETERS, draft.wanted.problem)
    status = Status(
        draft.phases.get(machine.name) or _phase(machine),
        machine.node_name,
        wait.reason if wait else "",
        wait.message if wait else "",
    )
    ready = machine.ready and machine.joined and not machine.lost
    if (status, ready) != (record.status, record.ready):
        news = wait is not None and (status.reason, status.message) != (
            record.status.reason,
            record.status.message,
        )
        draft.do(Report(record, status, ready, why=event_for(wait) if news else None))


def _phase(machine: Machine) -> Phase:
    if machine.joined:
        return Phase.READY if machine.ready else Phase.NOT_READY
    return Phase.JOINING if machine.spec.provider_id else Phase.PROVISIONING


def _note_on_pods(draft: Draft, instance: Instance, wait: Wait | None) -> None:
    note = f"{wait.reason}: {wait.message}" if wait else ""
    for pod in instance.pods:
        if pod.wait_note != note and not pod.meta.deleting:
            draft.do(AnnotatePod(pod, names.WAIT_ANNOTATION, note or None, why=event_for(wait)))
    if wait and not instance.pods:
        draft.cluster_waits.append(wait)


def event_for(wait: Wait | None) -> Why | None:
    if wait is None or wait.reason in ROUTINE:
        return None
    return Why(wait.reason, wait.message, wait.reason in WARNINGS)
