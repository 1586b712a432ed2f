"""`shard serve` as a process, driven by the client commands."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

import pytest
from click.testing import CliRunner

from cnpg_nstance.cli import main
from tests.harness.wait import wait_for

SHARD = [sys.executable, "-m", "cnpg_nstance", "shard"]


def run(*args, fails=False, input=None):
    result = CliRunner().invoke(main, ["shard", *map(str, args)], input=input, catch_exceptions=False)
    assert (result.exit_code != 0) == fails, result.output
    return result.stderr if fails else result.stdout


@contextlib.contextmanager
def process(*args):
    # A killed process leaves its socket directory behind.
    with (
        tempfile.TemporaryDirectory() as sockets,
        subprocess.Popen(
            [*SHARD, *args],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": sockets},
        ) as child,
    ):
        try:
            yield child
        finally:
            child.kill()


@contextlib.contextmanager
def serving(folder):
    ports = ["--registration-port=0", "--operator-port=0"]
    with process("serve", f"--dir={folder}/state", f"--config={folder}/shard.yaml", *ports) as server:
        assert "starts no real VM" in server.stdout.readline(), server.stderr.read()
        addresses = json.loads((folder / "state/zone-a/addresses.json").read_text())
        target = [f"--address={addresses['operator_addr']}", f"--identity={folder}/me"]
        yield server, addresses["registration_addr"], target


def test_every_rpc_by_command_and_state_survives_sigkill(tmp_path):
    def call(*args):
        return json.loads(run(*args, *target, "-o", "json"))

    (tmp_path / "shard.yaml").write_text("")
    with serving(tmp_path) as (server, registration, target):
        nonce = run("nonce", "--dir", tmp_path / "state")
        enrol = ["register", f"--ca={tmp_path}/state/ca.crt", "--nonce-file=-"]
        assert "default" in run(*enrol, f"--address={registration}", target[1], input=nonce)
        assert (tmp_path / "me/tls.key").stat().st_mode & 0o077 == 0
        assert call("renew")["tenant"] == "default"
        assert call("config")["generation"] == "new"
        assert call("upsert-group", "db", "--template=postgres", "--size=0", "--var=A=b=c")["vars"] == {
            "A": "b=c"
        }
        call("upsert-group", "web", "--template=postgres", "--size=1", "--instance-type=[bold]x\n\x1b")
        made = call("create-instance", "db")["instance_id"]
        wait_for(lambda: call("groups")[1]["actual_size"] == 1, "the managed VM")
        assert r"[bold]x\n\x1b" in run("groups", *target)
        (tmp_path / "shard.yaml").write_text("templates: {postgres: {userdata: patched}}")
        assert call("refresh")["updated"]
        wait_for(lambda: call("groups")[1]["actual_size"] == 2, "the rotation")
        with process("watch", "instances", *target, "-ojson") as watcher:
            assert "displaces" in watcher.stderr.readline()
            notice = json.loads(watcher.stdout.readline())
            watcher.send_signal(2)
            assert watcher.wait(60) == 0
        # The second shard on this state is the one that is turned away.
        ports = ["--registration-port=0", "--operator-port=0"]
        assert "another shard" in run("serve", "--dir", tmp_path / "state", *ports, fails=True)

    with serving(tmp_path) as (server, registration, target):
        assert call("instance", made)["status"] == "running"
        assert notice["instance_id"] != made
        other = f"--identity={tmp_path}/other"
        assert "already used" in run(*enrol, f"--address={registration}", other, input=nonce, fails=True)
        assert call("delete-instance", made)["status"] == "deleting"
        assert "Nothing was deleted" in run("delete-instance", made, *target, fails=True)
        assert "does not know" in run("ack-drained", made, *target, fails=True)
        (tmp_path / "shard.yaml").write_text("tempaltes: {}")
        assert "tempaltes" in run("refresh", *target, fails=True)
        # A restart reconciles every group, which cuts the drain short.
        wait_for(lambda: notice["provider_id"] not in call("groups")[1]["provider_ids"], "the old VM to go")
        drained = call("create-instance", "db")["instance_id"]
        call("ack-drained", drained)
        wait_for(lambda: drained not in (tmp_path / "state/zone-a/vms.json").read_text(), "the VM to go")
        call("delete-group", "web")
        assert [group["key"] for group in call("groups")] == ["db"]
        server.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["groups"], "--address and --identity"),
        (["groups", "--address=127.0.0.1", "--identity=me"], "HOST:PORT"),
        (["groups", "--address=127.0.0.1:1", "--identity=me"], "shard register"),
        (["upsert-group", "db"], "--size"),
        (["create-instance", "db", "--var=A"], "NAME=VALUE"),
        (["nonce", "--dir=state"], "shard serve"),
        (["serve", "--dir=state", "--config=absent.yaml"], "absent.yaml"),
    ],
)
def test_bad_input_names_the_fix(args, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert text in run(*args, fails=True)


def test_the_client_commands_need_no_sandbox_extra(tmp_path):
    without_jwt = "import sys; sys.modules['jwt'] = None; from cnpg_nstance.cli import main; main()"

    def errors_of(*args):
        command = [sys.executable, "-c", without_jwt, "shard", *args]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr

    assert "shard register" in errors_of("groups", "--address=127.0.0.1:1", "--identity=me")
    assert "pip install '.[sandbox]'" in errors_of("nonce", "--dir=state")
