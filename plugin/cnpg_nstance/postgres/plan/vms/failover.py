"""Letting CloudNativePG fail over from a VM that is off, without waiting for Kubernetes to miss its Node.

CloudNativePG waits for as long as the primary's pod reads Ready. So we remove that pod, and it does the rest:
its own election, `failoverDelay` and quorum check.
"""

from collections.abc import Iterator

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.kube.nodes import HALTED
from cnpg_nstance.nstance.sighting import STOPPING
from cnpg_nstance.postgres.plan.model.actions import (
    Call,
    EditNode,
    Effect,
    EmptyLease,
    Probe,
    Stop,
    StopPod,
    Why,
)
from cnpg_nstance.postgres.plan.model.calls import ask
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe import liveness, suspects, wal
from cnpg_nstance.postgres.plan.observe.view import View

# The answer about a canary brings a new plan only for the canary's own Cluster.
CANARY_SECONDS = 0.5
POLL_SECONDS = 2
# A guest that shuts down is off by then.
STOPPING_SECONDS = 300


def probes(view: View) -> tuple[Probe, ...]:
    """During a switchover, the death of either primary would hold it up."""
    if view.cluster.stanza is not Stanza.ENABLED:
        return ()
    period, synchronous = view.cluster.lease_renewal_seconds, view.cluster.replicates_every_commit
    return tuple(
        Probe(
            vm.spec.instance_id,
            vm.node_name,
            vm.node.kubelet,
            each.name,
            each.running[0].ip,
            period,
            synchronous,
        )
        for each in view.instances
        if view.is_primary(each) and each.running and (vm := each.home)
        if vm.ready and vm.node and vm.node.kubelet
    )


def ask_about_suspect(view: View, machine: Machine) -> tuple[Effect, ...]:
    since = machine.contact.suspected_at
    if not since or machine.spec.gone:
        return ()
    if machine.ready and not suspects.replicas_have_answered(view.snapshot, machine):
        wal.have_answered(view, within=wal.FRESH_SECONDS, since=since)
    if liveness.canary_to_ask(view.snapshot, machine):
        view.clock.look_again(CANARY_SECONDS)
    last = machine.contact.sighting.at
    due = last < since or last <= suspects.canary_has_vouched(view.snapshot, machine)
    # The cloud may lag. But many suspects have more likely one cause, and a throttled cloud can cost a VM.
    if view.snapshot.suspects < liveness.MANY:
        due = due or view.clock.reached(last + max((last - since) / 4, POLL_SECONDS))
    return ask(view.clock, machine, Call.OBSERVE, at_once=due)


def hasten(view: View, machine: Machine) -> Iterator[Effect]:
    """Nothing, unless the VM is halted and still has a pod."""
    node, cluster = machine.node, view.cluster
    pods = [
        pod for pod in view.snapshot.pods if pod.meta.name in machine.pods and pod.node == machine.node_name
    ]
    still_off = suspects.is_stopped(machine) and suspects.has_fresh_answer(view.snapshot, machine)
    if not (machine.notes.halted and pods and (machine.spec.gone or still_off)):
        return
    # The taint first, or the next pod could be scheduled onto the dead Node.
    if node and not node.has_taint(HALTED):
        yield EditNode(node, taints=(*node.taints, HALTED), disturbs=True)
    for pod in pods:
        # The Lease before the pod, while the holder's name can only mean the dead one.
        if cluster.is_primary(pod.meta.name) and cluster.instances > 1:
            yield _empty_lease(view, pod.meta.name)
        why = Why("Halted", f"Removing pod {pod.meta.name}, whose VM is off", warning=True)
        yield StopPod(pod, Stop.FORCE, why=why)


def is_shutting_down(view: View, machine: Machine) -> bool:
    """The primary may still be sending its last commits to the replicas. A deletion would cut that short."""
    cluster, sighting = view.cluster, machine.contact.sighting
    leads = cluster.current_primary in machine.pods and cluster.instances > 1
    return leads and sighting.detail == STOPPING and not view.clock.reached(sighting.since + STOPPING_SECONDS)


def free_the_lease(view: View, machine: Machine) -> Iterator[Effect]:
    """Once the Node is not Ready, CloudNativePG fails over by itself. It need not wait for a VM that is off.

    Its status does not show that failover reliably: it goes back and forth while any replica gets WAL.
    """
    if not _may_hold_the_lease(view, machine):
        return
    is_stale = view.clock.reached(machine.contact.sighting.at + POLL_SECONDS)
    yield from ask(view.clock, machine, Call.OBSERVE, at_once=is_stale)
    if suspects.is_off(machine) and not is_stale:
        yield _empty_lease(view, view.cluster.current_primary)


def is_asked_again(view: View, machine: Machine) -> bool:
    """Its deletion waits for that answer, since afterwards the cloud can no longer say that it is off."""
    return _may_hold_the_lease(view, machine) and view.clock.reached(
        machine.contact.sighting.at + POLL_SECONDS
    )


def _may_hold_the_lease(view: View, machine: Machine) -> bool:
    cluster = view.cluster
    is_left = cluster.instances > 1 and cluster.current_primary in machine.pods and machine.silent
    if not is_left or machine.notes.halted or cluster.stanza is not Stanza.ENABLED:
        return False
    many = liveness.silent_together(view.snapshot, machine) >= liveness.MANY
    return not (many or view.clock.waited(machine, Timer.SILENT, STOPPING_SECONDS))


def _empty_lease(view: View, holder: str) -> EmptyLease:
    why = Why("LeaseEmptied", f"Emptied the primary Lease of {holder}, whose VM is off")
    return EmptyLease(view.cluster, holder, why=why)
