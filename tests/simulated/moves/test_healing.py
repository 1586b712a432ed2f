"""What heals by itself: failed creates, silent empty VMs, pods in each other's way, damaged records."""

import asyncio
import json
from itertools import pairwise

import pytest

from cnpg_nstance import names
from cnpg_nstance.cnpg.objects import CLAIM_STATUS
from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, EVENTS, JOBS, NODES, POSTGRES_MACHINES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import name_of
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.faults import resource_of
from tests.harness.virtual.script import ANY_ONE, holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import BOOT_SECONDS, Database, bought, story


def records(stage):
    return {name_of(each): each for each in stage.store.all(POSTGRES_MACHINES)}


def creations(stage):
    """When each record is created from now on."""
    times = []
    stage.store.listeners.append(
        lambda kind, old, new: kind == kind_of(POSTGRES_MACHINES) and not old and times.append(stage.clock())
    )
    return times


# Failed creates


@story(cloud="proxmox")
async def test_creates_that_may_leave_a_vm_slow_down_to_five_minutes_and_never_stop(stage):
    db = await Database(stage).start(1)
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    times = creations(stage)
    stage.cloud.kill(db.vm("db-1"))
    await asyncio.sleep(5400)
    gaps = [later - earlier for earlier, later in pairwise([*times, stage.clock()])]
    assert max(gaps) <= 300
    assert min(gaps[2:-1]) > 240
    assert len(records(stage)) < len(times)
    assert any("every 5 minutes" in each for each in db.events("CreateFailed"))
    stage.faults.switch(Fault.SOLD_OUT, "*", on=False)
    assert await until(db.is_healthy, "the repair") < 300 + BOOT_SECONDS + 60


@story()
async def test_an_instance_returns_after_more_than_three_vms_that_never_joined(stage):
    db = await Database(stage).start(1)
    stage.faults.switch(Fault.NEVER_JOIN, "*", on=True)
    stage.cloud.kill(db.vm("db-1"))
    assert await holds_for(2600, lambda: len(stage.cloud.live()) <= 1)
    assert len(bought(stage)) > 4
    stage.faults.switch(Fault.NEVER_JOIN, "*", on=False)
    await db.settled()
    assert (len(records(stage)), db.events("GaveUp")) == (1, [])


@story(cloud="proxmox")
async def test_a_planned_move_that_gave_up_is_tried_once_an_hour(stage):
    db = await Database(stage).start(1)
    old, times = db.vms(), creations(stage)
    stage.faults.switch(Fault.SOLD_OUT, "*", on=True)
    db.set_parameters(revision="2")
    await db.shows("GaveUp")
    stage.faults.switch(Fault.SOLD_OUT, "*", on=False)
    await asyncio.sleep(3000)
    assert len(times) == 3
    await db.leaves(old)


@pytest.mark.parametrize("cloud", [None, "gcp"])
@story()
async def test_an_unknown_type_leaves_no_vm_to_look_for(stage, cloud):
    db = Database(stage).create(1)
    db.set_parameters(instanceType="unknown", fallbackTypes="small")
    await db.settled()
    assert db.types() == ["small"]
    assert not any("look in the cloud" in each["message"] for each in stage.store.all(EVENTS))


# Requests that are corrected


@story()
async def test_a_new_cluster_starts_once_its_requests_are_corrected(stage):
    db = Database(stage).create(2, resources={"requests": {"cpu": "64"}})
    await db.shows("DoesNotFit")
    (job,) = stage.store.all(JOBS)
    assert await holds_for(120, lambda: stage.store.all(JOBS) == [job])
    db.change(resources={"requests": {"cpu": "1"}})
    await db.settled()
    assert len(bought(stage)) == 2


@story()
async def test_an_edit_that_corrects_nothing_replaces_the_job_only_once(stage):
    db = Database(stage).create(1, affinity={"nodeSelector": {"disk": "nvme"}})
    await db.shows("DoesNotFit")
    db.change(affinity={"nodeSelector": {"disk": "ssd"}})
    await asyncio.sleep(60)
    (job,) = stage.store.all(JOBS)
    assert "disk=ssd" in await db.shows("DoesNotFit")
    assert await holds_for(300, lambda: stage.store.all(JOBS) == [job])


