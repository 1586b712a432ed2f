"""Once the steps are over, each Cluster must become what was asked for, or say truly why not."""

import asyncio
import inspect
import logging
from dataclasses import dataclass, field

from cnpg_nstance import names
from cnpg_nstance.commands.cluster_objects import read_listings
from cnpg_nstance.commands.history import read_history
from cnpg_nstance.commands.status import overview
from cnpg_nstance.config.model import Template
from cnpg_nstance.kube.resources import EVENTS
from cnpg_nstance.postgres.record import joint_revision, read_record
from cnpg_nstance.postgres.standing.rows import Row
from cnpg_nstance.postgres.standing.shortfalls import shortfalls as shortfalls_for_wait
from cnpg_nstance.sandbox.objects import fences, name_of
from tests.harness.chaos.explorer.lookout import slowness
from tests.harness.chaos.explorer.reasons import OUTLAST_A_CLUSTER, PASSING, REASONS
from tests.harness.virtual.stage import NAMESPACE

log = logging.getLogger(__name__)

LOOK_SECONDS = 60
# A Cluster is stuck after this long without progress. It is more than any time limit of the plugin's.
# Slow boots, starts and clones are added.
PATIENCE_SECONDS = 1200
# After several VMs in vain, a planned move is tried again only this often.
SLOWED_RETRY_SECONDS = 3600
LIMIT_SECONDS = 5 * 3600
# A fleet that has converged must then write nothing for this long.
REST_SECONDS = 330


@dataclass
class _Progress:
    # The states since the last remedy. To come back to one of them is no progress.
    seen: set = field(default_factory=set)
    since: float = 0
    # Reasons at the last look. Only one that stays is acted on.
    shown: set = field(default_factory=set)
    # Whether it has shown `GaveUp` since its last progress. After that hour it may have to queue for a slot.
    is_slowed: bool = False


async def converge(stage):
    waiting = {db: _Progress() for db in stage.subjects}
    limit = stage.now() + LIMIT_SECONDS
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        stage.referee.count_commits()
        if stage.referee.broken:
            return  # what follows a fault says little, and can be long
        unmet = {db: found for db in waiting if (found := list(shortfalls(db)))}
        if not unmet:
            break
        rows = await overview(stage.api, NAMESPACE)
        for db, found in unmet.items():
            progress, shown = waiting[db], _reasons_shown(db, rows)
            staying = [row for row in shown if (row.instance, row.reason) in progress.shown]
            progress.shown = {(row.instance, row.reason) for row in shown}
            if _let_trouble_pass(db, staying) or await _apply_a_remedy(db, staying):
                progress.seen.clear()
            if tuple(found) not in progress.seen:
                progress.seen.add(tuple(found))
                progress.since, progress.is_slowed = stage.now(), False
            progress.is_slowed |= any(row.reason == "GaveUp" for row in shown)
            if stage.now() - progress.since >= _patience(db, progress) or stage.now() > limit:
                stage.referee.report(*_verdict(db, found, shown))
    for vm in stage.cloud.live():
        if not stage.referee.owner(vm):
            stage.referee.report("leaked-vm", f"{vm.instance_id} runs, and no record ever named it")
    if not await stage.quiet_for(REST_SECONDS, stage.now() + PATIENCE_SECONDS):
        stage.referee.report("never-settles", "every Cluster is as wanted, and the writing goes on")
    else:
        await _check_what_is_told(stage)


async def _check_what_is_told(stage):
    """At rest, the condition says what `wait` would, and no line of a history is left open."""
    for listing in await read_listings(stage.api, NAMESPACE):
        if not listing.enabled or listing.cluster.meta.deleting:
            continue
        told, is_done = listing.cluster.settled, not any(shortfalls_for_wait(listing))
        if not told or (told.holds, told.generation) != (is_done, listing.cluster.generation):
            stage.referee.report("tells-wrongly", f"Cluster {listing.name} has the condition {told}")
        for entry in await read_history(stage.api, NAMESPACE, listing.name):
            if not entry.ended or entry.seconds_without_primary < 0:
                stage.referee.report("tells-wrongly", f"the history of {listing.name} has {entry}")


def _patience(db, progress):
    is_slowed = progress.is_slowed and all(map(db.is_up, db.members()))
    return PATIENCE_SECONDS + slowness(db) + SLOWED_RETRY_SECONDS * is_slowed


