"""The kustomize installs, applied to a real API server."""

import json

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.certificates import SERVER_NAME
from cnpg_nstance.cnpg.parameters import parse_parameters
from cnpg_nstance.config.loader import load_config
from tests.harness.installs import (
    EXAMPLES,
    apply,
    check_runs_the_plugin,
    operator,
)
from tests.harness.paths import ROOT

KUSTOMIZATIONS = [
    str(each.parent.relative_to(ROOT))
    for top in ("manifests", "certs")
    for each in sorted((ROOT / top).rglob("kustomization.yaml"))
]


@pytest.mark.parametrize("folder", KUSTOMIZATIONS)
def test_every_kustomization_applies_as_it_is(plane, folder):
    assert "applied" in plane.run_kubectl(
        "apply", "--server-side", "--force-conflicts", "-k", str(ROOT / folder)
    )


def test_service_install_in_any_namespace(plane, kustomize, namespace):
    objects = kustomize(namespace, "manifests/service", "certs")
    assert "cnpg-system" not in json.dumps(list(objects.values()))
    apply(plane, objects.values())
    spec, _, flags = check_runs_the_plugin(plane, namespace, "cnpg-nstance")

    service = objects["Service", SERVER_NAME]
    discovery = service["metadata"]["annotations"]
    assert service["metadata"]["labels"]["cnpg.io/pluginName"] == names.PLUGIN
    assert flags["--server-address"] == f":{discovery['cnpg.io/pluginPort']}"
    assert int(discovery["cnpg.io/pluginPort"]) in [port["port"] for port in service["spec"]["ports"]]
    mounted = {each["name"]: each["secret"]["secretName"] for each in spec["volumes"] if "secret" in each}
    for side in ("server", "client"):
        issued = objects["Certificate", f"cnpg-nstance-{side}"]["spec"]
        assert issued["secretName"] == mounted[side] == discovery[f"cnpg.io/plugin{side.title()}Secret"]
    assert objects["Certificate", "cnpg-nstance-server"]["spec"]["dnsNames"] == [SERVER_NAME]


def test_sidecar_install_in_any_namespace(plane, kustomize, namespace):
    objects = kustomize(namespace, "manifests/sidecar")
    assert "ServiceAccount" not in {kind for kind, _ in objects}
    apply(plane, [*operator(namespace), *objects.values()])
    patch = ROOT / "manifests" / "sidecar" / "operator-patch.yaml"
    plane.run_kubectl("patch", "deployment/cnpg-controller-manager", "-n", namespace, f"--patch-file={patch}")
    # CloudNativePG's documented upgrade, which forces no conflict.
    upgrade = yaml.safe_dump_all(operator(namespace, "newer"))
    plane.run_kubectl("apply", "--server-side", "-f-", input=upgrade)
    spec, plugin, flags = check_runs_the_plugin(plane, namespace, "cnpg-controller-manager")

    assert spec["containers"][0]["image"] == "newer"
    assert spec["initContainers"] == [plugin]
    assert plugin["restartPolicy"] == "Always"
    assert flags["--health-probe-bind-address"] == f":{plugin['startupProbe']['httpGet']['port']}"
    ours, theirs = (
        {m["mountPath"]: m["name"] for m in each["volumeMounts"]} for each in (plugin, *spec["containers"])
    )
    assert theirs == {"/controller": "scratch", "/plugins": ours[flags["--plugin-path"]]}


def test_an_operator_under_kustomize_takes_both_patches(kustomize, tmp_path):
    (tmp_path / "operator.yaml").write_text(yaml.safe_dump_all(operator("cnpg-system")))
    target = {"kind": "Deployment", "name": "cnpg-controller-manager"}
    patches = [{"path": f"manifests/sidecar/{n}-patch.yaml", "target": target} for n in ("operator", "grace")]
    objects = kustomize("cnpg-system", "operator.yaml", patches=patches)
    pod = objects["Deployment", "cnpg-controller-manager"]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == 330
    assert [each["name"] for each in pod["initContainers"]] == ["cnpg-nstance"]


def test_no_install_needs_a_symbolic_link():
    files = [each for top in ("charts", "manifests", "certs") for each in (ROOT / top).rglob("*")]
    assert files
    assert [each for each in files if each.is_symlink()] == []


def test_the_example_cluster_is_allowed_by_the_example_config(plane, namespace):
    cluster = yaml.safe_load((EXAMPLES / "cluster.yaml").read_text())
    apply(plane, [cluster], "-n", namespace, "--dry-run=server")
    [stanza] = cluster["spec"]["plugins"]
    assert (
        parse_parameters(stanza["parameters"], load_config(EXAMPLES / "config.yaml", {})).template
        == "postgres"
    )
