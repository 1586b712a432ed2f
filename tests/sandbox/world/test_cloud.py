"""VMs, Nodes and volumes, driven through the shards with the credentials that the plugin gets."""

import asyncio
import json
import time

import pytest

from cnpg_nstance import names
from cnpg_nstance.config.loader import load_config
from cnpg_nstance.kube.resources import CLAIMS, NODES, PODS, VOLUME_ATTACHMENTS, VOLUMES
from cnpg_nstance.kube.transport import connect
from cnpg_nstance.nstance.errors import InstanceNotFound, ShardError
from cnpg_nstance.nstance.fleet import Fleet
from cnpg_nstance.nstance.ids import new_instance_id
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.sandbox.objects import (
    HOSTNAME_LABEL,
    ZONE_LABEL,
    deleting,
    node_of,
    phase,
    ready,
    taint_keys,
)
from tests.harness.sandbox import Sandbox
from tests.harness.wait import wait_for


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    """Of its own, since these tests leave VMs behind."""
    with Sandbox(tmp_path_factory.mktemp("cloud"), "--boot-seconds=0.1", operator=None) as running:
        yield running


def on_shard(sandbox, call):
    async def run():
        async with connect(sandbox.plugin_kubeconfig) as api:
            fleet = Fleet(load_config(sandbox.folder.config, environ={}, namespace="cnpg-system"), api)
            task = asyncio.create_task(fleet.run())
            try:
                await asyncio.wait_for(fleet.ready.wait(), 60)
                return await call(fleet.shards["zone-b"])
            finally:
                task.cancel()
                await asyncio.wait([task])

    return asyncio.run(run())


def launch(sandbox, **settings):
    instance_id = new_instance_id("tst", time.time())

    async def create(shard):
        await shard.upsert_group(instance_id, GroupSettings("postgres"))
        await shard.create_instance(instance_id, instance_id, **settings)

    on_shard(sandbox, create)
    return instance_id


def entry(sandbox, instance_id):
    return next(vm for vm in sandbox.ledger() if vm["instance_id"] == instance_id)


class Workload:
    """One claim, and pods that use it."""

    def __init__(self, kube, storage_class):
        self.kube, self.namespace = kube, kube.new_namespace()
        spec = {
            "storageClassName": storage_class,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
        }
        kube.create(CLAIMS, {"metadata": {"name": "data", "namespace": self.namespace}, "spec": spec})

    def start(self, name, node):
        spec = {
            "nodeSelector": {HOSTNAME_LABEL: node},
            "containers": [{"name": "main", "image": "none"}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        }
        self.kube.create(PODS, {"metadata": {"name": name, "namespace": self.namespace}, "spec": spec})
        wait_for(lambda: node_of(self.pod(name)), "the pod to be scheduled")

    def pod(self, name):
        return self.kube.get(PODS, self.namespace, name)

    def volume(self):
        return self.kube.get(VOLUMES, "", self.kube.get(CLAIMS, self.namespace, "data")["spec"]["volumeName"])

    def attached_to(self):
        name = self.volume()["metadata"]["name"]
        specs = [each["spec"] for each in self.kube.list(VOLUME_ATTACHMENTS)]
        return [spec["nodeName"] for spec in specs if spec["source"]["persistentVolumeName"] == name]

    def confined_to(self):
        rule = self.volume()["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"][
            0
        ]
        return rule["key"], *rule["values"]


def test_a_vm_becomes_a_node_and_its_node_outlives_it(sandbox):
    with sandbox.fault("hold_boot", "zone-b/large"):
        vm = launch(sandbox, instance_type="large", vars={names.TAINT_VARIABLE: f"{names.TAINT}:NoSchedule"})
        sandbox.wait_for_node(launch(sandbox))
        assert entry(sandbox, vm)["node"] == ""
    name = sandbox.wait_for_node(vm)
    node = wait_for(lambda: sandbox.kube.get(NODES, "", name), "the Node")
    status = on_shard(sandbox, lambda shard: shard.instance_status(vm))
    assert node["spec"]["providerID"] == f"aws:///zone-b/{status.provider_id}"
    assert taint_keys(node) == {names.TAINT}
    assert node["status"]["allocatable"]["cpu"] == "7900m"
    listed = json.loads(sandbox.run("sandbox", "vms", "--dir", sandbox.folder.root, "-o", "json").stdout)
    assert {
        "shard": "zone-b",
        "instance_id": vm,
        "group": vm,
        "instance_type": "large",
        "node": name,
    } in listed
    assert vm in sandbox.run("sandbox", "vms", "--dir", sandbox.folder.root).stdout

    on_shard(sandbox, lambda shard: shard.delete_instance(vm))
    wait_for(lambda: not ready(sandbox.kube.get(NODES, "", name)), "the Node to go dark")
    assert entry(sandbox, vm)["ended_by"] == "terminated"
    calls = [call["rpc"] for call in sandbox.shard_calls() if call["subject"] == vm]
    assert calls[-2:] == ["GetInstanceStatus", "DeleteInstance"]


def test_faults_of_the_cloud_and_the_shard_reach_the_client(sandbox):
    vm, before = launch(sandbox), len(sandbox.ledger())
    with pytest.raises(ShardError, match="huge"):
        launch(sandbox, instance_type="huge")
    with sandbox.fault("sold_out", "zone-b/small"), pytest.raises(ShardError, match="Capacity"):
        launch(sandbox)
    assert len(sandbox.ledger()) == before
    for fault in (sandbox.fault("status_error", vm), sandbox.shard("zone-b", "down")):
        with fault, pytest.raises(ShardError):
            on_shard(sandbox, lambda shard: shard.instance_status(vm))
    sandbox.set_shard("zone-b", "failover")
    with sandbox.fault("never_join"):
        silent = launch(sandbox)
    sandbox.wait_for_node(launch(sandbox))
    assert on_shard(sandbox, lambda shard: shard.instance_status(silent)).status == "running"
    assert entry(sandbox, silent)["node"] == ""


def test_a_notice_brings_a_replacement_and_ends_the_vm_at_its_deadline(sandbox):
    vm = launch(sandbox)
    node = sandbox.wait_for_node(vm)
    assert sandbox.run("sandbox", "drain", "--dir", sandbox.folder.root, node, "--deadline=1").returncode == 0
    assert wait_for(lambda: entry(sandbox, vm)["ended_by"], "the deadline") == "deadline"
    assert [each["actual_size"] for each in sandbox.groups() if each["key"] == vm] == [1]


def test_a_dead_node_keeps_its_pod_and_volume_until_it_is_out_of_service(sandbox):
    kube, node = sandbox.kube, sandbox.wait_for_node(launch(sandbox))
    work = Workload(kube, "zonal")
    work.start("first", node)
    wait_for(lambda: ready(work.pod("first")), "the pod to run")
    assert work.confined_to() == (ZONE_LABEL, "zone-b")
    assert len(kube.get(NODES, "", node)["status"]["volumesAttached"]) == 1

    assert sandbox.run("sandbox", "kill", "--dir", sandbox.folder.root, node).returncode == 0
    wait_for(lambda: not ready(work.pod("first")), "the pod to go dark")
    kube.delete(PODS, work.namespace, "first")
    work.start("second", "worker-zone-b")
    let_time_pass(sandbox)
    assert deleting(work.pod("first"))
    assert (phase(work.pod("second")), work.attached_to()) == ("Pending", [node])

    taint = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}
    kube.patch(NODES, "", node, {"spec": {"taints": [taint]}})
    wait_for(lambda: ready(work.pod("second")), "the volume to move")
    assert (work.pod("first"), work.attached_to()) == (None, ["worker-zone-b"])
    assert "volumesAttached" not in kube.get(NODES, "", node)["status"]


