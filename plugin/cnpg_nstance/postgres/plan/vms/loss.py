"""Asking after a VM that may be gone, and freeing what one held that is."""

from collections.abc import Generator, Iterator

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.kube.errors import Permission
from cnpg_nstance.kube.nodes import OUT_OF_SERVICE
from cnpg_nstance.kube.resources import VOLUME_ATTACHMENTS
from cnpg_nstance.nstance.clouds import Cloud
from cnpg_nstance.nstance.sighting import MISSING, Seen
from cnpg_nstance.postgres.plan.model.actions import (
    Call,
    DeleteAttachment,
    DeleteNode,
    EditNode,
    Effect,
    Stop,
    StopPod,
    Why,
)
from cnpg_nstance.postgres.plan.model.calls import ask
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait, missing_permission
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import holds, vm_deletion
from cnpg_nstance.postgres.plan.observe import copies, liveness, notices, records
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.vms import cut_off, failover

# These delete the claims of a Node that is deleted, the primary's too.
_DELETE_CLAIMS_WITH_NODE = ("topolvm.io", "topolvm.cybozu.com")


def watch(view: View, machine: Machine) -> Iterator[Effect | Wait]:
    """A Ready Node is proof of life, so its VM is asked about only if its shard has failed to find it."""
    sighting, spec = machine.contact.sighting, machine.spec
    if unreadable := records.unreadable_notes(view.snapshot, machine):
        yield unreadable
    if spec.gone:
        return
    if not machine.lost:
        yield from failover.hasten(view, machine)
        yield from failover.free_the_lease(view, machine)
        yield from cut_off.hasten(view, machine)
    yield from failover.ask_about_suspect(view, machine)
    if canary := liveness.canary_to_ask(view.snapshot, machine):
        yield from ask(
            view.clock, canary, Call.OBSERVE, at_once=canary.contact.sighting.seen is not Seen.UNREACHABLE
        )
    if spec.cloud is Cloud.PROXMOX and machine.joined and machine.contact.replaced_at > sighting.at:
        yield from ask(view.clock, machine, Call.OBSERVE, at_once=True)  # to learn which VM was replaced
    elif machine.silent or machine.notes.disowned or liveness.is_denied(machine):
        yield from ask(view.clock, machine, Call.OBSERVE)
    elif spec.mode == "groups" and notices.is_unconfirmed(view.snapshot, machine):
        yield from ask(view.clock, machine, Call.OBSERVE)  # to see whether its group has a replacement

    name = next((each.name for each in view.instances if each.home is machine), machine.name)
    remedy = f"If you know that it is off, use `replace {name} --assume-lost`"
    denied = spec.provider_id and sighting.seen is Seen.ABSENT and sighting.proves_gone and not machine.ready
    if (denied or machine.notes.disowned) and (doubt := liveness.doubt(view.snapshot, machine)):
        yield Wait(
            Reason.SHARD_DOUBTED,
            f"Shard {spec.shard} says that it has no VM {spec.provider_id}, which proves nothing: {doubt}. "
            f"The shard may have lost its records, so look for the VM in the cloud. {remedy}",
        )
    elif liveness.is_off(view.snapshot, machine) and not machine.lost:
        yield from _end_if_dispensable(view, machine, remedy=f"`replace {name} --assume-lost`")
    elif machine.silent:
        message = f"Node {spec.node_name} is not Ready, and its VM is not proved gone"
        if sighting.seen in (Seen.UNREACHABLE, Seen.UNCLEAR):
            message += f". {sighting.detail}. {remedy}"
        elif sighting.seen in (Seen.ALIVE, Seen.OFF) and name != machine.name:
            message += f". If it hangs, `replace {spec.instance}` ends it"
        yield Wait(Reason.NODE_NOT_READY, message)


def _end_if_dispensable(view: View, machine: Machine, remedy: str) -> Iterator[Effect | Wait]:
    """A VM that is off can be started again, so it counts as lost only once it is deleted."""
    state = f"The cloud says that the VM of {machine.name} is {machine.contact.sighting.detail}"
    if kept := _why_keep_disks(view, machine):
        yield Wait(Reason.NODE_NOT_READY, f"{state}, and {kept}. Start it, or give it up with {remedy}")
        return
    if failover.is_shutting_down(view, machine):
        yield Wait(Reason.NODE_NOT_READY, f"{state}. It is deleted once PostgreSQL has had time to stop")
        return
    host = view.primary.home if view.primary else None
    if machine.local_volumes and _has_disks(machine) and host and not copies.is_seen_running(view, host, 0):
        yield from ask(view.clock, host, Call.OBSERVE)
    elif not failover.is_asked_again(view, machine):
        yield from vm_deletion.end_vm(
            view, machine, Call.DESTROY, Why("VMOff", f"{state}: deleting it", True)
        )
    yield Wait(Reason.NODE_NOT_READY, f"{state}, so it is being deleted")


