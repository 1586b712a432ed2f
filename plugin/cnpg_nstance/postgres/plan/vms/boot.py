"""From a stored record to a Ready Node, or to a recorded failure."""

from collections.abc import Iterator

from msgspec.structs import replace

from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.nstance.clouds import Cloud
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import Call, Edit, Effect, Why
from cnpg_nstance.postgres.plan.model.calls import ask
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import vm_deletion
from cnpg_nstance.postgres.plan.observe import fit, liveness
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Failed, Failure
from cnpg_nstance.text.values import format_time

# Longer than a shard's leader failover.
PASS_OVER_SECONDS = 30
# A create that has shown no VM for this long, with no call of ours waiting on it, was cut short.
CUT_SHORT_SECONDS = 60
JOIN_POLL_SECONDS = 30
# A new VM whose Node is not Ready for less than this is kept. That covers a reboot.
SILENT_SECONDS = 120


def bring_up(view: View, machine: Machine) -> Iterator[Effect | Wait]:
    node, sighting = machine.node, machine.contact.sighting
    for pod in (each for each in machine.copied_pods if each.restoring):
        yield Wait(
            Reason.RESTORING,
            f"Pod {pod.meta.namespace}/{pod.meta.name}, a copy of this Cluster's, is being restored on "
            "the VM. It is deleted once its volumes are filled",
        )
    if machine.joined:
        # A storage driver labels the Node once it runs there, which can be later.
        if node and not node.hosts <= machine.spec.hosts:
            yield Edit(machine.name, {"node_aliases": _aliases(machine, node)})
        if _is_a_useless_fallback(view, machine):
            message = f"The fallback type {machine.spec.settings.instance_type} is too small for the pod"
            yield _fail(view, machine, Failed.DOES_NOT_FIT, message)
        elif _is_silent_and_empty(view, machine):
            yield from _replace_silent(view, machine)
    elif node and node.ready:
        ignored = view.wanted.ignored_by(machine.spec)
        message = f"{machine.name} joined as Node {node.meta.name}" + (f". {ignored}" if ignored else "")
        why = Why("NodeJoined", message)
        yield Edit(
            machine.name, {"node_name": node.meta.name, "node_aliases": _aliases(machine, node)}, why=why
        )
    elif machine.contact.busy and not machine.spec.provider_id:
        yield _waiting_for_shard(machine)
    elif sighting.seen is Seen.REFUSED:
        yield _fail(view, machine, Failed.CREATE_FAILED, sighting.detail, gone=True)
    elif sighting.seen is Seen.FAILED:
        yield _fail_unaccounted(view, machine, sighting.detail, gone=True)
    elif liveness.is_proved_gone(view.snapshot, machine):
        yield _fail(
            view, machine, Failed.NEVER_JOINED, "The VM was deleted before it became a Node", gone=True
        )
    elif not machine.spec.provider_id:
        yield from _launch(view, machine)
    else:
        yield from _await_node(view, machine)


def _is_a_useless_fallback(view: View, machine: Machine) -> bool:
    """Kept, it would end the tries for the wanted type."""
    if machine.notes.instead_of is None or not machine.notes.untried or machine.pods:
        return False
    users = (each for each in view.instances if machine.spec.instance in ("", each.name))
    return any(fit.is_too_small(each, machine) for each in users)


def _is_silent_and_empty(view: View, machine: Machine) -> bool:
    """The VM that an instance may roll back to has a time limit of its own."""
    if not machine.silent or machine.lost or machine.pods or machine.holds_data or not view.wants_vms:
        return False
    return all(each.notes.fallback_vm != machine.spec.instance_id for each in view.usable)


