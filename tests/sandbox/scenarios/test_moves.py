"""Planned moves."""

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import BACKUPS, CLAIMS, JOBS, NAMESPACES, PODS, POSTGRES_MACHINES
from tests.harness.database import LOCAL, stanza
from tests.harness.sandbox import SECOND_PLUGIN


def types(db):
    return {vm["instance_type"] for vm in db.vms()}


def test_a_resize_moves_the_replicas_first_with_one_switchover(db):
    nodes, zones, mark = db.create().settled().nodes(), db.zones(), db.watcher.mark()
    db.ask_for(instanceType="large")
    db.moved_from(nodes.values())

    story = db.watcher.since(mark)
    assert story.stopped == ["db-2", "db-3", "db-1"]
    assert (len(story.primaries), story.most_down, story.most_machines) == (1, 1, 4)
    assert (db.zones(), types(db)) == (zones, {"large"})


@pytest.mark.thorough
def test_a_new_revision_moves_and_new_defaults_do_not(db, sandbox):
    nodes = db.create(2).settled().nodes()
    sandbox.restart_plugin(config={"defaults": {"instanceType": "large"}})
    db.change(instances=3)
    assert db.settled(lambda: len(db.pods()) == 3).nodes().items() >= nodes.items()
    assert sorted(vm["instance_type"] for vm in db.vms()) == ["large", "small", "small"]

    nodes, zones, mark = db.nodes(), db.zones(), db.watcher.mark()
    db.ask_for(revision="kernel 6.18 [patched]")
    db.moved_from(nodes.values())
    story = db.watcher.since(mark)
    assert (story.stopped, len(story.primaries), story.most_down) == (["db-2", "db-3", "db-1"], 1, 1)
    assert db.zones() == zones


@pytest.mark.thorough
def test_a_single_instance_restarts_once_onto_a_vm_that_is_ready(db, sandbox):
    nodes, mark = db.create(1).settled().nodes(), db.watcher.mark()
    with sandbox.fault("hold_boot"):
        db.replace("db-1")
        db.waits_for("NewVM")
        assert db.watcher.since(mark).stopped == []
    db.moved_from(nodes.values())
    assert db.watcher.since(mark).stopped == ["db-1"]

    # Deleting the record is the same wish.
    nodes = db.nodes()
    db.kube.delete(POSTGRES_MACHINES, db.namespace, db.records()[0]["metadata"]["name"])
    db.moved_from(nodes.values())
    assert db.watcher.since(mark).stopped == ["db-1", "db-1"]


@pytest.mark.thorough
def test_a_type_that_cannot_work_stops_no_pod_and_reverting_leaves_no_vm(db, sandbox):
    db.create(2, {"instanceType": "large"}, resources={"requests": {"memory": "16Gi"}}).settled()
    nodes, mark = db.nodes(), db.watcher.mark()

    def shows(text):
        db.wait(lambda: any(text in row["message"] for row in db.status()), f"status to say {text}")
        db.wait(lambda: any(text in message for _, message in db.events()), f"an Event to say {text}")
        db.ask_for(instanceType="large")
        assert db.settled().nodes() == nodes

    db.ask_for(instanceType="colossal")
    shows("'colossal' does not exist")
    with sandbox.fault("sold_out", "small"):
        db.ask_for(instanceType="small")
        shows("InsufficientInstanceCapacity")
    db.ask_for(instanceType="small")
    shows("requests 16384Mi of memory")
    assert db.watcher.since(mark).stopped == []


@pytest.mark.thorough
def test_a_new_vm_that_a_daemon_fills_is_not_used_until_there_is_room(db, sandbox):
    nodes = db.create(1, resources={"requests": {"memory": "4Gi"}}).settled().nodes()
    with sandbox.fault("hold_boot"):
        db.replace("db-1")
        db.waits_for("NewVM")
        db.annotate(names.PAUSE_ANNOTATION, "true")
        db.waits_for("Paused")
    node = sandbox.wait_for_node(db.watcher.ledger()[-1]["instance_id"])
    daemon = {"name": "agent", "image": "agent", "resources": {"requests": {"memory": "6Gi"}}}
    spec = {"nodeName": node, "containers": [daemon], "tolerations": [{"operator": "Exists"}]}
    db.kube.create(PODS, {"metadata": {"namespace": db.namespace, "name": "agent"}, "spec": spec})
    db.annotate(names.PAUSE_ANNOTATION, None)
    db.waits_for("DoesNotFit")

    # Plans from the caches, which lack the daemon, must not undo what the fresh ones decide.
    writes = len(sandbox.plugin_writes())
    db.sibling("later").create(1).settled(other_vms=2)
    assert [w for w in sandbox.plugin_writes()[writes:] if w["objectRef"].get("name") == "db-vm1"] == []
    assert (db.nodes(), names.NODE_INSTANCE_LABEL in db.node(node)["metadata"]["labels"]) == (nodes, False)
    db.kube.delete(PODS, db.namespace, "agent", grace=0)
    db.moved_from(nodes.values(), other_vms=1)


