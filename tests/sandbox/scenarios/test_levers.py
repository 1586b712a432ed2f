"""Steps that rest on how CloudNativePG or the API server really behave."""

import pytest

from cnpg_nstance.kube.resources import CLAIMS, PODS, VOLUMES
from tests.harness.database import LOCAL


@pytest.mark.thorough
def test_cloudnativepg_passes_over_a_parked_claim(db, sandbox):
    nodes, zones = db.create().settled().nodes(), db.zones()
    with sandbox.fault("sold_out", zones["db-2"]):
        sandbox.kill(nodes["db-2"])
        db.wait(lambda: db.nodes().get("db-2", "") is None, "its Pending pod")
        before = db.uids()["db-3"]
        db.kube.delete(PODS, db.namespace, "db-3")
        db.wait(lambda: db.uids().get("db-3", before) != before and db.nodes().get("db-3"), "a pod for db-3")
        assert not db.nodes().get("db-2")
    db.moved_from([nodes["db-2"]])


def test_a_new_cluster_is_corrected_and_then_moves_with_a_local_temporary_tablespace(db):
    scratch = {"name": "scratch", "temporary": True, "storage": LOCAL}
    db.create(1, tablespaces=[scratch], resources={"requests": {"cpu": "64"}})
    db.waits_for("DoesNotFit")
    db.change(resources={"requests": {"cpu": "1"}})
    nodes, claims = db.settled().nodes(), db.uids(CLAIMS)
    db.ask_for(instanceType="large")
    db.moved_from(nodes.values())
    kept = {name: db.uids(CLAIMS)[name] == uid for name, uid in claims.items()}
    assert kept == {"db-1": True, "db-1-tbs-scratch": False}


def test_a_pod_is_pinned_to_the_vm_of_its_host_path_volume(db):
    spec = {
        "storageClassName": db.namespace,
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "persistentVolumeReclaimPolicy": "Retain",
        "hostPath": {"path": "/srv/db"},
    }
    db.kube.create(VOLUMES, {"metadata": {"name": db.namespace}, "spec": spec})
    try:
        nodes = db.create(1, storage={"size": "1Gi", "storageClass": db.namespace}).settled().nodes()
        db.hibernate()
        db.waits_for("VolumeRetained")
        db.wake()
        assert db.settled().nodes() == nodes
        assert db.pods()["db-1"]["spec"]["nodeSelector"]["kubernetes.io/hostname"] == nodes["db-1"]
    finally:
        db.kube.delete(VOLUMES, "", db.namespace)
