"""Fitting the moves to the surge: which of them is one, and what the others have to wait for."""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import evacuation, stages, stop, target
from cnpg_nstance.postgres.plan.moves.causes import planned
from cnpg_nstance.postgres.plan.moves.move import Cause, Move, Stage, Strategy, Terms
from cnpg_nstance.postgres.plan.observe import copies, fit
from cnpg_nstance.postgres.plan.observe.instances import successor_of
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.surge import facts

# Under a notice, a switchover that has not begun by then is not counted on.
REFUSED_SECONDS = 10


def shape(view: View, due: Sequence[Move]) -> list[Move]:
    moves = [*(_shaped(view, move) for move in due), *_leaver_without_vm(view, due)]
    if not (view.wanted.surge or view.cluster.surge):
        return moves
    return [replace(move, terms=_terms(view, move)) for move in moves]


def _shaped(view: View, move: Move) -> Move:
    surge = facts.raised(view)
    if move.stage is Stage.START:
        return move
    if surge and surge.leaving == move.instance.name:
        return _as_leaver(view, move)
    if move.cause is Cause.NOTICE:
        return move if surge else _as_rescue(view, move)
    if not _would_help(view, move):
        return move
    # One surge at a time: the next gets its VM only once this one is over.
    spare = evacuation.spare(view) if move.cause is Cause.EVACUATED else view.spare_for_a_clone
    move = _with_a_clone(view, move, None if surge else spare)
    return replace(move, stage=Stage.PREPARE if move.target else Stage.NEED_VM)


def _with_a_clone(view: View, move: Move, spare: Machine | None) -> Move:
    clone = successor_of(view.snapshot, move.instance)
    return replace(move, strategy=Strategy.SURGE, newcomer=clone, target=spare)


def _would_help(view: View, move: Move) -> bool:
    instance = move.instance
    # A move that has its VM is finished as it began. But the spare of a relocation serves a surge as well.
    unbegun = move.stage is Stage.NEED_VM or move.strategy is Strategy.RELOCATE
    if not (move.policy.planned and unbegun) or move.down:
        return False
    if instance.elsewhere and view.cluster.instances > 1:
        return False  # the plugin cannot choose which of them CloudNativePG removes
    if move.strategy is Strategy.RELOCATE and evacuation.needs_a_surge(view, instance):
        return not evacuation.refusal(view, instance)
    primary = facts.due_primary(view)
    return instance is primary if primary else facts.would_help(view, instance)


def _as_rescue(view: View, move: Move) -> Move:
    """A clone is all that can save a local primary under notice that no replica can take over from.

    It is a repair: it needs no `moveStrategy`, nothing brakes it, and any VM that fits will do.
    """
    cluster, instance = view.cluster, move.instance
    if instance is not view.primary or not copies.ends_with_its_vm(instance):
        return move
    if not view.wants_vms or cluster.hibernating or cluster.reconciliation_disabled:
        return move
    # Someone has set `instances` back, but the extra replica is still there, and has its VM.
    if facts.replica(view) and facts.is_rescue(view):
        return replace(target.without_vm(move), strategy=Strategy.SURGE)
    # CloudNativePG adds an instance only while all the others are up.
    present = view.members
    if copies.takers(view) or len(present) != cluster.instances or not all(each.ready for each in present):
        return move
    spare = view.spare_for_a_clone
    # A pending resize may have left one that is too small. Another of the present kind would fit no better.
    of_a_resize = spare and move.source and spare.spec.settings != move.source.spec.settings
    move = _with_a_clone(view, move, spare)
    if spare and move.newcomer and of_a_resize and not spare.notes.stopgap:
        return replace(move, target=None) if fit.misfits(view, move.newcomer, spare) else move
    return move


def _as_leaver(view: View, move: Move) -> Move:
    """The move of the instance whose place the extra replica takes. It needs no VM of its own."""
    instance = move.instance
    replaced = facts.has_replaced(view, instance)
    if move.cause is Cause.LOST:
        return target.without_vm(move) if facts.replica(view) else move
    if move.cause is Cause.NOTICE:
        goes = bool(instance.hosts) or (replaced and not _may_have_to_return(view, move))
    else:
        goes = move.policy.planned and (not move.down or (replaced and not copies.why_keep(view, instance)))
    if not goes:
        return move
    move = replace(target.without_vm(move), strategy=Strategy.SURGE)
    may_go_on = move.policy.hurried or stop.is_stopping(view, instance) or facts.has_arrived(view)
    return stages.staged(view, move) if may_go_on else replace(move, stage=Stage.PREPARE)


