"""Notices in every order, and moves with no replica to take over, cost no commit."""

from functools import partial

import pytest

from tests.e2e import events
from tests.e2e.expectations import assert_unharmed

SETTINGS = pytest.mark.parametrize("event", ["notices", "notices-sync"], ids=["asynchronous", "synchronous"])


@SETTINGS
def test_notices_for_all_three_with_the_primarys_last_first_or_between(new_stack, event):
    db = events.EVENTS[event].create(new_stack())
    for place in (2, 0, 1):
        assert_unharmed(db, events.play(db, partial(events.notices_for_all, primary_at=place)))


@SETTINGS
def test_notices_for_all_three_at_once_in_a_resize_and_at_rest(new_stack, event):
    db = events.EVENTS[event].create(new_stack())
    assert_unharmed(db, events.play(db, events.notices_for_all_during_a_resize))
    assert_unharmed(db, events.play(db, partial(events.notices_for_all, apart=0)))


def test_a_notice_for_the_primary_while_its_only_replica_moves(happen):
    assert_unharmed(*happen("notice-in-resize"))


@pytest.mark.parametrize("event", ["resize-single", "notice-single"])
def test_open_connections_do_not_lengthen_a_single_instances_move(happen, event):
    db, outcome = happen(event)
    assert_unharmed(db, outcome)
    since, to = outcome.gaps["fresh"]
    # A smart shutdown would go on committing while it refuses new connections. A few can be under way.
    assert [each for each in db.application.tries if each.serial and since + 5 < each.sent < to - 5] == []
