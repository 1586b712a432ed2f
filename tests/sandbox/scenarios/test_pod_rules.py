"""Rules about other pods, with the real scheduler as the judge."""

from cnpg_nstance.kube.resources import NODES, PODS
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL
from tests.harness.database import stanza

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
RACK = "example.test/rack"


def add_web_pod(db, node, **spec):
    metadata = {"namespace": db.namespace, "name": "web", "labels": {"app": "web"}}
    spec |= {"nodeName": node, "containers": [{"name": "web", "image": "web"}]}
    db.kube.create(PODS, {"metadata": metadata, "spec": spec})


def test_an_instance_is_not_taken_from_the_pod_that_it_must_run_beside(db):
    add_web_pod(db, "worker-zone-a")
    term = {"topologyKey": HOSTNAME_LABEL, "labelSelector": {"matchLabels": {"app": "web"}}}
    before = db.create(1, plugins=[], affinity={"additionalPodAffinity": {REQUIRED: [term]}}).healthy().uids()
    db.change(plugins=[stanza()])
    db.waits_for("NeedsApproval")
    db.replace("db-1")
    assert "required pod affinity" in db.waits_for("DoesNotFit")

    db.change(plugins=[])
    db.wait(lambda: not db.records(), "the VM to be released")
    assert (db.healthy().uids(), db.nodes()) == (before, {"db-1": "worker-zone-a"})


def test_a_refused_pod_shows_the_schedulers_words_and_is_free_again_without_the_stanza(db):
    """The rule is another pod's, so no check of ours foresees it."""
    node = db.create(1, {"shards": "zone-a"}).settled().nodes()["db-1"]
    term = {"topologyKey": RACK, "labelSelector": {"matchLabels": {"cnpg.io/cluster": "db"}}}
    try:
        for each in (node, "worker-zone-b"):
            db.kube.patch(NODES, "", each, {"metadata": {"labels": {RACK: "1"}}})
        add_web_pod(db, "worker-zone-b", affinity={"podAntiAffinity": {REQUIRED: [term]}})
        db.kube.delete(PODS, db.namespace, "db-1")
        assert "existing pods anti-affinity rules" in db.waits_for("Unschedulable")

        db.change(plugins=[])
        db.wait(lambda: not db.records(), "the VM to be released")
        assert db.healthy().nodes() == {"db-1": "worker-zone-a"}
    finally:
        db.kube.patch(NODES, "", "worker-zone-b", {"metadata": {"labels": {RACK: None}}})
