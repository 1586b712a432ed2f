"""`status`, `wait` and `replace`, as a person and a pipeline run them."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from cnpg_nstance import names
from tests.harness.database import PATIENCE
from tests.harness.sandbox import COMMAND


@contextmanager
def watching(sandbox, *arguments):
    env = {"KUBECONFIG": str(sandbox.kubeconfig), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    # A test run in the background ignores SIGINT, and its children would inherit that.
    command = ["/usr/bin/env", "--default-signal=INT", *COMMAND, "status", "-w", *arguments]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.thorough
def test_a_pipeline_and_a_person_see_a_change_through(db, sandbox):
    def run(*arguments, code=0):
        result = sandbox.run(*arguments, "-n", db.namespace)
        assert result.returncode == code, result.stdout + result.stderr
        return result

    db.create(1)
    run("wait", "db", f"--timeout={PATIENCE}s")
    assert db.is_healthy()
    node = db.nodes()["db-1"]

    db.annotate(names.PAUSE_ANNOTATION, "true")
    assert "held (Paused)" in sandbox.run("replace", "--node", node).stdout
    run("replace", "db-1", "--cancel")
    db.ask_for(instanceType="large")
    assert "instanceType: small -> large" in run("wait", "db", "--timeout=0", code=1).stderr

    with watching(sandbox, "db", "--outdated", "-o", "wide", "-n", db.namespace) as watch:
        assert any("db-vm1" in line and node in line for line in watch.stdout)
        assert "held" not in run("replace", "db-1", "--now").stdout
        assert any("Moving" in line or "NewVM" in line for line in watch.stdout)
        watch.send_signal(signal.SIGINT)
        assert watch.wait() == 130
    run("wait", "db", f"--timeout={PATIENCE}s")
    assert [vm["instance_type"] for vm in db.vms()] == ["large"]
    outdated = run("status", "--outdated")
    assert (outdated.stdout, "Warning" in outdated.stderr) == ("", False)

    sandbox.stop_plugin()
    status = run("status", "db", "-o", "json")
    assert [row["runsOn"] for row in json.loads(status.stdout)] == list(db.nodes().values())
    assert "No replica of the plugin is leading" in status.stderr
    assert "is leading" in run("wait", "db", "--timeout=0", code=1).stderr
    sandbox.start_plugin()
