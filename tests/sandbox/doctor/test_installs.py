"""`doctor` on the installs that we ship, applied to a real API server, and then broken."""

import base64
import json
import shutil
import subprocess
import time

import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from cnpg_nstance import names
from cnpg_nstance.certificates import generate_certificates
from cnpg_nstance.commands.doctor import service, shards
from cnpg_nstance.commands.doctor.facts import Facts, NstanceFacts, ShardFacts
from cnpg_nstance.commands.doctor.reading import BINDINGS, DEPLOYMENTS
from cnpg_nstance.config.loader import read_config
from cnpg_nstance.config.model import Config, ShardConfig
from cnpg_nstance.kube.lease import new_identity
from cnpg_nstance.kube.resources import (
    CLUSTERS,
    CONFIG_MAPS,
    CRDS,
    DAEMON_SETS,
    LEASES,
    PARAMETER_RULES,
    POOLERS,
    SECRETS,
    SERVICES,
    Resource,
)
from cnpg_nstance.serve.admission_rules import rules_of
from cnpg_nstance.serve.lease_note import Report
from cnpg_nstance.shardserver.pki import Authority
from cnpg_nstance.text.documents import digest, parse_documents
from cnpg_nstance.text.values import format_time
from tests.harness.doctor import doctor
from tests.harness.kube import new_plane
from tests.harness.paths import ROOT
from tests.harness.sandbox import COMMAND

ADDRESSES = {"registration_addr": "127.0.0.1:1", "operator_addr": "127.0.0.1:1"}
CONFIG = {"cluster_id": "prod", "tenant": "db", "shards": {"a": ADDRESSES}}
OPERATOR = "cnpg-controller-manager"
DAY = 86400


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """Not the shared one: these tests rebind the plugin's role, and damage its CRD."""
    with new_plane(tmp_path_factory.mktemp("doctor")) as plane:
        yield plane


@pytest.fixture
def install(plane, tmp_path):
    """Installs beside an operator in a new namespace, as docs/install.md says, but for the shards' CA."""
    kube, namespace = plane.kube, plane.kube.new_namespace()

    def apply(kind):
        shutil.copytree(ROOT / "manifests", tmp_path / "manifests")
        overlay = {"namespace": namespace, "resources": [f"manifests/{kind}"]}
        (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
        plane.run_kubectl("apply", "--server-side", "--force-conflicts", "-k", str(tmp_path))
        kube.create(DEPLOYMENTS, workload(namespace, OPERATOR, serviceAccountName="cnpg-manager"))
        own = "cnpg-nstance-cluster-api" if kind == "cluster-api" else "cnpg-nstance"
        put(kube, CONFIG_MAPS, namespace, f"{own}-config", data={"config.yaml": yaml.safe_dump(CONFIG)})
        if kind == "sidecar":
            patch = ROOT / "manifests" / "sidecar" / "operator-patch.yaml"
            plane.run_kubectl("-n", namespace, "patch", "deployment", OPERATOR, f"--patch-file={patch}")
        else:
            for side, data in pairs(tmp_path / "certs").items():
                put(kube, SECRETS, namespace, f"cnpg-nstance-{side}-tls", data=data)
        ready = {"status": {"replicas": 2, "readyReplicas": 2}}
        name = OPERATOR if kind == "sidecar" else own
        kube.patch(DEPLOYMENTS, namespace, name, ready, subresource="status")
        hold(kube, namespace, names.LEASE, new_identity())
        return namespace

    yield apply
    for resource in (DEPLOYMENTS, SERVICES, DAEMON_SETS, LEASES, CLUSTERS):
        for obj in kube.list(resource):
            if obj["metadata"]["namespace"].startswith("t-"):
                kube.delete(resource, obj["metadata"]["namespace"], obj["metadata"]["name"])


def put(kube, resource, namespace, name, **content):
    kube.apply(resource, {"metadata": {"namespace": namespace, "name": name}, **content})


def hold(kube, namespace, name, holder):
    renewed = format_time(time.time(), micro=True)
    spec = {"holderIdentity": holder, "renewTime": renewed, "leaseDurationSeconds": 3600}
    put(kube, LEASES, namespace, name, spec=spec)


def workload(namespace, name, **pod):
    labels = {"app.kubernetes.io/name": "cloudnative-pg" if name == OPERATOR else name}
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": [{"name": "manager", "image": "x"}], **pod},
    }
    metadata = {"namespace": namespace, "name": name, "labels": labels}
    return {"metadata": metadata, "spec": {"selector": {"matchLabels": labels}, "template": template}}


