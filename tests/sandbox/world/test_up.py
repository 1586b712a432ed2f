"""`sandbox up` as a process: its folder, its signals and its children."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from cnpg_nstance.kube.resources import NAMESPACES, NODES
from tests.harness.sandbox import COMMAND, Sandbox
from tests.harness.wait import wait_for


def refusal(*args, **env):
    result = subprocess.run(
        [*COMMAND, "sandbox", *map(str, args)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode in (1, 2)
    assert "Traceback" not in result.stderr
    return result.stderr


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(word) for each in lists for word in each.read_text().split()]


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds processes through /proc")
@pytest.mark.thorough
def test_nothing_outlives_a_sandbox_and_its_folder_can_be_used_again(tmp_path):
    root = tmp_path / ("a long name with spaces " * 4).strip()
    mine = root / "logs" / "mine.log"
    mine.parent.mkdir(parents=True)
    mine.write_text("keep")
    with Sandbox(root, operator=None, as_shipped=True) as first:
        namespace = first.kube.new_namespace()
        assert "is running" in refusal("up", "--dir", root)
        assert first.vms() == []
        started = children(first.up.process.pid)
        assert len(started) >= 4
        first.up.kill()
        wait_for(lambda: not any(map(running, started)), "the children to die with it")
        assert "No sandbox" in refusal("vms", "--dir", root)

    with Sandbox(root, "--shard-generation=old", "--cloud=gcp", operator=None, as_shipped=True) as second:
        assert second.kube.get(NAMESPACES, "", namespace) is None
        assert yaml.safe_load(second.folder.config.read_text())["shards"]["zone-c"]["mode"] == "groups"
        assert second.kube.get(NODES, "", "worker-zone-a")["spec"]["providerID"].startswith("gce://")
        second.kill("worker-zone-a")
        wait_for(lambda: not second.kube.get(NODES, "", "worker-zone-a"), "the cloud controller")
        started = children(second.up.process.pid)
        second.up.process.send_signal(signal.SIGINT)
        assert second.up.process.wait(60) == 0
        assert not any(map(running, started))
    assert not second.folder.summary.exists()
    assert not second.folder.state.exists()
    assert mine.read_text() == "keep"
    assert "Traceback" not in second.up.output()


def test_a_file_of_the_users_is_never_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "config.yaml" in refusal("up", "--dir", tmp_path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_bad_input_names_its_cause(tmp_path):
    assert "--boot-seconds" in refusal("up", "--dir", tmp_path, "--boot-seconds=nan")
    assert "--operator" in refusal("up", "--dir", tmp_path, "--operator", tmp_path / "absent")
    assert "CNPG_NSTANCE_CRDS" in refusal("up", "--dir", tmp_path, CNPG_NSTANCE_CRDS=str(tmp_path / "absent"))
    assert "sandbox up" in refusal("kill", "--dir", tmp_path, "some-node")
    assert "proxmox" in refusal("up", "--dir", tmp_path, "--cloud=azure")
    assert "shard_amnesia" in refusal("fault", "--dir", tmp_path, "amnesia")