def test_a_running_cluster_adopts_the_plugin_and_drops_it(db):
    db.create(2, plugins=[]).healthy()
    zones, mark = db.zones(), db.watcher.mark()
    db.change(plugins=[stanza()])
    assert "kubectl cnpg promote db db-2" in db.waits_for("NeedsPromotion")
    assert not db.is_cordoned(db.nodes()["db-1"])
    db.promote("db-2")
    assert db.settled().zones() == zones

    db.change(plugins=[])
    for left, instance in ((1, "db-1"), (0, "db-2")):
        db.healthy()
        db.kube.delete(PODS, db.namespace, instance)
        db.wait(lambda n=left: len(db.vms()) == n and db.is_healthy(), "the VM to go after its pod")
    assert all(node.startswith("worker-") for node in db.nodes().values())
    story = db.watcher.since(mark)
    assert story.stopped == ["db-2", "db-1", "db-1", "db-2"]
    assert "Upgrading cluster" not in story.phases


@pytest.mark.thorough
def test_a_cluster_on_local_volumes_of_ordinary_nodes_keeps_running(db):
    nodes = db.create(2, storage=LOCAL, plugins=[]).healthy().nodes()
    db.change(plugins=[stanza()])
    assert "rebuildReplicas" in db.waits_for("LocalVolume")
    assert {(row["phase"], row["reason"]) for row in db.status()} == {("Blocked", "LocalVolume")}

    pods = db.uids()
    db.kube.delete(PODS, db.namespace, "db-2")
    db.wait(lambda: db.uids().get("db-2") != pods["db-2"] and db.is_healthy(), "the pod to come back")
    assert (db.nodes(), db.watcher.ledger()) == (nodes, [])

    db.ask_for(rebuildReplicas="true")
    db.waits_for("NeedsPromotion")
    db.promote(db.replicas()[0])
    db.settled()


def test_a_dropped_stanza_leaves_a_local_volume_usable(db):
    nodes, pods = db.create(1, storage=LOCAL).settled().nodes(), db.uids()
    db.change(plugins=[])
    db.healthy()
    db.kube.delete(PODS, db.namespace, "db-1")
    assert db.settled(lambda: db.uids() != pods).nodes() == nodes


def test_a_disabled_stanza_releases_and_moves_nothing(db):
    nodes = db.create(2).settled().nodes()
    db.change(plugins=[stanza(instanceType="large") | {"enabled": False}], instances=1)
    db.waits_for("PluginDisabled")
    assert {vm["node"] for vm in db.vms()} == set(nodes.values())


@pytest.mark.thorough
def test_local_volumes_block_a_move_until_replicas_may_be_rebuilt(db):
    nodes, claims = db.create(2, storage=LOCAL).settled().nodes(), db.uids(CLAIMS)
    db.ask_for(instanceType="large")
    db.waits_for("LocalVolume")
    db.wait(lambda: db.phases() == ["Blocked", "Blocked"], "both to be blocked")
    assert len(db.watcher.ledger()) == 2

    mark = db.watcher.mark()
    db.ask_for(instanceType="large", rebuildReplicas="true")
    db.moved_from(nodes.values())
    story = db.watcher.since(mark)
    assert (story.stopped, story.primaries, story.most_down) == (["db-2", "db-1"], [db.primary()], 1)
    assert set(claims.values()).isdisjoint(db.uids(CLAIMS).values())
    assert len(db.watcher.ledger()) == 4


@pytest.mark.thorough
def test_a_failover_in_the_middle_of_a_move(db, sandbox):
    nodes = db.create().settled().nodes()
    with sandbox.fault("hold_boot"):
        db.ask_for(instanceType="large")
        db.wait(lambda: len(db.vms()) == 4, "the first new VM")
        db.kube.delete(PODS, db.namespace, "db-1")
        db.wait(lambda: db.primary() != "db-1", "the failover")
    db.moved_from(nodes.values())
    assert types(db) == {"large"}


