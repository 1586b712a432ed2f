"""What a Cluster tells of itself: the Settled condition, and its history."""

import json

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.meta import condition
from tests.harness.database import PATIENCE
from tests.harness.replica import operators_replica

FIELDS = ["instance", "cause", "started", "ended", "from", "to", "secondsWithoutPrimary", "outcome"]


def kubectl_wait(db):
    flags = (f"--for=condition={names.SETTLED_CONDITION}", f"--timeout={PATIENCE}s")
    db.sandbox.run_kubectl("wait", "clusters.postgresql.cnpg.io/db", "-n", db.namespace, *flags)


def history(db, *flags):
    result = db.sandbox.run("history", "db", "-n", db.namespace, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.seconds(40)
def test_kubectl_waits_for_a_resize_and_the_history_outlives_the_plugin(db, sandbox):
    with operators_replica(sandbox) as plugin:
        db.create(2)
        kubectl_wait(db)
        old = {vm["instance_id"] for vm in db.vms()}
        assert (db.is_healthy(), len(old), history(db, "-o", "json")) == (True, 2, "[]\n")

        db.annotate(names.PAUSE_ANNOTATION, "true")
        db.ask_for(instanceType="large")
        db.wait(lambda: condition(db.cluster(), names.SETTLED_CONDITION)["reason"] == "Paused", "the hold")
        cluster = db.cluster()
        told = condition(cluster, names.SETTLED_CONDITION)
        assert (told["status"], told["message"]) == ("False", db.waits()["Paused"])
        assert told["observedGeneration"] == cluster["metadata"]["generation"]

        db.annotate(names.PAUSE_ANNOTATION, None)
        kubectl_wait(db)
        assert ([vm["instance_type"] for vm in db.vms()], db.primary()) == (["large"] * 2, "db-2")
        new = {vm["instance_id"] for vm in db.vms()}
        sandbox.kill(db.nodes()["db-2"])
        db.wait(lambda: db.primary() == "db-1", "the failover")
        db.settled()
        kubectl_wait(db)
        measured = plugin.metric("seconds_without_primary_sum")

    sandbox.run_kubectl("delete", "events", "--all", "-n", db.namespace)
    lines = json.loads(history(db, "-o", "json"))
    assert [list(line) for line in lines] == [FIELDS] * 3
    assert [(each["instance"], each["cause"], each["secondsWithoutPrimary"] > 0) for each in lines] == [
        ("db-2", "resize", False),
        ("db-1", "resize", True),
        ("db-2", "lost", True),
    ]
    assert {line["outcome"] for line in lines} == {"completed"}
    assert ({line["from"] for line in lines[:2]}, {line["to"] for line in lines[:2]}) == (old, new)
    assert measured == pytest.approx(sum(line["secondsWithoutPrimary"] for line in lines))
    assert all(line["to"] in history(db) for line in lines)
    sandbox.ensure_plugin()
