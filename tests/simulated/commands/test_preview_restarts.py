"""What a preview says of CloudNativePG's restarts, and of writes, is what then happens."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands.preview.fleet import preview
from cnpg_nstance.commands.preview.show import as_text
from tests.harness.clients import Clients
from tests.harness.virtual.edits import GROWN, History, window_in
from tests.harness.virtual.script import ANY_ONE
from tests.harness.virtual.story import Database, story

LARGE = {"instanceType": "large"}
FITTING = {"resources": {"requests": {"cpu": "1"}}}
TOO_MUCH = {"resources": {"requests": {"cpu": "16"}}}
BUFFERS = {"postgresql": {"parameters": {"shared_buffers": "1GB"}}}
RELOADS = {"postgresql": {"parameters": {"work_mem": "1GB"}}}
FEWER = {"postgresql": {"parameters": {"max_connections": "50"}}}
IMAGE = {"imageName": GROWN["imageName"]}
BY_SWITCHOVER = {"primaryUpdateMethod": "switchover"}
WINDOW = {"maintenanceWindow": 3600}
SWITCHOVER_SECONDS = 10

# The instances and the rest of the spec; the edit's spec and parameters; each restart's time; the writes.
CASES = {
    "a setting that reloads": (2, {}, RELOADS, {}, [], "unaffected"),
    "the type": (2, {}, {}, LARGE, [], "switchover"),
    "one edit": (3, {}, GROWN, LARGE, ["move"] * 3, "switchover"),
    "one edit of one": (1, {}, GROWN, LARGE, ["move"], "down"),
    "one edit by surge": (1, {}, GROWN, LARGE | {"moveStrategy": "surge"}, ["move"], "switchover"),
    "one edit of a synchronous pair": (2, {"postgresql": ANY_ONE}, GROWN, LARGE, ["move"] * 2, "down"),
    "requests": (2, {}, FITTING, {}, ["now"] * 2, "down"),
    "requests, by switchover": (2, BY_SWITCHOVER, FITTING, {}, ["now"] * 2, "switchover"),
    "buffers": (2, {}, BUFFERS, {}, ["now"] * 2, "down"),
    "an image, by switchover": (3, BY_SWITCHOVER, IMAGE, {}, ["now"] * 3, "switchover"),
    "requests, in a window": (2, BY_SWITCHOVER, FITTING, WINDOW, ["window"] * 2, "switchover"),
    "an image, before a window": (2, BY_SWITCHOVER, IMAGE, WINDOW, ["now"] * 2, "switchover"),
    "type and requests, in a window": (2, {}, FITTING, LARGE | WINDOW, ["move"] * 2, "switchover"),
    "type and buffers, before a window": (2, {}, BUFFERS, LARGE | WINDOW, ["move"] * 2, "switchover"),
    "fewer connections": (2, {}, FEWER, LARGE, ["move"] * 2, "down"),
    "requests that no VM holds": (2, {}, TOO_MUCH, {}, ["never"] * 2, "unaffected"),
}


def manifest(db, spec, parameters):
    if "maintenanceWindow" in parameters:
        parameters = parameters | {"maintenanceWindow": window_in(db.stage, parameters["maintenanceWindow"])}
    plugins = [{"name": names.PLUGIN, "parameters": parameters}]
    return {"metadata": {"namespace": db.key[0], "name": db.key[1]}, "spec": spec | {"plugins": plugins}}


async def say(db, edited):
    (said,) = await preview(db.stage.api, db.stage.config, db.stage.clock(), [edited])
    return said


@pytest.mark.parametrize("case", CASES)
@story()
async def test_it_is_what_then_happens(stage, case):
    instances, spec, change, parameters, times, writes = CASES[case]
    db = await Database(stage).start(instances, Clients(held=10, fresh=2), **spec)
    edited, history = manifest(db, change, parameters), History(db)
    said = await say(db, edited)
    assert ([each.when for each in said.restarts], said.writes) == (times, writes)
    assert said.fails == (writes == "down" or "never" in times)

    db.change(**edited["spec"])
    await asyncio.sleep(1500)
    begins_now = "now" in times or any(not move.held for move in said.moves)
    assert bool(history.replaced or history.rollouts) == begins_now
    await asyncio.sleep(3500)
    assert bool(history.rollouts) == bool({"now", "window"} & {*times})
    gap = history.longest_gap()
    assert writes == ("down" if gap > SWITCHOVER_SECONDS else "switchover" if gap else "unaffected")
    assert history.switchovers == sum(each.switchover for each in (*said.moves, *said.restarts))


@story()
async def test_requests_that_the_new_type_cannot_hold_show_once_the_fleet_has_such_a_vm(stage):
    db = await Database(stage).start(2)
    unknown = await say(db, manifest(db, TOO_MUCH, LARGE))
    assert (unknown.fails, "its size is not known" in as_text([unknown])) == (False, True)
    other = Database(stage, "other").create(1)
    other.resize()
    await other.settled()
    known = await say(db, manifest(db, TOO_MUCH, LARGE))
    assert known.fails
    assert "Cannot start db-2: the Cluster requests 16 of cpu, and the VM offers 7.9" in as_text([known])
    assert not (await say(db, manifest(db, GROWN, LARGE))).fails


@story()
async def test_a_major_upgrade_is_downtime_and_holds_the_moves(stage):
    db = await Database(stage).start(2, imageName="registry.test:5000/postgresql:17.2")
    minor = await say(db, manifest(db, {"imageName": "registry.test:5000/postgresql:17.4"}, {}))
    assert (minor.downtime, [each.causes for each in minor.restarts]) == ((), [("image",)] * 2)
    major = await say(db, manifest(db, {"imageName": "registry.test:5000/postgresql:18.0"}, LARGE))
    assert [[hold.reason for hold in move.holds] for move in major.moves] == [["MajorUpgrade"]] * 2
    assert (major.writes, major.restarts, "PostgreSQL 18" in major.downtime[0]) == ("down", (), True)


@story()
async def test_requests_that_are_only_spelt_otherwise_restart_nothing(stage):
    db = await Database(stage).start(1, **FITTING)
    said = await say(db, manifest(db, {"resources": {"requests": {"cpu": "1000m"}}}, {}))
    assert (said.rollout, said.restarts, said.writes) == (False, (), "unaffected")


@story()
async def test_a_supervised_primary_waits_for_a_person(stage):
    db = await Database(stage).start(2, primaryUpdateStrategy="supervised")
    said = await say(db, manifest(db, FEWER, {}))
    assert ([each.when for each in said.restarts], said.writes) == (["now", "approval"], "switchover")
