"""Where the plugin is slower than it could be. The test states the right result."""

from tests.e2e.expectations import expect_none, known_fault


@known_fault("The plugin asks a shard about a VM only once Kubernetes has given up on its Node")
def test_a_failover_does_not_wait_for_the_node_to_time_out(happen):
    db, outcome = happen("power-off")
    assert outcome.settled, db.leftovers()
    (vm,) = (vm for vm in db.stack.cloud.vms.values() if vm.ended_by == "a power loss")
    entries = db.stack.timeline.entries
    (died,) = (entry.time for entry in entries if "a power loss" in entry.text)
    timed_out = [e.time for e in entries if e.time > died and e.text.startswith(f"{vm.name}: not Ready")]
    chosen = min(e.time for e in entries if e.time > died and e.source == "cluster" and "->" in e.text)
    expect_none(
        [f"a replica was chosen only after {chosen - died:.0f} s"] * any(t < chosen for t in timed_out)
    )
