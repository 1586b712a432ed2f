"""A real Prometheus scrapes the plugin: the alerts fire and end, and the dashboard's queries find data."""

import re
import shlex

import pytest

from tests.harness.dashboard import DASHBOARD
from tests.harness.database import PATIENCE, watched_database
from tests.harness.replica import operators_replica
from tests.harness.sandbox import Sandbox
from tests.harness.wait import wait_for
from tests.sandbox.tools.programs import needs
from tests.sandbox.tools.prometheus import RULES, running_prometheus

pytestmark = needs("PROMETHEUS")


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox:
        yield sandbox


@pytest.fixture
def prometheus(sandbox, tmp_path):
    with operators_replica(sandbox) as plugin, running_prometheus(tmp_path, plugin.address) as prometheus:
        wait_for(lambda: prometheus.query("cnpg_nstance_leader == 1"), "the first scrape")
        yield prometheus


@pytest.fixture
def db(sandbox, prometheus):
    with watched_database(sandbox) as database:
        yield database


def test_an_alert_fires_with_a_command_that_works_and_ends_with_its_cause(prometheus, db):
    db.create(1).settled().ask_for(shards="nowhere")
    firing = wait_for(prometheus.firing, "an alert", PATIENCE)
    assert firing.keys() == {"CnpgNstanceNeedsAPerson"}
    [alert] = firing.values()
    assert (alert["labels"]["namespace"], alert["labels"]["cluster"]) == (db.namespace, db.name)
    command = re.search(r"`cnpg-nstance (.*?)`", alert["annotations"]["description"])[1]
    assert alert["labels"]["reason"] in db.sandbox.run(*shlex.split(command)).stdout

    shipped = {rule["alert"]: "ok" for group in RULES["groups"] for rule in group["rules"]}
    assert {rule["name"]: rule["health"] for rule in prometheus.rules()} == shipped
    db.ask_for()
    wait_for(lambda: not prometheus.firing(), "the alert to end")


def test_every_panel_has_data_after_a_move_and_a_failed_create(prometheus, db):
    nodes = db.create(2).settled().nodes().values()
    db.ask_for(revision="2")
    db.moved_from(nodes)

    def empty_panels():
        def has_data(target):
            query = target["expr"].replace("$namespace", db.namespace).replace("$cluster", db.name)
            return any(each["value"][1] != "NaN" for each in prometheus.query(query))

        return [
            each["title"] for each in DASHBOARD["panels"] if not all(map(has_data, each.get("targets", ())))
        ]

    with db.sandbox.fault("sold_out", "large"):
        db.ask_for(instanceType="large")
        wait_for(lambda: not empty_panels(), lambda: f"data in {empty_panels()}")
