"""Notices: taking them in from a shard or a cordon, and letting them lapse."""

from cnpg_nstance.config.model import Config
from cnpg_nstance.nstance.clouds import SPOT_SECONDS
from cnpg_nstance.nstance.types import DEFAULT_NOTICE_SECONDS, SPOT_REASON, Notice
from cnpg_nstance.postgres.plan.model.actions import Edit, Why
from cnpg_nstance.postgres.plan.model.clock import SKEW_SECONDS, Clock
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.record import Spec, StoredNotice
from cnpg_nstance.text.values import format_time, parse_time

# A notice that is no repeat reaches us well within this time, so a larger gap is between the clocks.
DELIVERY_SECONDS = 30
# An agent reports this often, so a spot VM may have that much longer than we assume.
REPORT_SECONDS = 60
# Enough to begin a switchover, for a spot notice that we hear of late.
LAST_SECONDS = 10


def spot_seconds(config: Config, spec: Spec, notice: Notice, *, is_known: bool) -> float | None:
    """How long the cloud leaves the VM, if this is a spot notice, or the repeat of one that we missed."""
    if notice.reason != SPOT_REASON and (is_known or not notice.replayed):
        return None
    shard = config.shards.get(spec.shard)
    return (shard and shard.spot_notice) or SPOT_SECONDS.get(spec.cloud)


def by_our_clock(notice: Notice, now: float, spot: float | None = None) -> StoredNotice:
    """Where the shard's deadline cannot be right by our clock, the notice's length counts from now.

    That deadline is only the shard's drain timeout. The cloud takes a spot VM after `spot` seconds.
    """
    deadline, age = notice.delete_at or now + DEFAULT_NOTICE_SECONDS, 0.0
    if notice.delete_at and notice.given_at:
        age, may_be_repeat = now - notice.given_at, notice.reason == "unhealthy"
        if age < -SKEW_SECONDS or (deadline < now if may_be_repeat else age > DELIVERY_SECONDS):
            deadline, age = deadline + age, 0
    # A VM that has outlived the cloud's whole notice had none.
    if spot and age < spot + REPORT_SECONDS:
        deadline = min(deadline, now + max(spot - age, min(spot, LAST_SECONDS)))
    reason = notice.reason or notice.status
    return StoredNotice(format_time(now), format_time(deadline), reason, notice.instance_id)


def deadline_of(notice: StoredNotice) -> float:
    return parse_time(notice.deadline) or 0


def is_guess(notice: StoredNotice) -> bool:
    """It was inferred from someone else's cordon, so there is no id to acknowledge."""
    return not notice.instance_id


def is_unconfirmed(snapshot: Snapshot, machine: Machine) -> bool:
    """Someone else's cordon may be the stock operator's, so the shard is to be asked."""
    return snapshot.cordon_is_notice and machine.cordoned_by_others and machine.spec.notice is None


def supersedes(new: StoredNotice, old: StoredNotice | None, now: float) -> bool:
    """A replayed notice must not put a running deadline off."""
    if old is None or is_guess(old) or now >= _lapses_at(old):
        return True
    begins_anew = old.reason != SPOT_REASON and deadline_of(old) < min(now, deadline_of(new))
    return deadline_of(new) < deadline_of(old) or begins_anew


def track(snapshot: Snapshot, clock: Clock, machine: Machine) -> Edit | None:
    """The change to the record's notice, if one is due."""
    stored, heard, node, now = machine.spec.notice, machine.contact.notice, machine.node, clock.now
    if machine.spec.gone:
        return None
    drained = snapshot.cordon_is_notice and node is not None and node.cordoned and not node.cordoned_by_us
    if stored and is_guess(stored) and node and not drained:
        why = Why("NoticeWithdrawn", f"No drain is under way on Node {node.meta.name}")
        return Edit(machine.name, {"notice": None}, why=why)
    if heard and now < _lapses_at(heard) and supersedes(heard, stored, now) and not _is_our_delete(machine):
        return _store(machine, heard)
    # A shard forgets its drains in a failover, and the VM then lives on.
    lives_on = machine.ready and not machine.deleting
    if stored and not is_guess(stored) and lives_on and clock.reached(_lapses_at(stored)):
        replace = machine.spec.replace or _has_shard_replacement(snapshot, machine)
        why = Why("NoticeWithdrawn", f"{machine.name} outlived its deadline")
        return Edit(machine.name, {"notice": None, "replace": replace}, why=why)
    passed_on = node.notice_deadline if node and node.notice_deadline > now else 0
    if drained and not stored and (passed_on or _is_being_replaced(snapshot, machine)):
        deadline = format_time(passed_on or now + DEFAULT_NOTICE_SECONDS)
        return _store(machine, StoredNotice(format_time(now), deadline, "cordoned"))
    return None


def _is_being_replaced(snapshot: Snapshot, machine: Machine) -> bool:
    """A shard starts a replacement in the group of every VM that it drains. A person's cordon starts none."""
    contact = machine.contact
    if machine.spec.mode == "instances":
        return contact.replaced_at > 0 and snapshot.now - contact.replaced_at <= REPORT_SECONDS
    listed, known = set(contact.sighting.provider_ids), {each.spec.provider_id for each in snapshot.machines}
    return (
        contact.sighting.is_recent(snapshot.now)
        and machine.spec.provider_id in listed
        and bool(listed - known)
    )


def _is_our_delete(machine: Machine) -> bool:
    """A shard marks a VM as draining before it deletes it, and replays that as a notice."""
    given_up = (machine.deleting or machine.spec.failure) and not (machine.pods or machine.holds_data)
    # After a delete that failed, the VM may have come back to life.
    ending = machine.contact.disposal_began and not (machine.ready and machine.pods)
    return machine.spec.mode == "instances" and bool(ending or given_up)


def _has_shard_replacement(snapshot: Snapshot, machine: Machine) -> bool:
    """In groups mode the replacement cannot be given back: a group that shrinks loses its oldest VM."""
    return machine.spec.mode == "groups" and any(
        other.name != machine.name and other.spec.group == machine.spec.group and not other.spec.gone
        for other in snapshot.machines
    )


def _lapses_at(notice: StoredNotice) -> float:
    return deadline_of(notice) + DEFAULT_NOTICE_SECONDS


def _store(machine: Machine, notice: StoredNotice) -> Edit:
    message = f"The VM of {machine.name} will be deleted at {notice.deadline} ({notice.reason})"
    return Edit(machine.name, {"notice": notice}, why=Why("DrainNotice", message, warning=True))