@pytest.mark.thorough
def test_scaling_up_and_down_in_the_middle_of_a_move(db, sandbox):
    nodes = db.create(2).settled().nodes()
    with sandbox.fault("hold_boot"):
        db.ask_for(instanceType="large")
        db.wait(lambda: len(db.vms()) == 3, "the first new VM")
        db.change(instances=3)
    db.moved_from(nodes.values())
    assert (len(db.pods()), types(db)) == (3, {"large"})

    nodes = db.nodes()
    with sandbox.fault("hold_boot"):
        db.ask_for(instanceType="small")
        db.wait(lambda: len(db.vms()) == 4, "the first new VM")
        db.change(instances=1)
        db.wait(lambda: len(db.pods()) == 1, "the scale-down")
    db.moved_from(nodes.values())
    assert types(db) == {"small"}


@pytest.mark.thorough
def test_each_hold_stops_a_planned_move_and_says_so(db, sandbox):
    nodes, mark = db.create(2, imageName="postgresql:17.2").settled().nodes(), db.watcher.mark()

    def held_by(reason):
        db.waits_for(reason)
        db.wait(lambda: reason in {row["reason"] for row in db.status()}, f"status to show {reason}")

    # Each hold is in place before the one that outranks it ends.
    db.annotate(names.PAUSE_ANNOTATION, "true")
    db.ask_for(instanceType="large")
    held_by("Paused")
    db.annotate("cnpg.io/reconciliationLoop", "disabled")
    db.annotate(names.PAUSE_ANNOTATION, None)
    held_by("ReconciliationDisabled")
    db.annotate("cnpg.io/fencedInstances", '["db-2"]')
    db.annotate("cnpg.io/reconciliationLoop", None)
    held_by("Fenced")
    with sandbox.fault("postgres_down", f"{db.namespace}/db-2"):
        db.wait(lambda: not db.is_healthy(), "the replica to be down")
        db.annotate("cnpg.io/fencedInstances", None)
        held_by("ClusterUnhealthy")
        db.annotate(names.PAUSE_ANNOTATION, "true")
    db.healthy()

    with sandbox.fault("hold_job", db.namespace):
        db.change(imageName="postgresql:18.1")
        db.wait(lambda: "db-1-major-upgrade" in db.all(JOBS), "the upgrade")
        assert db.watcher.since(mark).most_machines == 2
        db.annotate(names.PAUSE_ANNOTATION, None)
        held_by("MajorUpgrade")
        assert {vm["node"] for vm in db.watcher.ledger()} == set(nodes.values())
    db.moved_from(nodes.values())


@pytest.mark.thorough
def test_a_job_and_a_backup_hold_a_planned_move(db, sandbox):
    nodes, mark = db.create(1).settled().nodes(), db.watcher.mark()
    with sandbox.fault("hold_job", db.namespace):
        db.change(instances=2)
        db.wait(lambda: "db-2-join" in db.all(JOBS), "the join")
        db.replace("db-1")
        db.waits_for("JobRunning")
        assert "JobRunning" in {row["reason"] for row in db.status()}
        # Nothing here can take a backup, so the real operator would fail this one if it looked at it.
        unseen = {"cnpg.io/reconciliationLoop": "disabled"}
        metadata = {"namespace": db.namespace, "name": "nightly", "annotations": unseen}
        db.kube.create(BACKUPS, {"metadata": metadata, "spec": {"cluster": {"name": "db"}}})
        db.kube.patch(
            BACKUPS, db.namespace, "nightly", {"status": {"phase": "running"}}, subresource="status"
        )
    assert "nightly" in db.waits_for("BackupRunning")
    assert "BackupRunning" in {row["reason"] for row in db.healthy().status()}
    assert db.watcher.since(mark).stopped == []
    db.kube.delete(BACKUPS, db.namespace, "nightly")
    db.moved_from(nodes.values())


def test_deleting_the_namespace_deletes_the_records_but_starts_no_move(db, sandbox):
    db.create(1).settled()
    db.watcher.allow_claim_deletion = True
    with sandbox.fault("hold_shutdown", db.namespace):
        db.kube.delete(NAMESPACES, "", db.namespace)
        db.wait(lambda: "deletionTimestamp" in db.pods()["db-1"]["metadata"], "the pod's deletion")
        assert len(db.vms()) == 1
    db.wait(lambda: not db.vms(), "the VM to go")
    assert len(db.watcher.ledger()) == 1


