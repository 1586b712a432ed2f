"""A shard's notice that it will delete a VM."""

from contextlib import closing
from datetime import UTC, datetime

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLAIMS, JOBS, LEASES, PODS, Resource
from cnpg_nstance.sandbox.processes import Children
from tests.harness.database import LOCAL
from tests.harness.sandbox import COMMAND

QUOTAS = Resource("v1", "ResourceQuota", "resourcequotas")
REPLICA_CLUSTER = {
    "bootstrap": {"pg_basebackup": {"source": "origin"}},
    "replica": {"enabled": True, "source": "origin"},
    "externalClusters": [{"name": "origin", "connectionParameters": {"host": "127.0.0.1"}}],
}
# Long enough that no busy machine reaches the moment at which pods are deleted regardless.
AMPLE = 1200


def acknowledged(db, node):
    vm = next(vm for vm in db.watcher.ledger() if vm["node"] == node)
    return any(
        (c["rpc"], c["subject"]) == ("AcknowledgeDrained", vm["instance_id"])
        for c in db.sandbox.shard_calls()
    )


def endings(db, nodes):
    return {vm["ended_by"] for vm in db.watcher.ledger() if vm["node"] in nodes}


def test_the_primary_switches_over_at_once_and_the_drain_is_acknowledged_last(db, sandbox):
    node, zones, mark = db.create().settled().nodes()["db-1"], db.zones(), db.watcher.mark()
    with sandbox.fault("hold_detach", db.namespace):
        with sandbox.fault("hold_shutdown", db.namespace):
            with sandbox.fault("hold_boot"):
                sandbox.drain(node, deadline=AMPLE)
                db.wait(lambda: db.primary() != "db-1", "a switchover before any new VM has booted")
                assert db.watcher.since(mark).stopped == []
            db.wait(lambda: "deletionTimestamp" in db.pods()["db-1"]["metadata"], "the eviction")
            assert not acknowledged(db, node)
        db.waits_for("VolumeAttached")
        assert not acknowledged(db, node)
    db.moved_from([node])

    story = db.watcher.since(mark)
    assert (story.stopped, len(story.primaries), story.most_down) == (["db-1"], 1, 1)
    assert acknowledged(db, node)
    assert db.zones() == zones
    assert {vm["ended_by"] for vm in db.watcher.ledger() if not vm["on_demand"]} == {"terminated"}


@pytest.mark.seconds(110)
@pytest.mark.thorough
def test_a_two_minute_notice_still_gives_a_switchover(db, sandbox):
    node, mark = db.create(2).settled().nodes()["db-1"], db.watcher.mark()
    with sandbox.fault("hold_boot"):
        sandbox.drain(node, deadline=120)
        db.wait(lambda: acknowledged(db, node), "the pod to stop without waiting for its new VM")
    db.moved_from([node])
    story = db.watcher.since(mark)
    assert (story.stopped, story.primaries) == (["db-1"], ["db-2"])
    assert "Failing over" not in story.phases


@pytest.mark.seconds(85)
@pytest.mark.thorough
def test_a_quota_that_refuses_the_new_record_does_not_starve_the_drain(db, sandbox):
    node = db.create(2).settled().nodes()["db-2"]
    # No quota controller runs here, so the usage is ours to state.
    full = {"count/postgresmachines.cnpg.nstance.dev": "2"}
    db.kube.create(QUOTAS, {"metadata": {"namespace": db.namespace, "name": "vms"}, "spec": {"hard": full}})
    db.kube.patch(QUOTAS, db.namespace, "vms", {"status": {"hard": full, "used": full}}, subresource="status")
    sandbox.drain(node, deadline=90)
    assert "exceeded quota" in db.wait(lambda: dict(db.events()).get("WriteRefused"), "the refusal to show")
    db.wait(lambda: acknowledged(db, node), "the acknowledgement")
    db.kube.delete(QUOTAS, db.namespace, "vms")
    db.moved_from([node])


@pytest.mark.thorough
def test_a_notice_for_the_primary_of_a_replica_cluster(db, sandbox):
    node, mark = db.create(2, **REPLICA_CLUSTER).settled().nodes()["db-1"], db.watcher.mark()
    sandbox.drain(node, deadline=AMPLE)
    db.moved_from([node])
    story = db.watcher.since(mark)
    assert (story.stopped, story.primaries) == (["db-1"], ["db-2"])


@pytest.mark.thorough
def test_notices_for_all_three_vms_at_once(db, sandbox):
    nodes, zones, mark = db.create().settled().nodes(), db.zones(), db.watcher.mark()
    # With the plugin down, so that it learns of all three together and from the shards' replay.
    sandbox.stop_plugin()
    sandbox.drain(*nodes.values(), deadline=AMPLE)
    sandbox.start_plugin()
    db.moved_from(nodes.values())
    story = db.watcher.since(mark)
    assert (sorted(story.stopped), story.most_down) == (sorted(nodes), 1)
    # Two if the primary's shard is heard first: its switchover does not wait to see what else comes.
    assert len(story.primaries) in (1, 2)
    assert "Failing over" not in story.phases
    assert (db.zones(), endings(db, nodes.values())) == (zones, {"terminated"})