def test_a_shutdown_and_a_detach_can_be_held(sandbox):
    work = Workload(sandbox.kube, "zonal")
    work.start("first", "worker-zone-a")
    wait_for(lambda: ready(work.pod("first")), "the pod to run")
    with sandbox.fault("hold_detach", work.namespace):
        with sandbox.fault("hold_shutdown", f"{work.namespace}/first"):
            sandbox.kube.delete(PODS, work.namespace, "first")
            let_time_pass(sandbox)
            assert work.pod("first")
        wait_for(lambda: not work.pod("first"), "the pod to go")
        let_time_pass(sandbox)
        assert work.attached_to() == ["worker-zone-a"]
    wait_for(lambda: not work.attached_to(), "the detach")


def test_a_local_volume_is_tied_to_its_node_and_reclaimed(sandbox):
    work = Workload(sandbox.kube, "local")
    work.start("first", "worker-zone-c")
    wait_for(lambda: ready(work.pod("first")), "the pod to run")
    assert (work.confined_to(), work.attached_to()) == ((HOSTNAME_LABEL, "worker-zone-c"), [])
    volume = work.volume()["metadata"]["name"]
    sandbox.kube.delete(PODS, work.namespace, "first")
    sandbox.kube.delete(CLAIMS, work.namespace, "data")
    wait_for(lambda: not sandbox.kube.get(VOLUMES, "", volume), "the volume to be reclaimed")


def test_a_wrong_node_is_refused_before_any_notice_is_given(sandbox):
    vm = launch(sandbox)
    node = sandbox.wait_for_node(vm)
    for wrong in ("nowhere", "worker-zone-a"):
        result = sandbox.run("sandbox", "drain", "--dir", sandbox.folder.root, node, wrong)
        assert result.returncode == 1
        assert wrong in result.stderr
        assert "Traceback" not in result.stderr
    assert entry(sandbox, vm)["deadline"] is None


def fault(sandbox, *args):
    return sandbox.run("sandbox", "fault", "--dir", sandbox.folder.root, *args)


def test_the_fault_command_hangs_a_vm_and_makes_a_shard_forget_it(sandbox):
    vm = launch(sandbox)
    node = sandbox.wait_for_node(vm)

    def status():
        return on_shard(sandbox, lambda shard: shard.instance_status(vm)).status

    assert fault(sandbox, "hang", node).stdout == f"hang is on for {node}.\n"
    wait_for(lambda: not ready(sandbox.kube.get(NODES, "", node)), "the Node to go dark")
    assert status() == "running"
    assert fault(sandbox, "shard_amnesia").stdout == "shard_amnesia is on for *.\n"
    with pytest.raises(InstanceNotFound):
        status()
    assert fault(sandbox, "shard_amnesia", "*", "--off").stdout == "shard_amnesia is off.\n"
    assert fault(sandbox, "hang", "--off").stdout == "hang is off.\n"
    wait_for(lambda: ready(sandbox.kube.get(NODES, "", node)), "the Node to return")
    assert status() == "running"

    refused = fault(sandbox, "hang", "nowhere")
    assert (refused.returncode, "sandbox vms" in refused.stderr, "Traceback" in refused.stderr) == (
        1,
        True,
        False,
    )


def let_time_pass(sandbox):
    """Takes another pod through a shutdown and a detach, which whatever is not held would have finished."""
    other = Workload(sandbox.kube, "zonal")
    other.start("other", "worker-zone-a")
    wait_for(lambda: ready(other.pod("other")), "the other pod to run")
    sandbox.kube.delete(PODS, other.namespace, "other")
    wait_for(lambda: not other.attached_to(), "the other volume to detach")
