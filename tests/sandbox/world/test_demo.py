import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from cnpg_nstance.sandbox import control, tools
from tests.harness.sandbox import COMMAND
from tests.harness.wait import wait_for


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def start(scratch):
    started = []

    def start(**env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        env = os.environ | {"TMPDIR": str(scratch), **env}
        started.append(subprocess.Popen([*COMMAND, "demo"], env=env, cwd=scratch, **pipes))
        return started[-1]

    yield start
    for demo in started:
        demo.kill()
        demo.communicate()


def test_it_tells_the_whole_story_and_leaves_nothing(start, scratch):
    demo = start(KUBECONFIG=str(scratch / "never-read"))
    shown, errors = demo.communicate()
    assert (demo.returncode, errors) == (0, ""), shown
    assert shown.count("Done in") == 7
    assert "3 VMs, in zone-a, zone-b, zone-c" in shown
    assert "It lists 0 now, and the shards 0 groups" in shown
    assert "\x1b" not in shown
    assert not list(scratch.glob("cnpg-nstance-demo-*"))


@pytest.mark.thorough
def test_ctrl_c_under_the_live_table_removes_the_sandbox(start, scratch):
    tools.fetch(*tools.KUBERNETES)
    demo = start(TTY_COMPATIBLE="1", TTY_INTERACTIVE="1", TERM="xterm")
    assert any("INSTANCE" in line for line in demo.stdout)
    [folder] = scratch.glob("cnpg-nstance-demo-*")
    wait_for(lambda: control.ask(folder, "vms"), "a VM")
    demo.send_signal(signal.SIGINT)
    _, errors = demo.communicate()
    assert (demo.returncode, errors) == (130, "Interrupted. The sandbox is removed.\n")
    assert not folder.exists()


def test_a_failure_gives_its_cause_and_keeps_the_logs(start, scratch):
    (scratch / "crds.yaml").write_text("{not yaml")
    demo = start(CNPG_NSTANCE_CRDS=str(scratch))
    _, errors = demo.communicate()
    [folder] = scratch.glob("cnpg-nstance-demo-*")
    assert demo.returncode == 1
    assert "CNPG_NSTANCE_CRDS" in errors
    assert f"Its logs are in {folder}" in errors
