"""cert-manager issues certs/, and CloudNativePG's own operator calls the plugin by those certificates."""

import base64
from contextlib import closing

import pytest

from cnpg_nstance.kube.resources import SECRETS
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.processes import Children
from tests.harness.database import PATIENCE, watched_database
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for
from tests.sandbox.tools.programs import free_address, install_crds, needs, path_in
from tests.sandbox.tools.service_proxy import service_sandbox

pytestmark = needs("CERT_MANAGER", "CERT_MANAGER_CRDS", "CNPG_MANAGER")

# The files that the Deployment mounts, by the flag that names each.
MOUNTS = {
    "--server-cert": ("server", "tls.crt"),
    "--server-key": ("server", "tls.key"),
    "--client-cert": ("client", "ca.crt"),
    "--fallback-client-cert": ("client", "tls.crt"),
}


@pytest.fixture
def sandbox(tmp_path):
    with service_sandbox(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture
def _cert_manager(sandbox, tmp_path):
    install_crds(sandbox, "CERT_MANAGER_CRDS")
    flags = [f"--kubeconfig={sandbox.kubeconfig}", "--leader-elect=false"]
    flags += [f"--{kind}-listen-address={free_address()}" for kind in ("metrics", "internal-healthz")]
    with closing(Children(tmp_path)) as children:
        children.start("cert-manager", [path_in("CERT_MANAGER"), *flags], env={})
        yield


def stored(sandbox, secret, key="tls.crt"):
    return base64.b64decode(sandbox.kube.get(SECRETS, NAMESPACE, f"cnpg-nstance-{secret}")["data"][key])


def deliver(sandbox):
    """Writes the Secrets' files, as a kubelet would. Returns the plugin's flags for them."""
    files = {flag: sandbox.folder.state / f"{side}-{key}" for flag, (side, key) in MOUNTS.items()}
    for flag, (side, key) in MOUNTS.items():
        files[flag].write_bytes(stored(sandbox, f"{side}-tls", key))
    return [f"{flag}={file}" for flag, file in files.items()]


def renew(sandbox, certificate, secret):
    """Sets the condition that `cmctl renew` sets, and waits for the new certificate."""
    before = stored(sandbox, secret)
    path = f"/apis/cert-manager.io/v1/namespaces/{NAMESPACE}/certificates/cnpg-nstance-{certificate}/status"
    issuing = {"type": "Issuing", "status": "True", "reason": "ManuallyTriggered"}
    patch = [{"op": "add", "path": "/status/conditions/-", "value": issuing}]
    sandbox.kube.request("PATCH", path, patch, "application/json-patch+json")
    wait_for(lambda: stored(sandbox, secret) != before, f"a new {certificate} certificate")


@pytest.mark.usefixtures("_cert_manager")
def test_the_operator_reaches_the_plugin_before_and_after_the_kubelet_delivers_a_renewal(sandbox):
    sandbox.run_kubectl("apply", "--server-side", "-k", ROOT / "certs")
    issued = ("wait", "--for=condition=Ready", f"--timeout={PATIENCE}s", "certificates", "--all")
    sandbox.run_kubectl("-n", NAMESPACE, *issued)
    flags = deliver(sandbox)
    sandbox.start_plugin(*flags)
    sandbox.run_kubectl("-n", NAMESPACE, "apply", "-f", ROOT / "manifests" / "service" / "service.yaml")

    def registrations():
        return (sandbox.folder.logs / "operator.log").read_text().count("Registered plugin")

    with watched_database(sandbox) as db:

        def move(revision):
            """A restart ends the operator's connections, so that this needs a new handshake."""
            sandbox.restart_plugin(*flags)
            nodes = db.nodes().values()
            db.ask_for(revision=revision)
            db.moved_from(nodes)

        db.create(1).settled()
        for authority in ("root", "intermediate"):
            renew(sandbox, authority, authority)
        for side in ("server", "client"):
            seen = registrations()
            renew(sandbox, side, f"{side}-tls")
            wait_for(lambda seen=seen: registrations() > seen, "the operator to read the new Secret")
        move("with-the-old-files")
        deliver(sandbox)
        move("with-the-new-files")
