"""Installing CloudNativePG from its release manifest, and the plugin in each way of docs/install.md."""

import os
import subprocess
from pathlib import Path

import yaml

from cnpg_nstance import names
from cnpg_nstance.certificates import generate_certificates
from cnpg_nstance.kube.resources import LEASES, Resource
from tests.e2e.host.images import PROJECT
from tests.e2e.stack.cloud import CLUSTER_ID

NAMESPACE = "cnpg-system"
OPERATOR = "cnpg-controller-manager"

_DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")
_TENANT = "default"
_NONCE_SECONDS = 24 * 3600


def operator(stack):
    """The only change is the pull policy, as there is no registry."""
    manifest = Path(stack.assets.operator_manifest).read_text()
    offline = manifest.replace("imagePullPolicy: Always", "imagePullPolicy: IfNotPresent")
    stack.kubectl("apply", "--server-side", "--filename=-", input=offline)


def service(stack):
    _identity(stack)
    _config_map(stack)
    _certificates(stack)
    (folder := stack.state / "kustomization").mkdir()
    manifests = os.path.relpath(PROJECT / "manifests/service", folder)
    (folder / "kustomization.yaml").write_text(
        yaml.safe_dump({"namespace": NAMESPACE, "resources": [manifests]})
    )
    stack.kubectl("apply", "--server-side", "--kustomize", folder)
    _await_plugin(stack, "cnpg-nstance")


def helm(stack):
    _identity(stack)
    _certificates(stack)
    chart = ("cnpg-nstance", PROJECT / "charts/cnpg-nstance", "--namespace", NAMESPACE)
    values = ("--set", "certManager.enabled=false", "--set-file", f"config={config_file(stack)}")
    env = {"HOME": stack.state, "KUBECONFIG": stack.kubeconfig}
    subprocess.run(
        [stack.assets.helm, "install", *chart, *values], env=env, check=True, stdout=subprocess.DEVNULL
    )
    _await_plugin(stack, "cnpg-nstance")


def sidecar(stack):
    _identity(stack)
    _config_map(stack)
    folder = PROJECT / "manifests/sidecar"
    stack.kubectl("apply", "--server-side", "--kustomize", folder)
    _kubectl(stack, "patch", "deployment", OPERATOR, "--patch-file", folder / "operator-patch.yaml")
    _await_plugin(stack, OPERATOR)


def without_plugin(stack):
    """CloudNativePG alone."""


def config_file(stack):
    """Writes the plugin's config for this stack's shards."""
    shards = {
        name: {
            "registration_addr": shard.registration_addr,
            "operator_addr": shard.operator_addr,
            "spot_notice": "120s",
        }
        for name, shard in stack.cloud.shards.items()
    }
    defaults = {"template": "postgres", "instanceType": "small"}
    config = {"cluster_id": CLUSTER_ID, "tenant": _TENANT, "shards": shards, "defaults": defaults}
    (path := stack.state / "config.yaml").write_text(yaml.safe_dump(config))
    return path


def new_nonce(stack):
    return stack.cloud.authority.mint_nonce(_TENANT, _NONCE_SECONDS)


def await_rollout(stack, name):
    def rolled_out():
        deployment = stack.kube.get(_DEPLOYMENTS, NAMESPACE, name)
        status = deployment["status"]
        counts = {status.get(count) for count in ("replicas", "updatedReplicas", "readyReplicas")}
        current = status.get("observedGeneration") == deployment["metadata"]["generation"]
        return current and counts == {deployment["spec"]["replicas"]}

    stack.wait(rolled_out, f"the pods of Deployment {name}")


def leader(stack):
    """The pod of the plugin's replica that holds the Lease, if any does."""
    lease = stack.kube.get(LEASES, NAMESPACE, names.LEASE)
    holder = lease["spec"].get("holderIdentity", "") if lease else ""
    return next((pod for pod in stack.watches.pods.values() if pod["metadata"]["name"] in holder), None)


def _await_plugin(stack, deployment):
    await_rollout(stack, deployment)
    stack.wait(lambda: leader(stack), "a replica of the plugin to lead")


def _kubectl(stack, *arguments):
    stack.kubectl("--namespace", NAMESPACE, *arguments)


def _config_map(stack):
    _kubectl(stack, "create", "configmap", "cnpg-nstance-config", f"--from-file={config_file(stack)}")


def _identity(stack):
    authority, nonce = stack.cloud.authority, new_nonce(stack)
    _kubectl(stack, "create", "configmap", "nstance-cluster-ca", f"--from-literal=ca.crt={authority.ca_pem}")
    _kubectl(
        stack, "create", "secret", "generic", "nstance-operator-nonce", f"--from-literal=nonce.jwt={nonce}"
    )


def _certificates(stack):
    files = generate_certificates(stack.state / "certs")
    server = (f"--cert={files.server_cert}", f"--key={files.server_key}")
    client = (f"--from-file={files.client_cert.parent}", f"--from-file=ca.crt={files.client_cert}")
    _kubectl(stack, "create", "secret", "tls", "cnpg-nstance-server-tls", *server)
    _kubectl(
        stack, "create", "secret", "generic", "cnpg-nstance-client-tls", "--type=kubernetes.io/tls", *client
    )
