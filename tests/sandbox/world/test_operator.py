"""What both operators must do alike. CNPG_MANAGER runs these under the real one."""

from contextlib import contextmanager

from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, DISRUPTION_BUDGETS, JOBS, NODES, PODS
from cnpg_nstance.sandbox.objects import ROLE_LABEL, condition, deleting, label, node_of, phase, ready
from cnpg_nstance.sandbox.world import FAILOVER_QUORUMS

SPREAD = {"podAntiAffinityType": "required"}


@contextmanager
def cordoned(kube, node):
    kube.patch(NODES, "", node, {"spec": {"unschedulable": True}})
    try:
        yield
    finally:
        kube.patch(NODES, "", node, {"spec": {"unschedulable": None}})


def test_a_cluster_starts_fails_over_switches_over_and_scales(db):
    assert db.create(affinity=SPREAD).healthy()["currentPrimary"] == "db-1"
    roles = {name: label(pod, ROLE_LABEL) for name, pod in db.pods().items()}
    assert roles == {"db-1": "primary", "db-2": "replica", "db-3": "replica"}
    assert {name: each["spec"]["minAvailable"] for name, each in db.all(DISRUPTION_BUDGETS).items()} == {
        "db": 1,
        "db-primary": 1,
    }

    db.kube.delete(PODS, db.namespace, "db-1")
    db.healthy(lambda: db.status()["currentPrimary"] == "db-2")

    before = db.uids()
    with cordoned(db.kube, node_of(db.pods()["db-2"])):
        db.healthy(lambda: db.status()["currentPrimary"] == "db-1")
    assert db.uids() == before

    db.change(instances=2)
    db.healthy(lambda: set(db.all(CLAIMS)) == {"db-1", "db-2"})
    db.change(instances=3)
    assert db.healthy()["instanceNames"] == ["db-1", "db-2", "db-3"]


def test_hibernation_keeps_the_claims_and_a_rollout_keeps_the_primary(db):
    db.create(2, walStorage={"size": "1Gi"}).healthy()
    db.annotate("cnpg.io/hibernation", "on")
    db.wait(lambda: condition(db.cluster(), "cnpg.io/hibernation").get("status") == "True", "hibernation")
    assert not db.pods()
    assert set(db.all(CLAIMS)) == {"db-1", "db-1-wal", "db-2", "db-2-wal"}
    db.annotate("cnpg.io/hibernation", "off")
    db.healthy()

    before = set(db.uids().values())
    db.change(resources={"requests": {"cpu": "100m"}})
    assert db.healthy(lambda: before.isdisjoint(db.uids().values()))["currentPrimary"] == "db-1"


def test_no_pod_is_made_while_a_job_is_unfinished(db, sandbox):
    db.create(2).healthy()
    with sandbox.fault("hold_job", db.namespace):
        db.change(instances=3)
        db.wait(
            lambda: any(phase(pod) == "Running" for pod in db.all(PODS, "cnpg.io/jobRole").values()), "a join"
        )
        db.kube.delete(PODS, db.namespace, "db-2")
        db.wait(lambda: db.status().get("danglingPVC") == ["db-2"], "the operator to miss the pod")
        assert set(db.pods()) == {"db-1"}
    db.healthy(lambda: not db.all(JOBS))


def test_a_major_upgrade_drops_the_replicas_claims(db):
    db.create(2, imageName="postgresql:17.2").healthy()
    before = {name: claim["metadata"]["uid"] for name, claim in db.all(CLAIMS).items()}
    db.change(imageName="postgresql:18.1")
    db.healthy(lambda: db.status()["pgDataImageInfo"]["majorVersion"] == 18 and not db.all(JOBS))
    after = {name: claim["metadata"]["uid"] for name, claim in db.all(CLAIMS).items()}
    assert after["db-1"] == before["db-1"]
    assert after["db-2"] != before["db-2"]


