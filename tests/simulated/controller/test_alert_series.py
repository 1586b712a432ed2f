"""What the alerts read of a Cluster's own fault."""

import json

from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.record import Phase
from tests.harness.paths import ROOT
from tests.harness.virtual.story import Database, story

DASHBOARD = json.loads((ROOT / "manifests" / "monitoring" / "grafana" / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
QUERIES = [target["expr"] for target in TARGETS]
QUERIES += [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
VALUES = {"reason": ["", *Reason], "phase": Phase}
VALUES |= dict.fromkeys(("billed", "outdated", "fallback"), ("true", "false"))


@story()
async def test_too_many_instances_shows_on_a_record_which_is_what_the_alert_reads(stage):
    db = await Database(stage).start(1)
    db.change(instances=1000)
    await db.shows("TooManyInstances")
    assert [row.reason for row in await db.rows() if row.machine] == ["TooManyInstances"]
