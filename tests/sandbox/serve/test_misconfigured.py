"""No wrong setting keeps the hooks from answering, or keeps out a replica that can work."""

import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.certificates import SERVER_NAME, CertificateFiles, generate_certificates
from cnpg_nstance.kube.resources import CONFIG_MAPS, LEASES, PODS
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.processes import Children, free_ports
from tests.harness.database import watched_database
from tests.harness.doctor import doctor
from tests.harness.paths import ROOT
from tests.harness.replica import Replica
from tests.harness.sandbox import COMMAND
from tests.harness.wait import wait_for
from tests.sandbox.serve.test_serve import environment, kubeconfig
from tests.unit.hooks.test_tls import PEM, admits, issue, save


@pytest.mark.parametrize("content", [None, b"shards: [\xff"], ids=["missing", "garbled"])
def test_it_answers_with_neither_config_nor_kubeconfig(folder, serve, content):
    if content:
        (folder / "other.yaml").write_bytes(content)
    plugin = serve("--config=other.yaml", "--kubeconfig=absent", "--leader-elect")
    with plugin.always_answering():
        plugin.wait(lambda: plugin.metric("blocked") == 2, "both causes")
    assert "other.yaml" in plugin.output()
    assert not [line for line in plugin.log_lines() if "traceback" in line]


@pytest.mark.parametrize("file", ["service/deployment.yaml", "sidecar/operator-patch.yaml"])
def test_the_pod_starts_without_its_configmap_or_secrets(file):
    volumes = yaml.safe_load((ROOT / "manifests" / file).read_text())["spec"]["template"]["spec"]["volumes"]
    assert [each["configMap"].get("optional") for each in volumes if "configMap" in each] == [True]
    assert all(each["secret"].get("optional") for each in volumes if "secret" in each)


def test_the_socket_answers_while_mtls_waits_for_its_files_and_that_needs_no_ca(folder, serve):
    files, server = CertificateFiles.under(folder / "certs"), SimpleNamespace(port=free_ports(1)[0])
    plugin = serve(
        f"--server-address=127.0.0.1:{server.port}",
        f"--server-cert={files.server_cert}",
        f"--server-key={files.server_key}",
        "--client-cert=ca.crt",
        f"--fallback-client-cert={files.client_cert}",
    )
    with plugin.always_answering():
        assert (plugin.metric("serves_hooks"), str(files.server_cert) in plugin.output()) == (0, True)
        ca = issue("ca", ca=True)
        sibling = save(folder / "sibling", issue(SERVER_NAME, ca), issue("client", ca))
        save(folder / "next", issue(SERVER_NAME, ca), issue("client", ca), [ca[0]])
        (folder / "next").rename(folder / "certs")
        plugin.wait(lambda: plugin.metric("serves_hooks"), "the listener")
    assert (admits(server, files, files), admits(server, files, sibling)) == (True, False)
    (folder / "ca.crt").write_bytes(ca[0].public_bytes(PEM))
    assert admits(server, files, sibling)


def test_a_replica_that_cannot_be_called_lives_but_is_not_ready(folder):
    files, plugin = CertificateFiles.under(folder / "certs"), Replica(folder, folder / "serve.log")
    flags = [
        f"--server-cert={files.server_cert}",
        f"--server-key={files.server_key}",
        f"--client-cert={files.client_cert}",
    ]
    with closing(Children(folder)) as children:
        argv = [
            *COMMAND,
            "serve",
            "--config=config.yaml",
            "--server-address=127.0.0.1:0",
            *flags,
            *plugin.flags,
        ]
        children.start("serve", argv, env=environment(folder), cwd=folder)
        plugin.wait_for_log("no VM is managed")
        assert (plugin.get("/healthz")[0], plugin.get("/readyz")[0]) == (200, 503)
        generate_certificates(folder / "certs")
        plugin.ready()


def test_each_cause_is_named_and_work_begins_as_they_are_mended(sandbox, access, tmp_path):
    kube, config, credentials = sandbox.kube, tmp_path / "config.yaml", tmp_path / "credentials"
    good, ca = sandbox.folder.config.read_text(), kube.get(CONFIG_MAPS, NAMESPACE, "nstance-cluster-ca")
    config.write_text(good + "limitz: {}\n")
    credentials.write_text(kubeconfig())

    def blocked_by(*causes):
        def found():
            samples = (each for each in plugin.samples() if each.name == "cnpg_nstance_blocked")
            return {each.labels["cause"] for each in samples if each.value}

        plugin.wait(lambda: found() == set(causes), f"only {causes}")

    def noted(text):
        plugin.wait(lambda: text in str(kube.get(LEASES, NAMESPACE, names.LEASE)), f"{text} on the Lease")

    with tempfile.TemporaryDirectory() as sockets, closing(Children(tmp_path)) as children:
        plugin = Replica(Path(sockets), tmp_path / "serve.log")
        flags = [f"--config={config}", f"--kubeconfig={credentials}", f"--plugin-path={sockets}"]
        children.start("serve", [*COMMAND, "serve", "--leader-elect", *flags, *plugin.flags])
        with plugin.ready().always_answering():
            blocked_by("config", "kubernetes")
            credentials.write_text(sandbox.plugin_kubeconfig.read_text())
            blocked_by("config")
            noted("limitz")
            assert not kube.get(LEASES, NAMESPACE, names.LEASE)["spec"]["holderIdentity"]
            assert "limitz" in sandbox.run("status").stderr
            assert doctor(sandbox).lines("FAIL", "No VM is managed", "limitz")

            kube.patch(CONFIG_MAPS, NAMESPACE, "nstance-cluster-ca", {"data": {"ca.crt": "none"}})
            try:
                config.write_text(good)
                blocked_by("identity")
                noted("CA certificate")
            finally:
                kube.patch(CONFIG_MAPS, NAMESPACE, "nstance-cluster-ca", {"data": ca["data"]})
            blocked_by()
            plugin.wait(lambda: plugin.metric("shard_up") == 3, "the shards")

            config.write_text(good + "templatez: {postgres: {revision: may}}\n")
            noted("templatez")
            outdated = sandbox.run("status", "-A", "--outdated")
            assert (outdated.returncode, "keeps the last good one" in outdated.stderr) == (1, True)
            blocked_by()


def test_a_cluster_fails_over_and_heals_under_a_config_with_a_typo(sandbox):
    sandbox.ensure_plugin()
    with watched_database(sandbox) as db:
        db.create(2).settled()
        old, nodes = db.primary(), db.nodes()
        sandbox.restart_plugin(config={"limitz": {}})
        wait_for(lambda: "limitz" in sandbox.run("status").stderr, "status to name the typo")
        sandbox.kube.delete(PODS, db.namespace, old)
        db.settled(lambda: db.primary() != old)
        assert db.nodes() == nodes
        sandbox.ensure_plugin()
