"""The health check for Flux, run by kustomize-controller over Clusters whose status the test writes."""

import re

import pytest

from cnpg_nstance.kube.resources import CLUSTERS
from tests.harness.kube import new_plane
from tests.sandbox.tools.flux import HEALTH, running_flux
from tests.sandbox.tools.health_cases import CASES, GENERATION
from tests.sandbox.tools.programs import needs

pytestmark = needs("FLUX_SOURCE_CONTROLLER", "FLUX_KUSTOMIZE_CONTROLLER", "FLUX_CRDS")


def create(kube, name):
    cluster = CASES[name].cluster(name)
    kube.create(CLUSTERS, cluster | {"metadata": {"namespace": "default", "name": name}})
    edited = kube.patch(CLUSTERS, "default", name, {"spec": {"instances": 2}})
    assert edited["metadata"]["generation"] == GENERATION
    if "status" in cluster:
        kube.patch(CLUSTERS, "default", name, {"status": cluster["status"]}, subresource="status")
    return {"apiVersion": CLUSTERS.api_version, "kind": CLUSTERS.kind, "namespace": "default", "name": name}


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    """A Kustomization for each case. They run side by side, since one in progress lasts until its timeout."""
    folder, at_once = tmp_path_factory.mktemp("flux"), f"--concurrent={len(CASES)}"
    with (
        new_plane(tmp_path_factory.mktemp("plane")) as plane,
        running_flux(plane, folder, "FLUX_KUSTOMIZE_CONTROLLER", at_once) as flux,
    ):
        flux.push({"nothing/kustomization.yaml": "resources: []"})
        # Flux looks every 5 s. A timeout that meets a look reports a cancelled request, and not the verdict.
        spec = {"path": "nothing", "timeout": "33s", "retryInterval": "1h", **HEALTH}
        yield {
            name: flux.kustomization(name, healthChecks=[create(plane.kube, name)], **spec) for name in CASES
        }


@pytest.mark.parametrize("name", CASES)
def test_the_health_of_each_state(checks, name):
    check = checks[name]
    check.wait(lambda: check.condition("Healthy").get("status") in ("True", "False"), "a verdict")
    healthy = check.condition("Healthy")
    verdicts = (
        ["Current"] if healthy["status"] == "True" else re.findall(r"status: '(\w+)'", healthy["message"])
    )
    assert verdicts == [CASES[name].flux], healthy["message"]
