"""From a Cluster's creation to its deletion."""

import pytest

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import HEALTHY
from cnpg_nstance.kube.meta import holds, labels_of
from cnpg_nstance.kube.resources import CLAIMS, JOBS, NODES, PODS, POSTGRES_MACHINES, VOLUMES
from tests.harness.database import LOCAL

ZONES = {"zone-a", "zone-b", "zone-c"}


def test_a_cluster_gets_its_vms_at_once_scales_hibernates_and_wakes(db, sandbox):
    with sandbox.fault("hold_boot"):
        db.create()
        db.wait(lambda: len(db.vms()) == 3, "three VMs before any has booted")
        assert {vm["shard"] for vm in db.vms()} == ZONES
    db.settled()
    assert set(db.zones().values()) == ZONES
    assert len(db.watcher.ledger()) == 3

    for _, kind, pod in db.watcher.history(PODS):
        main = pod["spec"]["containers"][0]
        assert {"name": "plugins", "mountPath": "/plugins"} in main["volumeMounts"]
        if kind == "DELETED" or pod["spec"].get("nodeName"):
            assert pod["spec"]["nodeName"] == db.nodes()[labels_of(pod)["cnpg.io/instanceName"]]
    for node in db.nodes().values():
        assert {"key": names.TAINT, "effect": "NoSchedule"} in db.node(node)["spec"]["taints"]
    rows = db.status()
    assert [(row["instance"], row["role"], row["type"], row["phase"]) for row in rows] == [
        ("db-1", "primary", "small", "Ready"),
        ("db-2", "replica", "small", "Ready"),
        ("db-3", "replica", "small", "Ready"),
    ]
    assert {row["vm"] for row in rows} == {vm["instance_id"] for vm in db.vms()}
    assert all(node in sandbox.run("status", "-A", "-o", "wide").stdout for node in db.nodes().values())

    db.change(instances=4)
    db.settled(lambda: len(db.pods()) == 4)
    db.change(instances=2)
    db.settled(lambda: len(db.pods()) == 2)

    zones, nodes = db.zones(), db.nodes()
    db.hibernate()
    db.wait(lambda: not db.vms() and not db.records(), "every VM to go")
    assert not any(map(db.node, nodes.values()))
    with sandbox.fault("hold_boot"):
        db.wake()
        db.wait(lambda: len(db.vms()) == 2, "both VMs before either has booted")
    assert db.settled().zones() == zones


def test_a_deletion_while_the_plugin_is_down_leaks_nothing(db, sandbox):
    db.create(2).settled()
    sandbox.kill_plugin()
    db.delete()
    db.wait(lambda: not db.pods(), "the pods to go")
    assert len(db.vms()) == 2
    sandbox.start_plugin()
    db.wait(lambda: not db.vms(), "the VMs to go")


def test_a_settled_cluster_gets_no_write_and_no_restart_across_a_plugin_restart(db, sandbox):
    db.create().settled(lambda: not db.all(JOBS) and holds(db.cluster(), names.SETTLED_CONDITION))
    mark, calls = db.watcher.mark(), len(sandbox.shard_calls())
    sandbox.stop_plugin()
    writes = len(sandbox.plugin_writes())
    sandbox.start_plugin()
    # Every Cluster is planned at the start, so by the time a later one is served, this one has been.
    db.sibling("later").create(1).settled(other_vms=3)

    about_db = [
        write
        for write in sandbox.plugin_writes()[writes:]
        if write["objectRef"].get("name", "").startswith("db")
        or write["objectRef"].get("name") in db.nodes().values()
    ]
    # An operator that has called in vain shows that in the phase, and the condition then follows it.
    if db.watcher.since(mark).phases - {HEALTHY}:
        about_db = [write for write in about_db if write["objectRef"]["resource"] != "clusters"]
    assert about_db == []
    assert db.watcher.since(mark).stopped == []
    ids = {record["spec"]["instanceID"] for record in db.records()}
    assert [call for call in sandbox.shard_calls()[calls:] if call["subject"] in ids] == []


