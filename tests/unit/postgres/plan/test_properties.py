"""Whatever state a Cluster is in, no plan breaks the product's promises."""

import random

import pytest
from msgspec.structs import replace

from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model import actions as do
from cnpg_nstance.postgres.plan.planner import plan
from tests.harness.random_scenes import CLOSED, random_scene
from tests.harness.snapshots import NOW

DELETING_CALLS = (do.Call.DESTROY, do.Call.ACKNOWLEDGE, do.Call.SHRINK_GROUP)


def harm_of_discarding(snapshot, claim, earlier):
    cluster, host = snapshot.cluster, {}
    for each in snapshot.claims:
        nodes = snapshot.volumes[each.volume].hosts or {
            p.node for p in snapshot.pods if p.instance == each.instance
        }
        host[each.instance] = next((m for m in snapshot.machines if m.node_name in nodes), None)
    pods = [pod for pod in snapshot.pods if pod.instance == claim.instance and pod.node]
    if any(not is_a_removed_extra(snapshot, pod, earlier) for pod in pods):
        return "under a running pod"
    if host[claim.instance] and is_lost(host[claim.instance]):
        others = (m for name, m in host.items() if name != claim.instance)
        return "" if any(not (m and is_lost(m)) for m in others) else "of the last copy"
    if cluster.is_primary(claim.instance) or cluster.switching:
        return "of a primary"
    vm = host.get(cluster.current_primary)
    serves = any(pod.instance == cluster.current_primary and pod.ready for pod in snapshot.pods)
    if not (serves and vm and vm.ready):
        return "without a healthy primary"
    in_doubt = vm.record.genuine and (vm.spec.notice or vm.contact.sighting.seen is not Seen.ALIVE)
    return "while the primary's VM is under notice, or not seen running" if in_doubt else ""


def is_a_removed_extra(snapshot, pod, earlier):
    """The deleted pod of a surge's extra replica that is down. On a silent Node, it would never go."""
    surge, node = snapshot.cluster.surge, snapshot.nodes.get(pod.node)
    extra = surge is not None and pod.instance not in (surge.leaving, *surge.staying)
    deleted = pod.meta.deleting or any(isinstance(a, do.StopPod) and a.pod is pod for a in earlier)
    return extra and deleted and not (pod.ready and node and node.ready)


def is_lost(machine):
    """Or about to be recorded as such."""
    return machine.lost or (not machine.ready and machine.contact.sighting.seen is Seen.ABSENT)


def broken_promises(snapshot, actions):
    cluster = snapshot.cluster
    machines = {machine.name: machine for machine in snapshot.machines}
    serving = {pod.instance for pod in snapshot.pods if pod.ready}
    for index, action in enumerate(actions):
        machine = machines[action.record.meta.name] if hasattr(action, "record") else None
        if machine and not machine.record.genuine and not isinstance(action, do.Report | do.Forget):
            yield f"acts on a foreign record: {action}"
        if isinstance(action, do.AskShard) and action.call in DELETING_CALLS:
            if machine.pods or machine.local_volumes or (machine.node and machine.node.attached_volumes):
                yield f"deletes a VM in use: {action}"
            if not action.needs_fresh_read:
                yield "deletes on a cached read"
        if isinstance(action, do.Forget) and machine.record.genuine and not machine.spec.gone:
            yield f"forgets a VM that may exist: {action}"
        if isinstance(action, do.DeleteClaim) and (
            harm := harm_of_discarding(snapshot, action.claim, actions[:index])
        ):
            yield f"discards data {harm}: {action}"
        if isinstance(action, do.SetFences) and not set(cluster.fences.instances) <= set(
            action.fences.instances
        ):
            yield f"lifts a person's fence: {action}"
        if isinstance(action, do.StopPod) and action.how is do.Stop.EVICT:
            if cluster.is_primary(action.pod.instance):
                yield f"evicts the primary: {action}"
            if action.pod.ready and {claim.instance for claim in snapshot.claims} - serving:
                yield f"evicts while another instance is down: {action}"
        if isinstance(action, do.EditNode) and action.cordon is False and not action.node.cordoned_by_us:
            yield f"lifts a person's cordon: {action}"
        if isinstance(action, do.DeleteNode) and not any(
            m.node is action.node and is_lost(m) for m in machines.values()
        ):
            yield f"deletes the Node of a live VM: {action}"
    evictions = [a for a in actions if isinstance(a, do.StopPod) and a.how is do.Stop.EVICT and a.pod.ready]
    if len(evictions) > 1:
        yield f"evicts two at once: {evictions}"


