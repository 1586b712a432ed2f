"""`pausePoolers`, judged by pgbench through a real PgBouncer."""

import pytest

from cnpg_nstance import names
from cnpg_nstance.sandbox.objects import annotation, node_of
from tests.e2e import events
from tests.e2e.expectations import assert_unharmed, promotions
from tests.e2e.host import assets
from tests.e2e.pooled import NEEDS_PGBOUNCER, OWNER, PAUSING, POOLED_EVENTS, PooledDatabase
from tests.e2e.stack import install

pytestmark = pytest.mark.skipif(not assets.prepared().pgbouncer_image, reason=NEEDS_PGBOUNCER)


def pause_of(pooler):
    """Whether it is paused, and whether the plugin's mark is on it."""
    return pooler["spec"]["pgbouncer"]["paused"], bool(annotation(pooler, names.POOLER_ANNOTATION))


def assert_clients_only_waited(db):
    report = db.pgbench_reports[-1]
    assert (report.failed, report.aborted) == (0, 0)
    assert report.committed == sum(rows for _, rows in db.pgbench_rows())
    # `fresh` gives up on a login after 2 s, and the reader does not use the Pooler.
    assert [each for each in db.application.tries if each.error and each.client in ("held", "idle")] == []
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
    assert_unharmed(db, events.play(db, event.act))
    assert promotions(db) == 1
    assert_clients_only_waited(db)
    # One pause and one resumption: none for the replicas.
    assert db.pooler()["metadata"]["generation"] == before + 2


def test_a_restart_fails_no_transaction_and_leaves_other_poolers_alone(new_stack):
    event = POOLED_EVENTS["resize-single-pooled"]
    db = event.create(new_stack())
    db.add_pooler("sessions", poolMode="session")
    db.add_pooler("paused-by-hand", poolMode="transaction", paused=True)
    assert_unharmed(db, events.play(db, event.act))
    assert promotions(db) == 0
    assert_clients_only_waited(db)
    for name, paused in (("sessions", False), ("paused-by-hand", True)):
        pooler = db.pooler(name)
        assert (pooler["metadata"]["generation"], pause_of(pooler)) == (1, (paused, False))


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

    assert_unharmed(db, events.play(db, lose_the_leader_in_the_pause))
    assert promotions(db) == 1
    assert_clients_only_waited(db)


def test_a_pause_does_not_keep_the_owners_clients(new_stack):
    """A documented limit. When this fails, CloudNativePG or PgBouncer may have lifted it."""
    db = POOLED_EVENTS["resize-single-pooled"].create(new_stack())
    db.role = OWNER
    # With no new login, which could renew PgBouncer's keys in time.
    assert_unharmed(db, events.play(db, events.resize, ["held"]))
    first = next(each.error for each in db.application.tries if each.error)
    assert "password authentication failed" in first
    assert db.pgbench_reports[-1].aborted
