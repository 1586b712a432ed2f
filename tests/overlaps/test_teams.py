"""What one team does to its records and Clusters does not reach another team."""

import asyncio
import json

from cnpg_nstance import names
from cnpg_nstance.kube.resources import NAMESPACES, POSTGRES_MACHINES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import key_of
from cnpg_nstance.values import format_time
from tests.chaos.script import holds_for, until, within
from tests.overlaps.story import Database, story


def record_of(db, instance):
    records = db.store.all(POSTGRES_MACHINES)
    return next(key_of(each) for each in records if each["spec"].get("nodeName") == db.node(instance))


async def two_teams(stage, instances):
    stage.store.create(NAMESPACES, {"metadata": {"name": "other"}})
    ours, theirs = Database(stage), Database(stage, "shop", "other")
    for db in (ours.create(1), theirs.create(instances)):
        db.set_parameters(shards="zone-a")
    await asyncio.gather(ours.settled(), theirs.settled())
    return ours, theirs


@story()
async def test_a_notice_in_a_record_cannot_end_another_teams_vm(stage):
    ours, theirs = await two_teams(stage, 1)
    vm, now = theirs.vm("shop-1"), stage.clock()
    notice = {"received": format_time(now), "deadline": format_time(now + 900), "instanceID": vm.instance_id}
    stage.store.patch(POSTGRES_MACHINES, *record_of(ours, "db-1"), {"spec": {"notice": notice}})
    assert await holds_for(600, lambda: not vm.ended_by)


@story()
async def test_a_note_on_a_record_cannot_hold_up_another_teams_repair(stage):
    ours, theirs = await two_teams(stage, 1)
    key = record_of(ours, "db-1")
    stage.store.patch(POSTGRES_MACHINES, *key, {"metadata": {"finalizers": ["example.test/keep"]}})
    stage.store.delete(POSTGRES_MACHINES, *key)
    note = {names.NOTES_ANNOTATION: json.dumps({"disowned": 1e12})}
    stage.store.patch(POSTGRES_MACHINES, *key, {"metadata": {"annotations": note}})
    stage.cloud.kill(theirs.vm("shop-1"))
    await until(lambda: not theirs.serves("shop-1"), "the loss")
    assert await within(900, lambda: theirs.serves("shop-1")), await theirs.reasons()


@story()
async def test_one_teams_slow_start_does_not_stop_another_teams_resize(stage):
    ours, theirs = await two_teams(stage, 1)
    ours.resize()
    await until(ours.fences, "the fence")
    ours.fault(Fault.POSTGRES_DOWN, "db-1")
    await until(lambda: ours.events("RollingBack"), "the rollback")
    await asyncio.sleep(400)  # it is no better on its old VM, so the new one was not to blame
    theirs.resize()
    assert await within(900, lambda: theirs.types() == ["large"]), await theirs.reasons()
