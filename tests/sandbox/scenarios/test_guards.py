"""Limits, runaways, and records that are not what they claim."""

import pytest

from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.resources import POSTGRES_MACHINES
from cnpg_nstance.nstance.ids import new_instance_id


@pytest.mark.thorough
def test_limits_and_allow_hold_under_concurrent_clusters(db, sandbox):
    sandbox.stop_plugin()
    clusters = [db.sibling(f"c{number}").create(1) for number in range(5)]
    forbidden = db.sibling("big").create(1, {"instanceType": "large"})
    sandbox.start_plugin(
        config={"limits": {"machines_per_namespace": 3}, "allow": {"instance_types": ["small"]}}
    )

    db.wait(lambda: sum(each.is_healthy() for each in clusters) == 3, "three Clusters to be served")
    served = [each for each in clusters if each.is_healthy()]
    waiting = [each for each in clusters if each not in served]
    for each in waiting:
        each.waits_for("LimitReached")
    assert "allow.instance_types" in dict(forbidden.events())["BadParameters"]
    assert len(db.watcher.ledger()) == 3

    nodes = served[0].nodes()
    served[0].replace(f"{served[0].name}-1")
    served[0].moved_from(nodes.values(), other_vms=2)
    served[1].delete()
    db.wait(lambda: any(each.is_healthy() for each in waiting), "the freed room to be taken")
    assert len(db.vms()) == 3


@pytest.mark.thorough
def test_a_vm_that_never_joins_is_replaced_ever_more_slowly(db, sandbox):
    sandbox.restart_plugin(config={"timeouts": {"node_join": 1}})
    with sandbox.fault("never_join"):
        db.create(1)
        db.wait(lambda: len(db.watcher.ledger()) == 3 and not db.vms(), "the third one to be deleted")
        db.waits_for("NeverJoined")
    assert len(db.watcher.ledger()) == 3
    sandbox.restart_plugin()
    db.ask_for(revision="fixed")
    db.settled()


def test_a_copied_or_edited_record_deletes_nothing(db, sandbox):
    (original,) = db.create(1).settled().records()
    name = original["metadata"]["name"]
    with pytest.raises(Refused, match="would leak the VM"):
        db.kube.patch(
            POSTGRES_MACHINES, db.namespace, name, {"spec": {"instanceID": new_instance_id("pgm", 0)}}
        )

    elsewhere = db.kube.new_namespace()
    copies = [
        (elsewhere, name, {}),
        (db.namespace, "twin", {}),
        (db.namespace, "other", {"seal": "v1:" + "0" * 32}),
    ]
    for namespace, copy_name, changes in copies:
        kept = {key: original["metadata"][key] for key in ("labels", "finalizers")}
        body = {
            "metadata": {**kept, "namespace": namespace, "name": copy_name},
            "spec": original["spec"] | changes,
        }
        db.kube.create(POSTGRES_MACHINES, body)

        def read(namespace=namespace, copy_name=copy_name):
            return db.kube.get(POSTGRES_MACHINES, namespace, copy_name)

        db.wait(lambda: read().get("status", {}).get("phase") == "Foreign", "the copy to be recognised")
        db.kube.delete(POSTGRES_MACHINES, namespace, copy_name)
        db.wait(lambda: not read(), "the copy to go")
    assert db.settled().records()[0]["metadata"]["uid"] == original["metadata"]["uid"]
    assert [vm["ended_by"] for vm in db.watcher.ledger()] == [None]


def test_replace_names_the_instances_that_exist(db, sandbox):
    db.create(1).settled()
    result = sandbox.run("replace", "db-7", "-n", db.namespace)
    assert result.returncode == 1
    assert "db-1" in result.stderr
    assert "Traceback" not in result.stderr
