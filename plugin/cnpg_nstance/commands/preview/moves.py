"""The planner's moves, each followed to its end."""

from collections.abc import Iterable, Mapping

from cnpg_nstance.commands.preview.model import Change, Hold, PlannedMove, Vm, as_hold
from cnpg_nstance.commands.preview.new_vms import NewVms
from cnpg_nstance.postgres.plan.agenda import due_moves
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves.move import Move
from cnpg_nstance.postgres.plan.moves.switchover import needs_promotion
from cnpg_nstance.postgres.plan.moves.turns import holds_ahead
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.observe.wanted import revision_key
from cnpg_nstance.postgres.plan.vms.zones import present_zone
from cnpg_nstance.postgres.record import Spec


def follow_moves(new_vms: NewVms, troubles: Mapping[str, Wait], lacks: list[Wait]) -> list[PlannedMove]:
    """`troubles` are, by instance, what a move has run into by now. `lacks` say why instances get no VM."""
    view = new_vms.view
    moves, stuck, followed = due_moves(view), list[Move](), list[PlannedMove]()
    for index, move in enumerate(moves):
        held = list(holds_ahead(view, move, moves[:index], stuck))
        refused = any(each.by.skipped for each in held)
        found = None if refused else new_vms.for_move(move)
        waits = [each.wait for each in held]
        if any(wait.reason == Reason.CLUSTER_UNHEALTHY for wait in waits):
            waits += lacks
        promotion = needs_promotion(view, move) if move.switches_over else None
        waits += [
            each for each in (found, troubles.get(move.instance.name), promotion) if isinstance(each, Wait)
        ]
        target = found if isinstance(found, Machine) else None
        followed.append(_describe(view, move, target, _holds(waits), is_new=target in new_vms.bought))
        if followed[-1].held:
            stuck.append(move)
        if target:
            new_vms.settle(move.instance.name, target)
    # A surge that serves every move begins first, but its primary leaves last.
    last = {move.instance.name for move in moves if move.terms.covers_others}
    return sorted(followed, key=lambda each: each.instance in last)


def vm_of(view: View, machine: Machine) -> Vm:
    spec, settings = machine.spec, machine.spec.settings
    zone = view.zone(machine)
    return Vm(spec.shard, zone, settings.template, settings.instance_type, spec.instance, machine.name)


def _holds(waits: Iterable[Wait]) -> tuple[Hold, ...]:
    holds = {wait.reason: as_hold(wait) for wait in waits}
    if Reason.CANNOT_EVACUATE in holds:
        holds.pop(Reason.NO_SPARE_COPY, None)  # it says the same, and would never pass
    # Its turn is news only if nothing else holds it.
    if sum(hold.lasts for hold in holds.values()) > 1:
        holds.pop(Reason.NOT_ITS_TURN, None)
    return tuple(sorted(holds.values(), key=lambda hold: not hold.lasts))


def _describe(
    view: View, move: Move, target: Machine | None, holds: tuple[Hold, ...], *, is_new: bool
) -> PlannedMove:
    instance = move.instance
    return PlannedMove(
        view.snapshot.namespace,
        view.snapshot.name,
        instance.name,
        role=view.cluster.role_of(instance.name),
        cause=move.cause.name.lower(),
        why=move.why,
        strategy=move.strategy.name.lower(),
        changes=_changes(view, move, target),
        buys=vm_of(view, target) if target and is_new else None,
        releases=vm_of(view, move.source) if move.source else None,
        switchover=move.switches_over,
        restart=not move.discards,
        stops_writes=move.stops_writes,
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
