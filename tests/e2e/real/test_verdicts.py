"""The referee and the clients notice each kind of harm, when it is done on purpose to a real database."""

import json

from tests.e2e.database import Database
from tests.e2e.stack import install


def forbid_status_writes(db):
    """Any change to the Cluster wakes the instance manager, which then shuts a second primary down."""
    role = json.loads(db.stack.kubectl("get", "role", "db", "--output=json"))
    rules = [rule for rule in role["rules"] if "clusters/status" not in rule["resources"]]
    assert rules != role["rules"]
    db.stack.kubectl("patch", "role", "db", "--type=merge", f"--patch={json.dumps({'rules': rules})}")


def test_the_referee_can_fail(new_stack):
    db = Database(new_stack(install.without_plugin), instances=2, with_plugin=False)
    primary, (replica,) = db.primary, db.replicas
    with db.clients():
        db.application.await_service(["held"])
    assert db.verdict().problems == []

    db.step("stop the replica's replay, and delete a committed row")
    db.psql(replica, "SELECT pg_wal_replay_pause()")
    victim = next(each for each in db.application.tries if each.serial)
    db.psql(primary, f"DELETE FROM commits WHERE serial = {victim.serial}")
    verdict = db.verdict(patience=0)
    assert verdict.lost == (victim,)
    assert verdict.diverged == (f"replica {replica} lacks 0 of the primary's rows, and has 1 others",)
    assert verdict.two_writers == ()

    db.step("promote the replica behind CloudNativePG's back")
    operator = ("--namespace", install.NAMESPACE, "deployment", install.OPERATOR)
    db.stack.kubectl("delete", *operator, "--cascade=foreground")
    forbid_status_writes(db)
    db.psql(replica, "SELECT pg_promote()")
    for instance in (replica, primary):
        with db.clients(["held"], instance):
            pass
    assert len(db.verdict(patience=0).two_writers) == 1
