"""Whatever fails around the plugin: hooks and probes answer, nothing is deleted, and work resumes."""

import pytest

from cnpg_nstance.kube.resources import CLUSTERS, CRDS, POSTGRES_MACHINES
from tests.harness.database import Database, watched_database
from tests.harness.replica import operators_replica


@pytest.mark.thorough
def test_the_api_server_hangs_and_its_old_connections_stay_silent(sandbox, access):
    with (
        operators_replica(sandbox, "--leader-elect", access.flag) as plugin,
        plugin.always_answering(),
        watched_database(sandbox) as db,
    ):
        nodes = db.create(2).settled().nodes()
        access.proxy.hang()
        plugin.wait(lambda: not plugin.leads(), "the Lease's deadline")

        primary, [replica] = db.primary(), db.replicas()
        with sandbox.fault("postgres_down", f"{db.namespace}/{primary}"):
            db.wait(lambda: db.primary() == replica, "a failover")
        db.change(instances=3)
        assert len(db.watcher.ledger()) == 2

        access.proxy.up()
        assert nodes.items() < db.settled().nodes().items()
        assert len(db.watcher.ledger()) == 3
        assert "cannot watch nodes" in plugin.output()


def test_the_api_server_is_down_and_returns_without_our_token_or_the_history_we_missed(sandbox, access):
    kube = sandbox.kube
    with operators_replica(sandbox, "--leader-elect", access.flag) as plugin, plugin.always_answering():
        kept, deleted = (Database(sandbox, kube.new_namespace()).create(1) for _ in range(2))
        [kept_node], [deleted_node] = (db.healthy().nodes().values() for db in (kept, deleted))

        def alive():
            return {vm["node"] for vm in sandbox.vms()} & {kept_node, deleted_node}

        access.proxy.down()
        access.rotate_token()
        deleted.delete()
        for resource in (CLUSTERS, POSTGRES_MACHINES):
            # The API server starts a kind's history afresh when its CRD changes.
            name = f"{resource.plural}.{resource.api_version.partition('/')[0]}"
            kube.patch(CRDS, "", name, {"spec": {"names": {"categories": [deleted.namespace]}}})
        plugin.wait(lambda: not plugin.leads(), "the Lease's deadline")
        plugin.wait(access.old_token_is_refused, "the API server to forget the old token")
        assert alive() == {kept_node, deleted_node}

        access.proxy.up()
        deleted.wait(lambda: not deleted.records(), "the deleted Cluster's VM to go")
        assert alive() == {kept_node}
        assert "Unauthorized" in plugin.output()
        kept.delete()
        kept.wait(lambda: not kept.records(), "the other VM to go")


@pytest.mark.thorough
def test_shards_freeze_and_fail_over(sandbox):
    with operators_replica(sandbox) as plugin, plugin.always_answering(), watched_database(sandbox) as db:
        db.create(1, {"shards": "zone-a"}).settled()
        [node] = db.nodes().values()
        with sandbox.shard("zone-a", "frozen"):
            other = db.sibling("other").create(1, {"shards": "zone-b"}).settled(other_vms=1)
            other.delete()
            db.change(instances=2)
            plugin.wait(lambda: plugin.metric("shard_up", shard="zone-a") == 0, "the shard to be missed")
            assert db.is_alive(node)
            # A new leader takes the address, and knows nothing of our connections or subscriptions.
            sandbox.set_shard("zone-a", "failover")
        assert node in db.settled().nodes().values()

        sandbox.drain(node)
        db.moved_from([node])
        assert plugin.metric("shard_up", shard="zone-a") == 1