@pytest.mark.seconds(110)
@pytest.mark.thorough
def test_a_deadline_on_the_primary_during_a_join(db, sandbox):
    (node,) = db.create(1).settled().nodes().values()
    claim = db.uids(CLAIMS)["db-1"]
    with sandbox.fault("hold_job", db.namespace):
        db.change(instances=2)
        db.wait(
            lambda: any(pod["spec"].get("nodeName") for n, pod in db.all(PODS).items() if "join" in n),
            "the join",
        )
        join = db.uids(JOBS)["db-2-join"]
        sandbox.drain(node, deadline=120)
        db.wait(lambda: db.nodes().get("db-1") not in (None, node), "the primary to return despite the join")
        assert db.uids(JOBS).get("db-2-join") != join
    db.moved_from([node])
    assert (db.primary(), db.uids(CLAIMS)["db-1"], endings(db, [node])) == ("db-1", claim, {"terminated"})


@pytest.mark.thorough
def test_a_deadline_rebuilds_local_volumes_without_being_asked(db, sandbox):
    nodes, claims = db.create(2, storage=LOCAL).settled().nodes(), db.uids(CLAIMS)
    sandbox.drain(nodes["db-2"], deadline=AMPLE)
    db.moved_from([nodes["db-2"]])
    assert db.uids(CLAIMS)["db-1"] == claims["db-1"]

    mark, rebuilt = db.watcher.mark(), db.replicas()
    sandbox.drain(nodes["db-1"], deadline=AMPLE)
    db.moved_from(nodes.values())
    assert db.watcher.since(mark).primaries == rebuilt
    assert endings(db, nodes.values()) == {"terminated"}


def test_the_only_local_copy_is_never_given_up(db, sandbox):
    (node,) = db.create(1, storage=LOCAL).settled().nodes().values()
    mark = db.watcher.mark()
    db.ask_for(instanceType="large", rebuildReplicas="true")
    assert "Add an instance" in db.waits_for("OnlyCopy")
    with sandbox.fault("hold_boot"):
        sandbox.drain(node, deadline=AMPLE)
        db.wait(lambda: db.phases() == ["Blocked", "Joining"], "the VM for its rescue")
        assert "notice" in db.record_on(node)["spec"]
        assert not acknowledged(db, node)
        assert db.watcher.since(mark).stopped == []
        db.change(instances=2)
    db.moved_from([node])


def test_beside_the_stock_operator_a_cordon_that_the_shard_confirms_is_the_notice(db, sandbox):
    nodes = db.create(2).settled().nodes()
    renewed = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    spec = {"holderIdentity": "stock", "leaseDurationSeconds": 3600, "renewTime": renewed}
    metadata = {"namespace": "cnpg-system", "name": names.STOCK_OPERATOR_LEASE}
    db.kube.apply(LEASES, {"metadata": metadata, "spec": spec})
    try:
        sandbox.stop_plugin()
        calls = len(sandbox.shard_calls())
        sandbox.start_plugin()
        db.cordon(nodes["db-2"])
        db.wait(lambda: "NodeCordoned" in dict(db.events()), "it to count as a person's")
        db.cordon(nodes["db-2"], False)
        assert (db.settled().nodes(), "DrainNotice" in dict(db.events())) == (nodes, False)
        sandbox.drain(nodes["db-2"], deadline=AMPLE)
        db.cordon(nodes["db-2"])
        db.moved_from([nodes["db-2"]])
        assert not [call for call in sandbox.shard_calls()[calls:] if call["rpc"].startswith("Watch")]
    finally:
        db.kube.delete(LEASES, *metadata.values())
    db.wait(
        lambda: any(c["rpc"] == "WatchInstances" for c in sandbox.shard_calls()[calls:]), "us to subscribe"
    )


@pytest.mark.thorough
def test_a_separate_cluster_api_process_passes_the_notice_on(db, sandbox, tmp_path):
    node = db.create(2).settled().nodes()["db-1"]
    command = sandbox.plugin_command
    flags = [
        word for flag in ("--config", "--kubeconfig") for word in (flag, command[command.index(flag) + 1])
    ]
    with closing(Children(tmp_path)) as children:
        other = children.start("cluster-api", [*COMMAND, "serve", "--cluster-api", *flags], env={})
        lease = ("cnpg-system", names.STOCK_OPERATOR_LEASE)
        db.wait(
            lambda: (db.kube.get(LEASES, *lease) or {}).get("spec", {}).get("holderIdentity"), "its Lease"
        )
        sandbox.restart_plugin()
        sandbox.drain(node, deadline=AMPLE)
        db.moved_from([node])
        other.process.terminate()
        other.process.wait()
    assert "cordoned" in dict(db.events())["DrainNotice"]
    assert not acknowledged(db, node)
