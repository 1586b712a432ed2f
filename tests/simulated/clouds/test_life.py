"""A Cluster's life under each cloud's habits, on the virtual clock."""

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS, NODES, POSTGRES_MACHINES, VOLUME_ATTACHMENTS
from cnpg_nstance.sandbox.objects import name_of
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, story

CLOUDS = pytest.mark.parametrize("cloud", [None, "aws", "gcp", "proxmox"])


def leftovers(stage):
    """What outlasts the VMs that run."""
    nodes = [name_of(node) for node in stage.store.all(NODES) if not stage.cloud.behind(name_of(node))]
    return nodes + [vm.hostname for vm in stage.cloud.undeleted() if vm.ended_by]


def groups(stage):
    return [group for core in stage.cores.values() for group in core.all_groups()]


@CLOUDS
@story()
async def test_create_resize_notice_loss_and_delete(stage, cloud):
    db = await Database(stage).start(3, WRITERS)
    db.set_parameters(template="postgres-large")
    await until(lambda: all(vm.template == "postgres-large" for vm in stage.cloud.live()), "the resize")
    await db.settled()

    noticed = await db.give_notice(db.primary(), 300)
    await until(lambda: noticed.ended_by, "the VM to go")
    await db.settled()
    db.assert_unharmed()

    stage.cloud.kill(db.vm(db.primary()))
    await until(lambda: not db.is_healthy(), "the loss to show")
    await db.settled()
    assert (len(stage.cloud.live()), leftovers(stage)) == (3, [])

    stage.store.delete(CLUSTERS, *db.key)
    await until(lambda: not stage.store.all(POSTGRES_MACHINES), "the records to go")
    assert (stage.cloud.undeleted(), leftovers(stage), groups(stage)) == ([], [], [])
    assert stage.referee.violations == []


@CLOUDS
@story()
async def test_a_lost_single_instance_is_back_within_two_minutes_and_no_node_is_left(stage, cloud):
    finalizers = []
    stage.store.listeners.append(
        lambda kind, old, new: (
            kind == kind_of(NODES) and new and finalizers.extend(new["metadata"].get("finalizers", ()))
        )
    )
    db = await Database(stage).start(1, WRITERS)
    stage.cloud.kill(db.vm("db-1"))
    await db.settled()
    assert db.tally().fresh_gap < 120
    assert (leftovers(stage), len(stage.store.all(VOLUME_ATTACHMENTS))) == ([], 1)
    # One of ours would block a Node's deletion once the plugin is uninstalled.
    assert finalizers == []


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
@story()
async def test_a_cloud_controller_that_deletes_a_live_vms_node_frees_no_volume(stage, cloud):
    db = await Database(stage).start(1, WRITERS)
    (attachment,) = db.attachments("db-1")
    stage.store.delete(NODES, "", db.node("db-1"))
    assert await holds_for(300, lambda: attachment in stage.store.all(VOLUME_ATTACHMENTS))


@story(cloud="proxmox")
async def test_on_proxmox_a_type_or_pool_is_explained_and_moves_nothing(stage):
    db = await Database(stage).start(2)
    db.set_parameters(instanceType="large", subnetPool="other")
    assert "Proxmox ignores instanceType" in await db.shows("Ignored")
    await db.settled()
    assert len(stage.cloud.ledger()) == 2
    db.set_parameters()
    await db.settled()
    assert (await db.reasons(), len(stage.cloud.ledger())) == ({}, 2)


@story(cloud="proxmox")
async def test_on_proxmox_a_new_cluster_hears_that_its_type_is_ignored(stage):
    stanza = {"name": names.PLUGIN, "parameters": {"instanceType": "large"}}
    db = Database(stage).create(1, plugin=False, plugins=[stanza])
    await db.settled()
    assert "Proxmox ignores instanceType" in db.events("NodeJoined")[0]


@story(cloud="proxmox", boot_seconds=1)
async def test_on_proxmox_the_node_of_a_shards_own_replacement_goes_too(stage):
    db = await Database(stage).start(1)
    stage.cloud.kill(db.vm("db-1"))
    await until(lambda: any(vm.node and not vm.on_demand for vm in stage.cloud.ledger()), "the replacement")
    await until(lambda: not db.is_healthy(), "the loss to show")
    await until(lambda: db.is_healthy() and len(stage.cloud.live()) == 1, "the repair")
    assert await until(lambda: not leftovers(stage), "the dead Nodes to go") < 60
