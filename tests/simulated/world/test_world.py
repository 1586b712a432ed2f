"""The simulated Nodes, volumes, clouds and shards. The Clusters here mostly do without the plugin."""

import asyncio

import pytest
from pytest import approx  # noqa: PT013

from cnpg_nstance import names
from cnpg_nstance.kube.resources import NODES, VOLUME_ATTACHMENTS
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import deleting, name_of, ready, taint_keys
from cnpg_nstance.shardserver.instances import InstanceRequest
from cnpg_nstance.shardserver.refusal import Refusal
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import Database, holds_for, on_virtual_clock, until
from tests.harness.virtual.stage import TENANT

OUT_OF_SERVICE = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}


async def launch(stage, zone="zone-a", instance_type="small"):
    """A VM that the plugin knows nothing of, once its Node exists."""
    core = stage.cores[zone]
    core.upsert_group(TENANT, "ours", GroupSettings("postgres"))
    await core.create_instance(TENANT, InstanceRequest("ours", instance_type=instance_type))
    vm = stage.cloud.ledger()[-1]
    await until(lambda: node(stage, vm.hostname), "its Node")
    return vm


def node(stage, name):
    return stage.store.get(NODES, "", name)


@on_virtual_clock()
async def test_a_dead_vm_reads_ready_for_a_while_though_nothing_on_it_answers(stage):
    db = await Database(stage).start(2, WRITERS, plugin=False)
    name = db.node("db-1")
    stage.cloud.kill(db.vm("db-1"))
    written = db.tally().acknowledged
    assert stage.postgres.report(db.pod("db-1")) is None
    assert await holds_for(
        49, lambda: ready(node(stage, name)) and db.serves("db-1") and db.target() == "db-1"
    )
    assert db.tally().acknowledged == written
    assert await until(lambda: not db.serves("db-1") and db.target() == "db-2", "the election") < 3
    assert taint_keys(node(stage, name)) == {"node.kubernetes.io/unreachable"}


@on_virtual_clock()
async def test_a_replica_takes_a_while_to_miss_a_dead_primary(stage):
    db = await Database(stage).start(2, plugin=False)
    stage.cloud.kill(db.vm("db-1"))
    db.delete_pod("db-1", grace=0)
    seconds = await until(lambda: db.target() == "db-2", "the election")
    assert seconds == approx(stage.timings.wal_receiver_timeout + 0.5, abs=1)


@pytest.mark.parametrize(
    ("remedy", "seconds"), [("taint", 20), ("finalizer", 20), ("delete", 380), ("attachment", 33)]
)
@on_virtual_clock()
async def test_how_long_a_volume_takes_to_leave_a_dead_node(stage, remedy, seconds):
    store, db = stage.store, await Database(stage).start(1, plugin=False)
    dead = db.vm("db-1")
    await launch(stage, dead.shard)
    stage.cloud.kill(dead)
    await until(lambda: not db.serves("db-1"), "the Node to be missed")
    if remedy == "finalizer":
        store.patch(NODES, "", dead.node, {"metadata": {"finalizers": ["test.example/hold"]}})
    if remedy != "taint":
        store.delete(NODES, "", dead.node)
    if remedy in ("taint", "finalizer"):
        store.patch(NODES, "", dead.node, {"spec": {"taints": [OUT_OF_SERVICE]}})
    if remedy == "attachment":
        store.delete(VOLUME_ATTACHMENTS, "", name_of(db.attachments("db-1")[0]))
    db.delete_pod("db-1", grace=0)
    assert await until(lambda: db.serves("db-1"), "the new pod") == approx(seconds, abs=3)


@on_virtual_clock()
async def test_a_volume_attachment_outlasts_the_nodes_list_and_holds_up_the_next_one(stage):
    db = await Database(stage).start(1, plugin=False)
    old = db.vm("db-1")
    new = await launch(stage, old.shard)
    db.cordon("db-1")
    db.delete_pod("db-1")
    await until(lambda: "volumesAttached" not in node(stage, old.node)["status"], "the detach to start")
    assert db.node("db-1") == new.node

    def attachments():
        return [(each["spec"]["nodeName"], deleting(each)) for each in db.attachments("db-1")]

    assert await holds_for(stage.timings.detach - 1, lambda: attachments() == [(old.node, True)])
    await db.settled()
    assert attachments() == [(new.node, False)]


