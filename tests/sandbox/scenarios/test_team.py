"""An application team with the roles that we ship, a kubeconfig of several contexts, and kubectl."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.kube.resources import SERVICE_ACCOUNTS
from tests.harness.database import PATIENCE, stanza
from tests.harness.wait import wait_for


def kubeconfig_of_a_team(db, path):
    """As docs/fleet.md binds it. Only its context `team` works, and that is not the current one."""
    sandbox, name = db.sandbox, db.namespace
    db.kube.create(SERVICE_ACCOUNTS, {"metadata": {"namespace": name, "name": "team"}})
    who = (name, f"--serviceaccount={name}:team")
    sandbox.run_kubectl("create", "clusterrolebinding", *who, "--clusterrole=cnpg-nstance-team-shared")
    sandbox.run_kubectl("create", "rolebinding", *who, "-n", name, "--clusterrole=cnpg-nstance-team")
    config = yaml.safe_load(sandbox.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": "none"}
    token = sandbox.run_kubectl("create", "token", "team", "-n", name).strip()
    config["users"].append({"name": "team", "user": {"token": token}})
    context = config["contexts"][0]["context"] | {"user": "team", "namespace": name}
    config["contexts"].append({"name": "team", "context": context})
    path.write_text(json.dumps(config))
    return path


@pytest.mark.seconds(40)
def test_a_team_sees_plans_and_replaces_in_its_own_namespace_only(db, tmp_path):
    env = {"KUBECONFIG": str(kubeconfig_of_a_team(db, tmp_path / "team")), "HOME": str(tmp_path)}
    env |= {"PATH": str(Path(sys.executable).parent), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}

    def kubectl(*words, code=0, stdin=None):
        command = [db.sandbox.kubectl, *words, "--context", "team"]
        result = subprocess.run(command, env=env, input=stdin, capture_output=True, text=True)
        assert code in (None, result.returncode), result.stdout + result.stderr
        return result

    def run(*words, **options):
        return kubectl("cnpg-nstance", *words, **options)

    db.create(2)
    rows = yaml.safe_load(run("wait", "--all", f"--timeout={PATIENCE}s", "-o", "yaml").stdout)
    assert {row["instance"]: row["node"] for row in rows} == db.nodes()
    assert "forbidden" in run("status", "-A", code=1).stderr

    manifest = {
        "kind": "Cluster",
        "metadata": {"name": "db"},
        "spec": {"plugins": [stanza(instanceType="large")]},
    }
    planned = run("plan", "-f", "-", stdin=json.dumps(manifest)).stdout
    assert all(words in planned for words in ("2 moves", "1 switchover", "may not read other namespaces"))

    def refusal(changes):
        words = ("patch", "postgresmachine", rows[0]["machine"], "--type=merge", "--dry-run=server")
        return kubectl(*words, "--patch", json.dumps(changes), code=None).stderr

    wait_for(lambda: refusal({"metadata": {"finalizers": None}}), "the policy to take effect")
    for changes in (
        {"metadata": {"finalizers": None}},
        {"metadata": {"labels": {"cnpg.io/cluster": "other"}}},
        {"metadata": {"annotations": {f"{names.PLUGIN}/other": "x"}}},
        {"spec": {"nodeName": "other"}},
        {"spec": {"seal": None}},
    ):
        assert "only with `cnpg-nstance replace`" in refusal(changes)

    db.annotate(names.PAUSE_ANNOTATION, "true")
    assert "cnpg-nstance --context team status db" in run("replace", "db-2").stdout
    assert "Paused" in run("status").stdout
    old = db.nodes()["db-2"]
    asked = json.loads(run("replace", "db-2", "--now", "-o", "json").stdout)
    assert {row["instance"] for row in asked} == {"db-2"}
    run("wait", "db", f"--timeout={PATIENCE}s")
    assert db.nodes()["db-2"] != old
    (line,) = json.loads(run("history", "db", "-o", "json").stdout)
    assert (line["instance"], line["cause"], line["outcome"]) == ("db-2", "replace", "completed")
