"""From a stored record to a Ready Node, or to a recorded failure."""

from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.actions import Call, Why
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.reasons import Reason
from cnpg_nstance.postgres.plan.snapshot import Machine
from cnpg_nstance.postgres.record import Failure
from cnpg_nstance.values import format_time

# Longer than a shard's leader failover.
PASS_OVER_SECONDS = 30
# A create that has shown no VM for this long, with no call of ours waiting on it, was cut short.
CUT_SHORT_SECONDS = 60
JOIN_POLL_SECONDS = 30


def learn_provider_ids(draft: Draft) -> None:
    for machine in draft.machines:
        if not machine.spec.provider_id and not machine.spec.gone:
            # Only a group's answer can name another record's VM. Elsewhere the cloud has reused the id.
            mates = [m for m in draft.machines if m.spec.group == machine.spec.group]
            taken = {draft.spec(m).provider_id for m in mates if m.spec.mode == "groups"}
            if free := [each for each in machine.contact.sighting.provider_ids if each not in taken]:
                draft.amend(machine, provider_id=free[0])


def advance(draft: Draft, machine: Machine) -> None:
    node, sighting = machine.node, machine.contact.sighting
    if machine.joined:
        # A storage driver labels the Node once it runs there, which can be later.
        if node and not node.hosts <= machine.spec.hosts:
            draft.amend(machine, node_aliases=_aliases(machine, node))
    elif node and node.ready:
        why = Why("NodeJoined", f"{machine.name} joined as Node {node.meta.name}")
        draft.amend(machine, why, node_name=node.meta.name, node_aliases=_aliases(machine, node))
    elif machine.contact.busy and not machine.spec.provider_id:
        _wait_for_shard(draft, machine)
    elif sighting.seen is Seen.REFUSED:
        _fail(draft, machine, Reason.CREATE_FAILED, sighting.detail, gone=True)
    elif sighting.proves_gone:
        _fail(draft, machine, Reason.NEVER_JOINED, "The VM was deleted before it became a Node", gone=True)
    elif not draft.spec(machine).provider_id:
        _launch(draft, machine)
    else:
        _await_node(draft, machine)


def _aliases(machine: Machine, node: Node) -> tuple[str, ...]:
    return tuple(sorted((node.hosts | machine.spec.hosts) - {machine.spec.node_name or node.meta.name}))


def _launch(draft: Draft, machine: Machine) -> None:
    sighting = machine.contact.sighting
    patience = {
        Seen.UNREACHABLE: PASS_OVER_SECONDS,
        Seen.STARTING: CUT_SHORT_SECONDS if machine.spec.mode == "instances" else None,
    }.get(sighting.seen) or draft.config.timeouts.node_join
    if sighting.at - sighting.since >= patience:
        reason = Reason.SHARD_UNAVAILABLE if sighting.seen is Seen.UNREACHABLE else Reason.CREATE_FAILED
        _fail(draft, machine, reason, sighting.detail or "The shard started no VM")
        return
    reached_shard = sighting.seen in (Seen.STARTING, Seen.ALIVE)
    # A group's VM follows its upsert within moments.
    at_once = reached_shard and sighting.count < 6 and draft.reached(sighting.at + 0.3)
    draft.ask(machine, Call.OBSERVE if reached_shard else Call.LAUNCH, at_once=at_once)
    _wait_for_shard(draft, machine)


def _wait_for_shard(draft: Draft, machine: Machine) -> None:
    sighting = machine.contact.sighting
    if sighting.seen in (Seen.UNREACHABLE, Seen.UNCLEAR):
        draft.wait(machine, Reason.SHARD_UNAVAILABLE, sighting.detail)
    else:
        draft.wait(machine, Reason.STARTING, f"Shard {machine.spec.shard} is starting the VM")


def _await_node(draft: Draft, machine: Machine) -> None:
    timeout, sighting = draft.config.timeouts.node_join, machine.contact.sighting
    provider_id = draft.spec(machine).provider_id
    if draft.has_waited(machine, Reason.JOINING, timeout):
        message = f"No Node with provider id {provider_id} became Ready within {timeout:g} s"
        _fail(draft, machine, Reason.NEVER_JOINED, message)
        return
    draft.wait(machine, Reason.JOINING, f"Waiting for a Ready Node with provider id {provider_id}")
    if sighting.seen is Seen.ABSENT or draft.reached(sighting.at + JOIN_POLL_SECONDS):
        draft.ask(machine, Call.OBSERVE)


def _fail(draft: Draft, machine: Machine, reason: Reason, message: str, *, gone: bool = False) -> None:
    draft.amend(machine, failure=Failure(format_time(draft.now), reason, message), gone=gone)
