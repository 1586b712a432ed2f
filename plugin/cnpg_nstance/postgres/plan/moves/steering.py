"""Having a synchronous Cluster switch over to its extra replica, where no probe tells that one's lag.

CloudNativePG switches over only to a replica that streams, on a Node that is not cordoned, and the primary
sends it every commit as it shuts down. So the other replicas' Nodes are cordoned first. If one of them took
over, nothing would show that the extra replica can keep the quorum once the old primary has gone.
"""

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.model.actions import EditNode, Why
from cnpg_nstance.postgres.plan.moves import steps
from cnpg_nstance.postgres.plan.moves.move import PLANNED, Move, Step, Strategy
from cnpg_nstance.postgres.plan.observe import extra
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View


def steer(view: View, taken: list[Step]) -> list[Step]:
    """The steps as they may go ahead now, and one more for each replica that is passed over."""
    leading = next((step for step in taken if _asks_for_a_switchover(view, step)), None)
    if leading is None or not extra.lag_is_unseen(view):
        return taken
    others = [each for each in view.others(leading.move.instance) if each is not extra.replica(view)]
    # A cordon would keep a replica that is down from getting its pod back.
    whole = all(each.ready for each in others)
    passed = [_pass_over(leading.move, each) for each in others if whole]
    now = replace(leading, cordons_source=whole and all(map(steps.is_cordoned, passed)))
    return [*passed, *(now if step is leading else step for step in taken)]


def _asks_for_a_switchover(view: View, step: Step) -> bool:
    move = step.move
    surges = move.strategy is Strategy.SURGE and move.cause in PLANNED
    return surges and step.cordons_source and move.instance is view.primary


def _pass_over(of_primary: Move, replica: Instance) -> Step:
    step = Step(
        replace(of_primary, instance=replica, strategy=Strategy.REATTACH, source=replica.home, held=None)
    )
    node = replica.home.node if replica.home else None
    if node is None or node.cordoned:
        return replace(step, cordons_source=True)
    # Its VM is not being left, so this cordon needs words of its own.
    why = Why("Cordoned", f"Cordoned Node {node.meta.name} until the extra replica has taken over")
    return replace(step, effects=(EditNode(node, {}, {}, None, True, True, why=why),))
