"""One Cluster's plan. docs/planner.md has the tour and the glossary.

Nothing is remembered between plans. Each is made from the stored facts alone, so any step can be cut
short, and the next plan picks up from whatever was done.
"""

from cnpg_nstance.postgres.plan.emit import emit
from cnpg_nstance.postgres.plan.model.actions import Plan
from cnpg_nstance.postgres.plan.model.snapshot import Snapshot
from cnpg_nstance.postgres.plan.moves.advance import advance
from cnpg_nstance.postgres.plan.moves.find import find_moves
from cnpg_nstance.postgres.plan.observe.build import observe
from cnpg_nstance.postgres.plan.vms.roles import assign_roles
from cnpg_nstance.postgres.plan.vms.supply import provide


def plan(snapshot: Snapshot) -> Plan:
    view = observe(snapshot)
    moves = find_moves(view)
    steps = advance(view, moves)
    supply = provide(view, steps)
    roles = assign_roles(view, steps, supply)
    return emit(view, steps, supply, roles)
