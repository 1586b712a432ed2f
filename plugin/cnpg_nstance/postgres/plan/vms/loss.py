"""Asking after a VM that may be gone, and freeing what one held that is."""

from collections.abc import Generator, Iterator

from cnpg_nstance.kube.nodes import OUT_OF_SERVICE
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import Call, DeleteNode, EditNode, Effect, Stop, StopPod
from cnpg_nstance.postgres.plan.model.calls import ask
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe import liveness
from cnpg_nstance.postgres.plan.observe.view import View

# Without the right to list VolumeAttachments, a detach is taken to last this long.
UNSEEN_DETACH_SECONDS = 20
# No watch tells us when a VolumeAttachment goes.
DETACH_POLL_SECONDS = 2


def watch(view: View, machine: Machine) -> Iterator[Effect | Wait]:
    """A Ready Node is proof of life, so such a VM costs no call to the cloud unless it was denied."""
    sighting, spec = machine.contact.sighting, machine.spec
    if spec.gone:
        return
    if canary := liveness.canary_to_ask(view.snapshot, machine):
        yield from ask(
            view.clock, canary, Call.OBSERVE, at_once=canary.contact.sighting.seen is not Seen.UNREACHABLE
        )
    if machine.silent or machine.notes.disowned or liveness.is_denied(machine):
        yield from ask(view.clock, machine, Call.OBSERVE)

    name = next((each.name for each in view.instances if each.home is machine), machine.name)
    remedy = f"If you know that it is off, use `replace {name} --assume-lost`"
    denied = spec.provider_id and sighting.seen is Seen.ABSENT and sighting.proves_gone and not machine.ready
    if (denied or machine.notes.disowned) and (doubt := liveness.doubt(view.snapshot, machine)):
        yield Wait(
            Reason.SHARD_DOUBTED,
            f"Shard {spec.shard} says that it has no VM {spec.provider_id}, which proves nothing: {doubt}. "
            f"The shard may have lost its records, so look for the VM in the cloud. {remedy}",
        )
    elif machine.silent:
        message = f"Node {spec.node_name} is not Ready, and its VM is not proved gone"
        if sighting.seen in (Seen.UNREACHABLE, Seen.UNCLEAR):
            message += f". {sighting.detail}. {remedy}"
        elif sighting.seen is Seen.ALIVE and name != machine.name:
            message += f". If it hangs, `replace {spec.instance}` ends it"
        yield Wait(Reason.NODE_NOT_READY, message)


def clear_away(view: View, machine: Machine) -> Generator[Effect | Wait, None, bool]:
    """Removes the Node and the pods of a VM that is lost. Returns True once nothing is left."""
    node = machine.node
    pods = [pod for pod in view.snapshot.pods if pod.node and pod.node == machine.node_name]
    unplanned = not machine.deleting and not machine.spec.failure
    if node and (unplanned or machine.pods or node.attached_volumes) and not node.has_taint(OUT_OF_SERVICE):
        yield EditNode(node, taints=(*node.taints, OUT_OF_SERVICE), disturbs=True)
        return False
    # CloudNativePG makes no new pod while the old one is Terminating.
    running = [pod for pod in pods if not (pod.of_job and pod.finished)]
    yield from (StopPod(pod, Stop.FORCE) for pod in running)
    # Kubernetes reads the taint from the Node, so the Node stays until the volumes are free.
    if wait := awaited_detach(view, machine):
        yield wait
    elif node:
        yield DeleteNode(node)
    return node is None and not running


def awaited_detach(view: View, machine: Machine) -> Wait | None:
    # A VM that was ended with a volume attached gets the time again, for the forced detach.
    timer = "forced-detach" if machine.lost else "detach"
    detaching = machine.has_attachments and not machine.lost
    attached = detaching or (machine.node is not None and machine.node.attached_volumes)
    unseen = machine.has_attachments is None and machine.ready and not machine.contact.disposal_began
    if unseen and not attached and not view.clock.waited(machine, "unseen-detach", UNSEEN_DETACH_SECONDS):
        return Wait(Reason.VOLUME_ATTACHED, f"A volume may still be detaching from Node {machine.node_name}")
    if not attached or view.clock.waited(machine, timer, view.config.timeouts.volume_detach):
        return None
    if detaching:
        view.clock.look_again(DETACH_POLL_SECONDS)
    return Wait(Reason.VOLUME_ATTACHED, f"A volume is still attached to Node {machine.node_name}")
