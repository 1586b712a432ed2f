"""A slice of the sweep, and proof that the harness notices a broken plugin."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest

from cnpg_nstance.kube.resources import PODS
from tests.harness.chaos.scenarios import SCENARIOS
from tests.harness.chaos.sweep import replay
from tests.harness.hasty import Hasty
from tests.harness.paths import ROOT
from tests.harness.virtual.faults import Fault, KubeWire, resource_of
from tests.harness.virtual.process import Process
from tests.harness.virtual.run import run
from tests.harness.virtual.stage import NAMESPACE


@pytest.fixture(scope="module")
def swept():
    """The finished command, and its totals by column. In a process of its own, since it forks."""
    command = [sys.executable, "-m", "tests.chaos", "sweep", "--one-in=60"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    heading, *rows = (line.split() for line in result.stdout.splitlines())
    return result, dict(zip(heading, next(row for row in rows if row[:1] == ["all"]), strict=False))


@pytest.mark.thorough
def test_a_slice_of_the_sweep_finds_nothing(swept):
    result, totals = swept
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(int(totals[fault]) for fault in Fault if fault is not Fault.CUT_CREATE)


def crash_after_create(case):
    return case.fault is Fault.CRASH_AFTER and case.what.startswith("CreateInstance")


class StoresLate(KubeWire):
    """Says at once that the third record is stored, and stores it a second later if the process lives."""

    async def request(self, method, path, query, body, content_type):
        if (method, resource_of(path)) == ("POST", "postgresmachines") and self._third_for_the_first_time():
            self.later = asyncio.create_task(self._store_later(method, path, query, body, content_type))
            record = msgspec.json.decode(body)
            record["metadata"]["resourceVersion"] = "0"
            return 201, msgspec.json.encode(record)
        return await super().request(method, path, query, body, content_type)

    def _third_for_the_first_time(self):
        return len(self._stage.cloud.ledger()) == 2

    async def _store_later(self, *request):
        await asyncio.sleep(1)
        await super().request(*request)


def test_calling_the_shard_before_storing_the_record_is_reported_as_a_leak():
    class Careless(Process):
        kube_wire = StoresLate

    _, sound = replay(SCENARIOS["scale-up"], crash_after_create)
    struck, broken = replay(SCENARIOS["scale-up"], crash_after_create, process=Careless)
    assert struck
    assert (sound.leaked, sound.doubled, sound.problems) == (0, 0, [])
    assert (broken.leaked, broken.doubled) == (1, 1)
    assert any("before its record was stored" in problem for problem in broken.problems)


def test_acknowledging_a_notice_at_once_is_reported_as_a_wrong_deletion():
    result = run(SCENARIOS["drain"], process=Hasty)
    assert result.wrongly_deleted == 1
    assert any("while pod db-1 ran on it" in problem for problem in result.problems)


def test_commits_that_the_new_primary_lacks_are_reported_as_lost():
    async def kill_a_primary_that_is_far_ahead(stage):
        for replica in ("db-2", "db-3"):
            stage.postgres.set_lag((NAMESPACE, "db"), replica, 60)
        await asyncio.sleep(10)
        stage.store.delete(PODS, NAMESPACE, "db-1", {"gracePeriodSeconds": 0})

    scenario = SCENARIOS["loss"]
    result = run(replace(scenario, steps=(scenario.steps[0], kill_a_primary_that_is_far_ahead), bought=0))
    assert result.lost_commits > 100
    assert result.problems == [f"{result.lost_commits} commits were lost"]


def test_a_create_cut_off_in_the_shard_loses_that_vm_and_nothing_else():
    struck, result = replay(SCENARIOS["scale-up"], lambda case: case.fault is Fault.CUT_CREATE)
    assert struck
    assert (result.leaked, result.cut_off, result.problems) == (1, 1, [])


def test_a_rebuild_under_a_deadline_does_not_wait_for_a_pod_that_the_watch_missed():
    def misses_the_next_pod(case):
        return case.fault is Fault.DROP and case.what.endswith("ADDED pods db-1")

    struck, result = replay(SCENARIOS["local-rebuild"], misses_the_next_pod)
    assert struck
    assert result.problems == []