def pairs(folder):
    generate_certificates(folder)
    files = {"tls.crt": "tls.crt", "tls.key": "tls.key", "ca.crt": "tls.crt"}
    return {
        side: {
            key: base64.b64encode((folder / side / file).read_bytes()).decode() for key, file in files.items()
        }
        for side in ("server", "client")
    }


@pytest.mark.parametrize("kind", ["service", "sidecar"])
def test_each_install_is_found_without_a_flag(plane, install, kind):
    namespace = install(kind)
    report = doctor(plane)
    [only] = report.lines("FAIL") + report.lines("warn")
    assert f"ConfigMap {namespace}/nstance-cluster-ca" in only
    assert report.lines("ok", f"{namespace}/cnpg-nstance-config")
    assert report.lines(
        "ok", f"{namespace}/{'cnpg-manager' if kind == 'sidecar' else 'cnpg-nstance'}", "every permission"
    )
    assert report.lines("ok", "may empty a dead primary's Lease")
    assert report.lines("ok", "refuse a bad stanza")
    assert len(report.lines("ok", "Service")) == (4 if kind == "service" else 1)


def test_allow_lists_of_an_earlier_config_are_named(plane, install):
    kube, namespace = plane.kube, install("service")
    documents = parse_documents(yaml.safe_dump(CONFIG).encode(), "config")
    holder = kube.get(LEASES, namespace, names.LEASE)["spec"]["holderIdentity"]
    note = {f"{names.PLUGIN}/note": f"{holder} {Report(config=digest(documents)).encode()}"}
    kube.patch(LEASES, namespace, names.LEASE, {"metadata": {"annotations": note}})
    rules = rules_of(read_config(documents, "config", {}))
    kube.create(PARAMETER_RULES, {"metadata": {"name": names.PARAMETER_RULES}, "spec": rules})
    try:
        assert doctor(plane).lines("ok", "refuse a bad stanza")
        kube.patch(PARAMETER_RULES, "", names.PARAMETER_RULES, {"spec": {"shards": ["earlier"]}})
        assert doctor(plane).lines("warn", "allow lists of the config in force")
    finally:
        kube.delete(PARAMETER_RULES, "", names.PARAMETER_RULES)