def _may_have_to_return(view: View, move: Move) -> bool:
    """A primary under notice keeps its next VM, or gets one if CloudNativePG does not switch over soon."""
    if not view.is_primary(move.instance) or move.target:
        return view.is_primary(move.instance)
    leads = move.instance is view.primary
    return (
        leads
        and move.source is not None
        and view.clock.waited(move.source, Timer.SWITCHOVER, REFUSED_SECONDS)
    )


def _leaver_without_vm(view: View, due: Sequence[Move]) -> list[Move]:
    """The old instance gets no other VM if its own has gone, and the Cluster is whole without it."""
    old = facts.leaving(view) if facts.raised(view) else None
    if old is None or old.vm or old.running or any(move.instance is old for move in due):
        return []
    if not facts.has_replaced(view, old) or copies.why_keep(view, old):
        return []
    why = "the extra replica has taken its place"
    return [stages.staged(view, Move(old, Cause.REPLACED, planned.POLICY, why, Strategy.SURGE, down=True))]


def _terms(view: View, move: Move) -> Terms:
    surge, surges = facts.raised(view), move.strategy is Strategy.SURGE
    outgoing = move.instance is facts.leaving(view)
    covers = surges and move.instance is facts.due_primary(view)
    # A primary whose surge serves every move goes first until the extra replica is there, and then last.
    begins = move.stage <= Stage.PREPARE and (surge is None or outgoing)
    return Terms(
        goes_first=begins if covers else outgoing,
        committed=surge is not None,
        outgoing=outgoing,
        covers_others=covers,
        refusal=_was_reset(view) if surges else None,
        wait=_wait(view, move) if move.policy.planned else None,
    )


def _wait(view: View, move: Move) -> Wait | None:
    surge, name = facts.raised(view), move.instance.name
    if surge is None or (move.down and move.strategy is not Strategy.SURGE):
        return None
    if facts.covers_for(view, move.instance):
        return None
    if name != surge.leaving:
        return Wait(Reason.NOT_ITS_TURN, f"{name} moves after {surge.leaving}")
    if cause := facts.why_give_up(view):
        return Wait(Reason.SURGING, f"`instances` returns to {surge.instances}: {cause}")
    if move.stage <= Stage.PREPARE:
        return Wait(Reason.SURGING, f"Waiting for the replica that takes the place of {name} to be Ready")
    if move.stage is Stage.DISCARD and not facts.others_are_safe(view, move.instance):
        return Wait(Reason.SURGING, f"{name} stays until every other instance is up, and under no notice")
    return None


def _was_reset(view: View) -> Wait | None:
    if not facts.was_reset(view):
        return None
    cluster = view.cluster
    pinned = json.dumps(
        {
            "apiVersion": CLUSTERS.api_version,
            "kind": CLUSTERS.kind,
            "metadata": {"name": cluster.meta.name, "namespace": cluster.meta.namespace},
            "spec": {"instances": cluster.instances},
        },
        separators=(",", ":"),
    )
    return Wait(
        Reason.SURGE_RESET,
        f"Someone set `instances` back to {cluster.instances} during the surge. With Argo CD, list "
        "/spec/instances under ignoreDifferences, and set the sync option RespectIgnoreDifferences=true. "
        "With Flux's kustomize-controller 1.9, list it under the Kustomization's spec.ignore. "
        "With an older one, first run "
        f"`echo '{pinned}' | kubectl apply --server-side --field-manager=instances "
        "-f -`, and only then take `instances` out of the manifest: otherwise it falls to 1, and replicas "
        "are deleted. Then run `kubectl annotate "
        f"clusters.postgresql.cnpg.io {cluster.meta.name} -n {cluster.meta.namespace} "
        f"{names.SURGE_ANNOTATION}-`, or set moveStrategy: restart",
    )
