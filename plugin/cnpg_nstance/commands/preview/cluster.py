"""One Cluster's preview, from a snapshot that has the edit in it."""

from collections.abc import Iterator
from dataclasses import replace

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.commands.preview import reactions
from cnpg_nstance.commands.preview.model import ClusterPreview, as_hold
from cnpg_nstance.commands.preview.moves import follow_moves, vm_of
from cnpg_nstance.commands.preview.new_vms import NewVms
from cnpg_nstance.postgres.plan.agenda import Agenda, due_moves, make_agenda
from cnpg_nstance.postgres.plan.model.reasons import WARNINGS, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Snapshot
from cnpg_nstance.postgres.plan.moves import evacuation
from cnpg_nstance.postgres.plan.moves.move import Cause, Step, Strategy
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.planner import view_of
from cnpg_nstance.postgres.plan.report import PLUGIN_DISABLED, unused_parameter
from cnpg_nstance.postgres.plan.vms.roles import Role, assign_roles
from cnpg_nstance.postgres.plan.vms.supply import provide
from cnpg_nstance.postgres.plan.vms.zones import present_zone


def preview_cluster(snapshot: Snapshot) -> tuple[ClusterPreview, View, int]:
    """Also the view that it is made from, and how many of its new VMs count against the limits."""
    snapshot, removed = reactions.scaled_down(reactions.hibernated(snapshot))
    view = view_of(snapshot)
    zones = tuple(sorted({zone for each in view.members for zone in _zones_of(view, each)}))
    if view.wanted.problem:
        return (
            ClusterPreview(snapshot.namespace, snapshot.name, problem=view.wanted.problem, zones=zones),
            view,
            0,
        )

    # The next plan, as the controller would make it.
    agenda = make_agenda(view, due_moves(view))
    supply = provide(view, agenda)
    roles = assign_roles(view, agenda, supply)
    unused = [machine for machine in view.usable if roles[machine.name] is Role.SURPLUS]
    troubles = {step.move.instance.name: wait for step in agenda.steps if (wait := _trouble(step))}

    new_vms = NewVms(replace(view, free=tuple(m for m in view.free if m not in unused)))
    lacks = new_vms.for_instances()
    waits = [*lacks, *_cannot_leave_later(view, agenda)]
    if view.cluster.stanza is Stanza.DISABLED:
        waits.append(PLUGIN_DISABLED)
    buys = tuple(vm_of(view, machine) for machine in new_vms.bought)
    moves = follow_moves(new_vms, troubles, lacks)
    notes = (
        *(f"CloudNativePG removes {name}, with its volumes" for name in removed),
        *_why_nothing_moves(view),
        *_unused_parameters(view, agenda),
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
    return preview, view, new_vms.counted


def _trouble(step: Step) -> Wait | None:
    """What a move has run into by now. A rescue is the remedy for the risk to the only copy."""
    wait = step.wait if step.move.strategy is Strategy.SURGE else step.risk or step.wait
    return wait if wait and wait.reason in WARNINGS and not step.move.held else None


def _zones_of(view: View, instance: Instance) -> set[str]:
    """That of its VM. Without one, as in hibernation, those that its volumes are bound to."""
    if zone := present_zone(view, instance):
        return {zone}
    zones = {shard.zone for shard in view.config.shards.values()}
    return set(filter(instance.can_live_in, zones)) if instance.bound_to_zone else set()


def _cannot_leave_later(view: View, agenda: Agenda) -> Iterator[Wait]:
    """For instances whose evacuation is not due yet, since they sleep or another move comes first."""
    due = {step.move.instance.name for step in agenda.steps if step.move.cause is Cause.EVACUATED}
    for instance in view.members:
        zones = _zones_of(view, instance)
        leaves = instance.name not in due and zones and zones <= view.wanted.evacuated
        if leaves and view.wanted.from_parameters and (wait := evacuation.refusal(view, instance)):
            yield wait


def _why_nothing_moves(view: View) -> Iterator[str]:
    if not view.exists:
        yield "The Cluster is being deleted"
    elif view.cluster.stanza is Stanza.ABSENT:
        yield f"It does not use {names.PLUGIN}, so the plugin moves nothing"
    elif view.cluster.hibernated:
        yield "It hibernates, so no VM is created and nothing moves until it wakes"


def _unused_parameters(view: View, agenda: Agenda) -> Iterator[str]:
    moving = {step.move.instance.name for step in agenda.steps}
    waits = (unused_parameter(view, i, i.vm) for i in view.members if i.vm and i.name not in moving)
    yield from dict.fromkeys(wait.message for wait in waits if wait)
