"""The referee's rules, on journals that are written out here."""

import pytest

from tests.e2e.referee import Try, judge, longest_gap


def commits(server, *moments):
    return [Try("held", at, at + 0.1, serial=int(at * 100), server=server) for at in moments]


def rows(tries):
    return {(each.client, each.serial) for each in tries}


def test_a_clean_switchover_passes():
    tries = [*commits("a", 1, 2), Try("held", 3, 5, error="timeout"), *commits("b", 6, 7)]
    # A commit whose answer was lost may be there or not.
    stored = rows(tries) | {("held", 300)}
    verdict = judge(tries, stored, {"db-2": stored})
    assert (verdict.acknowledged, verdict.problems) == (4, [])


def test_a_missing_commit_fails():
    tries = commits("a", 1, 2, 3)
    assert judge(tries, rows(tries[:2]), {}).lost == (tries[2],)


@pytest.mark.parametrize("held", [None, {("held", 100)}, {("held", 100), ("held", 200), ("held", 999)}])
def test_a_replica_that_is_silent_behind_or_ahead_fails(held):
    tries = commits("a", 1, 2)
    (problem,) = judge(tries, rows(tries), {"db-2": rows(tries), "db-3": held}).problems
    assert "db-3" in problem


def test_two_writers_fail_even_if_nothing_is_lost():
    tries = [*commits("a", 1, 3), *commits("b", 2, 4)]
    assert len(judge(tries, rows(tries), {}).problems) == 1


def test_a_late_answer_from_the_old_primary_is_no_second_writer():
    tries = [*commits("a", 1), Try("fresh", 2, 9, serial=7, server="a"), *commits("b", 5, 6)]
    assert judge(tries, rows(tries), {}).problems == []


def test_clients_that_were_never_served_fail():
    assert judge([Try("held", 1, 3, error="timeout")], set(), {}).problems


def test_a_gap_runs_from_success_to_success_or_to_the_end():
    tries = [Try("held", at, at) for at in (1, 20, 24, 25)]
    tries += [Try("held", 22, 22, error="refused"), Try("fresh", 23, 23)]
    assert longest_gap(tries, "held", 21, 26) == (20, 24)
    assert longest_gap(tries, "held", 21, 40) == (25, 40)
