"""The Helm chart, rendered and installed on a real API server."""

import json
from functools import partial

import pytest
import yaml

from cnpg_nstance import __version__, names
from cnpg_nstance.config.loader import load_config
from tests.harness.installs import (
    CHART,
    EXAMPLES,
    RESTRICTED,
    apply,
    by_name,
    check_runs_the_plugin,
)
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for


def test_the_chart_and_the_manifests_agree(helm, kustomize):
    chart = by_name(helm("template", "any-name", CHART, "-n", "operators"))
    manifests = kustomize("operators", "manifests/service", "certs")
    for plural in ("postgresmachines", "postgreshistories"):
        metadata = chart["CustomResourceDefinition", f"{plural}.cnpg.nstance.dev"]["metadata"]
        assert metadata["annotations"].pop("helm.sh/resource-policy") == "keep"
        if not metadata["annotations"]:
            del metadata["annotations"]
    # kustomize does not know that these two have no namespace. Kubernetes drops the one that it adds.
    for kind in ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"):
        for name in (
            "cnpg-nstance-dry-runs",
            "cnpg-nstance-team",
            "cnpg-nstance-fast-failover",
            *names.PARAMETER_POLICIES,
        ):
            manifests[kind, name]["metadata"].pop("namespace", None)
    assert chart == manifests


def test_the_chart_installs_and_leaves_the_crd_behind(plane, helm, namespace, tmp_path):
    helm("lint", "--strict", CHART)
    options = [
        "--take-ownership",
        f"--set-file=config={EXAMPLES / 'config.yaml'}",
        "--set=nodeSelector.pool=system",
    ]
    helm("install", "plugin", CHART, "-n", namespace, *options)
    spec, _, _ = check_runs_the_plugin(plane, namespace, "cnpg-nstance")
    assert spec["nodeSelector"] == {"pool": "system"}
    stored = tmp_path / "configmap.yaml"
    stored.write_text(plane.run_kubectl("get", "configmap/cnpg-nstance-config", "-n", namespace, "-oyaml"))
    assert load_config(stored, {}) == load_config(EXAMPLES / "config.yaml", {})
    helm("uninstall", "plugin", "-n", namespace)
    assert plane.run_kubectl("get", "deployments,postgresmachines", "-n", namespace, "-oname") == ""
    kinds = "crds,validatingadmissionpolicies,validatingadmissionpolicybindings"
    left = partial(plane.run_kubectl, "get", kinds, "-oname")
    assert [name for name in names.PARAMETER_POLICIES if name in left()] == []
    wait_for(lambda: "parameterrules" not in left(), "the policy's CRD to go")


def test_the_chart_takes_the_config_as_values_and_needs_no_cert_manager(helm, tmp_path):
    values = {
        "config": yaml.safe_load((EXAMPLES / "config.yaml").read_text()),
        "certManager": {"enabled": False},
    }
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    (tmp_path / "all.yaml").write_text(rendered := helm("template", CHART, "-f", tmp_path / "values.yaml"))
    assert load_config(tmp_path / "all.yaml", {}) == load_config(EXAMPLES / "config.yaml", {})
    assert "cert-manager.io" not in rendered


def test_the_charts_pod_settings_reach_a_valid_pod(plane, helm, namespace, tmp_path):
    zone = {"topologyKey": "rack", "maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"}
    term = {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}
    as_given = {
        "priorityClassName": "system-cluster-critical",
        "topologySpreadConstraints": [zone],
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        },
        "dnsConfig": {"options": [{"name": "ndots", "value": "1"}]},
    }
    digest, note = "sha256:" + "a" * 64, 'a: "b"\n{{ c }} # d'
    values = {
        **as_given,
        "config": "tenant: a",
        "image": {"digest": digest, "pullPolicy": "Always"},
        "podLabels": {"team": "007", "app.kubernetes.io/name": "other"},
        "podAnnotations": {"note": note},
        "podSecurityContext": {"runAsNonRoot": True},
        "securityContext": RESTRICTED,
        "extraArgs": ["--log-level=debug"],
        "extraEnv": [{"name": "NOTE", "value": note}],
    }
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    objects = by_name(helm("template", CHART, "-n", namespace, "-f", tmp_path / "values.yaml"))
    apply(plane, objects.values(), "--dry-run=server")

    template = objects["Deployment", "cnpg-nstance"]["spec"]["template"]
    pod, [container] = template["spec"], template["spec"]["containers"]
    assert {key: pod[key] for key in as_given} == as_given
    assert ("PriorityClass", "cnpg-nstance") not in objects
    assert template["metadata"]["labels"] == {"team": "007", "app.kubernetes.io/name": "cnpg-nstance"}
    assert template["metadata"]["annotations"].keys() == {"note"}
    assert template["metadata"]["annotations"]["note"] == container["env"][-1]["value"] == note
    assert (pod["securityContext"], container["securityContext"]) == ({"runAsNonRoot": True}, RESTRICTED)
    assert container["image"] == f"cnpg-nstance:{__version__}@{digest}"
    assert (container["imagePullPolicy"], container["args"][-1]) == ("Always", "--log-level=debug")


def test_the_chart_adds_the_shipped_monitor_and_alerts(helm):
    settings = "--set=monitoring.podMonitor=true,monitoring.alerts=true,monitoring.labels.release=metrics"
    chart = by_name(helm("template", CHART, "-n", "operators", settings))
    for kind, file in (("PodMonitor", "podmonitors.yaml"), ("PrometheusRule", "rules.yaml")):
        shipped = by_name((ROOT / "manifests" / "monitoring" / file).read_text())[kind, "cnpg-nstance"]
        made = chart[kind, "cnpg-nstance"]
        assert made["spec"] == shipped["spec"]
        assert made["metadata"]["namespace"] == "operators"
        assert made["metadata"]["labels"]["release"] == "metrics"


@pytest.mark.parametrize(
    ("setting", "named"),
    [("replica=3", "replica"), ("image.digest=latest", "digest"), ("certManager.enabled=no", "enabled")],
)
def test_the_chart_refuses_a_bad_value_by_name(helm, setting, named):
    with pytest.raises(AssertionError, match=f"(?s)of the schema.*{named}"):
        helm("template", CHART, f"--set={setting}")