def shortfalls(db):
    """Each way in which the Cluster is not as wanted, the gravest first: (rule, words).

    Without a rule it is a wait, which needs a reason.
    """
    awake = db.cluster is not None and not db.hibernating
    if db.hibernating and not db.hibernated:
        yield "", "it is not hibernated"
    if awake:
        yield from (("", text) for text in _unmet_wishes(db))
    if db.cluster and (left := fences(db.cluster) - db.persons_fences):
        yield "left-behind", f"{min(left)} is still fenced"
    # In hibernation no replica can be spared, so a surge that has its copy waits for the Cluster to wake.
    if awake and db.surge.get("progress") not in (None, "reset"):
        yield "left-behind", "a surge is still on record"
    if awake and db.size != db.instances:
        yield "left-behind", f"`instances` is {db.size}, and its owner asked for {db.instances}"
    needed = list(map(db.home, db.members())) if awake or db.local else []
    needed += [db.stage.cloud.behind(db.scratch_host(name)) for name in db.members() if not awake]
    for vm in db.vms():
        if vm not in needed:
            yield "leaked-vm", f"VM {vm.hostname} is not needed"
    for node in db.nodes():
        name = name_of(node)
        if not db.stage.cloud.behind(name):
            yield "dead-node", f"Node {name} has outlived its VM"
        elif awake and node["spec"].get("unschedulable") and name not in db.stage.referee.persons_cordons:
            yield "left-behind", f"Node {name} is still cordoned"
    if awake or not db.members():
        for record in db.records():
            if not any(db.record_of(vm) is record for vm in db.vms()):
                yield "left-behind", f"record {name_of(record)} has no VM"


def _unmet_wishes(db):
    members = db.members()
    if len(members) != db.instances:
        yield f"it has {len(members)} of {db.instances} instances"
    if down := [name for name in members if not db.is_up(name)]:
        yield f"{', '.join(down)} not serving"
    elif not db.is_healthy():
        yield "it is not healthy"
    if db.stage.lookout.should_heal(db):
        yield "it takes no writes"
    if "shardz" in db.parameters:
        yield "its stanza is invalid"
    if db.evacuating:
        yield f"it has not left {db.evacuating}"
    patch = db.stage.config.templates.get("postgres", Template()).revision
    revision = joint_revision(db.parameters.get("revision", ""), patch)
    wanted_type = db.parameters.get("instanceType", "small")
    for name in members:
        if name in down:
            continue
        vm = db.vm(name)
        if not (record := db.record_of(vm)):
            yield f"{name} is on no VM of its own"
        elif wanted_type not in (vm.instance_type, read_record(record, None).notes.instead_of):
            yield f"{name} is on the wrong type"
        elif vm.template != db.parameters.get("template", "postgres"):
            yield f"{name} is on the wrong template"
        elif record["spec"]["settings"].get("revision", "") != revision:
            yield f"{name} is on the wrong revision"
        elif vm in db.unwanted:
            yield f"{name} was not replaced"


def _reasons_shown(db, rows):
    """From `status`. A wait that belongs to no VM and no pod shows only as the Cluster's latest warning."""
    shown = [row for row in rows if row.cluster == db.name and row.reason]
    warnings = [
        Row(*db.key, reason=event["reason"], message=event["message"])
        for event in db.store.all(EVENTS)
        if event["type"] == "Warning"
        and event["involvedObject"]["name"] == db.name
        and event["source"]["component"] == names.LEASE
    ]
    unseen = [row for row in warnings[-1:] if row.reason not in {each.reason for each in shown}]
    # Nothing takes an Event back, so it counts only while it is true and there is something to do about it.
    return shown + [
        row for row in unseen if _is_true(db, row) and (REASONS[row.reason][1] or row.reason in PASSING)
    ]


def _is_true(db, row):
    if not db.cluster and row.reason not in OUTLAST_A_CLUSTER:
        return False
    return row.reason in REASONS and bool(REASONS[row.reason][0](db, row))


def _let_trouble_pass(db, rows):
    """Trouble from outside ends by itself in time, but not while a database could heal in spite of it."""
    if any(map(db.stage.lookout.should_heal, db.stage.subjects)):
        return False
    return any(PASSING[row.reason](db, row) for row in rows if row.reason in PASSING and _is_true(db, row))


async def _apply_a_remedy(db, rows):
    for row in rows:
        if _is_true(db, row) and (remedy := REASONS[row.reason][1]):
            changed = remedy(db, row)
            if await changed if inspect.isawaitable(changed) else changed:
                log.warning("REMEDY for %s of %s", row.reason, row.instance or db.name)
                db.stage.referee.forgive_failed_joins(db)
                db.stage.remedies.append(row.reason)
                return True
    return False


def _verdict(db, unmet, shown):
    rule, text = unmet[0]
    said = "; ".join(f"{row.instance or row.machine or db.name} {row.reason}: {row.message}" for row in shown)
    text = f"Cluster {db.name}: {text}. " + (f"It shows: {said}" if shown else "It shows no reason")
    if unknown := [row.reason for row in shown if row.reason not in (*REASONS, "NoVM")]:
        return f"unknown-reason:{min(unknown)}", f"{text}. Add it to tests/harness/chaos/explorer/reasons.py"
    if rule or not shown:
        return rule or "no-reason", text
    if false := [row.reason for row in shown if not _is_true(db, row)]:
        return f"false-reason:{min(false)}", text
    # The reason of an instance that only queues behind another says least.
    return f"stuck:{min((row.reason == 'NotItsTurn', row.reason) for row in shown)[1]}", text