def test_a_bad_parameter_shows_in_the_phase_and_later_changes_nothing(db, sandbox):
    db.create(1, {"instancetype": "large"})
    db.wait(lambda: "instanceType" in db.cluster().get("status", {}).get("phaseReason", ""), "the cause")
    assert not db.vms()

    db.ask_for(instanceType="large")
    (node,) = db.settled().nodes().values()
    db.ask_for(instanceType="small", shards="zone-x")
    assert "zone-a" in db.waits_for("BadParameters")
    sandbox.kill(node)
    db.wait(lambda: db.nodes().get("db-1") not in (node, None) and db.is_healthy(), "the instance to heal")
    assert db.record_on(db.nodes()["db-1"])["spec"]["settings"]["instanceType"] == "large"


@pytest.mark.thorough
def test_a_dead_and_a_sold_out_shard_are_passed_over(db, sandbox):
    with sandbox.shard("zone-a", "down"), sandbox.fault("sold_out", "zone-b"):
        sandbox.restart_plugin()
        assert set(db.create().settled().zones().values()) == {"zone-c"}
    assert "InsufficientInstanceCapacity" in dict(db.events())["CreateFailed"]


@pytest.mark.thorough
def test_zone_selectors_and_required_anti_affinity_hold(db, sandbox):
    key = "topology.kubernetes.io/zone"
    term = {"matchExpressions": [{"key": key, "operator": "NotIn", "values": ["zone-a"]}]}
    affinity = {
        "podAntiAffinityType": "required",
        "topologyKey": key,
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}},
    }
    with sandbox.fault("sold_out", "zone-b"):
        db.create(2, affinity=affinity)
        db.waits_for("CreateFailed")
        db.wait(lambda: [vm["shard"] for vm in db.vms()] == ["zone-c"], "the one VM that can be had")
    assert set(db.settled().zones().values()) == {"zone-b", "zone-c"}
    assert len(db.watcher.ledger()) == 2


def test_a_pod_that_slipped_on_before_the_taint_is_evicted(db):
    (node,) = db.create(1).settled().nodes().values()
    spec = {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}
    tolerant = {**spec, "tolerations": [{"operator": "Exists"}]}
    db.kube.create(PODS, {"metadata": {"namespace": db.namespace, "name": "stranger"}, "spec": spec})
    db.kube.create(PODS, {"metadata": {"namespace": db.namespace, "name": "agent"}, "spec": tolerant})
    db.kube.patch(NODES, "", node, {"spec": {"taints": None}})
    db.wait(lambda: not db.kube.get(PODS, db.namespace, "stranger"), "the eviction")
    assert "deletionTimestamp" not in db.kube.get(PODS, db.namespace, "agent")["metadata"]
    assert db.node(node)["spec"]["taints"] == [{"key": names.TAINT, "effect": "NoSchedule"}]


@pytest.mark.thorough
def test_waking_in_the_middle_of_a_release(db, sandbox):
    zones = db.create(2).settled().zones()
    with sandbox.fault("hold_detach", db.namespace):
        db.hibernate()
        db.waits_for("VolumeAttached")
        db.wake()
        db.wait(lambda: len(db.vms()) == 4, "new VMs beside those being released")
    assert db.settled().zones() == zones


@pytest.mark.thorough
def test_a_volume_that_never_detaches_holds_the_vm_only_so_long(db, sandbox):
    sandbox.restart_plugin(config={"timeouts": {"volume_detach": 2}})
    db.watcher.allow_attached = True
    db.create(1).settled()
    with sandbox.fault("hold_detach", db.namespace):
        db.hibernate()
        db.waits_for("VolumeAttached")
        db.wait(lambda: not db.vms(), "the VM to go")


@pytest.mark.thorough
def test_a_cluster_made_again_under_its_name_gets_new_vms(db):
    nodes = db.create(2).settled().nodes()
    db.delete()
    # The real operator takes claims that are still being collected for its own.
    db.wait(lambda: not db.all(CLAIMS), "the claims to go")
    db.create(2).moved_from(nodes.values())


