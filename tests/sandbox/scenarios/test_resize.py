"""Restarts that CloudNativePG leaves to a move or a window, and `sizing: auto`, under real admission."""

from datetime import UTC, datetime, timedelta

import pytest
import yaml

from cnpg_nstance.kube.resources import PODS, Resource
from tests.harness.database import stanza
from tests.harness.virtual.edits import GROWN, OF_A_ROLLOUT

QUOTAS = Resource("v1", "ResourceQuota", "resourcequotas")
LIMIT_RANGES = Resource("v1", "LimitRange", "limitranges")
IMAGE = {"imageName": "ghcr.io/cloudnative-pg/postgresql:18.1"}


def requests(db):
    return [pod["spec"]["containers"][0]["resources"].get("requests") for pod in db.pods().values()]


def test_one_edit_replaces_each_pod_once(db):
    nodes, mark = db.create(2, **IMAGE).settled().nodes(), db.watcher.mark()
    db.change(plugins=[stanza(instanceType="large")], **GROWN)
    db.moved_from(nodes.values())
    story = db.watcher.since(mark)
    assert (story.stopped, story.primaries, story.phases & {*OF_A_ROLLOUT}) == (
        ["db-2", "db-1"],
        ["db-2"],
        set(),
    )
    assert requests(db) == [GROWN["resources"]["requests"]] * 2


@pytest.mark.thorough
def test_the_window_holds_new_requests_and_a_patch_carries_them(db):
    later = datetime.now(UTC) + timedelta(hours=6)
    closed = {"maintenanceWindow": f"daily {later:%H}:00-{later:%H}:30"}
    nodes, mark = db.create(2, closed).settled().nodes(), db.watcher.mark()
    db.change(resources={"requests": {"memory": "1Gi"}})
    assert "restarts with its new resources" in db.waits_for("OutsideWindow")
    db.ask_for(revision="2")
    db.moved_from(nodes.values())
    story = db.watcher.since(mark)
    assert (story.stopped, story.phases & {*OF_A_ROLLOUT}) == (["db-2", "db-1"], set())
    assert requests(db) == [{"memory": "1Gi"}] * 2


@pytest.mark.thorough
def test_a_quota_that_the_new_requests_exceed_stops_no_pod(db):
    uids = db.create(2, resources={"requests": {"memory": "1Gi"}}).settled().uids()
    # No quota controller runs here, so the usage is ours to state.
    hard, used = {"requests.memory": "3Gi"}, {"requests.memory": "2Gi"}
    db.kube.create(QUOTAS, {"metadata": {"namespace": db.namespace, "name": "team"}, "spec": {"hard": hard}})
    db.kube.patch(
        QUOTAS, db.namespace, "team", {"status": {"hard": hard, "used": used}}, subresource="status"
    )
    db.change(plugins=[stanza(instanceType="large")], resources={"requests": {"memory": "4Gi"}})
    assert "exceeded quota" in db.waits_for("PodRefused")
    assert db.uids() == uids


@pytest.mark.seconds(40)
@pytest.mark.thorough
def test_a_limit_range_costs_a_sized_pod_only_its_requests(db):
    before = db.create(1, {"sizing": "auto"}).settled().uids()
    assert requests(db) == [{"cpu": "1520m", "memory": "6Gi"}]
    limits = [{"type": "Container", "default": {"memory": "2Gi"}, "defaultRequest": {"memory": "1Gi"}}]
    db.kube.create(
        LIMIT_RANGES, {"metadata": {"namespace": db.namespace, "name": "team"}, "spec": {"limits": limits}}
    )
    db.kube.delete(PODS, db.namespace, "db-1")
    db.settled(lambda: db.uids() != before)
    assert requests(db) == [{"memory": "1Gi"}]
    (row,) = db.status()
    assert row["sizing"]["shared_buffers"] == "512MB"


def test_plan_fails_on_downtime_only_if_asked(db, sandbox, tmp_path):
    db.create(2).settled()

    def exit_status(*flags, **spec):
        manifest = {"apiVersion": "postgresql.cnpg.io/v1", "kind": "Cluster", "metadata": {"name": "db"}}
        (file := tmp_path / "db.yaml").write_text(yaml.safe_dump(manifest | {"spec": spec}))
        return sandbox.run(
            "plan", "-f", file, "-n", db.namespace, "--config", sandbox.folder.config, *flags
        ).returncode

    fitting, gate = {"requests": {"memory": "1Gi"}}, "--fail-on-downtime"
    assert (exit_status(resources=fitting), exit_status(gate, resources=fitting)) == (0, 1)
    assert exit_status(gate, resources=fitting, plugins=[stanza(instanceType="large")]) == 0