def _replace_silent(view: View, machine: Machine) -> Iterator[Effect]:
    timeouts, spec = view.config.timeouts, machine.spec
    many = liveness.silent_together(view.snapshot, machine) >= liveness.MANY
    if machine.notes.untried:
        limit: float | None = timeouts.node_join if many else min(SILENT_SECONDS, timeouts.node_join)
    else:
        limit = None if many else timeouts.node_hung
    if limit is None or not view.clock.waited(machine, Timer.EMPTY, limit):
        return
    message = f"Node {spec.node_name} has not been Ready for {limit:g} s, and has no instance"
    if machine.notes.untried and not any(each.vm is machine and each.complete for each in view.instances):
        yield _fail(view, machine, Failed.NEVER_JOINED, message)
        return
    # Kubernetes removes the pods of a deleted Node, so PostgreSQL may still run there. The VM ends first.
    if machine.contact.sighting.seen is Seen.ALIVE and not vm_deletion.shares_its_group(view, machine):
        why = Why("EndingHungVM", f"Deleting the VM of {machine.name}: {message}", warning=True)
        yield from vm_deletion.end_vm(view, machine, Call.DESTROY, why)


def _aliases(machine: Machine, node: Node) -> tuple[str, ...]:
    return tuple(sorted((node.hosts | machine.spec.hosts) - {machine.spec.node_name or node.meta.name}))


def _launch(view: View, machine: Machine) -> Iterator[Effect | Wait]:
    sighting = machine.contact.sighting
    patience = {
        Seen.UNREACHABLE: PASS_OVER_SECONDS,
        Seen.STARTING: CUT_SHORT_SECONDS if machine.spec.mode == "instances" else None,
    }.get(sighting.seen) or view.config.timeouts.node_join
    if sighting.at - sighting.since >= patience:
        detail = sighting.detail or "The shard started no VM"
        if sighting.seen is Seen.UNREACHABLE:
            yield _fail(view, machine, Failed.SHARD_UNAVAILABLE, detail)
        elif machine.spec.mode == "instances":
            yield _fail_unaccounted(view, machine, detail)
        else:
            yield _fail(view, machine, Failed.CREATE_FAILED, detail)
        return
    reached_shard = sighting.seen in (Seen.STARTING, Seen.ALIVE, Seen.OFF)
    # A group's VM follows its upsert within moments.
    at_once = reached_shard and sighting.count < 6 and view.clock.reached(sighting.at + 0.3)
    yield from ask(view.clock, machine, Call.OBSERVE if reached_shard else Call.LAUNCH, at_once=at_once)
    yield _waiting_for_shard(machine)


def _waiting_for_shard(machine: Machine) -> Wait:
    sighting = machine.contact.sighting
    if sighting.seen in (Seen.UNREACHABLE, Seen.UNCLEAR):
        return Wait(Reason.SHARD_UNAVAILABLE, sighting.detail)
    return Wait(Reason.STARTING, f"Shard {machine.spec.shard} is starting the VM")


def _await_node(view: View, machine: Machine) -> Iterator[Effect | Wait]:
    timeout, sighting, spec = view.config.timeouts.node_join, machine.contact.sighting, machine.spec
    by_name = spec.cloud is Cloud.PROXMOX and spec.mode == "instances"
    mark = f"named {spec.instance_id}" if by_name else f"with provider id {spec.provider_id}"
    if view.clock.waited(machine, Timer.JOIN, timeout):
        message = f"No Node {mark} became Ready within {timeout:g} s"
        yield _fail(view, machine, Failed.NEVER_JOINED, message)
        return
    yield Wait(Reason.JOINING, f"Waiting for a Ready Node {mark}")
    if sighting.seen is Seen.ABSENT or view.clock.reached(sighting.at + JOIN_POLL_SECONDS):
        yield from ask(view.clock, machine, Call.OBSERVE)


def _fail_unaccounted(view: View, machine: Machine, detail: str, *, gone: bool = False) -> Edit:
    message = (
        f"{detail.rstrip('.')}. That can leave a VM which the shard does not know: "
        f"look in the cloud for the name or tag {machine.spec.instance_id}, and delete it"
    )
    edit = _fail(view, machine, Failed.CREATE_FAILED, message, gone=gone)
    return replace(edit, notes={"unaccounted": True}, why=Why(Reason.CREATE_FAILED, message, warning=True))


def _fail(view: View, machine: Machine, how: Failed, message: str, *, gone: bool = False) -> Edit:
    return Edit(machine.name, {"failure": Failure(format_time(view.clock.now), how, message), "gone": gone})
