"""Deleting a replica's volumes, and the proof that the database can do without them."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import Call, DeleteClaim, DeleteJob, Edit, Effect, Why
from cnpg_nstance.postgres.plan.model.calls import ask
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves.move import Move, Step
from cnpg_nstance.postgres.plan.observe import copies
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

HALF_DONE = "some of them are gone already"


class Doubt(Struct, frozen=True):
    """Why a copy of the data cannot be done without yet."""

    wait: Wait
    questions: tuple[Effect, ...] = ()
    routine: bool = False  # nothing is known to be wrong: the shard has only to answer


def doubt(view: View, instance: Instance, since: float = 0) -> Doubt | None:
    """A dead VM's Node stays Ready for a while, so the cloud must see the primary's run after `since`."""
    if wait := copies.why_keep(view, instance):
        return Doubt(wait)
    host = view.primary.home if view.primary else None
    if host is None or copies.is_seen_running(view, host, since):
        return None
    shard, routine = host.spec.shard, not _may_be_down(view, host)
    asking = ask(view.clock, host, Call.OBSERVE, at_once=routine)
    if routine:
        message = f"Asking shard {shard} whether the primary's VM is running"
        return Doubt(Wait(Reason.STOPPING, message), asking, routine=True)
    unreachable = host.contact.sighting.seen is Seen.UNREACHABLE
    message = f"{instance.name} keeps its data until shard {shard} says that {host.name} runs"
    return Doubt(
        Wait(Reason.SHARD_UNAVAILABLE if unreachable else Reason.NO_HEALTHY_PRIMARY, message), asking
    )


def _may_be_down(view: View, machine: Machine) -> bool:
    """The shard's last answer about the VM was anything but that it runs."""
    sighting = machine.contact.sighting
    if sighting.seen is Seen.UNASKED or not sighting.is_recent(view.clock.now):
        return False
    return sighting.seen is not Seen.ALIVE or (sighting.detail not in ("running", "") and sighting.count > 1)


def await_safe_primary(view: View, step: Step, since: float = 0) -> Step | None:
    if (found := doubt(view, step.move.instance, since)) is None:
        return None
    effects = (*step.effects, *found.questions)
    return replace(step, wait=found.wait, effects=effects, stopping=found.routine, stalled=not found.routine)


def stopped_at(view: View, move: Move) -> float:
    """When the plugin first found the replica stopped. Only later answers cover all that it had received."""
    anchor = move.target or move.source
    return view.clock.started(anchor, Timer.DISCARD) if anchor else 0


def await_proof(view: View, step: Step) -> Step | None:
    """For a replica that has stopped. If the primary is not safe, the cordon goes and it starts again."""
    instance = step.move.instance
    if waiting := await_safe_primary(view, step, stopped_at(view, step.move)):
        return replace(waiting, cordons_source=not waiting.stalled)
    # The cloud calls a hung VM running. But CloudNativePG makes the next pod only if the primary answers it.
    if not instance.pending:
        message = f"{instance.name} keeps its data until CloudNativePG has made its next pod"
        return replace(step, wait=Wait(Reason.STOPPING, message))
    return None if step.move.cordoned else step


def delete_volumes(view: View, step: Step) -> Step:
    """Notes the claims on the old VM's record first, so that `finish` can delete the rest after a crash."""
    move = step.move
    uids = tuple(each.claim.meta.uid for each in _claim_deletions(move.instance, move.why))
    intent = [Edit(move.source.name, notes={"discarding": uids})] if move.source and len(uids) > 1 else []
    return replace(step, effects=(*step.effects, *intent, *deletions(move.instance, move.why)))


def deletions(instance: Instance, why: str) -> tuple[Effect, ...]:
    """Its pod must have stopped: a running replica could be promoted with its claims half deleted.

    The pod that CloudNativePG has made since goes afterwards, by the rule for pods without claims.
    """
    return (*map(DeleteJob, instance.jobs), *_claim_deletions(instance, why))


def _claim_deletions(instance: Instance, cause: str) -> list[DeleteClaim]:
    why = Why("Rebuilding", f"Discarding the volumes of {instance.name}: {cause}", warning=True)
    # The local claims go last. While one is left, a plan after a crash still finds the rebuild due.
    claims = sorted(
        instance.claims, key=lambda each: (each.meta.name in instance.local_claims, each.meta.name)
    )
    return [DeleteClaim(claim, why=why) for claim in claims]


def is_under_way(instance: Instance, steps: Sequence[Step]) -> bool:
    deleted = (each.claim for step in steps for each in step.effects if isinstance(each, DeleteClaim))
    return any(claim in instance.claims for claim in deleted)


def finish(view: View, steps: Sequence[Step]) -> Iterator[Effect]:
    """Deletes the claims that a crash has left, whatever has become of their move.

    The instance's pod could never start, and while it is Pending CloudNativePG makes no other.
    """
    for machine in (each for each in view.machines if each.notes.discarding):
        noted = set(machine.notes.discarding)
        instance = next((i for i in view.instances if any(c.meta.uid in noted for c in i.claims)), None)
        if instance is None or is_under_way(instance, steps) or view.is_primary(instance):
            continue
        if noted <= {claim.meta.uid for claim in instance.claims}:
            yield Edit(machine.name, notes={"discarding": ()})  # it never began
        elif not instance.running:
            has_pgdata = any(claim.meta.name == instance.name for claim in instance.claims)
            if not (has_pgdata and copies.why_keep(view, instance)):
                yield from deletions(instance, HALF_DONE)
