"""The mode under Cluster API's own controllers and webhooks."""

import base64
import os
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.kinds import CAPI_CLUSTERS, MACHINE_POOLS, MACHINES, NSTANCE_MACHINES
from cnpg_nstance.kube.meta import holds
from cnpg_nstance.kube.resources import NODES, SECRETS, Resource
from cnpg_nstance.sandbox.pki import write_server_pair
from cnpg_nstance.sandbox.processes import Children, free_ports
from tests.harness.sandbox import Sandbox
from tests.harness.wait import wait_for
from tests.sandbox.clusterapi.user import CLUSTER, HOME, A, SandboxUser, drop_the_plugins_role

MANAGER, MANIFEST = os.environ.get("CAPI_MANAGER"), os.environ.get("CAPI_MANIFEST")
DEPLOYMENTS = Resource("cluster.x-k8s.io/v1beta2", "MachineDeployment", "machinedeployments")
TEMPLATES = Resource(f"{kinds.INFRASTRUCTURE}/v1beta1", "NstanceMachineTemplate", "nstancemachinetemplates")

pytestmark = pytest.mark.skipif(not MANAGER, reason="CAPI_MANAGER does not name Cluster API's manager")


def encoded(content):
    return base64.b64encode(content).decode()


def install_cluster_api(sandbox, port, certificate):
    """Its CRDs and webhooks, served from loopback."""
    assert MANIFEST, "Set CAPI_MANIFEST to the core-components.yaml of the manager's release."
    objects = []
    for each in yaml.load_all(Path(MANIFEST).read_bytes(), yaml.CSafeLoader):
        conversion = each.get("spec", {}).get("conversion", {}).get("webhook")
        for hook in filter(None, [conversion, *each.get("webhooks", ())]):
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": encoded(certificate.read_bytes())}
        if each["kind"].endswith(("CustomResourceDefinition", "WebhookConfiguration")):
            objects.append(each)
    text = yaml.dump_all(objects, Dumper=yaml.CSafeDumper)
    sandbox.run_kubectl("apply", "--server-side", "--force-conflicts", "-f-", input=text)
    sandbox.run_kubectl("wait", "--for=condition=Established", "crd", "--all")


def give_kubeconfig(sandbox):
    """As the mode would, with the same account, but for an API server on loopback."""
    config = yaml.safe_load(sandbox.kubeconfig.read_text())
    token = sandbox.run_kubectl("create", "token", "nstance-capi-workload", "-n", HOME)
    config["users"][0]["user"] = {"token": token.strip()}
    metadata = {"namespace": HOME, "name": f"{CLUSTER}-kubeconfig", "labels": {kinds.CLUSTER_LABEL: CLUSTER}}
    sandbox.kube.create(
        SECRETS, {"metadata": metadata, "data": {"value": encoded(yaml.dump(config).encode())}}
    )


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    folder, [port] = tmp_path_factory.mktemp("manager"), free_ports(1)
    write_server_pair(folder / "tls.crt", folder / "tls.key")
    with (
        Sandbox(folder / "sandbox", "--boot-seconds=0.2", operator=None) as sandbox,
        closing(Children(folder)) as children,
    ):
        drop_the_plugins_role(sandbox)
        install_cluster_api(sandbox, port, folder / "tls.crt")
        give_kubeconfig(sandbox)
        flags = [
            f"--webhook-port={port}",
            f"--webhook-cert-dir={folder}",
            f"--kubeconfig={sandbox.kubeconfig}",
        ]
        manager = children.start(
            "manager", [MANAGER, *flags, "--health-addr=0", "--diagnostics-address=0"], env={}
        )
        manager.wait_until(lambda: "Starting workers" in manager.output())
        user = SandboxUser(sandbox)
        user.namespace = HOME
        user.start_mode()
        wait_for(lambda: user.get(CAPI_CLUSTERS, CLUSTER), "Cluster API's Cluster")
        user.group = "workers"
        user.empty_group([A])
        yield user


def machines(user):
    """The Node of each Machine of the deployment, or None while it is not Ready."""
    found = user.kube.list(MACHINES, HOME, labels="cluster.x-k8s.io/deployment-name=web")
    return [each["status"]["nodeRef"]["name"] if holds(each, "Ready") else None for each in found]


def test_a_machine_deployment_becomes_ready_rolls_and_leaves_nothing(user):
    for size in ("small", "large"):
        user.create(TEMPLATES, size, {"template": {"spec": {"group": user.group, "instanceType": size}}})
    template = {"spec": kinds.machine_spec(CLUSTER, TEMPLATES, "small")}
    user.create(
        DEPLOYMENTS, "web", {"clusterName": CLUSTER, "replicas": 2, "selector": {}, "template": template}
    )

    def runs_on(size):
        vms, nodes = user.vms(), set(machines(user))
        return [vm["instance_type"] for vm in vms] == [size] * 2 and nodes == {vm["node"] for vm in vms}

    wait_for(lambda: runs_on("small"), lambda: f"two Ready Machines: {user.kube.list(MACHINES, HOME)}")
    user.edit(DEPLOYMENTS, "web", template={"spec": {"infrastructureRef": {"name": "large"}}})
    wait_for(lambda: runs_on("large"), lambda: f"the rollout: {user.status(DEPLOYMENTS, 'web')}")
    nodes = [vm["node"] for vm in user.ledger()]
    assert len(nodes) == 4

    user.delete(DEPLOYMENTS, "web")
    wait_for(lambda: not user.kube.list(NSTANCE_MACHINES, HOME), "the NstanceMachines to go")
    assert user.vms() == []
    assert [node for node in nodes if user.kube.get(NODES, "", node)] == []


def test_a_machine_pool_finds_its_nodes(user):
    user.edit(MACHINE_POOLS, "pool", replicas=2)
    user.has_vms({A: 2})
    wait_for(
        lambda: (
            {each["name"] for each in user.status(MACHINE_POOLS, "pool").get("nodeRefs", ())}
            == {vm["node"] for vm in user.vms()}
        ),
        lambda: f"the pool's Nodes: {user.status(MACHINE_POOLS, 'pool')}",
    )
    user.edit(MACHINE_POOLS, "pool", replicas=0)
    user.has_vms({})