@pytest.mark.parametrize("cloud", [None, "aws", "gcp", "proxmox"])
@on_virtual_clock()
async def test_a_cloud_controller_deletes_the_node_of_a_dead_vm_and_not_of_a_hung_one(stage, cloud):
    dead, hung = await launch(stage), await launch(stage)
    stage.cloud.kill(dead)
    stage.faults.switch(Fault.HANG, hung.node, on=True)
    await until(lambda: not ready(node(stage, dead.node)), "the Node to be missed")
    await asyncio.sleep(stage.timings.node_deletion + 1)
    assert (node(stage, dead.node) is None) == (cloud in ("aws", "gcp"))
    assert await holds_for(600, lambda: node(stage, hung.node) and not ready(node(stage, hung.node)))


@pytest.mark.parametrize(
    ("cloud", "name", "provider_id"),
    [
        (None, "ip-10-0-0-4", "aws:///zone-b/{vm.provider_id}"),
        ("aws", "ip-10-0-0-4", "aws:///zone-b/{vm.provider_id}"),
        ("gcp", "{vm.instance_id}", "gce://sandbox/zone-b/{vm.instance_id}"),
        ("proxmox", "{vm.instance_id}", ""),
    ],
)
@on_virtual_clock()
async def test_each_cloud_names_a_node_in_its_own_way(stage, cloud, name, provider_id):
    vm = await launch(stage, "zone-b")
    assert node(stage, name.format(vm=vm))["spec"].get("providerID", "") == provider_id.format(vm=vm)


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
@on_virtual_clock()
async def test_the_plugin_finds_its_nodes(stage, cloud):
    db = await Database(stage).start(2)
    assert {db.node(name) for name in db.pods()} == {vm.node for vm in stage.cloud.live()}


@on_virtual_clock(cloud="proxmox")
async def test_proxmox_ignores_instance_types_and_reuses_vmids(stage):
    vms = [await launch(stage, instance_type=kind) for kind in ("small", "large", "unheard-of")]
    assert {node(stage, vm.node)["status"]["capacity"]["cpu"] for vm in vms} == {"2"}
    assert [vm.provider_id for vm in vms] == ["103", "104", "105"]
    await stage.cores["zone-a"].delete_instance(TENANT, vms[1].instance_id)
    again = await launch(stage)
    assert (again.provider_id, again.ended_by, vms[1].ended_by) == ("104", None, "terminated")


@on_virtual_clock()
async def test_a_hung_vm_reads_running_and_comes_back(stage):
    db = await Database(stage).start(2, WRITERS)
    vm, pod = db.vm("db-1"), db.pod("db-1")["metadata"]["uid"]
    db.annotate(names.PAUSE_ANNOTATION, "true")  # or the plugin would end it
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    await until(lambda: db.primary() == "db-2", "the failover")
    assert (await stage.cores[vm.shard].instance_status(TENANT, vm.instance_id))[1] == "running"
    stage.faults.switch(Fault.HANG, vm.node, on=False)
    await db.settled()
    assert (db.vm("db-1"), db.pod("db-1")["metadata"]["uid"]) == (vm, pod)
    assert "node.kubernetes.io/unreachable" not in taint_keys(node(stage, vm.node))


@on_virtual_clock()
async def test_a_shard_with_amnesia_denies_only_the_vms_that_it_had_and_only_meanwhile(stage):
    async def known(vm):
        try:
            return bool(await stage.cores[vm.shard].instance_status(TENANT, vm.instance_id))
        except Refusal as refusal:
            return refusal.code

    vms = [await launch(stage), await launch(stage, "zone-b")]
    stage.faults.switch(Fault.SHARD_AMNESIA, "zone-a", on=True)
    vms.append(await launch(stage))
    stage.faults.switch(Fault.HOLD_JOB, "*", on=True)  # another fault's change loses no more rows
    assert [await known(vm) for vm in vms] == ["NOT_FOUND", True, True]
    stage.faults.switch(Fault.SHARD_AMNESIA, "zone-a", on=False)
    assert [await known(vm) for vm in vms] == [True] * 3
    assert stage.cloud.live() == vms
