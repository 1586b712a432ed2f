"""Shards that cannot create on-demand instances."""

import pytest

from tests.harness.database import watched_database
from tests.harness.sandbox import Sandbox


@pytest.fixture
def old(tmp_path):
    with Sandbox(tmp_path, "--shard-generation=old") as running:
        yield running


@pytest.mark.thorough
def test_a_cluster_is_created_resized_drained_healed_and_deleted(old):
    old.start_plugin(config={"shards": {f"zone-{letter}": {"mode": None} for letter in "abc"}})
    with watched_database(old) as db:
        db.create(2)
        assert "mode: groups" in db.waits_for("CreateFailed")
        assert db.watcher.ledger() == []

        old.restart_plugin()
        nodes, zones = db.settled().nodes(), db.zones()
        assert [group["size"] for group in old.groups()] == [1, 1]

        mark = db.watcher.mark()
        db.ask_for(instanceType="large")
        db.moved_from(nodes.values())
        story = db.watcher.since(mark)
        assert (story.stopped, len(story.primaries), story.most_down) == (["db-2", "db-1"], 1, 1)

        # From here on the shard's own replacement is the new VM: one launch each, and no upsert.
        calls = len(old.shard_calls())
        node = db.nodes()[db.primary()]
        old.drain(node, deadline=1200)
        db.moved_from([node])
        node = db.nodes()[db.replicas()[0]]
        old.kill(node)
        db.moved_from([node])
        assert len(db.watcher.ledger()) == 6
        assert "UpsertGroup" not in {call["rpc"] for call in old.shard_calls()[calls:]}
        assert (db.zones(), {vm["instance_type"] for vm in db.vms()}) == (zones, {"large"})
