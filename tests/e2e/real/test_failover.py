"""A VM that is off is failed over from at once. One that only seems so is left to Kubernetes."""

import time
from contextlib import contextmanager

import pytest

from cnpg_nstance.sandbox.objects import node_of, primaries
from tests.e2e import events
from tests.e2e.database import Database
from tests.e2e.expectations import assert_unharmed, ended_under_pods, promotions
from tests.e2e.stack import install

KUBELET_PORT = 10250
# Five times what a hastened failover takes to begin.
TROUBLE_SECONDS = 22


def first(db, text, source=None):
    """When the timeline first said so, if it did."""
    entries = db.stack.timeline.entries
    return min((e.time for e in entries if text in e.text and source in (None, e.source)), default=None)


@pytest.mark.parametrize("name", ["power-off", "power-off-plain"])
def test_a_failover_does_not_wait_for_the_node_to_time_out(new_stack, name):
    db = events.EVENTS[name].create(new_stack(events.EVENTS[name].plugin))
    db.await_rest()
    outcome = events.play(db, events.power_off_the_primary)
    verdict, died = outcome.verdict, first(db, "a power loss")
    # Replication is asynchronous, so a commit of the VM's last second may die with it, and no other.
    assert [each for each in verdict.lost if each.done < died - 1] == []
    assert (verdict.diverged, verdict.two_writers) == ((), ())
    assert outcome.settled, db.leftovers()
    assert (ended_under_pods(db), promotions(db)) == ([], 1)

    (vm,) = (vm for vm in db.stack.cloud.vms.values() if vm.ended_by == "a power loss")
    entries = [entry for entry in db.stack.timeline.entries if entry.time > died]
    chosen = min(e.time for e in entries if e.source == "cluster" and "->" in e.text)
    assert [e for e in entries if e.text.startswith(f"{vm.name}: not Ready") and e.time < chosen] == []
    assert bool(first(db, "LeaseEmptied")) == (name == "power-off")


def test_a_single_instance_gets_its_vm_before_its_node_times_out(happen):
    db, outcome = happen("power-off-single")
    assert_unharmed(db, outcome)
    old = next(vm for vm in db.stack.cloud.vms.values() if vm.ended_by == "a power loss")
    assert first(db, f"{old.name}: gone", "node") < first(db, f"{db.vm_of('db-1').name}: Ready", "node")


@contextmanager
def dropping(db, **which):
    vm = db.vm_of(db.primary)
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


def lasts(db):
    assert not db.stack.happens_within(TROUBLE_SECONDS, lambda: len(set(primaries(db.cluster))) > 1)


@pytest.fixture
def db(new_stack):
    return Database(new_stack(install.service_with_the_lease_right))


def test_a_blocked_probe_costs_no_call(db):
    def trouble(db):
        with amnesia(db), dropping(db, port=KUBELET_PORT):
            lasts(db)

    assert endure(db, trouble) == 0


@pytest.mark.parametrize("shard", ["sound", "forgetful"])
def test_a_primary_that_only_its_clients_reach(new_stack, shard):
    # By default an isolated primary stops itself after 20 to 30 s, which is CloudNativePG's doing.
    db = Database(new_stack(install.service_with_the_lease_right), livenessProbeTimeout=60)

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


def test_a_primary_that_stays_cut_off_is_left_to_kubernetes(db):
    old, node = db.primary, node_of(db.pods[db.primary])

    def trouble(db):
        with dropping(db):
            db.stack.wait(lambda: db.primary != old, "the failover")
        # It has stopped itself, by a smart shutdown that waits three minutes for the sessions that it lost.
        db.await_settled()

    began = time.monotonic()
    outcome = events.play(db, trouble)
    entries = [entry for entry in db.stack.timeline.entries if entry.time > began]
    timed_out = min(e.time for e in entries if e.text.startswith(f"{node}: not Ready"))
    assert timed_out < min(e.time for e in entries if e.source == "cluster" and "->" in e.text)
    assert (outcome.verdict.two_writers, outcome.verdict.diverged, outcome.settled) == ((), (), True)
    assert (first(db, "out of service"), first(db, "LeaseEmptied"), promotions(db)) == (None, None, 1)
