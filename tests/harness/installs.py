"""What the tests of the installs share."""

import json
from functools import partial
from pathlib import Path

import yaml

from cnpg_nstance import __version__, names
from cnpg_nstance.cli import serve
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for

CHART = ROOT / "charts" / "cnpg-nstance"
EXAMPLES = ROOT / "manifests" / "examples"
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def by_name(text):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def apply(plane, objects, *flags):
    items = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
    return plane.run_kubectl("apply", "--server-side", "--force-conflicts", "-f-", *flags, input=items)


def is_allowed(plane, home, account, verb, resource, **where):
    user = f"system:serviceaccount:{home}:{account}"
    review = {"spec": {"user": user, "resourceAttributes": {"verb": verb, "resource": resource, **where}}}
    answer = plane.kube.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
    return answer["status"]["allowed"]


def check_runs_the_plugin(plane, namespace, deployment):
    """Its pod passes Pod Security, its account has the plugin's rights, and `serve` knows its flags."""
    spec = json.loads(plane.run_kubectl("get", "deployment", deployment, "-n", namespace, "-ojson"))
    spec = spec["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "namespace": namespace}, "spec": spec}
    apply(plane, [pod], "--dry-run=server")

    may = partial(is_allowed, plane, namespace, spec["serviceAccountName"])
    wait_for(lambda: may("patch", "nodes"), "the ClusterRole")
    wait_for(lambda: may("get", "secrets", namespace=namespace, name="nstance-operator-cert"), "the Role")
    assert not may("get", "secrets", namespace="default", name="nstance-operator-cert")
    assert not may("list", "secrets", namespace=namespace)
    assert may("update", "parameterrules", group=names.PLUGIN, name=names.PARAMETER_RULES)
    assert not may("update", "parameterrules", group=names.PLUGIN, name="other")

    [plugin] = (
        each for each in spec["containers"] + spec.get("initContainers", []) if each["name"] == "cnpg-nstance"
    )
    flags = dict(argument.partition("=")[::2] for argument in plugin["args"][1:])
    assert set(flags) <= {flag for option in serve.command.params for flag in option.opts}
    mounted = {"/tmp", *(str(Path(value).parent) for value in flags.values() if value.startswith("/etc/"))}
    assert mounted <= {mount["mountPath"] for mount in plugin["volumeMounts"]}
    assert plugin["image"] == f"cnpg-nstance:{__version__}"
    assert plugin["securityContext"]["readOnlyRootFilesystem"]
    return spec, plugin, flags


def operator(namespace, image="operator"):
    """As much of CloudNativePG's own install as the sidecar's patch meets."""
    labels = {"app.kubernetes.io/name": "cloudnative-pg"}
    manager = {
        "name": "manager",
        "image": image,
        "securityContext": RESTRICTED,
        "volumeMounts": [{"name": "scratch", "mountPath": "/controller"}],
    }
    pod = {"serviceAccountName": "cnpg-manager", "containers": [manager], "volumes": [{"name": "scratch"}]}
    pod["terminationGracePeriodSeconds"] = 10
    return [
        {
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": "cnpg-manager", "namespace": namespace},
        },
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "cnpg-controller-manager", "namespace": namespace},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        },
    ]