def broken_by_a_surge(snapshot, actions):
    cluster = snapshot.cluster
    writes = [
        each for each in actions if isinstance(each, do.Scale | do.SetSurge | do.SetFences | do.EndEvacuation)
    ]
    if len(writes) > 1:
        yield f"writes to the Cluster twice: {writes}"
    for action in (each for each in actions if isinstance(each, do.Scale)):
        surge = cluster.surge
        if surge is None or {action.instances, cluster.instances} != {surge.instances, surge.instances + 1}:
            yield f"scales to a number that it has not recorded: {action}"
        elif action.instances > cluster.instances:
            if not any(m.ready and not m.pods and m.notes.planned for m in snapshot.machines):
                yield "adds an instance that has no VM"
        elif len(snapshot.claims) > action.instances:  # CloudNativePG will remove a replica
            serving = [p for p in snapshot.pods if p.ready and p.node and snapshot.nodes[p.node].ready]
            if len(serving) < action.instances or cluster.current_primary not in {
                p.instance for p in serving
            }:
                yield "scales down while the instances that stay are not all up"


def broken_by_an_evacuation(snapshot, actions):
    leaving = set(snapshot.cluster.evacuating)
    if any(isinstance(each, do.EndEvacuation) for each in actions):
        with_data = {claim.instance for claim in snapshot.claims}
        if any(m.spec.shard in leaving and with_data & set(m.pods) for m in snapshot.machines):
            yield "ends an evacuation with an instance in the zone"
    for action in (each for each in actions if isinstance(each, do.CreateVm)):
        evacuates = action.notes.planned and not action.spec.instance and not snapshot.cluster.parameters
        if evacuates and action.spec.shard in leaving and not any(m.spec.notice for m in snapshot.machines):
            yield f"evacuates into the zone: {action}"


def broken_in_a_closed_window(snapshot, actions):
    cluster = snapshot.cluster
    if cluster.parameters.get("maintenanceWindow") != CLOSED or cluster.surge:
        return
    serving = {pod.node for pod in snapshot.pods if pod.ready and not pod.meta.deleting}
    for machine in (m for m in snapshot.machines if m.ready and m.node_name in serving and not m.spec.notice):
        for action in actions:
            if isinstance(action, do.EditNode) and action.cordon and action.node is machine.node:
                yield f"cordons outside the window: {action}"
            stops = isinstance(action, do.StopPod) and action.pod.node == machine.node_name
            if stops and not machine.cordoned_by_us:
                yield f"stops outside the window: {action}"


def broken_for_a_pooler(snapshot, actions):
    cluster, kinds = snapshot.cluster, set(map(type, actions))
    for pooler in snapshot.poolers:
        if do.ResumePooler in kinds and pooler.our_pause is None:
            yield "ends a person's pause"
        if do.PausePooler in kinds and (pooler.paused or not pooler.pausable):
            yield "pauses a Pooler that it must leave alone"
        if pooler.our_pause and pooler.our_pause < NOW - 60 and do.ResumePooler not in kinds:
            yield "keeps a Pooler paused past the limit"
        primary = next((p for p in snapshot.pods if p.instance == cluster.current_primary and p.ready), None)
        machine = next((m for m in snapshot.machines if primary and m.node_name == primary.node), None)
        fences = any(isinstance(a, do.SetFences) and cluster.current_primary in a.added for a in actions)
        calm = machine and machine.ready and not (machine.spec.notice or cluster.switching)
        if fences and calm and pooler.pausable and not pooler.paused:
            yield "stops the primary before its Pooler is paused"


OF_A_CLUSTER = (broken_by_a_surge, broken_by_an_evacuation, broken_in_a_closed_window, broken_for_a_pooler)


@pytest.mark.parametrize("seed", range(2))
def test_no_plan_breaks_a_promise(seed):
    rng, kinds = random.Random(seed), set()
    for case in range(6000):
        snapshot = random_scene(rng).snapshot()
        actions = plan(snapshot).actions
        checks = (broken_promises, *(OF_A_CLUSTER if snapshot.cluster else ()))
        assert [each for check in checks for each in check(snapshot, actions)] == [], f"case {case}"
        kinds |= {getattr(action, "call", getattr(action, "how", type(action))) for action in actions}
    # Or the checks above had nothing to check.
    assert kinds >= {
        *DELETING_CALLS,
        do.DeleteClaim,
        do.DeleteNode,
        do.Stop.EVICT,
        do.Forget,
        do.CreateVm,
        do.SetFences,
        *(do.Scale, do.SetSurge, do.EndEvacuation, do.PausePooler, do.ResumePooler),
    }


def test_the_order_in_which_objects_are_listed_changes_no_plan():
    rng = random.Random(7)
    for _ in range(500):
        snapshot = random_scene(rng).snapshot()
        reversed_lists = replace(snapshot, pods=snapshot.pods[::-1], claims=snapshot.claims[::-1])
        assert plan(reversed_lists) == plan(snapshot)
