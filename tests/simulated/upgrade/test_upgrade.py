"""Today's plugin takes up what each release stored, at rest and in the middle of its moves.

record.py made the examples by running a release's planner on the virtual clock: first-release.json.xz in the
tree of commit 1d3fcdf, and second-release.json.xz in that of 0792d15. For each shard mode and moment they
hold the Kubernetes objects, the cloud's VMs, and the shards' groups and rows. `xzcat` shows them. Never make
one again: record a later release beside it.

The simulated volumes attach afresh, and the simulated databases start empty, so clients write from the
upgrade on.
"""

import asyncio
import lzma
import re
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS, NAMESPACES, NODES, POOLERS, POSTGRES_MACHINES
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import key_of, name_of
from cnpg_nstance.shardserver.provider import Launch
from cnpg_nstance.shardserver.store import Instance
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.outcome import Ledger
from tests.harness.virtual.run import virtual_loop
from tests.harness.virtual.script import until
from tests.harness.virtual.stage import TENANT, Stage
from tests.harness.virtual.story import BOOT_SECONDS, Database

EXAMPLES = {
    release: lzma.decompress(Path(__file__).with_name(f"{release}-release.json.xz").read_bytes())
    for release in ("first", "second")
}
BOTH_MODES = pytest.mark.parametrize("mode", ["instances", "groups"])
BOTH_RELEASES = pytest.mark.parametrize("release", EXAMPLES)


def upgrade(release, mode, moment, test):
    """Runs the async `test` on the example's Cluster, from the moment that today's plugin starts."""
    # The simulated kubelet would give the stored pods' addresses out again, so they get another range.
    stored = re.sub(rb'("(?:podIP|ip)":"127)\.\d+', rb"\1.0", EXAMPLES[release])
    example = msgspec.json.decode(stored)[mode][moment]

    async def play():
        await asyncio.sleep(example["seconds"])
        stage = Stage(mode=mode, boot_seconds=BOOT_SECONDS)
        stage.process = SimpleNamespace(dead=True)  # the release's
        restore_objects(stage.store, example)
        await asyncio.gather(start_postgres_last(stage), stage.start())
        stage.store.need(NAMESPACES, "", "kube-system")["metadata"]["uid"] = example["installation"]
        await restore_vms(stage, example["vms"])
        await restore_shards(stage, example["shards"])
        stage.start_plugin()
        (db := Database(stage)).connect(WRITERS)
        await test(db)
        assert stage.referee.violations == []

    errors = []
    with virtual_loop(errors) as loop:
        loop.run_until_complete(play())
    assert errors == []


def restore_objects(store, example):
    store.version = example["version"]
    for kind, objects in example["objects"].items():
        store.objects[tuple(kind.split())].update((key_of(obj), obj) for obj in objects)
    for node in store.all(NODES):
        for attached in ("volumesAttached", "volumesInUse"):
            node["status"].pop(attached, None)


async def start_postgres_last(stage):
    """A simulated server that starts before its volume is known would keep its data elsewhere."""
    stage.faults.switch(Fault.POSTGRES_DOWN, "*", on=True)
    for cache in stage.world.caches:
        await cache.synced.wait()
    stage.faults.switch(Fault.POSTGRES_DOWN, "*", on=False)


async def restore_vms(stage, vms):
    cloud, now = stage.cloud, stage.clock()
    for stored in vms:
        known = {field.name: stored.get(field.name, "") for field in fields(Launch)}
        variables = {names.TAINT_VARIABLE: "set"} if stored["tainted"] else {}
        cloud.boot_seconds = max(stored["launched_at"] + BOOT_SECONDS - now, 0)
        launched = await cloud.launch(Launch(**known | {"vars": variables}))
        assert launched.provider_id == stored["provider_id"]
        vm = cloud.find(launched.provider_id)
        vm.launched_at, vm.joins = stored["launched_at"], stored["joins"]
        if stored["ended_by"]:
            await cloud.terminate(vm.provider_id)
            stage.world.set_vm_state(vm.hostname, silent=True, ended=True)
        elif stored["deadline"]:
            cloud.reclaim_in(vm, stored["deadline"] - now)
    cloud.boot_seconds = BOOT_SECONDS


async def restore_shards(stage, shards):
    for name, stored in shards.items():
        core, rows = stage.cores[name], msgspec.convert(stored["instances"], list[Instance])
        for row in rows:
            if row.delete_at is None:
                core.store.insert(row)
        for key, group in stored["groups"].items():
            core.upsert_group(TENANT, key, GroupSettings(**group))
        # An upsert would end a draining VM as one too many, so those come after it.
        await asyncio.sleep(0.001)
        for row in rows:
            core.store.insert(row)
        core.lose_instances()
        core.recover_instances()  # which starts the timers of their drains


def stored_by_the_plugin(stage):
    records = {name_of(each): each["spec"] for each in stage.store.all(POSTGRES_MACHINES)}
    nodes = {
        name_of(each): (dict(each["metadata"]["labels"]), each["metadata"].get("annotations"), each["spec"])
        for each in stage.store.all(NODES)
    }
    return records, nodes, [core.store.groups() for core in stage.cores.values()]


