"""A failover comes early only where no commit can be lost by that. Otherwise it is left to Kubernetes."""

import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import yaml

from cnpg_nstance.cnpg.status import STATUS_PORT
from cnpg_nstance.postgres.plan.vms.cut_off import STEADY_SECONDS
from cnpg_nstance.sandbox.objects import primaries
from tests.e2e import events
from tests.e2e.database import Database
from tests.e2e.expectations import assert_unharmed, ended_under_pods, promotions
from tests.e2e.stack import install
from tests.e2e.stack.cloud import ERROR

KUBELET_PORT, METRICS_PORT = 10250, 8082
# Five times what a hastened failover takes to begin.
TROUBLE_SECONDS = 22


def first(db, text, source=None):
    """When the timeline first said so, if it did."""
    entries = db.stack.timeline.entries
    return min((e.time for e in entries if text in e.text and source in (None, e.source)), default=None)


def entries_since(db, moment):
    return [entry for entry in db.stack.timeline.entries if entry.time > moment]


def was_early(db, vm, since):
    """Whether CloudNativePG began to fail over before Kubernetes had missed the VM's Node."""
    entries = entries_since(db, since)
    chosen = min(e.time for e in entries if e.source == "cluster" and "->" in e.text)
    return not any(e.text.startswith(f"{vm.name}: not Ready") and e.time < chosen for e in entries)


def assert_whole(db, outcome):
    assert (outcome.verdict.diverged, outcome.verdict.two_writers) == ((), ())
    assert outcome.settled, db.leftovers()


def test_a_failover_does_not_wait_for_the_node_to_time_out(new_stack):
    db = Database(new_stack())
    db.await_rest()
    vm = db.vm_of(db.primary)
    outcome = events.play(db, events.power_off_the_primary)
    died = first(db, "a power loss")
    # Replication is asynchronous, so a commit of the VM's last second may die with it, and no other.
    assert [each for each in outcome.verdict.lost if each.done < died - 1] == []
    assert_whole(db, outcome)
    assert (ended_under_pods(db), promotions(db)) == ([], 1)
    assert was_early(db, vm, died)
    assert first(db, "LeaseEmptied")


def test_a_dead_host_under_a_synchronous_cluster(new_stack):
    """Its cloud gives errors, until the VM is said to run again."""
    db = Database(new_stack(boot_seconds=5), **events.SYNCHRONOUS)
    db.await_rest()
    vm = db.vm_of(old := db.primary)

    def trouble(db):
        events.kill_the_primarys_host(db, says=ERROR)
        db.stack.wait(lambda: db.primary != old, "the failover")
        db.application.await_service(["held", "fresh"])
        db.stack.wait(lambda: first(db, "EndingHungVM"), "the request to delete its VM")
        assert first(db, "out of service") is None
        vm.state = "running"

    outcome = events.play(db, trouble)
    assert_unharmed(db, outcome)
    assert (was_early(db, vm, outcome.began), promotions(db)) == (True, 1)


def test_a_synchronous_primary_that_is_cut_off_with_a_client_beside_it(new_stack):
    """It comes back before Kubernetes has missed it, and keeps its VM."""
    db = Database(new_stack(boot_seconds=5), **events.SYNCHRONOUS)
    db.await_rest()
    vm = db.vm_of(old := db.primary)

    def trouble(db):
        with db.client_beside_the_primary():
            with dropping(db):
                db.stack.wait(lambda: db.primary != old, "the failover")
                db.application.await_service(["held", "fresh"])
            db.await_settled()

    outcome = events.play(db, trouble)
    assert_unharmed(db, outcome)
    assert (was_early(db, vm, outcome.began), promotions(db), db.vm_of(old)) == (True, 1, vm)


