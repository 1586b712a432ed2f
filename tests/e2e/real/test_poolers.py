"""`pausePoolers`, judged by pgbench through a real PgBouncer."""

import pytest

from tests.e2e import events
from tests.e2e.expectations import assert_unharmed
from tests.e2e.host import assets
from tests.e2e.pooled import NEEDS_PGBOUNCER, POOLED_EVENTS

pytestmark = pytest.mark.skipif(not assets.prepared().pgbouncer_image, reason=NEEDS_PGBOUNCER)


def dropped(db):
    """The clients that keep a connection, and got an error."""
    return {each.client for each in db.application.tries if each.error} & {"held", "idle"}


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