async def assert_ends_as(db, types, launched):
    """`launched` counts the release's VMs too."""
    stage, ledger = db.stage, Ledger(db.stage)
    await db.settled()
    assert " ".join(db.types()) == types
    assert sum(map(stage.referee.ours, stage.cloud.ledger())) == launched
    assert {vm.node for vm in stage.cloud.live()} == set(map(db.node, db.pods()))
    assert [(row.phase, row.reason) for row in await db.rows()] == [("Ready", "")] * len(db.pods())
    assert ledger.dead_nodes() == []
    assert not any(node["spec"].get("unschedulable") for node in stage.store.all(NODES))
    groups = {(name, key) for name, core in stage.cores.items() for _, key in core.store.groups()}
    assert groups == {(vm.shard, vm.group) for vm in stage.cloud.live()}
    assert db.tally().acknowledged > 0
    assert stage.postgres.copies(db.key).keys() == db.pods().keys()
    db.assert_unharmed()


@BOTH_RELEASES
@BOTH_MODES
@pytest.mark.parametrize(("moment", "instances"), [("at_rest", 3), ("at_rest_local", 2)])
def test_nothing_moves_at_rest(release, mode, moment, instances):
    async def test(db):
        stage, writes = db.stage, []
        stage.choose_fault = lambda what, faults: None if what.startswith("event") else writes.append(what)
        before = stored_by_the_plugin(stage)
        await assert_ends_as(db, " ".join(["small"] * instances), instances)
        # New since the first release: the default of `node_labels`, and the labels that name the owner.
        ours = sorted(map(db.node, db.pods())) if release == "first" else []
        for node in ours:
            before[1][node][0]["node-role.kubernetes.io/postgres"] = ""
            before[1][node][0].update(
                {"cnpg.nstance.dev/namespace": "default", "cnpg.nstance.dev/cluster": "db"}
            )
        # Its Nodes had no list of storage drivers either, which the records now note.
        noted = [f"PATCH postgresmachines {name}" for name in sorted(before[0]) if ours]
        # The new condition: False while the operator still shows the plugin's absence, and then True.
        told = ["PATCH clusters db status"] * 2
        assert sorted(writes) == [*told, *(f"PATCH nodes {node}" for node in ours), *noted]
        assert stored_by_the_plugin(stage) == before

    upgrade(release, mode, moment, test)


@BOTH_RELEASES
@BOTH_MODES
@pytest.mark.parametrize(
    ("moment", "types", "launched"),
    [
        ("new_vm_booting", "large large", 4),
        ("cordoned", "large large", 4),
        ("replica_stopped", "large large", 4),
        ("switching_over", "large large", 4),
        ("only_instance_stopping", "large", 2),
        ("replica_under_notice", "small small", 3),
        ("primary_under_notice", "small small", 3),
        ("local_replica_discarded", "large large", 4),
        ("local_replica_cloning", "large large", 4),
        ("failed_join", "large", 3),
    ],
)
def test_a_move_is_finished_with_the_vms_that_it_has(release, mode, moment, types, launched):
    async def test(db):
        claims = db.claims()
        await until(lambda: " ".join(db.types()) == types, "the move")
        await assert_ends_as(db, types, launched)
        assert "local" in moment or db.claims() == claims

    upgrade(release, mode, moment, test)


@BOTH_MODES
@pytest.mark.parametrize(
    ("moment", "types", "launched"),
    [
        ("only_instance_fenced", "large", 2),
        ("primary_fenced_and_gone", "small small", 4),
        ("pooler_paused", "large large", 4),
        ("surge_noted", "large", 2),
        ("surge_cloning", "large", 2),
        ("surge_switching_over", "large", 2),
        ("surge_discarded", "large", 2),
        ("synchronous_surge_steering", "large large", 4),
        ("evacuating", "small small small", 4),
    ],
)
def test_what_the_second_release_set_on_other_objects_is_taken_back(mode, moment, types, launched):
    async def test(db):
        def annotations():
            objects = (*db.store.all(CLUSTERS), *db.store.all(POOLERS))
            return [key for each in objects for key in each["metadata"].get("annotations", ())]

        assert annotations()
        await until(lambda: " ".join(db.types()) == types and not annotations(), "the move")
        await assert_ends_as(db, types, launched)
        assert db.store.need(CLUSTERS, *db.key)["spec"]["instances"] == len(types.split())
        assert not any(each["spec"]["pgbouncer"]["paused"] for each in db.store.all(POOLERS))

    upgrade("second", mode, moment, test)


@BOTH_RELEASES
@BOTH_MODES
def test_a_lost_vm_of_a_release_is_replaced_and_the_rest_are_released_with_their_cluster(release, mode):
    async def test(db):
        stage = db.stage
        await db.settled()
        stage.cloud.kill(db.vm("db-3"))
        await assert_ends_as(db, "small small small", 4)
        stage.store.delete(CLUSTERS, *db.key)
        await until(lambda: not stage.store.all(POSTGRES_MACHINES), "the records to go")
        assert (stage.cloud.live(), [core.store.groups() for core in stage.cores.values()]) == ([], [{}] * 3)

    upgrade(release, mode, "at_rest", test)