def test_an_asynchronous_primary_that_stays_cut_off_is_left_to_kubernetes_and_then_ended(new_stack):
    """Its termination is slow, and a client beside it commits for as long as it runs."""
    db = Database(stack := new_stack(boot_seconds=5))
    stack.cloud.termination_seconds = 20
    vm = db.vm_of(old := db.primary)

    def trouble(db):
        with db.client_beside_the_primary():
            db.step("cut off")
            stack.call(vm.drop_packets(on=True))
            stack.wait(lambda: vm.ended_by, "the end of its VM")

    outcome = events.play(db, trouble)
    cut, entries = first(db, "cut off", "TEST"), entries_since(db, outcome.began)
    assert (was_early(db, vm, cut), first(db, "LeaseEmptied"), db.primary != old) == (False, None, True)
    promoted = min(
        e.time for e in entries if e.source == "cluster" and e.text.endswith(f"primary {db.primary}")
    )
    # Its replacement is not waited for.
    assert (
        promoted
        < first(db, f"{vm.name} is to be deleted")
        < first(db, f"{db.vm_of(old).name}: Ready", "node")
    )
    # As under CloudNativePG alone, what it commits once it is cut off is lost. Nothing else is.
    lost = outcome.verdict.lost
    assert [
        each for each in lost if each.done < cut - 1 or (each.client != "beside" and each.done > cut + 1)
    ] == []
    assert (outcome.verdict.diverged, outcome.settled) == ((), True)


def test_an_orderly_stop_with_open_connections(new_stack):
    """First PostgreSQL stops before Kubernetes misses the Node. Then the guest has to kill it, after that."""
    event = events.EVENTS["stop"]
    db = event.create(new_stack(boot_seconds=5))
    db.await_rest()
    vm = db.vm_of(db.primary)
    outcome = events.play(db, event.act)
    assert_unharmed(db, outcome)
    assert was_early(db, vm, outcome.began)
    # Before its shard had missed it.
    assert first(db, "VMOff") < first(db, f"{vm.name} is to be deleted")

    db.change(smartShutdownTimeout=180)
    db.await_rest()
    vm = db.vm_of(db.primary)
    outcome = events.play(db, lambda db: db.stack.call(db.stack.cloud.stop(vm, patience=70)))
    off = first(db, f"{vm.name} is ended")
    assert [each for each in outcome.verdict.lost if each.done < off - 1] == []
    assert_whole(db, outcome)
    assert not was_early(db, vm, outcome.began)
    assert any("LeaseEmptied" in each.text for each in entries_since(db, off))


def test_a_single_instance_gets_its_vm_before_its_node_times_out(happen):
    db, outcome = happen("power-off-single")
    assert_unharmed(db, outcome)
    old = next(vm for vm in db.stack.cloud.vms.values() if vm.ended_by == "a power loss")
    assert first(db, f"{old.name}: gone", "node") < first(db, f"{db.vm_of('db-1').name}: Ready", "node")


@contextmanager
def dropping(db, vm=None, **which):
    vm = vm or db.vm_of(db.primary)
    db.step(f"drop the packets of {vm.name}: {which or 'all'}")
    db.stack.call(vm.drop_packets(on=True, **which))
    yield
    db.stack.call(vm.drop_packets(on=False, **which))


@contextmanager
def amnesia(db):
    async def switch(on):
        for shard in db.stack.cloud.shards.values():
            shard.core.lose_instances() if on else shard.core.recover_instances()

    db.step("the shards lose their rows")
    db.stack.call(switch(True))
    yield
    db.stack.call(switch(False))


def status_calls(db):
    calls = (call for shard in db.stack.cloud.shards.values() for call in list(shard.core.calls))
    return sum(call.rpc == "GetInstanceStatus" for call in calls)


def endure(db, trouble):
    """Plays it, and returns how often the plugin asked the cloud. Nothing else may come of it."""
    pods, before = {name: pod["metadata"]["uid"] for name, pod in db.pods.items()}, status_calls(db)
    assert_unharmed(db, events.play(db, trouble))
    assert {name: pod["metadata"]["uid"] for name, pod in db.pods.items()} == pods
    assert (promotions(db), first(db, "out of service"), first(db, "LeaseEmptied")) == (0, None, None)
    return status_calls(db) - before


