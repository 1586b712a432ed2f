"""The userdata's guard, with a real kubectl and API server. Its PATH has a stand-in for `systemctl`."""

import re
import secrets
import shutil
import subprocess

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import NODES, PODS
from tests.unit.manifests.test_templates import USERDATA

[SCRIPT] = re.findall(r"<<'SCRIPT'\n(.*?)^SCRIPT$", USERDATA, re.DOTALL | re.MULTILINE)


class Vm:
    """The second answer of no from now on reaches its time limit."""

    def __init__(self, plane, folder):
        self.kube, self.name, self._plane, self._folder = (
            plane.kube,
            f"vm-{secrets.token_hex(4)}",
            plane,
            folder,
        )
        (folder / "bin").mkdir()
        for program in (plane.kubectl, shutil.which("touch"), shutil.which("sync")):
            (folder / "bin" / str(program).rpartition("/")[2]).symlink_to(program)
        (folder / "bin" / "systemctl").write_text('#!/bin/sh\necho "$@" >called\n')
        (folder / "bin" / "systemctl").chmod(0o755)
        (folder / "unclaimed").write_text("x" * 58)

    def powers_off(self, kubeconfig=None):
        """In one more round."""
        folder = self._folder
        env = {"PATH": folder / "bin", "HOME": folder, "STATE_DIRECTORY": folder}
        env["KUBECONFIG"] = kubeconfig or self._plane.kubeconfig
        command = [shutil.which("bash"), "--norc", "-c", SCRIPT, "guard", self.name]
        subprocess.run(command, env=env, stdin=subprocess.DEVNULL, check=False)
        return (folder / "called").exists() and (folder / "called").read_text() == "poweroff\n"


@pytest.fixture
def vm(control_plane, tmp_path):
    made = Vm(control_plane, tmp_path)
    made.kube.create(NODES, {"metadata": {"name": made.name}})
    yield made
    made.kube.delete(NODES, "", made.name)


def test_a_vm_that_is_never_claimed_ends_itself_but_not_for_lack_of_an_answer(vm, control_plane, tmp_path):
    cut_off = tmp_path / "cut-off"
    cut_off.write_text(re.sub(r"(https://127[.\d]+):\d+", r"\1:1", control_plane.kubeconfig.read_text()))
    assert [vm.powers_off(cut_off), vm.powers_off(), vm.powers_off(cut_off)] == [False] * 3
    assert vm.powers_off()
    assert vm.kube.get(NODES, "", vm.name)["spec"]["unschedulable"]


def test_a_vm_that_was_once_claimed_stays(vm):
    for stamp in ("{}", None, None):
        vm.kube.patch(
            NODES, "", vm.name, {"metadata": {"annotations": {names.NODE_RECORD_ANNOTATION: stamp}}}
        )
        assert not vm.powers_off()


def test_a_vm_that_once_had_a_database_stays(vm):
    namespace = vm.kube.new_namespace()
    metadata = {"namespace": namespace, "name": "db-1", "labels": {"cnpg.io/cluster": "db"}}
    spec = {"nodeName": vm.name, "containers": [{"name": "postgres", "image": "postgres"}]}
    vm.kube.create(PODS, {"metadata": metadata, "spec": spec})
    assert not vm.powers_off()
    vm.kube.patch(PODS, namespace, "db-1", {"metadata": {"labels": None}})
    assert [vm.powers_off(), vm.powers_off()] == [False, False]
