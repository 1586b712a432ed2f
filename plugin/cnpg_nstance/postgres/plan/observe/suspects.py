"""Whether a suspect is off, long before its Node says so. `controller/probes.py` raises the suspicion.

The cloud has to say so, or a shard that has just shown that it has its records must fail to find the VM.
One that the cloud calls running, or only stopping, may still take commits. A suspended one may wake as the
primary.
"""

from cnpg_nstance.nstance.sighting import DELETED, PROOF_SECONDS, STOPPED, Seen
from cnpg_nstance.postgres.plan.model.actions import Edit, Why
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.plan.observe import liveness

# How old the shard's answer may be. A VM that was stopped can be started again.
FRESH_SECONDS = 5
# A suspicion comes this long after a death at the most.
DETECTION_SECONDS = 15


def track(snapshot: Snapshot, machine: Machine) -> Edit | None:
    """The change to the record that the shard's latest answer on a suspect calls for."""
    contact, sighting, name = machine.contact, machine.contact.sighting, machine.name
    if machine.spec.gone:
        return None
    if machine.notes.halted:
        why = Why("NodeReturned", f"The VM of {name} was started again")
        return Edit(name, notes={"halted": 0}, why=why) if sighting.seen is Seen.ALIVE else None
    if not (contact.suspected_at and machine.ready and has_fresh_answer(snapshot, machine)):
        return None
    if not replicas_have_answered(snapshot, machine):
        return None
    halted = {"halted": round(snapshot.now)}
    if sighting.seen is Seen.ABSENT and (sighting.detail == DELETED or _is_believable(snapshot, machine)):
        message = (
            f"The VM of {name} is gone: it is out of reach, and shard {machine.spec.shard} no longer has it"
        )
        return Edit(name, {"gone": True}, halted, why=Why("VMLost", message, warning=True))
    if is_stopped(machine) and _can_be_done_without(snapshot, machine):
        why = Why("VMOff", f"The cloud says that the VM of {name} is stopped", warning=True)
        return Edit(name, notes=halted, why=why)
    return None


def is_stopped(machine: Machine) -> bool:
    return (machine.contact.sighting.seen, machine.contact.sighting.detail) == (Seen.OFF, STOPPED)


def is_off(machine: Machine) -> bool:
    return is_stopped(machine) or machine.contact.sighting.detail == DELETED


def has_fresh_answer(snapshot: Snapshot, machine: Machine) -> bool:
    contact = machine.contact
    return contact.sighting.at >= max(contact.suspected_at, snapshot.now - FRESH_SECONDS)


def canary_has_vouched(snapshot: Snapshot, machine: Machine) -> float:
    """When the shard last found an older VM, if it has since it stopped finding this one."""
    sighting, canary = machine.contact.sighting, liveness.witness_for(snapshot, machine).canary
    if canary is None or canary.record.meta.created > machine.record.meta.created:
        return 0
    answer = canary.contact.sighting
    vouched = sighting.seen is Seen.ABSENT and answer.seen is Seen.ALIVE and answer.at >= sighting.since
    return answer.at if vouched else 0


def replicas_have_answered(snapshot: Snapshot, machine: Machine) -> bool:
    """Every one, since the suspicion. CloudNativePG promotes the most advanced of those that are up.

    An early election then loses nothing that a later one would keep. Otherwise it could pass over the very
    replica that has the last commits.
    """
    survey = snapshot.survey
    copies = {claim.instance for claim in snapshot.claims if claim.initialised and not claim.meta.deleting}
    if survey is None or not (others := copies - {machine.spec.instance}):
        return True
    answered = {name for name, said in survey.answers.items() if said.lsn}
    return survey.began >= machine.contact.suspected_at and others <= answered


def _can_be_done_without(snapshot: Snapshot, machine: Machine) -> bool:
    """A stopped VM may be back in a moment with every commit, and can no longer say how far it had written.

    So a replica is known to have them all only by a synchronous quorum, or after a clean shutdown.
    """
    cluster = snapshot.cluster
    if cluster is None or cluster.instances == 1:
        return not machine.holds_data
    answers = snapshot.survey.answers.values() if snapshot.survey else ()
    best = max(answers, key=lambda said: said.lsn, default=None)
    has_last_wal = machine.contact.stepped_down and best is not None and best.ends_with_a_shutdown
    return cluster.replicates_every_commit or has_last_wal


def _is_believable(snapshot: Snapshot, machine: Machine) -> bool:
    """With no time for repeated not-founds, the lack of a doubt is not enough."""
    contact, witness = machine.contact, liveness.witness_for(snapshot, machine)
    if liveness.doubt(snapshot, machine) or liveness.canary_to_ask(snapshot, machine):
        return False
    if contact.sighting.at - witness.recanted_at < PROOF_SECONDS or snapshot.suspects >= liveness.MANY:
        return False
    place = (machine.spec.shard, machine.spec.group)
    alone = sum((m.spec.shard, m.spec.group) == place and not m.spec.gone for m in snapshot.machines) == 1
    if alone and contact.replaced_at >= contact.suspected_at - DETECTION_SECONDS:
        return True  # the shard has found it dead by itself, and has set out to replace it
    # It has to say so again, since it may have got its rows back between the two answers.
    return 0 < canary_has_vouched(snapshot, machine) < contact.sighting.at
