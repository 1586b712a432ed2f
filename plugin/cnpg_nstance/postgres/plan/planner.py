"""One Cluster's plan. docs/dev/planner.md has the tour and the glossary.

Nothing is remembered between plans. Each is made from the stored facts alone, so any step can be cut
short, and the next plan picks up from whatever was done.
"""

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.agenda import due_moves, make_agenda
from cnpg_nstance.postgres.plan.emit import emit
from cnpg_nstance.postgres.plan.model.actions import Plan
from cnpg_nstance.postgres.plan.model.snapshot import Snapshot
from cnpg_nstance.postgres.plan.observe.build import observe
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.scene import describe
from cnpg_nstance.postgres.plan.surge.facts import with_extra_marked
from cnpg_nstance.postgres.plan.vms.roles import assign_roles
from cnpg_nstance.postgres.plan.vms.supply import provide


def view_of(snapshot: Snapshot) -> View:
    return with_extra_marked(observe(snapshot))


def plan(snapshot: Snapshot) -> Plan:
    view = view_of(snapshot)
    agenda = make_agenda(view, due_moves(view))
    supply = provide(view, agenda)
    roles = assign_roles(view, agenda, supply)
    return replace(emit(view, agenda, supply, roles), scene=describe(view, agenda.steps))