def _has_disks(machine: Machine) -> bool:
    """On Proxmox a VM that has only lost its tags reads as missing too."""
    return machine.contact.sighting.detail != MISSING or machine.spec.cloud is Cloud.PROXMOX


def _why_keep_disks(view: View, machine: Machine) -> str:
    if view.cluster.stanza is Stanza.DISABLED:
        return "the stanza has enabled: false"
    if not _has_disks(machine):
        return ""
    if machine.notes.damaged:
        return "its notes cannot be read"
    if machine.storage_systems:
        return f"{machine.storage_systems[0]} may keep the only copy of a volume on it"
    instance = next((each for each in view.instances if each.home is machine), None)
    spare = instance and not copies.why_keep(view, instance)
    dispensable = {claim.volume for claim in instance.claims} if instance and spare else set()
    if volumes := set(machine.local_volumes) - dispensable:
        return f"its node-local volume {min(volumes)} has no safe copy elsewhere"
    return ""


def clear_away(view: View, machine: Machine) -> Generator[Effect | Wait, None, bool]:
    """Removes the Node and the pods of a VM that is lost. Returns True once nothing is left."""
    if hastening := list(failover.hasten(view, machine)):
        yield from hastening
        return False
    if machine.notes.halted and machine.pods and not (machine.spec.gone or machine.spec.assume_lost):
        return False  # until the cloud says again that it is stopped
    node = machine.node
    pods = [pod for pod in view.snapshot.pods if pod.node and pod.node == machine.node_name]
    unplanned = not machine.deleting and not machine.spec.failure
    in_use = machine.pods or machine.attachments or (node and node.attached_volumes)
    if node and (unplanned or in_use) and not node.has_taint(OUT_OF_SERVICE):
        yield EditNode(node, taints=(*node.taints, OUT_OF_SERVICE), disturbs=True)
        return False
    # CloudNativePG makes no new pod while the old one is Terminating.
    running = [pod for pod in pods if not (pod.of_job and pod.finished)]
    yield from (StopPod(pod, Stop.FORCE) for pod in running)
    # Kubernetes reads the taint from the Node, so the Node stays until the volumes are free.
    wait = awaited_detach(view, machine)
    if wait:
        yield wait
    if node and not wait and not _takes_claims_along(view, machine):
        yield DeleteNode(node)
    elif wait and not node and not running:
        # A cloud's controller has deleted it first, and Kubernetes would now wait six minutes.
        yield from (DeleteAttachment(each) for each in machine.attachments or () if not each.meta.deleting)
    return node is None and not running and not wait


def _takes_claims_along(view: View, machine: Machine) -> bool:
    """Then the Node stays until we have decided about those claims, or a person has."""
    claims = (claim for each in view.instances if each.stranded_on is machine for claim in each.claims)
    volumes = filter(None, (view.snapshot.volumes.get(claim.volume) for claim in claims))
    return any(volume.driver in _DELETE_CLAIMS_WITH_NODE for volume in volumes)


def awaited_detach(view: View, machine: Machine) -> Wait | None:
    # A VM that was ended with a volume attached gets the time again, for the forced detach.
    timer = Timer.FORCED_DETACH if machine.lost else Timer.DETACH
    # Once a lost VM's detach has begun, nothing that we do can harm it.
    detaching = any(not (machine.lost and each.meta.deleting) for each in machine.attachments or ())
    attached = detaching or (machine.node is not None and machine.node.attached_volumes)
    if machine.attachments is None and machine.ready and not machine.contact.disposal_began:
        view.clock.look_again(holds.RECHECK_SECONDS)
        refused = (
            each for each in view.snapshot.missing_permissions if each.resource == VOLUME_ATTACHMENTS.plural
        )
        return missing_permission(next(refused, Permission("list", VOLUME_ATTACHMENTS.plural)))
    if not attached or view.clock.waited(machine, timer, view.config.timeouts.volume_detach):
        return None
    return Wait(Reason.VOLUME_ATTACHED, f"A volume is still attached to Node {machine.node_name}")
