"""Whether a VM is gone. That takes a silent Node, repeated not-founds, and a shard that is believable.

A shard that has lost its rows says not-found of running VMs too. So before we believe it, we ask it about
a VM whose Node is Ready: the canary. A Proxmox shard also forgets the VMs of a host that does not answer,
so there it takes some other sign that the VM has ended.
"""

from cnpg_nstance.kube.nodes import OUT_OF_SERVICE
from cnpg_nstance.nstance.clouds import Cloud
from cnpg_nstance.nstance.sighting import MISSING, PROOF_SECONDS, Seen
from cnpg_nstance.postgres.plan.model.actions import Edit, Why
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot, Witness
from cnpg_nstance.postgres.plan.observe.notices import deadline_of, is_guess
from cnpg_nstance.text.values import parse_time

# Longer than a dead VM's Node stays Ready.
DISOWNED_SECONDS = 90
# Nodes that go silent within this time of each other may have one cause. VMs that start so close together
# are remembered or forgotten together.
TOGETHER_SECONDS = 60
# How long before the first not-found the shard may have replaced the VM.
REPLACEMENT_SECONDS = 120
# With this many Nodes silent together, a VM among them is deleted only if its cloud says that it is off.
MANY = 3


def track(snapshot: Snapshot, machine: Machine) -> Edit | None:
    """The change to the record that the shard's latest answer calls for."""
    sighting = machine.contact.sighting
    if machine.silent and is_proved_gone(snapshot, machine):
        message = f"The VM of {machine.name} is gone: shard {machine.spec.shard} no longer has it"
        why = None if _was_given_up(machine) else Why("VMLost", message, warning=True)
        return Edit(machine.name, {"gone": True}, why=why)
    if _has_joined_after_all(machine):
        why = Why(
            "NodeReturned", f"The VM of {machine.name} runs, though its shard did not find it", warning=True
        )
        return Edit(machine.name, {"gone": False}, why=why)
    if machine.notes.disowned:
        return Edit(machine.name, notes={"disowned": 0}) if sighting.seen is Seen.ALIVE else None
    if is_denied(machine) and sighting.at - sighting.since >= DISOWNED_SECONDS:
        return Edit(machine.name, notes={"disowned": round(sighting.since)})
    return None


def _was_given_up(machine: Machine) -> bool:
    """It was released or drained, and nothing was left on it. Its end is no loss."""
    leaving = machine.deleting or machine.spec.notice or machine.spec.failure
    return bool(leaving) and not (machine.pods or machine.holds_data)


def note_ending(machine: Machine, when: float) -> list[Edit]:
    """Stores a sign that the VM was off, or being deleted, at that time. Only Proxmox needs one."""
    stale = when > machine.notes.ending + REPLACEMENT_SECONDS / 2
    needed = machine.spec.cloud is Cloud.PROXMOX and not machine.spec.gone
    return [Edit(machine.name, notes={"ending": round(when)})] if needed and stale else []


def latest_sign_of_ending(snapshot: Snapshot, machine: Machine) -> float:
    """The cloud has called it off, its shard has replaced it, or it was in reach as its deadline came."""
    sighting, notice, now = machine.contact.sighting, machine.spec.notice, snapshot.now
    if machine.spec.cloud is not Cloud.PROXMOX:
        return 0
    if sighting.seen is Seen.OFF:
        return sighting.since
    if sighting.seen is Seen.ABSENT:
        return machine.contact.replaced_at if _is_the_one_replaced(snapshot, machine) else 0
    in_reach = now if machine.ready else sighting.at if sighting.seen is Seen.ALIVE else 0
    return in_reach if notice and abs(deadline_of(notice) - in_reach) <= REPLACEMENT_SECONDS / 2 else 0


def _is_the_one_replaced(snapshot: Snapshot, machine: Machine) -> bool:
    """A replacement names only its group, so every other VM there must have been seen running since."""
    when, place = machine.contact.replaced_at, (machine.spec.shard, machine.spec.group)
    mates = [m for m in snapshot.machines if (m.spec.shard, m.spec.group) == place and m.name != machine.name]
    sightings = [mate.contact.sighting for mate in mates if mate.joined]
    recent = snapshot.now - when <= PROOF_SECONDS
    return recent and all(each.seen is Seen.ALIVE and each.at >= when for each in sightings)


def is_off(snapshot: Snapshot, machine: Machine) -> bool:
    """Its Node is silent, and the cloud keeps saying that it does not run. Its shard may never delete it."""
    sighting = machine.contact.sighting
    if not (machine.silent and sighting.seen is Seen.OFF and sighting.is_steady):
        return False
    if machine.notes.halted and machine.node and machine.node.ready:
        return False  # the failover was in a hurry, but its disks can wait until Kubernetes has missed it too
    if sighting.detail == MISSING:
        # On GCP any failed call reads so, but the cloud's controller also deletes the Node.
        unconfirmed = machine.spec.cloud is Cloud.GCP and machine.node is not None
        if unconfirmed or silent_together(snapshot, machine) >= MANY:
            return False
    return sighting.is_recent(snapshot.now)


