"""Helm sorts a mapping's keys, so the chart refuses a config whose meaning depends on their order."""

import json
import subprocess

import pytest

from cnpg_nstance.sandbox.tools import fetch
from tests.harness.paths import ROOT

CHART = ROOT / "charts" / "cnpg-nstance"


@pytest.mark.parametrize(
    ("keys", "as_text", "accepted"),
    [
        (["prod", "*"], False, False),
        (["team-a*", "team-?"], False, False),
        (["dev-*", "prod", "prod-*"], False, True),
        (["prod", "*"], True, True),
    ],
)
def test_patterns_that_may_overlap_need_the_config_as_text(tmp_path, keys, as_text, accepted):
    config = {"namespaces": {key: {"limits": {"machines": 1}} for key in keys}}
    (tmp_path / "values.json").write_text(json.dumps({"config": json.dumps(config) if as_text else config}))
    command = [fetch("kubernetes-helm==3.19.0") / "helm", "template", CHART, "-f", tmp_path / "values.json"]
    result = subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert (result.returncode == 0, "--set-file config=FILE" in result.stderr) == (accepted, not accepted)
