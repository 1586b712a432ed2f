"""Which records are ours to act on, and keeping them whole: owner, finalizer and notices."""

from cnpg_nstance.nstance.types import DEFAULT_NOTICE_SECONDS
from cnpg_nstance.postgres.plan.actions import Forget, Reissue, Why
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.reasons import Reason
from cnpg_nstance.postgres.plan.snapshot import Machine
from cnpg_nstance.postgres.record import Phase, StoredNotice
from cnpg_nstance.values import format_time, parse_time


def sort_out(draft: Draft) -> None:
    genuine = [machine for machine in draft.snapshot.machines if machine.record.genuine]
    live_ids = {machine.spec.instance_id for machine in genuine if not machine.deleting}
    for machine in draft.snapshot.machines:
        record = machine.record
        if machine.deleting and not record.finalized:
            continue
        if machine.deleting and (not record.genuine or machine.spec.instance_id in live_ids):
            draft.do(Forget(record))
        elif not record.genuine:
            draft.phases[machine.name] = Phase.FOREIGN
            draft.wait(
                machine,
                Reason.FOREIGN_RECORD,
                f"{machine.name} was copied or edited, so the VM that it names is left alone. Delete it.",
            )
        else:
            draft.machines.append(machine)
            if not record.finalized:
                draft.amend(machine)  # every amendment restores the finalizer
            if machine.spec.assume_lost and not machine.lost:
                # Left standing, the word would fence a live VM the next time that its Node falters.
                why = Why("NodeReturned", f"The VM of {machine.name} is not lost, and is left in good order")
                draft.amend(machine, why, assume_lost=False, replace=True)
            _track_notice(draft, machine)


def adopt(draft: Draft) -> None:
    """Take over orphans, and VMs of an earlier Cluster of this name that hold this one's data."""
    if draft.cluster is None:
        return
    homes = {instance.home.name for instance in draft.instances if instance.home and instance.hosts}
    for machine in draft.machines:
        owner = machine.record.meta.owner_uid
        if owner not in ("", draft.cluster.meta.uid) and machine.name not in homes:
            continue
        why = Why("Adopted", f"Adopted VM {machine.spec.instance_id} of {machine.name}")
        if owner != draft.cluster.meta.uid and not machine.deleting:
            draft.amend(machine, why, adopt=True)
        elif owner not in ("", draft.cluster.meta.uid):
            name = draft.new_name()
            draft.do(Reissue(name, draft.sealed(name, machine.spec), why=why))
        if not machine.lost and not machine.spec.failure:
            draft.usable.append(machine)
            if draft.wanted.from_parameters and not draft.wanted.outdates(machine.spec):
                _note_request(draft, machine)


def _note_request(draft: Draft, machine: Machine) -> None:
    """A parameter that only repeats what the VM has still decides what a later change moves."""
    if machine.spec.requested != draft.wanted.requested:
        draft.amend(machine, requested=draft.wanted.requested)


def deadline_of(notice: StoredNotice) -> float:
    return parse_time(notice.deadline) or 0


def supersedes(new: StoredNotice, old: StoredNotice | None, now: float) -> bool:
    """A replayed notice must not put a running deadline off."""
    if old is None or not old.instance_id:
        return True
    return deadline_of(new) < deadline_of(old) or deadline_of(old) < min(now, deadline_of(new))


def _track_notice(draft: Draft, machine: Machine) -> None:
    stored, heard, node = machine.spec.notice, machine.contact.notice, machine.node
    if machine.spec.gone:
        return
    cordoned = node is not None and node.cordoned and not node.cordoned_by_us
    if stored and not stored.instance_id and node and not (cordoned and draft.snapshot.cordon_is_notice):
        draft.amend(
            machine, Why("NoticeWithdrawn", f"No drain is under way on Node {node.meta.name}"), notice=None
        )
    elif heard and draft.now < _lapses_at(heard) and supersedes(heard, stored, draft.now):
        _store(draft, machine, heard)
    elif stored and stored.instance_id and _lapsed(draft, machine, stored):
        why = Why("NoticeWithdrawn", f"{machine.name} outlived its deadline")
        draft.amend(machine, why, notice=None, replace=machine.spec.replace or _has_heir(draft, machine))
    elif not stored and cordoned and draft.snapshot.cordon_is_notice:
        deadline = format_time(draft.now + DEFAULT_NOTICE_SECONDS)
        _store(draft, machine, StoredNotice(format_time(draft.now), deadline, "cordoned"))


def _lapsed(draft: Draft, machine: Machine, notice: StoredNotice) -> bool:
    """A shard forgets its drains in a failover, and the VM then lives on."""
    return machine.ready and not machine.deleting and draft.reached(_lapses_at(notice))


def _has_heir(draft: Draft, machine: Machine) -> bool:
    """In groups mode the replacement cannot be given back: a group that shrinks loses its oldest VM."""
    return machine.spec.mode == "groups" and any(
        other is not machine and other.spec.group == machine.spec.group and not other.spec.gone
        for other in draft.snapshot.machines
    )


def _lapses_at(notice: StoredNotice) -> float:
    return deadline_of(notice) + DEFAULT_NOTICE_SECONDS


def _store(draft: Draft, machine: Machine, notice: StoredNotice) -> None:
    message = f"The VM of {machine.name} will be deleted at {notice.deadline} ({notice.reason})"
    draft.amend(machine, Why("DrainNotice", message, warning=True), notice=notice)
