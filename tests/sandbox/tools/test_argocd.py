"""The health check for Argo CD, run by Argo CD's own command and by a plain Lua interpreter."""

import json
import re
import subprocess

import pytest
import yaml

from tests.harness.paths import ROOT
from tests.sandbox.tools.health_cases import CASES
from tests.sandbox.tools.programs import needs, path_in

CONFIG_MAP = ROOT / "manifests" / "gitops" / "argocd-health.yaml"


def run(folder, *argv):
    result = subprocess.run(argv, env={"HOME": str(folder)}, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return re.search(r"STATUS: (.*)\nMESSAGE: (.*)", result.stdout).groups()


def by_argocd(cluster, folder):
    (folder / "cluster.yaml").write_text(yaml.safe_dump(cluster))
    command = ("admin", "settings", "resource-overrides", "health", "cluster.yaml")
    return run(folder, path_in("ARGOCD"), *command, f"--argocd-cm-path={CONFIG_MAP}")


def as_lua(value):
    if isinstance(value, list):
        value = dict(enumerate(value, start=1))
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{as_lua(key)}] = {as_lua(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def by_lua(cluster, folder):
    [script] = yaml.safe_load(CONFIG_MAP.read_text())["data"].values()
    # Argo CD gives a script no string library, so this one gets only what it is known to need.
    (folder / "check.lua").write_text(f"""
        local health = setfenv(function() {script} end, {{obj = {as_lua(cluster)}, ipairs = ipairs}})()
        print("STATUS: " .. health.status .. "\\nMESSAGE: " .. health.message)
    """)
    return run(folder, path_in("LUA"), "check.lua")


@pytest.fixture(
    params=[pytest.param(by_argocd, marks=needs("ARGOCD")), pytest.param(by_lua, marks=needs("LUA"))]
)
def judge(request, tmp_path):
    return lambda cluster: request.param(cluster, tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_the_health_of_each_state(judge, name):
    assert judge(CASES[name].cluster(name))[0] == CASES[name].argo_cd


def test_the_message_says_what_the_plugin_waits_for(judge):
    assert judge(CASES["needs-a-person"].cluster("db"))[1] == "LimitReached: the plugin's words"


def test_a_cluster_that_is_not_reconciled_is_suspended(judge):
    cluster = CASES["moving"].cluster("db")
    cluster["metadata"]["annotations"] = {"cnpg.io/reconciliationLoop": "disabled"}
    assert judge(cluster)[0] == "Suspended"
