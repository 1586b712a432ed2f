"""`pausePoolers`, judged by pgbench through a real PgBouncer."""

import pytest

from cnpg_nstance import names
from cnpg_nstance.sandbox.objects import annotation, node_of
from tests.e2e import events, surges
from tests.e2e.expectations import assert_unharmed, promotions
from tests.e2e.host import assets
from tests.e2e.pooled import NEEDS_PGBOUNCER, OWNER, PAUSING, POOLED_EVENTS, PooledDatabase
from tests.e2e.stack import install

pytestmark = pytest.mark.skipif(not assets.prepared().pgbouncer_image, reason=NEEDS_PGBOUNCER)


def pause_of(pooler):
    """Whether it is paused, and whether the plugin's mark is on it."""
    return pooler["spec"]["pgbouncer"]["paused"], bool(annotation(pooler, names.POOLER_ANNOTATION))


def errors_in(db, outcome):
    """Of the clients that keep a connection to the Pooler. Before the event, its Service may be too new."""
    tries = (each for each in db.application.tries if each.done > outcome.began)
    return [each.error for each in tries if each.error and each.client in ("held", "idle")]


def assert_clients_only_waited(db, outcome):
    assert_unharmed(db, outcome)
    report = db.pgbench_reports[-1]
    assert (report.failed, report.aborted) == (0, 0)
    assert report.committed == sum(rows for _, rows in db.pgbench_rows())
    assert errors_in(db, outcome) == []
    assert pause_of(db.pooler()) == (False, False)


def test_a_switchover_without_a_pause_fails_transactions(new_stack):
    """So the other tests here can fail."""
    event = POOLED_EVENTS["promote-pooled"]
    db = event.create(new_stack(event.plugin))
    assert_unharmed(db, events.play(db, lambda db: None))
    assert_unharmed(db, events.play(db, event.act))
    quiet, switchover = db.pgbench_reports
    assert (quiet.failed, quiet.aborted) == (0, 0)
    assert switchover.failed
    assert switchover.aborted


def test_a_resize_fails_no_transaction(new_stack):
    event = POOLED_EVENTS["resize-pooled"]
    db = event.create(new_stack())
    before = db.pooler()["metadata"]["generation"]
    assert_clients_only_waited(db, events.play(db, event.act))
    assert promotions(db) == 1
    # One pause and one resumption: none for the replicas.
    assert db.pooler()["metadata"]["generation"] == before + 2


def test_a_restart_fails_no_transaction_and_leaves_other_poolers_alone(new_stack):
    event = POOLED_EVENTS["resize-single-pooled"]
    db = event.create(new_stack())
    db.add_pooler("sessions", poolMode="session")
    db.add_pooler("paused-by-hand", poolMode="transaction", paused=True)
    assert_clients_only_waited(db, events.play(db, event.act))
    assert promotions(db) == 0
    for name, paused in (("sessions", False), ("paused-by-hand", True)):
        pooler = db.pooler(name)
        assert (pooler["metadata"]["generation"], pause_of(pooler)) == (1, (paused, False))


def test_a_surge_fails_no_transaction(new_stack):
    db = PooledDatabase(
        new_stack(), instances=1, parameters={"pausePoolers": "true", "moveStrategy": "surge"}
    )
    assert_clients_only_waited(db, events.play(db, surges.resize))
    assert promotions(db) == 1


def test_a_pause_is_lifted_after_the_loss_of_the_plugins_leader(new_stack):
    stack = new_stack()
    db = PooledDatabase(stack, instances=2, **PAUSING)

    def lose_the_leader_in_the_pause(db):
        vm = stack.cloud.vms[node_of(install.leader(stack))]
        db.resize()
        stack.wait(lambda: pause_of(db.pooler()) == (True, True), "the pause")
        stack.call(stack.cloud.power_off(vm))
        assert node_of(install.leader(stack)) == vm.name
        assert pause_of(db.pooler()) == (True, True)
        stack.wait(lambda: pause_of(db.pooler()) == (False, False), "the next leader to lift the pause", 120)

    assert_clients_only_waited(db, events.play(db, lose_the_leader_in_the_pause))
    assert promotions(db) == 1


def test_a_pause_keeps_the_owners_clients_if_its_secret_holds_a_verifier(new_stack):
    event = POOLED_EVENTS["notice-pooled"]
    db = event.create(new_stack(boot_seconds=5))
    assert db.role == OWNER
    # With no new login, which could renew PgBouncer's keys in time.
    assert_clients_only_waited(db, events.play(db, event.act, ["held"]))
    assert promotions(db) == 1


def test_a_pause_does_not_keep_the_owners_clients_with_a_plain_password(new_stack):
    """`doctor` warns of this. When it fails, CloudNativePG or PgBouncer may have lifted the limit."""
    db = POOLED_EVENTS["resize-single-pooled"].create(new_stack())
    db.role = OWNER
    # With no new login, which could renew PgBouncer's keys in time.
    outcome = events.play(db, events.resize, ["held"])
    assert_unharmed(db, outcome)
    assert "password authentication failed" in errors_in(db, outcome)[0]
    assert db.pgbench_reports[-1].aborted
