"""Describing a plan's moves and losses for the history."""

from collections.abc import Iterator, Sequence

from cnpg_nstance.postgres.plan.model.scene import Departure, Place, Scene
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves.move import Cause, Move, Stage, Step, Strategy
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Failed

LOST = "lost"
# As `history` and the metric name them.
CAUSES = {
    Cause.OUTDATED: "resize",
    Cause.PATCH: "patch",
    Cause.DRAINED: "drain",
    Cause.EVACUATED: "evacuation",
    Cause.REQUESTED: "replace",
    Cause.ADOPTION: "adoption",
    Cause.UNSTARTABLE: "unstartable",
    Cause.NOTICE: "notice",
    Cause.ROLLBACK: "rollback",
    **dict.fromkeys((Cause.LOST, Cause.HUNG, Cause.REPLACED, Cause.SOLD_OUT), LOST),
}


def describe(view: View, steps: Sequence[Step]) -> Scene:
    cluster, snapshot, members = view.cluster, view.snapshot, view.members
    primary = next((each for each in members if each.name == cluster.current_primary), None)
    pod = primary.pod if primary else None
    fenced = cluster.fences.cover(cluster.current_primary)
    serves = bool(primary and primary.ready and pod and pod.takes_writes) and not (
        cluster.switching or fenced
    )
    departures = {each.instance: each for each in _moves(view, steps)}
    departures |= {each.instance: each for each in _losses(view, serves=serves)}
    return Scene(
        now=snapshot.now + snapshot.wall_offset,
        primary=cluster.current_primary,
        serves=serves,
        silent_since=_silent_since(view, primary.home if primary else None),
        serving_since=max(cluster.promoted_at, pod.ready_since if pod else 0),
        promotion_seconds=max(cluster.promoted_at - cluster.chosen_at, 0) if cluster.chosen_at else 0,
        in_use=view.wants_vms and not cluster.hibernating,
        is_whole=len(members) == cluster.instances and all(i.ready for i in members) and not cluster.surge,
        surging=cluster.surge is not None,
        places=tuple(map(_place, members)),
        departures=tuple(departures.values()),
        failed=frozenset(m.spec.instance_id for m in view.machines if m.spec.failed == Failed.NEVER_READY),
    )


def _place(instance: Instance) -> Place:
    born = min((claim.meta.created for claim in instance.claims), default=0)
    return Place(instance.name, _id(instance.home) or instance.elsewhere, instance.ready, born)


def _id(machine: Machine | None) -> str:
    return machine.spec.instance_id if machine else ""


def _moves(view: View, steps: Sequence[Step]) -> Iterator[Departure]:
    for step in steps:
        move, target = step.move, step.move.target if step.keeps_target else None
        begun, source = _has_begun(view, move), _id(move.source) or move.instance.elsewhere
        if (begun or target) and not move.instance.extra:
            since = target.record.meta.created if target and move.policy.planned else 0
            yield Departure(move.instance.name, CAUSES[move.cause], source, _id(target), since, begun)


def _has_begun(view: View, move: Move) -> bool:
    if not move.policy.planned:
        return True
    if move.strategy is Strategy.SURGE:
        return view.cluster.surge is not None and move.terms.outgoing
    if move.cause is Cause.DRAINED:
        return True  # the cordon alone has made CloudNativePG switch over
    return not move.held and (move.stage >= Stage.CORDON or move.down)


def _losses(view: View, *, serves: bool) -> Iterator[Departure]:
    """A primary's VM counts from its silence on, since the failover comes before proof that it is gone."""
    for instance in view.members:
        own = [m for m in view.machines if m.spec.instance == instance.name and not m.notes.untried]
        latest = instance.home or max(own, key=lambda m: (not m.lost, m.record.meta.created), default=None)
        if instance.ready or latest is None or not latest.joined or latest.notes.untried:
            continue
        leads = instance.name == view.cluster.current_primary and not serves
        is_silent = latest.silent or bool(latest.contact.suspected_at)
        if (latest.lost and not latest.deleting) or (leads and is_silent and instance.home):
            yield Departure(instance.name, LOST, _id(latest))


def _silent_since(view: View, vm: Machine | None) -> float:
    late_since = vm.contact.late_since if vm else 0
    return late_since + view.snapshot.wall_offset if late_since else 0
