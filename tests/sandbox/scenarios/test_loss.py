"""VMs that die, and shards that only seem to say so."""

import pytest

from cnpg_nstance.kube.resources import CLAIMS, NODES, PODS
from cnpg_nstance.sandbox.objects import ready
from tests.harness.database import LOCAL


def test_a_killed_vm_is_replaced_in_its_zone_under_a_replica_and_under_the_primary(db, sandbox):
    nodes, zones, claims = db.create().settled().nodes(), db.zones(), db.uids(CLAIMS)
    sandbox.kill(nodes["db-3"])
    db.moved_from([nodes["db-3"]])
    assert db.primary() == "db-1"

    # With the shard down nothing of ours can happen first, and the failover does not need it.
    with sandbox.shard(zones["db-1"], "down"):
        sandbox.kill(nodes["db-1"])
        db.wait(lambda: db.primary() != "db-1", "the failover")
    db.moved_from([nodes["db-1"]])
    assert (db.zones(), db.uids(CLAIMS)) == (zones, claims)
    assert not db.node(nodes["db-1"])


def test_a_provider_error_or_a_silent_shard_proves_nothing(db, sandbox):
    ((instance, node),) = db.create(1).settled().nodes().items()
    vm, zone = db.vms()[0]["instance_id"], db.zones()[instance]

    def set_ready(status):
        condition = {"type": "Ready", "status": status}
        db.kube.patch(NODES, "", node, {"status": {"conditions": [condition]}}, subresource="status")

    def questions():
        return [
            c["time"]
            for c in sandbox.shard_calls()[calls:]
            if (c["rpc"], c["subject"]) == ("GetInstanceStatus", vm)
        ]

    calls = len(sandbox.shard_calls())
    with sandbox.fault("status_error", vm):
        set_ready("Unknown")
        db.wait(
            lambda: len(asked := questions()) > 3 and asked[-1] - asked[0] > 11,
            "more answers than proof takes",
        )
        assert "instance not found" in db.waits_for("NodeNotReady")
        with sandbox.shard(zone, "down"):
            db.wait(lambda: "unavailable:" in db.waits().get("NodeNotReady", ""), "the outage to show")
    set_ready("True")
    assert db.settled().nodes() == {instance: node}
    assert len(db.watcher.ledger()) == 1


@pytest.mark.thorough
def test_a_dark_zone_needs_a_persons_word_and_the_record_stays(db, sandbox):
    node, zone = db.create(2, storage=LOCAL).settled().nodes()["db-2"], db.zones()["db-2"]
    refused = sandbox.run("replace", "db-2", "-n", db.namespace, "--assume-lost")
    assert (refused.returncode, "is Ready" in refused.stderr) == (1, True)

    with sandbox.shard(zone, "down"):
        sandbox.kill(node)
        db.wait(lambda: "--assume-lost" in db.waits().get("NodeNotReady", ""), "the hint")
        assert db.node(node)
        db.replace("db-2", "--assume-lost")
        db.wait(lambda: node not in db.nodes().values() and db.is_healthy(), "a rebuild elsewhere")
        assert db.zones()[db.replicas()[0]] != zone
        assert db.record_on(node)
    db.settled()


@pytest.mark.thorough
def test_lost_local_volumes_are_rebuilt_from_the_primary(db, sandbox):
    nodes, claims = db.create(2, storage=LOCAL).settled().nodes(), db.uids(CLAIMS)
    sandbox.kill(nodes["db-2"])
    db.moved_from([nodes["db-2"]])
    assert db.uids(CLAIMS)["db-1"] == claims["db-1"]

    claims, (rebuilt,) = db.uids(CLAIMS), db.replicas()
    sandbox.kill(nodes["db-1"])
    db.moved_from(nodes.values())
    assert (db.primary(), db.uids(CLAIMS)[rebuilt]) == (rebuilt, claims[rebuilt])


@pytest.mark.thorough
def test_the_primary_returns_beside_a_pod_that_cannot_end_on_a_hung_vm(db, sandbox):
    nodes, claims = db.create(2, storage=LOCAL).settled().nodes(), db.uids(CLAIMS)
    pods = db.uids()
    with sandbox.fault("hang", nodes["db-2"]):
        db.waits_for("NodeNotReady")
        for instance in ("db-2", "db-1"):
            db.kube.delete(PODS, db.namespace, instance)
        db.wait(lambda: db.uids().get("db-1", pods["db-1"]) != pods["db-1"], "the primary's next pod")
        assert db.uids()["db-2"] == pods["db-2"]
        db.wait(lambda: ready(db.pods()["db-1"]), "the primary to serve")
    assert (db.settled().nodes(), db.primary(), db.uids(CLAIMS)) == (nodes, "db-1", claims)


def test_the_lost_only_copy_keeps_its_claims_and_points_to_a_restore(db, sandbox):
    (node,) = db.create(1, storage=LOCAL).settled().nodes().values()
    claims = db.uids(CLAIMS)
    sandbox.kill(node)
    assert "Restore" in db.waits_for("DataLost")
    db.wait(lambda: not db.node(node) and db.phases() == ["Lost"], "the Node to be cleared away")
    assert "deletionTimestamp" not in db.all(CLAIMS)["db-1"]["metadata"]
    assert db.uids(CLAIMS) == claims
