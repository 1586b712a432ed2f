"""One edit costs one switchover, PostgreSQL follows its VM, and no hold of ours delays a failover."""

from datetime import UTC, datetime, timedelta

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS, NAMESPACES
from cnpg_nstance.sandbox.objects import phase, ready
from cnpg_nstance.text.values import parse_quantity
from tests.e2e import events, resizes
from tests.e2e.database import NAME, NAMESPACE, Database
from tests.e2e.expectations import assert_unharmed, ended_under_pods, promotions

# What the Cluster's phase says while CloudNativePG restarts an instance by itself.
OF_A_ROLLOUT = ("Upgrading cluster", "is being restarted")


def rollouts(db):
    said = (entry.text for entry in db.stack.timeline.entries if entry.source == "cluster")
    return [text for text in said if any(words in text for words in OF_A_ROLLOUT)]


def setting(db, name):
    return {db.psql(instance, f"SHOW {name}").strip() for instance in db.pods}


def uids(db):
    return {pod["metadata"]["uid"] for pod in db.pods.values()}


@pytest.mark.parametrize("name", resizes.ONE_EDITS)
def test_one_edit_up_and_down(new_stack, name):
    event = resizes.ONE_EDITS[name]
    db = event.create(new_stack(boot_seconds=5))
    for count, buffers in enumerate(("768MB", "256MB"), start=1):
        assert_unharmed(db, events.play(db, event.act))
        assert (rollouts(db), promotions(db), setting(db, "shared_buffers")) == ([], count, {buffers})
    bought = [vm.instance_type for vm in db.stack.cloud.vms.values() if vm.instance_id]
    assert bought == [size for size in ("small", "large", "small") for _ in range(db.instances)]


def test_a_primary_that_dies_during_the_hold_is_failed_over_from(new_stack):
    event = resizes.HELD_FAILOVERS["power-off-held"]
    db = event.create(stack := new_stack())
    db.await_rest()
    outcome = events.play(db, event.act)
    died = next(entry.time for entry in stack.timeline.entries if "a power loss" in entry.text)
    # Replication is asynchronous, so a commit of the VM's last second may die with it, and no other.
    assert [each for each in outcome.verdict.lost if each.done < died - 1] == []
    assert (outcome.verdict.two_writers, outcome.settled, ended_under_pods(db)) == ((), True, [])
    assert (rollouts(db), setting(db, "shared_buffers")) == ([], {"768MB"})


def test_postgresql_follows_its_vm(new_stack):
    stack = new_stack(boot_seconds=5)
    restricted = {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    stack.kube.patch(NAMESPACES, "", NAMESPACE, {"metadata": restricted})
    own = {"parameters": {"work_mem": "3MB"}}
    db = Database(stack, instances=2, parameters={"sizing": "auto"}, postgresql=own)

    def assert_sized(gibibytes):
        (buffers,) = setting(db, "shared_buffers")
        for name, pod in db.pods.items():
            node = stack.watches.nodes.get("", db.vm_of(name).name)
            memory = parse_quantity(node["status"]["allocatable"]["memory"])
            assert memory == pytest.approx(parse_quantity(f"{gibibytes}Gi"), rel=0.06)
            assert parse_quantity(buffers.replace("B", "i")) == pytest.approx(memory / 4, rel=0.01)
            request = parse_quantity(pod["spec"]["containers"][0]["resources"]["requests"]["memory"])
            assert request == pytest.approx(0.8 * memory, rel=0.01)
        assert (setting(db, "work_mem"), rollouts(db)) == ({"3MB"}, [])

    assert_sized(2)
    assert_unharmed(db, events.play(db, resizes.resize))
    assert_sized(4)

    db.step("leave the plugin")
    stack.kube.patch(CLUSTERS, NAMESPACE, NAME, {"spec": {"plugins": None}})
    before, (replica,) = uids(db), db.replicas
    stack.add_worker(db.vm_of(replica).zone)
    stack.kubectl("delete", "pod", replica, "--wait=false")
    stack.wait(lambda: len(uids(db) - before) == 1 and all(map(ready, db.pods.values())), "a plain pod")
    assert db.psql(replica, "SHOW shared_buffers").strip() == "128MB"


def test_the_window_holds_a_restart_for_new_requests(new_stack):
    later = datetime.now(UTC) + timedelta(hours=6)
    closed = {"maintenanceWindow": f"daily {later:%H}:00-{later:%H}:30"}
    db = Database(new_stack(boot_seconds=5), instances=2, parameters=closed, primaryUpdateMethod="switchover")
    stack, before = db.stack, uids(db)
    db.step("new requests")
    stack.kube.patch(CLUSTERS, NAMESPACE, NAME, {"spec": {"resources": resizes.SPECS["small"]["resources"]}})
    stack.wait(lambda: "OutsideWindow" in db.reasons(), "the wait")
    assert not stack.happens_within(20, lambda: uids(db) != before or rollouts(db))
    assert phase(db.cluster) == "Cluster in healthy state"

    db.step("the window opens")
    opens = datetime.now(UTC) + timedelta(seconds=10)
    window = f"daily {opens:%H:%M}-{opens + timedelta(hours=1):%H:%M}"
    stanza = {"name": names.PLUGIN, "parameters": {"instanceType": "small", "maintenanceWindow": window}}
    stack.kube.patch(CLUSTERS, NAMESPACE, NAME, {"spec": {"plugins": [stanza]}})
    stack.wait(lambda: uids(db).isdisjoint(before) and db.is_settled(), "CloudNativePG's rollout")
    assert rollouts(db)