@story()
async def test_a_gated_pod_gets_the_correction_too(stage):
    always_gated = {"reusePVC": False}
    db = await Database(stage).start(1, nodeMaintenanceWindow=always_gated)
    await db.hibernate()
    db.change(resources={"requests": {"cpu": "64"}})
    db.wake()
    await db.shows("DoesNotFit")
    assert await holds_for(60, lambda: not db.node("db-1"))
    db.change(resources={"requests": {"cpu": "1"}})
    await db.settled()


# VMs without an instance


@pytest.mark.parametrize("blow", ["hang", "node deleted"])
@story()
async def test_a_moves_target_that_goes_silent_is_replaced(stage, blow):
    db = await Database(stage).start(1)
    old = db.vms()
    stage.faults.switch(Fault.HOLD_DRIVER, "large", on=True)
    db.resize()
    await until(lambda: records(stage).get("db-vm2", {}).get("spec", {}).get("nodeName"), "the target")
    target = bought(stage)[1]
    stage.faults.switch(Fault.HANG, target.node, on=True)
    if blow == "node deleted":
        stage.store.delete(NODES, "", target.node)
    await db.shows("NodeNotReady")
    stage.faults.switch(Fault.HOLD_DRIVER, "large", on=False)
    assert await until(lambda: target.ended_by, "its end") < 300
    await db.leaves(old)
    assert (db.types(), len(bought(stage))) == (["large"], 3)


@story()
async def test_a_vm_whose_node_and_pod_were_deleted_ends_before_its_instance_starts_again(stage):
    db = await Database(stage).start(1)
    old = db.vm("db-1")
    stage.faults.switch(Fault.HANG, old.node, on=True)
    stage.store.delete(NODES, "", old.node)
    await until(lambda: db.vm("db-1") not in (None, old), "its new VM")
    assert old.ended_by == "terminated"
    await db.settled()


@story()
async def test_spares_are_released_while_a_second_plugin_is_missing(stage):
    db = Database(stage).create(2)
    db.change(plugins=[{"name": names.PLUGIN}, {"name": "missing.example.com"}])
    await asyncio.sleep(400)
    count = len(bought(stage))
    assert await holds_for(900, lambda: not stage.cloud.live() and len(bought(stage)) == count)
    assert "unknown plugin" in db.events("NotReconciled")[0]
    db.set_parameters()
    await db.settled()


@story()
async def test_spares_are_released_if_the_operator_never_looks_at_the_cluster(stage):
    db = Database(stage).create(2)
    db.annotate("cnpg.io/reconciliationLoop", "disabled")
    await until(lambda: len(stage.cloud.live()) == 2, "the spares")
    await until(lambda: not stage.cloud.live(), "their release")
    assert await holds_for(600, lambda: len(bought(stage)) == 2)
    assert db.events("NotReconciled")
    db.annotate("cnpg.io/reconciliationLoop", None)
    await db.settled()


@story()
async def test_an_orderly_drain_is_no_loss(stage):
    db = await Database(stage).start(2)
    await db.leaves([await db.give_notice("db-2")])
    assert db.events("VMLost") == []
    stage.cloud.kill(lost := db.vm("db-2"))
    await db.leaves([lost])
    assert len(db.events("VMLost")) == 1


# Pods in each other's way