def test_orphaned_claims_are_adopted(db):
    db.create(1).healthy()
    claim, pods = db.all(CLAIMS)["db-1"]["metadata"]["uid"], db.uids()
    db.kube.delete(CLUSTERS, db.namespace, "db", propagation="Orphan")
    db.wait(lambda: not db.cluster(), "the Cluster to go")
    db.create(1).healthy(lambda: db.uids() != pods)
    adopted = db.all(CLAIMS)["db-1"]["metadata"]
    assert (adopted["uid"], adopted["ownerReferences"][0]["uid"]) == (claim, db.cluster()["metadata"]["uid"])


def test_a_fenced_primary_stops_without_a_failover(db):
    db.create(2).healthy()
    db.annotate("cnpg.io/fencedInstances", '["db-1"]')
    db.wait(lambda: db.status()["readyInstances"] == 1, "the primary to stop")
    assert not ready(db.pods()["db-1"])
    db.annotate("cnpg.io/fencedInstances", None)
    assert db.healthy()["currentPrimary"] == "db-1"


def test_a_replica_cluster_switches_over(db):
    source = {"name": "origin", "connectionParameters": {"host": "127.0.0.1"}}
    db.create(
        2,
        affinity=SPREAD,
        bootstrap={"pg_basebackup": {"source": "origin"}},
        replica={"enabled": True, "source": "origin"},
        externalClusters=[source],
    ).healthy()
    with cordoned(db.kube, node_of(db.pods()["db-1"])):
        db.healthy(lambda: db.status()["currentPrimary"] == "db-2")


def test_an_unschedulable_pod_loses_its_claim_without_reuse(db):
    db.create(1, nodeMaintenanceWindow={"inProgress": True, "reusePVC": False}).healthy()
    with cordoned(db.kube, node_of(db.pods()["db-1"])):
        db.kube.delete(PODS, db.namespace, "db-1")
        db.wait(
            lambda: "unrecoverable" in db.status()["phase"] and not db.all(CLAIMS), "the only claim to go"
        )


def test_the_most_advanced_replica_is_promoted(db, sandbox):
    db.create(3).healthy()
    sandbox.set_lag(db.namespace, "db", "db-2", 3600)
    sandbox.connect(db.namespace, "db", fresh=100)
    db.wait(lambda: sandbox.tally(db.namespace, "db")["acknowledged"] > 50, "commits")
    db.kube.delete(PODS, db.namespace, "db-1", grace=0)  # a clean shutdown would bring both up to date
    assert db.healthy(lambda: db.status()["currentPrimary"] != "db-1")["currentPrimary"] == "db-3"
    assert 9 <= sandbox.tally(db.namespace, "db")["lost"] <= 11  # its own lag of 0.1 s


def test_a_quorum_lets_a_failover_through_once_open_connections_have_closed(db, sandbox):
    db.create(2, postgresql={"synchronous": {"method": "any", "number": 1, "failoverQuorum": True}}).healthy()
    quorum = db.wait(lambda: db.all(FAILOVER_QUORUMS)["db"].get("status", {}).get("standbyNames"), "standbys")
    assert quorum == ["db-2"]

    def commits():
        return sandbox.tally(db.namespace, "db")["acknowledged"]

    sandbox.connect(db.namespace, "db", held=100)
    db.kube.delete(PODS, db.namespace, "db-1")
    db.wait(lambda: db.status()["phase"] == "Failing over", "the operator to miss the primary")
    so_far = commits()
    db.wait(lambda: commits() > so_far + 100, "more commits")
    assert (db.status()["currentPrimary"], deleting(db.pods()["db-1"])) == ("db-1", True)
    sandbox.connect(db.namespace, "db")
    db.healthy(lambda: db.status()["currentPrimary"] == "db-2")
    assert sandbox.tally(db.namespace, "db")["lost"] == 0


def test_a_primary_that_stops_answering_is_replaced(db, sandbox):
    db.create(2).healthy()
    with sandbox.fault("postgres_down", f"{db.namespace}/db-1"):
        db.wait(lambda: db.status()["currentPrimary"] == "db-2", "a failover")
    assert db.healthy(lambda: label(db.pods()["db-1"], ROLE_LABEL) == "replica")["currentPrimary"] == "db-2"
