"""The Grafana dashboard's queries, and the values that its labels can have."""

import json

from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.record import Phase
from tests.harness.paths import ROOT

DASHBOARD = json.loads((ROOT / "manifests" / "monitoring" / "grafana" / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
# What a count falls back to is a query of its own, over another metric with other labels.
QUERIES = [part for target in TARGETS for part in target["expr"].split(" or 0 * ")]
QUERIES += [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
VALUES = {"reason": ["", *Reason], "phase": Phase}
VALUES |= dict.fromkeys(("billed", "outdated", "fallback"), ("true", "false"))