def statuses(stage):
    return {each["metadata"]["annotations"][CLAIM_STATUS] for each in stage.store.all(CLAIMS)}


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize(("lost", "noticed"), [("db-2", "db-3"), ("db-3", "db-2")])
@story()
async def test_a_replica_with_a_vm_gets_its_pod_beside_one_that_has_none(stage, lost, noticed, crashes):
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE, walStorage={"size": "1Gi"})
    if crashes:
        stage.store.listeners.append(
            lambda kind, old, new: (
                kind == kind_of(CLAIMS)
                and old
                and new
                and old["metadata"]["annotations"][CLAIM_STATUS]
                == "ready"
                != new["metadata"]["annotations"][CLAIM_STATUS]
                and asyncio.get_running_loop().call_soon(stage.process.crash)
            )
        )
    zone = db.vm(lost).shard
    stage.faults.switch(Fault.SOLD_OUT, zone, on=True)
    stage.cloud.kill(db.vm(lost))
    await until(lambda: db.pod(lost) and not db.node(lost), "its Pending pod")
    old = await db.give_notice(noticed)
    await db.gone(noticed)
    assert await until(lambda: db.serves(noticed) and db.vm(noticed) is not old, "its return") < 90
    assert not db.serves(lost)
    assert statuses(stage) <= {"ready", "initializing"}  # none is parked, and it may be rebuilt elsewhere
    stage.faults.switch(Fault.SOLD_OUT, zone, on=False)
    await db.settled()
    assert statuses(stage) == {"ready"}
    db.assert_unharmed()


# Damaged records


def set_notes(stage, text, name="db-vm1"):
    stage.store.patch(
        POSTGRES_MACHINES, "default", name, {"metadata": {"annotations": {names.NOTES_ANNOTATION: text}}}
    )


@pytest.mark.parametrize("text", ['{"storage": 7}', "{not json"])
@story()
async def test_unreadable_notes_keep_the_vm_until_they_are_mended(stage, text):
    db = await Database(stage).start(1)
    set_notes(stage, text)
    assert names.NOTES_ANNOTATION in await db.shows("UnreadableNotes")
    await db.hibernate()
    assert await holds_for(300, stage.cloud.live)
    assert list(await db.reasons()) == ["UnreadableNotes"]
    set_notes(stage, None)
    await until(lambda: not stage.cloud.live(), "the release")


@story()
async def test_unreadable_notes_keep_the_claims_of_a_lost_replica(stage):
    db = await Database(stage).start(2, storage="local")
    claims = db.claims()
    (name,) = (name for name, each in records(stage).items() if each["spec"]["instance"] == "db-2")
    set_notes(stage, '{"discarding": "yes"}', name)
    stage.cloud.kill(db.vm("db-2"))
    assert await holds_for(400, lambda: db.claims() == claims)
    assert "UnreadableNotes" in await db.reasons()
    set_notes(stage, None, name)
    await db.settled()


@story()
async def test_a_later_releases_notes_survive_our_writes(stage):
    db = await Database(stage).start(1)
    set_notes(stage, '{"later": {"a": [1]}}')
    stage.faults.switch(Fault.HOLD_BOOT, "large", on=True)
    db.resize()
    await db.shows("NewVM")
    notes = json.loads(records(stage)["db-vm1"]["metadata"]["annotations"][names.NOTES_ANNOTATION])
    assert (notes["later"], "timers" in notes) == ({"a": [1]}, True)


@story()
async def test_a_record_that_loses_its_label_gets_it_back(stage):
    db = await Database(stage).start(1)
    stage.store.patch(POSTGRES_MACHINES, "default", "db-vm1", {"metadata": {"labels": None}})
    stage.process.crash()
    await until(lambda: records(stage)["db-vm1"]["metadata"].get("labels"), "the label")
    old = db.vms()
    db.resize()
    await db.leaves(old)
    assert len(bought(stage)) == 2


@story()
async def test_a_foreign_record_does_not_block_its_name(stage):
    spec = {"shard": "zone-a", "instanceID": "someone-elses"}
    metadata = {"namespace": "default", "name": "db-vm1", "labels": {"cnpg.io/cluster": "other"}}
    stage.store.create(POSTGRES_MACHINES, {"metadata": metadata, "spec": spec})
    await Database(stage).start(1)
    assert sorted(records(stage)) == ["db-vm1", "db-vm2"]


@story()
async def test_no_plan_lists_the_backups_of_a_namespace(stage):
    stage.watches_end = False
    db = await Database(stage).start(1)
    answer, asked = stage.server.answer, []

    def note(method, path, *rest, **options):
        asked.append(resource_of(path))
        return answer(method, path, *rest, **options)

    stage.server.answer = note
    old = db.vms()
    db.resize()
    await db.leaves(old)
    assert (CLUSTERS.plural in asked, "backups" in asked) == (True, False)