@pytest.mark.thorough
def test_moves_that_would_stop_writes_wait_for_approval(db):
    db.create(1, plugins=[]).healthy()
    db.change(plugins=[stanza()])
    assert "only instance" in db.waits_for("NeedsApproval")
    assert [row["reason"] for row in db.status()] == ["NeedsApproval"]
    assert db.watcher.ledger() == []
    db.replace("db-1")
    db.settled()

    db.change(instances=2, primaryUpdateStrategy="supervised")
    nodes = db.settled(lambda: len(db.pods()) == 2).nodes()
    db.ask_for(revision="2")
    db.wait(lambda: db.nodes().get("db-2") not in (None, nodes["db-2"]), "the replica to move")
    assert "supervised" in db.waits_for("NeedsApproval")
    assert db.nodes()["db-1"] == nodes["db-1"]
    db.replace("db-1")
    db.moved_from(nodes.values())


@pytest.mark.thorough
def test_a_replica_that_the_quorum_needs_waits_for_approval(db):
    nodes = db.create(2, postgresql={"synchronous": {"method": "any", "number": 1}}).settled().nodes()
    db.ask_for(revision="2")
    assert "synchronous quorum" in db.waits_for("NeedsApproval")
    assert len(db.watcher.ledger()) == 2
    db.replace("db-2")
    db.replace("db-1")
    db.moved_from(nodes.values())


@pytest.mark.thorough
def test_only_so_many_clusters_move_at_once(db, sandbox):
    sandbox.restart_plugin(config={"limits": {"concurrent_moves": 1}})
    other = db.sibling("other").create(1)
    nodes = [
        *db.create(1).settled(other_vms=1).nodes().values(),
        *other.settled(other_vms=1).nodes().values(),
    ]
    with sandbox.fault("hold_boot"):
        db.ask_for(revision="2")
        db.wait(lambda: len(db.vms()) == 3, "the first new VM")
        other.ask_for(revision="2")
        other.waits_for("TooManyMoves")
        assert [row["reason"] for row in other.status()] == ["TooManyMoves"]
        assert len(db.vms()) == 3
    other.moved_from(nodes, other_vms=1)
    db.moved_from(nodes, other_vms=1)


def test_a_persons_cordon_is_neither_lifted_nor_leave_to_delete(db):
    nodes = db.create(2).settled().nodes()
    db.cordon(nodes["db-2"])
    db.kube.delete(PODS, db.namespace, "db-2")
    db.waits_for("NodeCordoned")
    assert db.is_cordoned(nodes["db-2"])
    assert len(db.watcher.ledger()) == len(db.vms()) == 2
    db.cordon(nodes["db-2"], False)
    assert db.settled().nodes() == nodes


def test_another_plugins_volume_and_sidecar_survive_ours(db, sandbox):
    mount = {"name": "plugins", "mountPath": "/plugins"}
    sidecar = {"name": "archiver", "image": "archiver", "restartPolicy": "Always", "volumeMounts": [mount]}

    def inject(obj):
        at, spec = (
            ("/spec/template/spec", obj["spec"]["template"]["spec"])
            if obj["kind"] == "Job"
            else ("/spec", obj["spec"])
        )
        if any(volume["name"] == "plugins" for volume in spec["volumes"]):
            return []
        return [
            {"op": "add", "path": f"{at}/volumes/-", "value": {"name": "plugins", "emptyDir": {}}},
            {"op": "add", "path": f"{at}/containers/0/volumeMounts/-", "value": mount},
            {
                "op": "add",
                "path": f"{at}/initContainers",
                "value": [*spec.get("initContainers", []), sidecar],
            },
        ]

    with sandbox.second_plugin(inject):
        spec = db.create(1, plugins=[{"name": SECOND_PLUGIN}, stanza()]).settled().pods()["db-1"]["spec"]
    assert [volume["name"] for volume in spec["volumes"]].count("plugins") == 1
    assert spec["containers"][0]["volumeMounts"].count(mount) == 1
    assert spec["initContainers"][-1]["name"] == "archiver"
    assert spec["nodeSelector"][names.NODE_INSTANCE_LABEL] == "db-1"


def test_a_pod_that_waits_for_its_vm_keeps_its_volumes_without_reuse_pvc(db, sandbox):
    (node,) = db.create(1).settled().nodes().values()
    claims = db.uids(CLAIMS)
    db.change(nodeMaintenanceWindow={"inProgress": True, "reusePVC": False})
    with sandbox.fault("hold_boot"):
        sandbox.kill(node)
        db.wait(lambda: db.pods().get("db-1", {}).get("spec", {}).get("schedulingGates"), "a gated pod")
    db.moved_from([node])
    assert db.uids(CLAIMS) == claims
