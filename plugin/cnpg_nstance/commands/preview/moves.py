"""The planner's moves, each followed to its end."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from cnpg_nstance.commands.preview.holds import as_hold, promotion, waits_of
from cnpg_nstance.commands.preview.model import Change, Hold, PlannedMove, Vm
from cnpg_nstance.commands.preview.purchases import Purchases
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves import surge
from cnpg_nstance.postgres.plan.moves.find import find_moves
from cnpg_nstance.postgres.plan.moves.move import PLANNED, Cause, Move, Stage, Step, Strategy
from cnpg_nstance.postgres.plan.observe import extra
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.observe.wanted import revision_key
from cnpg_nstance.postgres.plan.vms.zones import present_zone
from cnpg_nstance.postgres.record import Spec


def follow_moves(purchases: Purchases, troubles: Mapping[str, Wait], lacks: list[Wait]) -> list[PlannedMove]:
    """`troubles` are, by instance, what a move has run into by now. `lacks` say why instances get no VM."""
    view = purchases.view
    moves, stuck, followed = (
        [_as_rescued(view, m) for m in find_moves(view)],
        list[Move](),
        list[PlannedMove](),
    )
    # One surge can serve all. It begins first, but its primary leaves last.
    last = next((m for m in moves if _surges(m) and m.instance is extra.due_primary(view)), None)
    for index, move in enumerate(moves):
        name = move.instance.name
        waits = list(waits_of(view, move, moves[:index], stuck))
        if any(wait.reason == Reason.CLUSTER_UNHEALTHY for wait in waits):
            waits += lacks
        refused = any(wait.reason == Reason.CANNOT_EVACUATE for wait in waits)
        found = None if refused else purchases.for_move(move)
        waits += [each for each in (found, troubles.get(name)) if isinstance(each, Wait)]
        if _surges(move) and move.cause is Cause.NOTICE:
            waits = [wait for wait in waits if wait.reason != Reason.ONLY_COPY]  # the surge is its remedy
        if _switches_over(view, move) and move.instance.elsewhere:
            waits.append(promotion(view, move))
        target, holds = found if isinstance(found, Machine) else None, _holds(waits)
        followed.append(
            _describe(view, move, target, holds, buys=target in purchases.bought, covered=last is not None)
        )
        if followed[-1].held:
            stuck.append(move)
        if target:
            purchases.settle(name, target)
    return sorted(followed, key=lambda each: last is not None and each.instance == last.instance.name)


def vm_of(view: View, machine: Machine) -> Vm:
    spec, settings = machine.spec, machine.spec.settings
    zone = view.zone(machine)
    return Vm(spec.shard, zone, settings.template, settings.instance_type, spec.instance, machine.name)


def _as_rescued(view: View, move: Move) -> Move:
    """The planner calls such a move a surge only once the Cluster has its extra instance."""
    step = Step(move)
    if move.cause is not Cause.NOTICE or (rescued := surge.rescue(view, step)) is step:
        return move
    target = rescued.move.target
    return replace(
        move, strategy=Strategy.SURGE, target=target, stage=Stage.PREPARE if target else Stage.NEED_VM
    )


def _holds(waits: Iterable[Wait]) -> tuple[Hold, ...]:
    holds = {wait.reason: as_hold(wait) for wait in waits}
    if Reason.CANNOT_EVACUATE in holds:
        holds.pop(Reason.NO_SPARE_COPY, None)  # it says the same, and would never pass
    # Its turn is news only if nothing else holds it.
    if sum(hold.lasts for hold in holds.values()) > 1:
        holds.pop(Reason.NOT_ITS_TURN, None)
    return tuple(sorted(holds.values(), key=lambda hold: not hold.lasts))


def _surges(move: Move) -> bool:
    return move.strategy is Strategy.SURGE


def _switches_over(view: View, move: Move) -> bool:
    leads = move.instance.name == view.cluster.current_primary and move.stage <= Stage.SWITCHOVER
    in_order = move.cause in PLANNED or move.cause is Cause.NOTICE
    return leads and in_order and (_surges(move) or bool(view.others(move.instance)))


def _describe(
    view: View, move: Move, target: Machine | None, holds: tuple[Hold, ...], *, buys: bool, covered: bool
) -> PlannedMove:
    instance = move.instance
    needed = len(view.others(instance)) <= view.cluster.synchronous_replicas
    return PlannedMove(
        view.snapshot.namespace,
        view.snapshot.name,
        instance.name,
        role=view.cluster.role_of(instance.name),
        cause=move.cause.name.lower(),
        why=move.why or "it is starting on its new VM",
        strategy=move.strategy.name.lower(),
        changes=_changes(view, move, target),
        buys=vm_of(view, target) if target and buys else None,
        releases=vm_of(view, move.source) if move.source else None,
        switchover=_switches_over(view, move),
        restart=not move.discards,
        stops_writes=needed and not (covered or _surges(move)),
        holds=holds,
        held=any(hold.lasts for hold in holds),
    )


def _changes(view: View, move: Move, target: Machine | None) -> dict[str, Change]:
    """What the Cluster and the config ask for; and what else the new VM differs in, as by new defaults."""
    source = move.source
    pairs = view.wanted.changes(source.spec) if source else {}
    if target:
        old, new = _settings(source.spec) if source else {}, _settings(target.spec)
        pairs |= {key: (old.get(key, ""), new.get(key, "")) for key in old | new}
        pairs["zone"] = (
            view.zone(source) if source else present_zone(view, move.instance),
            view.zone(target),
        )
    return {key: Change(old, new) for key, (old, new) in pairs.items() if old != new}


def _settings(spec: Spec) -> dict[str, str]:
    settings = spec.settings
    return {
        "template": settings.template,
        "instanceType": settings.instance_type,
        "subnetPool": settings.subnet_pool,
        **{f"vars.{name}": value for name, value in settings.vars.items()},
        "revision": spec.requested.revision,
        revision_key(spec): spec.template_revision,
    }