def holds_its_probe(stack):
    with closing(HTTPConnection(install.leader(stack)["status"]["podIP"], METRICS_PORT)) as connection:
        connection.request("GET", "/metrics")
        return b"\ncnpg_nstance_probes_held 1.0\n" in connection.getresponse().read()


def lasts(db):
    assert not db.stack.happens_within(TROUBLE_SECONDS, lambda: len(set(primaries(db.cluster))) > 1)


@pytest.fixture
def db(new_stack):
    return Database(new_stack())


def test_a_blocked_probe_costs_no_call(db):
    def trouble(db):
        with amnesia(db), dropping(db, port=KUBELET_PORT):
            lasts(db)

    assert endure(db, trouble) == 0


@pytest.mark.parametrize("shard", ["sound", "forgetful"])
def test_a_primary_that_only_its_clients_reach(new_stack, shard):
    # By default an isolated primary stops itself after 20 to 30 s, which is CloudNativePG's doing.
    db = Database(new_stack(), livenessProbeTimeout=60)

    def cut_off(db):
        with dropping(db, spare=db.stack.workers[0].address):
            lasts(db)

    def cut_off_and_denied(db):
        with amnesia(db):
            cut_off(db)

    assert endure(db, cut_off if shard == "sound" else cut_off_and_denied) > 0


def test_a_slow_api_server_with_a_blocked_probe_and_a_forgetful_shard(db):
    def trouble(db):
        with amnesia(db), dropping(db, port=KUBELET_PORT):
            for _ in range(5):
                db.stack.stall_api_server(4)
                time.sleep(0.3)  # a part of the event, and no wait for anything

    endure(db, trouble)


def test_what_must_not_fail_a_synchronous_cluster_over(new_stack):
    """One trouble after the other, each with a client beside the primary."""
    stack = new_stack(boot_seconds=5)
    db = Database(stack, livenessProbeTimeout=60, **events.SYNCHRONOUS)
    db.await_rest()
    vm, replica = db.vm_of(db.primary), db.vm_of(db.replicas[0])
    api_port = urlsplit(yaml.safe_load(stack.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]).port

    def freeze():
        stack.call(vm.freeze(12))

    def lose_the_api_server():
        with dropping(db, peer_port=api_port), dropping(db, port=KUBELET_PORT):
            lasts(db)

    def slow_api_server():
        with dropping(db, port=KUBELET_PORT):
            for _ in range(5):
                stack.stall_api_server(4)
                time.sleep(0.3)  # a part of the event, and no wait for anything

    def cut_off():
        with dropping(db):
            lasts(db)

    def cut_off_beside_a_replica_that_cannot_be_asked():
        with dropping(db, replica, port=STATUS_PORT):
            cut_off()
            recover()

    def cut_off_where_durability_is_only_preferred():
        db.change(postgresql={"synchronous": {"dataDurability": "preferred"}})
        recover()
        assert not stack.happens_within(STEADY_SECONDS, lambda: len(set(primaries(db.cluster))) > 1)
        cut_off()

    def recover():
        """A probe that has been broken for long takes a while to connect again."""
        stack.wait(lambda: holds_its_probe(stack), "the probe", 90)
        db.application.await_service(["held", "beside"])
        assert not stack.happens_within(5, lambda: len(set(primaries(db.cluster))) > 1)

    def troubles(db):
        with db.client_beside_the_primary():
            for trouble in (
                freeze,
                lose_the_api_server,
                slow_api_server,
                cut_off_beside_a_replica_that_cannot_be_asked,
                cut_off_where_durability_is_only_preferred,
            ):
                db.step(trouble.__name__)
                trouble()
                recover()

    assert endure(db, troubles) > 0