def test_each_fault_of_a_service_install_is_named(plane, install, tmp_path):
    kube, namespace, elsewhere = plane.kube, install("service"), plane.kube.new_namespace()
    kube.delete(DEPLOYMENTS, namespace, OPERATOR)
    kube.create(DEPLOYMENTS, workload(elsewhere, OPERATOR))
    kube.delete(LEASES, namespace, names.LEASE)
    kube.delete(BINDINGS, "", "cnpg-nstance")
    pruned = [
        {"op": "remove", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/notice"}
    ]
    kube.patch(CRDS, "", "postgresmachines.cnpg.nstance.dev", pruned)
    put(
        kube,
        CONFIG_MAPS,
        namespace,
        "cnpg-nstance-config",
        data={"config.yaml": yaml.safe_dump(CONFIG | {"limit": 1})},
    )
    other = pairs(tmp_path / "other")["client"]
    kube.patch(SECRETS, namespace, "cnpg-nstance-server-tls", {"data": other})
    kube.patch(SECRETS, namespace, "cnpg-nstance-client-tls", {"data": {"ca.crt": other["ca.crt"]}})
    kube.create(DAEMON_SETS, workload(namespace, "csi"))
    kube.create(DAEMON_SETS, workload(namespace, "cni", tolerations=[{"operator": "Exists"}]))
    hold(kube, namespace, names.STOCK_OPERATOR_LEASE, "stock")

    report = doctor(plane)
    for words in (
        ("outside the operator's namespace",),
        ("No replica holds the Lease",),
        ("may not", "nodes (get, list, watch, patch, delete)"),
        ("out of date", "spec.notice"),
        (f"ConfigMap {namespace}/cnpg-nstance-config", "limit"),
        ("server-tls is not for the name cnpg-nstance",),
        ("ca.crt", "did not sign"),
    ):
        assert report.lines("FAIL", *words), (words, report)
    [daemon_set] = report.lines("warn", "DaemonSet")
    assert f"{namespace}/csi" in daemon_set
    assert report.lines("warn", "stock Nstance operator", "has the shards' streams")

    kube.delete(SECRETS, namespace, "cnpg-nstance-server-tls")
    kube.patch(SECRETS, namespace, "cnpg-nstance-client-tls", {"data": {"ca.crt": None}})
    kube.patch(DEPLOYMENTS, namespace, "cnpg-nstance", {"status": {"readyReplicas": 0}}, subresource="status")
    kube.delete(CRDS, "", "postgresmachines.cnpg.nstance.dev")
    report = doctor(plane)
    for words in ("server-tls does not exist", "holds no certificate", "0 of 2", "CRD postgresmachines"):
        assert report.lines("FAIL", words), (words, report)


def test_under_an_outdated_role_it_fails_and_names_each_missing_permission(plane, install):
    namespace = install("service")
    roles = Resource("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles", False)
    rules = plane.kube.get(roles, "", "cnpg-nstance")["rules"]
    rules = [rule for rule in rules if rule["resources"] not in (["volumeattachments"], ["csinodes"])]
    next(rule for rule in rules if rule["resources"] == ["clusters"])["verbs"].remove("patch")
    plane.kube.patch(roles, "", "cnpg-nstance", {"rules": rules})

    report = doctor(plane)
    [denied] = report.lines("FAIL", f"{namespace}/cnpg-nstance may not")
    for words in ("clusters (patch)", "volumeattachments (list, watch, delete)", "csinodes (list, watch)"):
        assert words in denied
    assert report.text.count("Apply this version's roles") == 1
    assert not report.lines("ok", "every permission that it needs")


def test_the_lease_permission_without_its_policy_in_some_namespaces_and_not_at_all(plane, install):
    namespace, name = install("service"), "cnpg-nstance-fast-failover"
    plane.run_kubectl("delete", "validatingadmissionpolicybinding", name)
    assert doctor(plane).lines("warn", "not confined", f"ValidatingAdmissionPolicyBinding {name}")

    plane.kube.delete(BINDINGS, "", name)
    [only] = doctor(plane).lines("warn", "Leases")
    assert "15 s longer" in only

    bound, unbound = plane.kube.new_namespace(), plane.kube.new_namespace()
    spec = {"instances": 1, "storage": {"size": "1Gi"}, "plugins": [{"name": names.PLUGIN}]}
    for each in (bound, unbound):
        put(plane.kube, CLUSTERS, each, "db", spec=spec)
    role = (f"--clusterrole={name}", f"--serviceaccount={namespace}:cnpg-nstance")
    plane.run_kubectl("-n", bound, "create", "rolebinding", name, *role)
    [slow] = doctor(plane).lines("warn", "15 s longer")
    assert (bound in slow, unbound in slow) == (False, True)


def test_a_missing_stanza_policy_is_named_and_so_is_one_that_outlives_the_install(plane, install):
    namespace, (gone, left) = install("service"), names.PARAMETER_POLICIES
    plane.run_kubectl("delete", "validatingadmissionpolicybinding", gone)
    [missing] = doctor(plane).lines("warn", "bad stanza")
    assert (f"ValidatingAdmissionPolicyBinding {gone}" in missing, left in missing) == (True, False)
    assert not doctor(plane, "--uninstall").lines("warn", left)

    plane.kube.delete(DEPLOYMENTS, namespace, "cnpg-nstance")
    [leftover] = doctor(plane, "--uninstall").lines("warn", "still judge")
    assert (gone in leftover, left in leftover) == (False, True)


def test_an_owners_plain_password_behind_a_pooler_is_named_but_not_shown(plane, install):
    namespace = install("service")
    stanza = {"name": names.PLUGIN, "parameters": {"pausePoolers": "true"}}
    spec = {"instances": 1, "storage": {"size": "1Gi"}, "plugins": [stanza]}
    put(plane.kube, CLUSTERS, namespace, "db", spec=spec)
    pooler = {"cluster": {"name": "db"}, "pgbouncer": {"poolMode": "transaction"}}
    put(plane.kube, POOLERS, namespace, "db-rw", spec=pooler)
    put(plane.kube, SECRETS, namespace, "db-app", stringData={"password": "hunter2"})
    report = doctor(plane)
    assert report.lines("warn", f"{namespace}/db-app", "holds no SCRAM verifier")
    assert "hunter2" not in report.text


def test_the_cluster_api_install_is_checked_against_its_own_role(plane, install):
    namespace = install("cluster-api")
    report = doctor(plane)
    assert report.lines("ok", f"{namespace}/cnpg-nstance-cluster-api-config")
    # The shipped role names this Secret for another cluster_id and tenant.
    [denied] = report.lines("FAIL", "may not")
    assert denied.partition("may not: ")[2].startswith("secrets prod--db-kubeconfig (")
    assert ";" not in denied


def test_a_stock_operator_without_a_lease(plane, install):
    namespace = install("sidecar")
    containers = [{"name": "manager", "image": "nstance-operator:1"}]
    plane.kube.create(DEPLOYMENTS, workload(namespace, "stock", containers=containers))
    assert doctor(plane).lines("FAIL", "stock Nstance operator", "holds no Lease")


def test_a_sidecar_patch_that_an_upgrade_dropped(plane, install):
    namespace = install("sidecar")
    plane.kube.patch(
        DEPLOYMENTS, namespace, OPERATOR, {"spec": {"template": {"spec": {"initContainers": None}}}}
    )
    assert doctor(plane).lines("FAIL", namespace, "no Deployment runs the plugin")


def test_a_stock_operator_elsewhere_competes_only_on_our_tenant(plane, install):
    install("sidecar")
    homes = {tenant: plane.kube.new_namespace() for tenant in ("db", "other")}
    for tenant, namespace in homes.items():
        issued = Authority.create("prod").issue_client(Ed25519PrivateKey.generate().public_key(), tenant, DAY)
        pem = issued.public_bytes(Encoding.PEM).decode()
        put(plane.kube, SECRETS, namespace, "nstance-operator-cert", stringData={"tls.crt": pem})
        hold(plane.kube, namespace, names.STOCK_OPERATOR_LEASE, "stock")
    report = doctor(plane)
    assert report.lines("FAIL", homes["db"], "from each other")
    assert report.lines("ok", homes["other"], "another tenant")


@pytest.mark.parametrize(("days", "level"), [(-1, "FAIL"), (1, "ok"), (3645, "warn"), (3651, "FAIL")])
def test_hook_certificates_by_date(tmp_path, days, level):
    found = yaml.safe_load((ROOT / "manifests" / "service" / "service.yaml").read_text())
    found["metadata"]["namespace"] = "n"
    secrets = {("n", f"cnpg-nstance-{side}-tls"): {"data": data} for side, data in pairs(tmp_path).items()}
    facts = Facts(time.time() + days * DAY, "n", operator_namespaces=["n"], services=[found], secrets=secrets)
    assert [finding.level for finding in service.check_service(facts)] == ["ok", level, level]


@pytest.mark.parametrize(
    ("hours", "generation", "mode", "levels"),
    [(12, "old", "groups", ["ok", "ok"]), (20, "old", "instances", ["warn", "FAIL"])],
)
def test_an_overdue_renewal_and_an_old_shard(hours, generation, mode, levels):
    config = Config("prod", "db", {"a": ShardConfig(**ADDRESSES, zone="a", mode=mode)})
    nstance = NstanceFacts(issued=0, expiry=DAY, shards={"a": ShardFacts(generation=generation)})
    facts = Facts(hours * 3600, config=config, nstance=nstance)
    assert [finding.level for finding in shards.check_shards(facts)] == levels


@pytest.mark.parametrize("flag", ["--kubeconfig", "--config"])
def test_a_missing_file_is_named(plane, tmp_path, flag):
    argv = [*COMMAND, "doctor", f"{flag}={tmp_path}/absent"]
    result = subprocess.run(argv, env={"KUBECONFIG": str(plane.kubeconfig)}, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"{tmp_path}/absent" in result.stderr
    assert "Traceback" not in result.stderr
