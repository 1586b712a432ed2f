"""Every install, built by its own tool and applied to a real API server."""

import json
import shutil
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest
import yaml

from cnpg_nstance import __version__, names
from cnpg_nstance.certificates import SERVER_NAME
from cnpg_nstance.cli import serve
from cnpg_nstance.cnpg.parameters import parse_parameters
from cnpg_nstance.config.loader import load_config
from cnpg_nstance.kube.errors import KubeError, Refused
from cnpg_nstance.kube.resources import CLUSTERS, LEASES
from cnpg_nstance.sandbox.tools import fetch
from tests.harness.kube import Kube, new_plane
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for

CHART = ROOT / "charts" / "cnpg-nstance"
EXAMPLES = ROOT / "manifests" / "examples"
KUSTOMIZATIONS = [
    str(each.parent.relative_to(ROOT))
    for top in ("manifests", "certs")
    for each in sorted((ROOT / top).rglob("kustomization.yaml"))
]
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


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


LEASE_ACCESS = "cnpg-nstance-fast-failover"
EMPTY = {"spec": {"holderIdentity": None}}
LATER = "2030-01-01T00:00:00.000000Z"


@pytest.fixture
def as_user(plane, tmp_path):
    """A client with a ServiceAccount's own token."""
    with ExitStack() as clients:

        def client(namespace, account):
            config = yaml.safe_load(plane.kubeconfig.read_text())
            token = plane.run_kubectl("create", "token", account, "-n", namespace).strip()
            config["users"][0]["user"]["token"] = token
            (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
            return clients.enter_context(closing(Kube(path)))

        yield client


def held_lease(plane, namespace, name, owner=None):
    """With `owner`, a Cluster of its name controls it, but for the fields that `owner` gives."""
    metadata = {"namespace": namespace, "name": name, "labels": {"a": "b"}}
    if owner is not None:
        cluster = plane.kube.create(CLUSTERS, {"metadata": metadata, "spec": small()})
        reference = {"apiVersion": CLUSTERS.api_version, "kind": "Cluster", "name": name, "controller": True}
        metadata["ownerReferences"] = [reference | {"uid": cluster["metadata"]["uid"]} | owner]
    spec = {"holderIdentity": "db-1", "leaseDurationSeconds": 15, "renewTime": "2020-01-01T00:00:00.000000Z"}
    return plane.kube.create(LEASES, {"metadata": metadata, "spec": spec})


def patch_lease(client, lease, changes, **query):
    """As the plugin does it: a merge patch with the version that it has read."""
    metadata = lease["metadata"]
    changes = changes | {
        "metadata": changes.get("metadata", {}) | {"resourceVersion": metadata["resourceVersion"]}
    }
    path = LEASES.path(metadata["namespace"], metadata["name"])
    return client.request("PATCH", path, changes, "application/merge-patch+json", **query)


def is_confined(write, *arguments, **query):
    """Whether the policy refuses it. A refusal by RBAC, or an expression that fails, is an error."""
    try:
        write(*arguments, **query)
    except Refused as error:
        if "may only write its own Lease" not in str(error):
            raise
        return True
    return False


def lead(client, namespace, name):
    """Creates a Lease and renews it, as an election does."""
    metadata = {"namespace": namespace, "name": name}
    lease = client.create(LEASES, {"metadata": metadata, "spec": {"holderIdentity": "a"}})
    lease["spec"] = {"holderIdentity": "b", "renewTime": LATER}
    assert client.request("PUT", LEASES.path(namespace, name), lease)["spec"] == lease["spec"]


def grant_leases(plane, namespace, account):
    """What CloudNativePG's role has."""
    role = ("-n", namespace, "create", "role", account, "--resource=leases")
    plane.run_kubectl(*role, "--verb=create,get,update")
    subject = f"--serviceaccount={namespace}:{account}"
    plane.run_kubectl("-n", namespace, "create", "rolebinding", account, f"--role={account}", subject)
    where = {"group": "coordination.k8s.io", "namespace": namespace}
    wait_for(lambda: is_allowed(plane, namespace, account, "update", "leases", **where), "the Role")


def await_lease_access(plane, namespace, account):
    may = partial(is_allowed, plane, namespace, account, group="coordination.k8s.io")
    wait_for(lambda: may("patch", "leases"), "the ClusterRole")
    wait_for(lambda: may("update", "leases", namespace=namespace, name=names.LEASE), "the Role")
    assert not any(may(verb, "leases") for verb in ("create", "update", "delete"))


def test_the_plugin_may_only_empty_a_clusters_lease_and_renew_its_own(plane, kustomize, namespace, as_user):
    apply(plane, kustomize(namespace, "manifests/service").values())
    await_lease_access(plane, namespace, "cnpg-nstance")
    plugin, shop = as_user(namespace, "cnpg-nstance"), plane.kube.new_namespace()
    refuses = partial(is_confined, patch_lease, plugin, dryRun="All")
    of_node = held_lease(plane, "kube-node-lease", namespace)
    wait_for(lambda: refuses(of_node, EMPTY), "the policy to take effect")

    lease = held_lease(plane, shop, "orders", {})
    [owner] = lease["metadata"]["ownerReferences"]
    # Each owner exists or is of an unknown kind, since the garbage collector would delete the Lease.
    others = [
        held_lease(plane, shop, "no-owner"),
        held_lease(plane, shop, "not-controlled", {"controller": False}),
        held_lease(plane, shop, "only-owned", {"controller": None}),
        held_lease(plane, shop, "another-name", owner),
        held_lease(plane, shop, "another-kind", {"kind": "Other"}),
        held_lease(plane, shop, "another-group", {"apiVersion": "databases.example/v1"}),
        held_lease(plane, shop, names.LEASE),
        held_lease(plane, namespace, "the-operators"),
        held_lease(plane, namespace, names.STOCK_OPERATOR_LEASE),
    ]
    assert [each["metadata"]["name"] for each in others if not refuses(each, EMPTY)] == []

    # The sandbox lets only those who may delete an object change its owners, which would hide the policy.
    plane.run_kubectl("-n", shop, "create", "role", "owners", "--resource=leases", "--verb=delete")
    subject = f"--serviceaccount={namespace}:cnpg-nstance"
    plane.run_kubectl("-n", shop, "create", "rolebinding", "owners", "--role=owners", subject)
    where = {"group": "coordination.k8s.io", "namespace": shop}
    wait_for(lambda: is_allowed(plane, namespace, "cnpg-nstance", "delete", "leases", **where), "the Role")
    assert refuses(others[0], EMPTY | {"metadata": {"ownerReferences": [owner | {"name": "no-owner"}]}})
    changes = [
        {"spec": {"holderIdentity": "db-2"}},
        {"spec": {"renewTime": LATER}},
        *(
            {"spec": EMPTY["spec"] | each}
            for each in ({"renewTime": LATER}, {"leaseDurationSeconds": None}, {"leaseTransitions": 1})
        ),
        *(
            EMPTY | {"metadata": each}
            for each in (
                {"labels": {"a": "c"}},
                {"labels": None},
                {"annotations": {"a": "b"}},
                {"finalizers": ["a.example/b"]},
                {"ownerReferences": None},
            )
        ),
    ]
    assert [each for each in changes if not refuses(lease, each)] == []
    assert not refuses(lease, {"spec": {"holderIdentity": ""}})
    emptied = patch_lease(plugin, lease, EMPTY)
    assert emptied["spec"] | {"holderIdentity": "db-1"} == lease["spec"] != emptied["spec"]

    lead(plugin, namespace, names.LEASE)
    assert is_confined(lead, plugin, namespace, "any-other")

    # The Cluster API mode's Role, for a plugin that also runs with --cluster-api.
    plane.kube.delete(LEASES, namespace, names.STOCK_OPERATOR_LEASE)
    apply(plane, [kustomize(namespace, "manifests/cluster-api")["Role", "cnpg-nstance-cluster-api"]])
    role = ("--role=cnpg-nstance-cluster-api", subject)
    plane.run_kubectl("-n", namespace, "create", "rolebinding", "both-modes", *role)
    where = {"group": "coordination.k8s.io", "namespace": namespace, "name": names.STOCK_OPERATOR_LEASE}
    wait_for(lambda: is_allowed(plane, namespace, "cnpg-nstance", "update", "leases", **where), "the Role")
    lead(plugin, namespace, names.STOCK_OPERATOR_LEASE)

    # Others are not confined: a kubelet, and the instances of a Cluster that has the plugin's name.
    renewal = ("patch", "lease", namespace, "-n", "kube-node-lease", "--type=merge")
    kubelet = (f"--as=system:node:{namespace}", "--as-group=system:masters")
    plane.run_kubectl(*renewal, *kubelet, "-p", json.dumps({"spec": {"renewTime": LATER}}))
    plane.kube.delete(LEASES, shop, names.LEASE)
    plane.run_kubectl("-n", shop, "create", "serviceaccount", "cnpg-nstance")
    grant_leases(plane, shop, "cnpg-nstance")
    lead(as_user(shop, "cnpg-nstance"), shop, "cnpg-nstance")


def test_the_sidecar_empties_a_lease_and_its_operator_is_not_confined(plane, kustomize, namespace, as_user):
    apply(plane, [operator(namespace)[0], *kustomize(namespace, "manifests/sidecar").values()])
    await_lease_access(plane, namespace, "cnpg-manager")
    grant_leases(plane, namespace, "cnpg-manager")
    manager = as_user(namespace, "cnpg-manager")
    lease = held_lease(plane, plane.kube.new_namespace(), "orders", {})
    assert "holderIdentity" not in patch_lease(manager, lease, EMPTY)["spec"]
    lead(manager, namespace, "the-operators")


def test_the_lease_permission_can_be_left_out(helm, kustomize):
    default, on, off = (
        by_name(helm("template", CHART, "-n", "cnpg-system", *flags))
        for flags in ((), ["--set=fastFailover.enabled=true"], ["--set=fastFailover.enabled=false"])
    )
    assert default == on
    assert {key: on[key] for key in on.keys() - off.keys()} == kustomize("", "manifests/fast-failover")

    binding = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding"}
    patch = json.dumps(binding | {"metadata": {"name": LEASE_ACCESS}, "$patch": "delete"})
    without = kustomize("a", "manifests/service", patches=[{"patch": patch}])
    assert kustomize("a", "manifests/service").keys() - without.keys() == {
        ("ClusterRoleBinding", LEASE_ACCESS)
    }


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


def test_the_chart_and_the_manifests_agree(helm, kustomize):
    chart = by_name(helm("template", "any-name", CHART, "-n", "operators"))
    manifests = kustomize("operators", "manifests/service", "certs")
    metadata = chart["CustomResourceDefinition", "postgresmachines.cnpg.nstance.dev"]["metadata"]
    assert metadata["annotations"].pop("helm.sh/resource-policy") == "keep"
    if not metadata["annotations"]:
        del metadata["annotations"]
    # kustomize does not know that these two have no namespace. Kubernetes drops the one that it adds.
    for kind in ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"):
        for name in ("cnpg-nstance-dry-runs", "cnpg-nstance-team", LEASE_ACCESS):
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


def test_the_example_cluster_is_allowed_by_the_example_config(plane, namespace):
    cluster = yaml.safe_load((EXAMPLES / "cluster.yaml").read_text())
    apply(plane, [cluster], "-n", namespace, "--dry-run=server")
    [stanza] = cluster["spec"]["plugins"]
    assert (
        parse_parameters(stanza["parameters"], load_config(EXAMPLES / "config.yaml", {})).template
        == "postgres"
    )


def spec_with(settings=None, stanza=None, **parameters):
    """A Cluster's spec, with another plugin before ours."""
    other = {"name": "other.example", "parameters": {"instanceType": "theirs"}}
    ours = {"name": names.PLUGIN, **({"parameters": parameters} if parameters else {}), **(stanza or {})}
    spec = {"instances": 3, "storage": {"size": "1Gi"}, "plugins": [other, ours]}
    return spec | ({"postgresql": {"parameters": settings}} if settings else {})


small, large = (partial(spec_with, instanceType=size) for size in ("small", "large"))
MANY, FEW, OFF = {"max_connections": "1000"}, {"max_connections": "200"}, {"enabled": False}
REFUSED_EDITS = {
    "type and connections": (large(MANY), small(FEW)),
    "template and connections": (small(MANY, template="a"), small(FEW, template="b")),
    "a first parameter": (spec_with(MANY), small(FEW)),
    "back to the default type": (large(MANY), spec_with(FEW)),
    "back to the default setting": (large(FEW), small()),
    "below the default": (large(), small({"max_wal_senders": "5"})),
}
ALLOWED_EDITS = {
    "only the type": (large(MANY), small(MANY)),
    "only the setting": (small(MANY), small(FEW)),
    "everything up": (
        small(FEW),
        large(MANY | {"shared_buffers": "4GB"}) | {"resources": {"requests": {"memory": "8Gi"}}},
    ),
    "smaller buffers": (large({"shared_buffers": "4GB"}), small({"shared_buffers": "1GB"})),
    "supervised": (large(MANY), small(FEW) | {"primaryUpdateStrategy": "supervised"}),
    "another parameter": (small(MANY), small(FEW, revision="2")),
    "the same type, with a space": (small(MANY), spec_with(FEW, instanceType="small ", template="")),
    "a disabled stanza": (large(MANY, stanza=OFF), small(FEW, stanza=OFF)),
    "leaving the plugin": (large(MANY), small(FEW, stanza=OFF)),
    "adopting the plugin": (large(MANY) | {"plugins": []}, small(FEW)),
    "another plugin's Cluster": (large(MANY, stanza={"name": "a.b"}), small(FEW, stanza={"name": "a.b"})),
    "what it cannot evaluate": (large(MANY), small({"max_connections": "few"})),
}


def test_the_resize_policy(plane, helm, kustomize, namespace):
    policy = kustomize("", "manifests/policy")
    chart = by_name(helm("template", CHART, "--set=resizePolicy.enabled=true"))
    assert {key: chart.get(key) for key in policy} == policy
    apply(plane, policy.values())

    def is_refused(before, after):
        metadata = {"namespace": namespace, "generateName": "db-"}
        name = plane.kube.create(CLUSTERS, {"metadata": metadata, "spec": before})["metadata"]["name"]
        try:
            plane.kube.patch(CLUSTERS, namespace, name, [{"op": "replace", "path": "/spec", "value": after}])
        except KubeError as error:
            if "an edit of its own" not in str(error):
                raise
            return True
        # What CloudNativePG and the plugin write.
        plane.kube.patch(CLUSTERS, namespace, name, {"status": {"phase": "any"}}, subresource="status")
        own = {"metadata": {"annotations": {"cnpg.io/fencedInstances": "[]"}}, "spec": {"instances": 4}}
        plane.kube.patch(CLUSTERS, namespace, name, own)
        return False

    wait_for(lambda: is_refused(large(MANY), small(FEW)), "the policy to take effect")
    refused = {name for name, edit in (REFUSED_EDITS | ALLOWED_EDITS).items() if is_refused(*edit)}
    assert refused == REFUSED_EDITS.keys()
