"""`doctor` against a running plugin."""

import json
import re

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CONFIG_MAPS, NODES, POSTGRES_MACHINES, SECRETS
from cnpg_nstance.postgres.record import Spec, manifest
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.shardserver.pki import Authority
from tests.harness.database import watched_database
from tests.harness.doctor import doctor
from tests.harness.wait import wait_for


@pytest.fixture
def config(sandbox):
    sandbox.ensure_plugin()
    wait_for(lambda: sandbox.kube.get(SECRETS, NAMESPACE, "nstance-operator-cert"), "registration")
    return f"--config={sandbox.folder.config}"


def test_a_healthy_sandbox_passes_and_no_shard_is_changed_or_subscribed_to(sandbox, config):
    assert doctor(sandbox).passed
    sandbox.stop_plugin()
    earlier = len(sandbox.shard_calls())
    report = doctor(sandbox)
    assert report.passed, report
    assert len(report.lines("ok", "new generation")) == 3
    assert {call["rpc"] for call in sandbox.shard_calls()[earlier:]} == {"GetInstanceStatus", "ListGroups"}


def test_under_the_plugins_own_role_it_checks_what_it_may_and_writes_nothing(sandbox, config):
    sandbox.stop_plugin()
    earlier = len(sandbox.plugin_writes())
    report = doctor(sandbox, config, f"--kubeconfig={sandbox.plugin_kubeconfig}")
    assert report.passed, report
    assert report.lines("warn", "Left unchecked", "deployments")
    assert len(report.lines("ok", "new generation")) == 3
    assert {each["objectRef"]["resource"] for each in sandbox.plugin_writes()[earlier:]} <= {
        "subjectaccessreviews"
    }
    assert not doctor(sandbox, config, "--uninstall", f"--kubeconfig={sandbox.plugin_kubeconfig}").passed


def test_a_dead_shard_and_a_wrong_mode_are_named(sandbox, config, tmp_path):
    settings = yaml.safe_load(sandbox.folder.config.read_text())
    settings["shards"]["zone-c"]["mode"] = "groups"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    with sandbox.shard("zone-b", "down"):
        report = doctor(sandbox, f"--config={tmp_path}/config.yaml")
    assert not report.passed
    assert report.lines("ok", "zone-a")
    assert report.lines("FAIL", "zone-b", "connection refused")
    assert report.lines("warn", "zone-c", "mode groups")


def test_another_ca_is_named_as_the_cause(sandbox, config):
    namespace = sandbox.kube.new_namespace()
    metadata = {"namespace": namespace, "name": "nstance-cluster-ca"}
    sandbox.kube.create(CONFIG_MAPS, {"metadata": metadata, "data": {"ca.crt": Authority.create("x").ca_pem}})
    report = doctor(sandbox, config, "-n", namespace)
    assert len(report.lines("FAIL", "certificate is not trusted")) == 3
    assert report.lines("FAIL", "not registered yet", "nonce.jwt")


def test_the_printed_record_gives_the_vm_back_and_uninstall_waits_for_it(sandbox, config):
    kube = sandbox.kube
    with watched_database(sandbox) as db:
        db.create(1).settled()
        [record] = db.records()
        name, node = record["metadata"]["name"], record["spec"]["nodeName"]
        assert doctor(sandbox, config).passed
        report = doctor(sandbox, config, "--uninstall")
        for obstacle in (f"Cluster {db.namespace}/db", name, record["spec"]["group"]):
            assert report.lines("FAIL", obstacle), report

        sandbox.stop_plugin()
        kube.patch(POSTGRES_MACHINES, db.namespace, name, {"metadata": {"finalizers": None}})
        kube.delete(POSTGRES_MACHINES, db.namespace, name)
        assert doctor(sandbox, "--uninstall").lines("FAIL", node, "lost")
        report = doctor(sandbox)
        assert not report.passed
        [printed] = re.findall(r"<<'EOF'\n(.*?)^EOF$", report.text, re.DOTALL | re.MULTILINE)
        sandbox.run_kubectl("apply", "-f-", input=printed)

        sandbox.start_plugin()
        db.settled(lambda: db.records()[0]["metadata"].get("ownerReferences"))
        assert db.nodes() == {"db-1": node}
        assert len(db.watcher.ledger()) == 1
    # Leaving the block deleted the Cluster, and saw the VM go.
    report = doctor(sandbox, config, "--uninstall")
    assert report.passed, report


def test_foreign_records_and_nodes_that_nothing_accounts_for(sandbox):
    kube, namespace = sandbox.kube, sandbox.kube.new_namespace()
    copied = manifest(
        namespace, "db", "copied", Spec("zone-a", "pgm0copied", node_name="forged", seal="v1:0")
    )
    copied["metadata"].pop("finalizers")
    stamps = {"garbled": "[]", "forged": json.dumps(copied)}
    nodes = [
        {"metadata": {"name": name, "annotations": {names.NODE_RECORD_ANNOTATION: stamp}}}
        for name, stamp in stamps.items()
    ]
    nodes.append(
        {"metadata": {"name": "bare"}, "spec": {"taints": [{"key": names.TAINT, "effect": "NoSchedule"}]}}
    )
    sandbox.stop_plugin()
    try:
        kube.create(POSTGRES_MACHINES, copied)
        for node in nodes:
            kube.create(NODES, node)
        report = doctor(sandbox)
    finally:
        kube.delete(POSTGRES_MACHINES, namespace, "copied")
        for node in nodes:
            kube.delete(NODES, "", node["metadata"]["name"])
    assert report.lines("FAIL", f"{namespace}/copied", "Foreign")
    assert report.lines("FAIL", "Node bare", "no stamp")
    assert len(report.lines("FAIL", "damaged or another cluster's")) == 2
    assert "kubectl apply" not in report.text
