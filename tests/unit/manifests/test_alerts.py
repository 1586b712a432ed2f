"""The shipped alert rules, against the reasons and the manual."""

import json
import re

import yaml

from cnpg_nstance.postgres.plan.model.reasons import NEED_A_PERSON, WARNINGS, Reason
from cnpg_nstance.postgres.record import Phase
from tests.harness.paths import ROOT

SPEC = yaml.safe_load((ROOT / "manifests" / "monitoring" / "rules.yaml").read_text())["spec"]
RULES = [rule for group in SPEC["groups"] for rule in group["rules"]]
MANUAL = (ROOT / "docs" / "monitoring.md").read_text()
DASHBOARD = json.loads((ROOT / "manifests" / "monitoring" / "grafana" / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
QUERIES = [target["expr"] for target in TARGETS]
QUERIES += [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
VALUES = {"reason": ["", *Reason], "phase": Phase}
VALUES |= dict.fromkeys(("billed", "outdated", "fallback"), ("true", "false"))


def test_the_manual_lists_every_alert():
    assert set(re.findall(r"CnpgNstance\w+", MANUAL)) == {rule["alert"] for rule in RULES}


def test_alerts_about_a_database_name_it_and_no_template_uses_a_label_that_is_gone():
    texts = [(rule["expr"], " ".join(rule["annotations"].values())) for rule in RULES]
    for query, text in texts + [(target["expr"], target.get("legendFormat", "")) for target in TARGETS]:
        kept = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert set(re.findall(r"{{(?: \$labels\.)?(\w+)", text)) <= set(kept), query
    for query, text in texts:
        assert ("{{ $labels.namespace }}/{{ $labels.cluster }}" in text) == bool(
            re.search("_machine|_cluster_", query)
        ), query


def test_every_wait_that_needs_a_person_has_an_alert():
    selected = re.findall(r'reason=~?"(.*?)"', " ".join(rule["expr"] for rule in RULES))
    # The alert for a shard that is down stands for that one.
    assert set("|".join(selected).split("|")) == WARNINGS - {Reason.SHARD_UNAVAILABLE}


def test_what_only_a_person_can_end_is_critical_within_a_minute_and_names_a_command():
    urgent = [
        rule for rule in RULES if rule["labels"]["severity"] == "critical" and rule["for"] in ("45s", "1m")
    ]
    selected = re.findall(r'reason=~?"(.*?)"', " ".join(rule["expr"] for rule in urgent))
    assert set("|".join(selected).split("|")) >= NEED_A_PERSON
    assert all("`cnpg-nstance " in rule["annotations"]["description"] for rule in urgent)
