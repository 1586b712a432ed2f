"""One Cluster's preview, from a snapshot that has the edit in it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.commands.preview import reactions
from cnpg_nstance.commands.preview.holds import as_hold
from cnpg_nstance.commands.preview.model import ClusterPreview
from cnpg_nstance.commands.preview.moves import follow_moves, vm_of
from cnpg_nstance.commands.preview.purchases import Purchases
from cnpg_nstance.postgres.plan import report
from cnpg_nstance.postgres.plan.model.actions import Report
from cnpg_nstance.postgres.plan.model.reasons import WARNINGS, Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.plan.moves import evacuation
from cnpg_nstance.postgres.plan.moves.advance import Steps, advance
from cnpg_nstance.postgres.plan.moves.find import find_moves
from cnpg_nstance.postgres.plan.moves.move import Cause
from cnpg_nstance.postgres.plan.observe import extra
from cnpg_nstance.postgres.plan.observe.build import observe
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.vms.roles import Role, assign_roles
from cnpg_nstance.postgres.plan.vms.supply import Supply, provide
from cnpg_nstance.postgres.plan.vms.zones import present_zone


def preview_cluster(snapshot: Snapshot) -> tuple[ClusterPreview, int]:
    """Also how many of its new VMs count against the limits."""
    snapshot, removed = reactions.scaled_down(reactions.hibernated(snapshot))
    view = observe(snapshot)
    zones = tuple(sorted({zone for each in extra.members(view) for zone in _zones_of(view, each)}))
    if view.wanted.problem:
        return ClusterPreview(snapshot.namespace, snapshot.name, problem=view.wanted.problem, zones=zones), 0

    # The next plan, as the controller would make it.
    steps = advance(view, find_moves(view))
    supply = provide(view, steps)
    roles = assign_roles(view, steps, supply)
    unused = [machine for machine in view.usable if roles[machine.name] is Role.SURPLUS]
    troubles = {
        step.move.instance.name: step.wait
        for step in steps.each
        if step.wait and step.wait.reason in WARNINGS and not step.move.held
    }

    purchases = Purchases(replace(view, free=tuple(m for m in view.free if m not in unused)))
    lacks = purchases.for_instances()
    waits = [*lacks, *_cannot_leave_later(view, steps)]
    if view.cluster.stanza is Stanza.DISABLED:
        waits.append(Wait(Reason.PLUGIN_DISABLED, "Nothing moves while the stanza has enabled: false"))
    buys = tuple(vm_of(view, machine) for machine in purchases.bought)
    moves = follow_moves(purchases, troubles, lacks)
    notes = (
        *(f"CloudNativePG removes {name}, with its volumes" for name in removed),
        *_why_nothing_moves(view),
        *_unmet_wishes(view, steps, supply, roles),
    )
    preview = ClusterPreview(
        snapshot.namespace,
        snapshot.name,
        moves=tuple(moves),
        buys=buys,
        releases=tuple(vm_of(view, machine) for machine in unused),
        holds=tuple(map(as_hold, dict.fromkeys(waits))),
        notes=notes,
        zones=zones,
    )
    return preview, purchases.counted


def _zones_of(view: View, instance: Instance) -> set[str]:
    """That of its VM. Without one, as in hibernation, those that its volumes are bound to."""
    if zone := present_zone(view, instance):
        return {zone}
    zones = {shard.zone for shard in view.config.shards.values()}
    return set(filter(instance.can_live_in, zones)) if instance.bound_to_zone else set()


def _cannot_leave_later(view: View, steps: Steps) -> Iterator[Wait]:
    """For instances whose evacuation is not due yet, since they sleep or another move comes first."""
    due = {step.move.instance.name for step in steps.each if step.move.cause is Cause.EVACUATED}
    for instance in extra.members(view):
        zones = _zones_of(view, instance)
        leaves = instance.name not in due and zones and zones <= view.wanted.evacuated
        if leaves and view.wanted.from_parameters and (wait := evacuation.refusal(view, instance)):
            yield wait


def _why_nothing_moves(view: View) -> Iterator[str]:
    if not view.exists:
        yield "The Cluster is being deleted"
    elif view.cluster.stanza is Stanza.ABSENT:
        yield f"It does not use {names.PLUGIN}, so we move nothing"
    elif view.cluster.hibernated:
        yield "It hibernates, so nothing is bought or moved until it wakes"


def _unmet_wishes(view: View, steps: Steps, supply: Supply, roles: Mapping[str, Role]) -> Iterator[str]:
    """Parameters that look as if they would move an instance, and do not. `status` would say the same."""
    places: dict[str, Machine] = {each.name: each.vm for each in view.instances if each.vm}
    no_waits = {machine.name: list[Wait]() for machine in view.machines}
    reports, _, _ = report.explain(view, steps, supply, roles, places, no_waits, defaultdict(list))
    statuses = {machine.name: machine.record.status for machine in view.machines}
    statuses |= {each.record.meta.name: each.status for each in reports if isinstance(each, Report)}
    unmet = (Reason.IGNORED, Reason.EXCLUDED_ZONE)
    yield from dict.fromkeys(each.message for each in statuses.values() if each.reason in unmet)
