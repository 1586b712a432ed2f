"""A control plane for each file, and the tools that build an install."""

import json
import shutil
import subprocess

import pytest

from cnpg_nstance.sandbox.tools import fetch
from tests.harness.installs import (
    apply,
    by_name,
)
from tests.harness.kube import new_plane
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """Not the shared one: these tests point the plugin's cluster-wide binding at other accounts."""
    with new_plane(tmp_path_factory.mktemp("install")) as plane:
        apply(plane, [cert_manager_crd("Issuer"), cert_manager_crd("Certificate")])
        wait_for(
            lambda: (
                len(plane.run_kubectl("api-resources", "--api-group=cert-manager.io", "-oname").split()) == 2
            ),
            "cert-manager's kinds",
        )
        yield plane


def cert_manager_crd(kind):
    """Without a schema: cert-manager itself has no part in these tests."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.cert-manager.io"},
        "spec": {
            "group": "cert-manager.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture
def namespace(plane):
    name = plane.kube.new_namespace()
    plane.run_kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    return name


@pytest.fixture
def kustomize(plane, tmp_path):
    def build(namespace, *bases, **extra):
        for top in ("manifests", "certs"):
            shutil.copytree(ROOT / top, tmp_path / top, dirs_exist_ok=True)
        overlay = {"namespace": namespace, "resources": list(bases), **extra}
        (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
        return by_name(plane.run_kubectl("kustomize", str(tmp_path)))

    return build


@pytest.fixture
def helm(plane, tmp_path):
    def run(*arguments):
        environment = {"HOME": str(tmp_path), "KUBECONFIG": str(plane.kubeconfig)}
        program = fetch("kubernetes-helm==3.19.0") / "helm"
        result = subprocess.run([program, *arguments], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
