"""Records that a later release wrote, as after a downgrade."""

import pytest

from cnpg_nstance.postgres.plan.model import actions as do
from cnpg_nstance.postgres.record import Failure, Status
from cnpg_nstance.text.values import format_time
from tests.harness.snapshots import NOW, Scene


def with_failures(reason, zones):
    scene = Scene(1, started=False)
    failure = Failure(format_time(NOW), reason, "The cloud said no")
    for n, zone in enumerate(zones):
        scene.add_vm(n, "", zone).without("nodes", n).with_spec(n, failure=failure, gone=True, node_name="")
    return scene


@pytest.mark.parametrize(("zones", "purchases"), [("a", 1), ("abc", 0)])
def test_an_unknown_failure_is_shown_as_it_is_and_backed_off_from(zones, purchases):
    scene = with_failures("QuotaSpent", zones)
    shown = [(r.status.phase, r.status.reason, r.status.message) for r in scene.actions(do.Report)]
    assert shown == [("Failed", "QuotaSpent", "The cloud said no")] * len(zones)
    assert [buy.spec.shard in zones for buy in scene.actions(do.CreateVm)] == [False] * purchases


def test_an_unknown_phase_and_wait_only_get_the_status_corrected():
    scene = Scene().with_("records", 1, status=Status("Surging", "node1", "Warming", "Soon"))
    assert [(type(each), each.status) for each in scene.plan().actions] == [
        (do.Report, Status("Ready", "node1"))
    ]
