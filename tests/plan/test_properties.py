"""Whatever state a Cluster is in, no plan breaks the product's promises."""

import random

import pytest
from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.fences import Fences
from cnpg_nstance.nstance.sighting import Seen, Sighting
from cnpg_nstance.postgres.plan.model import actions as do
from cnpg_nstance.postgres.plan.planner import plan
from tests.support.snapshots import NOW, ZONES, Scene, notice

DELETING_CALLS = (do.Call.DESTROY, do.Call.ACKNOWLEDGE, do.Call.SHRINK_GROUP)


def random_scene(rng):
    count = rng.randint(1, 4)
    scene = Scene(count, local=rng.random() < 0.4)

    def successor(n):
        scene.add_vm(10 + n, f"db-{n}", ZONES[(n - 1) % 3], "large", labelled=rng.random() < 0.7)

    def emptied(n):
        scene.without("pods", n).with_("nodes", n, labels={})

    def about_to_stop(n):
        scene.with_cluster(parameters={"instanceType": "large"}).cordoned(n)
        successor(n)

    def left_for_its_group_mate(n):
        successor(n)
        for each in (n, 10 + n):
            scene.with_spec(each, mode="groups", group=f"group{n}")
        scene.with_("records", n, deleting=True).with_("nodes", n, labels={})
        if n in scene.pods and not scene.volumes[n].hosts and rng.random() < 0.7:
            scene.with_("pods", n, node=f"node{10 + n}")

    upsets = [
        lambda n: scene.with_cluster(
            parameters={"instanceType": "large", "rebuildReplicas": rng.choice(["true", ""])}
        ),
        lambda n: scene.with_cluster(target_primary=f"db-{n}"),
        lambda n: scene.with_cluster(current_primary=f"db-{n}", target_primary=f"db-{n}"),
        lambda n: scene.with_cluster(instances=n),
        lambda n: scene.with_cluster(stanza=rng.choice(list(Stanza))),
        lambda n: scene.with_cluster(hibernating=True, hibernated=True),
        lambda n: scene.with_facts(cluster=None),
        lambda n: scene.with_spec(n, notice=notice(rng.choice([5, 120, 900]))),
        lambda n: scene.with_spec(n, replace=True).cordoned(n),
        lambda n: scene.with_spec(n, assume_lost=True),
        lambda n: scene.with_spec(n, gone=True).with_("nodes", n, ready=False),
        lambda n: scene.with_("records", n, deleting=True),
        lambda n: scene.with_("records", n, genuine=False),
        lambda n: scene.with_("nodes", n, ready=False),
        lambda n: scene.with_("nodes", n, attached_volumes=1),
        lambda n: scene.with_("volumes", n, bound=False, retained=rng.random() < 0.5).without("claims", n),
        lambda n: scene.cordoned(n, by_us=rng.random() < 0.5),
        lambda n: scene.seen(
            n, Sighting(rng.choice([Seen.ABSENT, Seen.UNCLEAR]), at=NOW - 60, since=NOW - 99, count=5)
        ),
        lambda n: n in scene.pods and scene.with_("pods", n, ready=False, deleting=rng.random() < 0.5),
        lambda n: n in scene.pods and scene.pending(n),
        lambda n: scene.with_cluster(fences=Fences((f"db-{n}",))),
        lambda n: scene.with_spec(n, notice=notice(20, NOW - 100)).cordoned(n),
        emptied,
        successor,
        about_to_stop,
        left_for_its_group_mate,
    ]
    for n in range(1, count + 1):
        if rng.random() < 0.7:
            scene.seen(n, Sighting(Seen.ALIVE, "running", at=NOW, since=NOW, count=1))
    for _ in range(rng.randint(1, 9)):
        rng.choice(upsets)(rng.randint(1, count))
    return scene


def harm_of_discarding(snapshot, claim):
    cluster, host = snapshot.cluster, {}
    for each in snapshot.claims:
        nodes = snapshot.volumes[each.volume].hosts or {
            p.node for p in snapshot.pods if p.instance == each.instance
        }
        host[each.instance] = next((m for m in snapshot.machines if m.node_name in nodes), None)
    if any(pod.instance == claim.instance and pod.node for pod in snapshot.pods):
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


def is_lost(machine):
    """Or about to be recorded as such."""
    return machine.lost or (not machine.ready and machine.contact.sighting.seen is Seen.ABSENT)


def broken_promises(snapshot, actions):
    cluster = snapshot.cluster
    machines = {machine.name: machine for machine in snapshot.machines}
    serving = {pod.instance for pod in snapshot.pods if pod.ready}
    for action in actions:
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
        if isinstance(action, do.DeleteClaim) and (harm := harm_of_discarding(snapshot, action.claim)):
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


@pytest.mark.parametrize("seed", range(2))
def test_no_plan_breaks_a_promise(seed):
    rng, kinds = random.Random(seed), set()
    for case in range(4000):
        snapshot = random_scene(rng).snapshot()
        actions = plan(snapshot).actions
        assert list(broken_promises(snapshot, actions)) == [], f"case {case}"
        kinds |= {getattr(action, "call", getattr(action, "how", type(action))) for action in actions}
    # Or the checks above had nothing to check.
    assert kinds >= {
        *DELETING_CALLS,
        do.DeleteClaim,
        do.DeleteNode,
        do.Stop.EVICT,
        do.Forget,
        do.Buy,
        do.SetFences,
    }


def test_the_order_in_which_objects_are_listed_changes_no_plan():
    rng = random.Random(7)
    for _ in range(500):
        snapshot = random_scene(rng).snapshot()
        reversed_lists = replace(snapshot, pods=snapshot.pods[::-1], claims=snapshot.claims[::-1])
        assert plan(reversed_lists) == plan(snapshot)
