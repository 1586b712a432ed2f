"""The facts from the whole fleet by which a plan judges a shard's not-found."""

from collections.abc import Callable

from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.controller.caches import Caches
from cnpg_nstance.postgres.plan.model.snapshot import Contact, Machine, Witness
from cnpg_nstance.postgres.plan.observe.notices import deadline_of, is_guess
from cnpg_nstance.postgres.record import Record


def witness_of(shard: str, caches: Caches, contact_of: Callable[[Record], Contact], now: float) -> Witness:
    canary, denied, since, recanted_at, denies_a_suspect = None, "", 0.0, 0.0, False
    for record in caches.records.by("shard", shard):
        node = caches.nodes.get("", record.spec.node_name)
        sighting = contact_of(record).sighting
        recanted_at = max(recanted_at, contact_of(record).recanted_at)
        absent = sighting.seen is Seen.ABSENT and sighting.is_recent(now)
        # The note is not sealed, so for other Clusters it counts only while we hear the same.
        if record.notes.disowned and absent:
            denied, since = record.spec.provider_id, max(since, record.notes.disowned)
        elif node and node.ready and _should_run(record, contact_of(record), now):
            # A VM that is being released still runs until we have asked for its end.
            if absent and not (record.meta.deleting and contact_of(record).disposal_began):
                denied, since = record.spec.provider_id, max(since, sighting.since)
            if not record.meta.deleting and (canary is None or record.meta.created < canary.meta.created):
                canary = record
        elif node and node.ready and absent and contact_of(record).suspected_at:
            denies_a_suspect = True
    oldest = Machine(canary, contact_of(canary)) if canary else None
    return Witness(oldest, denied, since, recanted_at, denies_a_suspect)


def silences(caches: Caches) -> tuple[float, ...]:
    """When each Node went silent, ours or not, unless we know why."""
    return tuple(
        node.unready_since
        for node in caches.nodes.by("ready", False)
        # One that has never been Ready is only starting.
        if node.unready_since > node.meta.created
        and not any(map(_is_leaving, caches.records.by("host", node.meta.name)))
    )


def _should_run(record: Record, contact: Contact, now: float) -> bool:
    """Whether its Ready Node shows that it runs. One under notice does until it is drained or due."""
    notice = record.spec.notice
    may_be_taken = notice and (record.meta.deleting or is_guess(notice) or deadline_of(notice) <= now)
    return not (may_be_taken or contact.suspected_at or _is_given_up(record))


def _is_leaving(record: Record) -> bool:
    return bool(record.meta.deleting or record.spec.notice) or _is_given_up(record)


def _is_given_up(record: Record) -> bool:
    spec = record.spec
    return bool(spec.gone or spec.failure or spec.assume_lost or record.notes.halted)
