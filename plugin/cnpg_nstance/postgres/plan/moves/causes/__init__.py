"""Why an instance has to leave its VM. Each file finds the moves of one cause, and has their policy."""

from cnpg_nstance.postgres.plan.moves.causes import hung, lost, notice, planned, rollback, sold_out
from cnpg_nstance.postgres.plan.moves.move import Move
from cnpg_nstance.postgres.plan.observe import starts
from cnpg_nstance.postgres.plan.observe.view import View

# An instance has one move at a time: that of the first cause that applies.
CAUSES = (
    planned.find_arrival,
    sold_out.find,
    lost.find,
    hung.find_former_primary,
    notice.find,
    hung.find,
    rollback.find,
    planned.find,
)


def find_moves(view: View) -> list[Move]:
    starts.remember_bad_vms(view)
    moves = []
    for instance in view.members:
        starts.watch_for_a_bad_vm(view, instance)
        if move := next(filter(None, (find(view, instance) for find in CAUSES)), None):
            moves.append(move)
    return moves
