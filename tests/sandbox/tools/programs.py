"""Other projects' programs and CRDs, each named by an environment variable."""

import os
from pathlib import Path

import pytest

from cnpg_nstance.sandbox.processes import LOOPBACK, free_ports

VARIABLES = {
    "HELM": "the program helm, version 4",
    "FLUX_SOURCE_CONTROLLER": "the program of Flux's source-controller",
    "FLUX_KUSTOMIZE_CONTROLLER": "the program of Flux's kustomize-controller",
    "FLUX_HELM_CONTROLLER": "the program of Flux's helm-controller",
    "FLUX_CRDS": "a file or folder with the CRDs of those controllers",
    "CERT_MANAGER": "the program of cert-manager's controller",
    "CERT_MANAGER_CRDS": "a file or folder with cert-manager's CRDs",
    "CNPG_MANAGER": "the program of CloudNativePG's operator",
    "PROMETHEUS": "the program prometheus",
    "ARGOCD": "the program argocd",
    "LUA": "an interpreter of Lua 5.1, which is Argo CD's dialect",
}


def needs(*variables):
    """A mark that skips, before any sandbox is started, unless all of them are set."""
    missing = [f"{name}, {VARIABLES[name]}" for name in variables if not os.environ.get(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {'; '.join(missing)}")


def path_in(variable):
    return Path(os.environ[variable]).absolute()


def free_address():
    return f"{LOOPBACK}:{free_ports(1)[0]}"


def install_crds(plane, variable):
    plane.run_kubectl("apply", "--server-side", "-f", path_in(variable))
    plane.run_kubectl("wait", "--for=condition=Established", "--timeout=2m", "-f", path_in(variable))
