"""`serve` on its own: bad flags stop it at once, and nothing about Kubernetes does."""

import os
import socket
import subprocess

import pytest
import yaml

from cnpg_nstance import names
from tests.harness.sandbox import COMMAND

SHARD = {"registration_addr": "127.0.0.1:1", "operator_addr": "127.0.0.1:1"}
CONFIG = {"cluster_id": "prod", "tenant": "db", "shards": {"a": SHARD}}


def environment(folder):
    return {"HOME": str(folder), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}


def kubeconfig(**cluster):
    return yaml.safe_dump(
        {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1", **cluster}}],
            "users": [{"name": "c", "user": {"token": "hunter2"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        }
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Nothing to serve"),
        ("--server-address=127.0.0.1:0", "--server-cert"),
        ("--cluster-api --config=absent.yaml", "absent.yaml"),
        ("--plugin-path=s --metrics-bind-address=8082", "HOST:PORT"),
        ("--plugin-path=s --health-probe-bind-address=127.0.0.1:{busy}", "Cannot listen"),
    ],
)
def test_a_bad_flag_is_named(folder, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        argv = [*COMMAND, "serve", "--config=config.yaml", *flags.format(busy=busy.getsockname()[1]).split()]
        result = subprocess.run(argv, env=environment(folder), cwd=folder, capture_output=True, text=True)
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert not (folder / "s" / names.PLUGIN).exists()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "no such file"),
        ("token: hunter2: {", "no VM is managed"),
        (kubeconfig(**{"certificate-authority-data": "bm9uZQ=="}), "no VM is managed"),
        (kubeconfig(), "cannot reach Kubernetes"),
    ],
    ids=["none", "malformed", "bad CA", "unreachable"],
)
def test_it_answers_without_kubernetes(folder, serve, content, complaint):
    if content:
        (folder / ".kube").mkdir()
        (folder / ".kube" / "config").write_text(content)
    plugin = serve("--leader-elect")
    plugin.wait_for_log(complaint)
    with plugin.always_answering():
        assert not plugin.leads()
        assert plugin.metric("blocked", cause="kubernetes") == 1
    plugin.process.terminate()
    assert plugin.process.wait(60) == 0
    assert not [line for line in plugin.log_lines() if "traceback" in line or "hunter2" in line["message"]]