def is_denied(machine: Machine) -> bool:
    """Its Node is Ready, yet its shard says that it has no such VM."""
    return machine.ready and not machine.spec.gone and machine.contact.sighting.seen is Seen.ABSENT


def is_proved_gone(snapshot: Snapshot, machine: Machine) -> bool:
    sighting, spec = machine.contact.sighting, machine.spec
    if sighting.seen is not Seen.ABSENT:
        return sighting.proves_gone
    if machine.ready or not sighting.is_recent(snapshot.now) or not sighting.proves_gone:
        return False
    if not spec.provider_id:
        return spec.mode == "groups" or machine.contact.launched or not sighting.may_yet_start
    witness = witness_for(snapshot, machine)
    if sighting.at - witness.recanted_at < PROOF_SECONDS:
        return False  # the shard has got its rows back, so it has to say it again
    if witness.denies_a_suspect and machine.deleting and not machine.joined:
        return False  # that one may yet prove the shard wrong, and nothing waits for this one
    return not doubt(snapshot, machine) and not canary_to_ask(snapshot, machine)


def doubt(snapshot: Snapshot, machine: Machine) -> str:
    """Why the shard's not-found for this VM proves nothing. Empty if it is believable."""
    spec, witness = machine.spec, witness_for(snapshot, machine)
    reclaimed = spec.notice and not is_guess(spec.notice) and deadline_of(spec.notice) <= snapshot.now
    if spec.assume_lost or (reclaimed and not machine.ready and spec.cloud is not Cloud.PROXMOX):
        return ""
    if machine.notes.disowned:
        return "it did not find this VM even while its Node was Ready"
    if spec.cloud is Cloud.PROXMOX and machine.joined and not _was_ending(machine):
        return "on Proxmox it also forgets the VMs of a host that does not answer"
    if witness.denied and machine.record.meta.created <= witness.denied_since:
        return f"it does not find {witness.denied} either, whose Node is Ready"
    if (count := silent_together(snapshot, machine)) > 1 and not _has_its_rows(machine, witness):
        return f"{count} Nodes went silent together"
    return ""


def silent_together(snapshot: Snapshot, machine: Machine) -> int:
    """Counting this one. A deleted Node counts as none: the cloud's controller has found its VM gone."""
    if not machine.silent or machine.node is None:
        return 0
    count = sum(abs(since - machine.node.unready_since) <= TOGETHER_SECONDS for since in snapshot.silences)
    return count + bool(machine.spec.notice)  # the fleet's list leaves out the VMs under notice


def canary_to_ask(snapshot: Snapshot, machine: Machine) -> Machine | None:
    """The canary, while the shard has not been asked about it since it stopped finding this VM."""
    canary, sighting = witness_for(snapshot, machine).canary, machine.contact.sighting
    if canary is None or sighting.seen is not Seen.ABSENT or machine.spec.assume_lost:
        return None
    answer = canary.contact.sighting
    return canary if answer.at < sighting.since or answer.seen is Seen.UNREACHABLE else None


def _was_ending(machine: Machine) -> bool:
    silent_since = machine.node.unready_since if machine.node else 0
    began = min(filter(None, (silent_since, machine.contact.sighting.since)), default=0)
    return machine.notes.ending >= began - REPLACEMENT_SECONDS


def _has_joined_after_all(machine: Machine) -> bool:
    """While a VM boots, no Node can contradict a shard that has forgotten it."""
    failure, node = machine.spec.failure, machine.node
    if not (machine.spec.gone and failure and node and node.ready) or machine.joined:
        return False
    return node.meta.created > (parse_time(failure.at) or 0) and not node.has_taint(OUT_OF_SERVICE)


def _has_its_rows(machine: Machine, witness: Witness) -> bool:
    """The shard knows a VM that is as old as this one, or it has noticed a loss in the group by itself."""
    since, canary, replaced_at = machine.contact.sighting.since, witness.canary, machine.contact.replaced_at
    if replaced_at and replaced_at >= since - REPLACEMENT_SECONDS:
        return True
    if canary is None or canary.record.meta.created > machine.record.meta.created + TOGETHER_SECONDS:
        return False
    return canary.contact.sighting.seen is not Seen.ABSENT


def witness_for(snapshot: Snapshot, machine: Machine) -> Witness:
    return snapshot.witnesses.get(machine.spec.shard) or Witness()
