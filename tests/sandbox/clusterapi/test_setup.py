"""The two ways to run the mode: its own install, and the plugin's process."""

import yaml

from cnpg_nstance import __version__
from cnpg_nstance.cli import serve
from cnpg_nstance.clusterapi.kinds import CAPI_CLUSTERS
from cnpg_nstance.kube.meta import holds
from cnpg_nstance.kube.resources import PODS
from tests.harness.paths import ROOT
from tests.sandbox.clusterapi.user import CLUSTER, A, SandboxUser

MANIFESTS = ROOT / "manifests"


def test_its_install_is_restricted_and_apart_from_the_plugins(own_sandbox):
    built = own_sandbox.run_kubectl("kustomize", str(MANIFESTS / "cluster-api"))
    objects = list(yaml.safe_load_all(built))
    [spec] = (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment")
    namespace = own_sandbox.kube.new_namespace()
    own_sandbox.run_kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    own_sandbox.kube.create(
        PODS, {"metadata": {"namespace": namespace, "name": "p"}, "spec": spec}, dry_run=True
    )

    [container] = spec["containers"]
    assert container["image"] == f"cnpg-nstance:{__version__}"
    flags = {argument.partition("=")[0] for argument in container["args"][1:]}
    assert flags <= {flag for option in serve.command.params for flag in option.opts}
    for role in (each for each in objects if each["kind"].endswith("Role")):
        for rule in (rule for rule in role["rules"] if "secrets" in rule.get("resources", ())):
            assert role["kind"] == "Role"
            assert rule.get("resourceNames") or rule["verbs"] == ["create"]
    for install in ("service", "sidecar"):
        assert "cluster.x-k8s.io" not in own_sandbox.run_kubectl("kustomize", str(MANIFESTS / install))


def test_the_control_plane_is_declared_initialized(user):
    cluster = user.home.reaches(CAPI_CLUSTERS, CLUSTER, "Initialized", of="ControlPlaneInitialized")
    assert holds(cluster, "ControlPlaneInitialized")


def test_it_shares_a_process_with_the_hooks(own_sandbox):
    own_sandbox.stop_plugin()
    own_sandbox.run_kubectl("apply", "--server-side", "-f", str(MANIFESTS / "rbac" / "plugin.yaml"))
    own_sandbox.start_plugin("--cluster-api")
    user = SandboxUser(own_sandbox)
    user.pool(1, [A])
    user.has_vms({A: 1})
    assert own_sandbox.plugin_answers()