def test_a_cluster_made_again_after_an_orphan_deletion_adopts_its_vms(db):
    nodes, pods = db.create(2, storage=LOCAL).settled(lambda: not db.all(JOBS)).nodes(), db.uids()
    db.delete("Orphan")
    db.wait(lambda: "PodsRunning" in db.waits(), "the VMs to be held by their pods")
    db.create(2, storage=LOCAL).settled(lambda: set(pods.values()).isdisjoint(db.uids().values()))
    assert db.nodes() == nodes
    assert {r["metadata"]["ownerReferences"][0]["uid"] for r in db.records()} == {
        db.cluster()["metadata"]["uid"]
    }


def test_a_retained_volume_keeps_its_vm_for_a_restored_cluster(db):
    nodes, claim = db.create(1, storage=LOCAL).settled().nodes(), db.all(CLAIMS)["db-1"]
    volume = claim["spec"]["volumeName"]
    db.kube.patch(VOLUMES, "", volume, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
    db.delete()
    db.wait(lambda: db.phases() == ["Retained"] and not db.all(CLAIMS), "the VM to be retained")

    db.kube.patch(VOLUMES, "", volume, {"spec": {"claimRef": {"uid": None, "resourceVersion": None}}})
    annotations = {k: v for k, v in claim["metadata"]["annotations"].items() if k.startswith("cnpg.io/")}
    metadata = {
        "name": "db-1",
        "namespace": db.namespace,
        "labels": labels_of(claim),
        "annotations": annotations,
    }
    db.kube.create(CLAIMS, {"metadata": metadata, "spec": claim["spec"]})
    assert db.create(1, storage=LOCAL).settled().nodes() == nodes
    assert len(db.watcher.ledger()) == 1


@pytest.mark.thorough
def test_a_volume_that_names_its_node_by_a_drivers_own_label_keeps_the_vm(db):
    (node,) = db.create(1).settled().nodes().values()
    db.kube.patch(NODES, "", node, {"metadata": {"labels": {"openebs.io/nodeid": db.namespace}}})
    on_it = {"matchExpressions": [{"key": "openebs.io/nodeid", "operator": "In", "values": [db.namespace]}]}
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "persistentVolumeReclaimPolicy": "Retain",
        "storageClassName": "lvm",
        "local": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [on_it]}},
    }
    db.kube.create(VOLUMES, {"metadata": {"name": db.namespace}, "spec": spec})
    db.delete()
    db.wait(lambda: db.phases() == ["Retained"], "the VM to be retained")
    assert db.is_alive(node)
    db.kube.delete(VOLUMES, "", db.namespace)


def test_hibernation_keeps_a_vm_that_holds_a_local_volume(db):
    nodes = db.create(2, storage=LOCAL).settled().nodes()
    db.hibernate()
    db.wait(lambda: db.phases() == ["Retained", "Retained"], "both VMs to be retained")
    db.wake()
    assert db.settled().nodes() == nodes


@pytest.mark.thorough
def test_a_major_upgrade_reuses_the_replicas_vms(db):
    nodes = db.create(2, imageName="postgresql:17.2").settled(lambda: not db.all(JOBS)).nodes()
    claims = db.uids(CLAIMS)
    db.change(imageName="postgresql:18.1")
    db.settled(lambda: claims["db-2"] not in db.uids(CLAIMS).values())
    assert db.nodes() == {"db-1": nodes["db-1"], db.replicas()[0]: nodes["db-2"]}
    assert len(db.watcher.ledger()) == 2


def test_a_record_that_lost_its_finalizer_gets_it_back(db):
    (record,) = db.create(1).settled().records()
    db.kube.patch(
        POSTGRES_MACHINES, db.namespace, record["metadata"]["name"], {"metadata": {"finalizers": None}}
    )
    db.wait(lambda: db.records()[0]["metadata"].get("finalizers") == [names.FINALIZER], "the finalizer")
