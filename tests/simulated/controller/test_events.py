"""Events and log lines tell VMs apart, though their records' names are reused."""

import asyncio
import io
import json
import logging
import re

import pytest

from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.events import MESSAGE_LIMIT, Events
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.resources import CLUSTERS, EVENTS, NODES, POSTGRES_MACHINES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.telemetry.logs import JsonLines
from tests.harness.virtual.script import until
from tests.harness.virtual.story import Database, bought, story

ID = r"pgm[0-9a-z]{26}"


@pytest.fixture
def log_lines(caplog):
    """Gives those that are about a Cluster, as `serve` would write them."""
    caplog.set_level(logging.DEBUG, "cnpg_nstance")
    handler, logger = logging.StreamHandler(io.StringIO()), logging.getLogger("cnpg_nstance")
    handler.setFormatter(JsonLines())
    logger.addHandler(handler)
    yield lambda: [
        line for line in map(json.loads, handler.stream.getvalue().splitlines()) if "cluster" in line
    ]
    logger.removeHandler(handler)


@story()
async def test_over_a_whole_life_each_names_the_right_vm(stage, log_lines):
    db = await Database(stage).start(2)
    first = db.vms()
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    db.resize()
    await db.shows("CreateFailed")
    stage.faults.switch(Fault.SOLD_OUT, "large", on=False)
    await db.leaves(first)
    await db.leaves([await db.give_notice("db-1")])
    stage.cloud.kill(lost := db.vm("db-2"))
    await until(lambda: any(lost.instance_id in each for each in db.events("VMLost")), "the loss")
    await db.settled()
    stage.store.delete(CLUSTERS, *db.key)
    await until(lambda: not stage.store.all(POSTGRES_MACHINES), "the records to go")

    events = [(each["reason"], each["message"]) for each in stage.store.all(EVENTS)]
    assert {"CreateFailed", "Switchover", "Moving", "DrainNotice", "Drained", "Released"} <= dict(
        events
    ).keys()
    assert [event for event in events if not re.search(ID, event[1])] == []
    assert any(first[1].instance_id in each for each in db.events("Moving"))
    for vm in bought(stage):
        own = [message for _, message in events if vm.instance_id in message]
        assert len([each for each in own if each.startswith("Asking shard")]) == 1
        assert all(vm.instance_id in message for _, message in events if re.search(rf"{vm.node}\b", message))
    names = [re.search(r"db-vm\d+", each)[0] for each in db.events("VMRequested")]
    assert len(set(names)) < len(names)

    about_vms = [line for line in log_lines() if re.search(r"db-vm\d|Node ", line["message"])]
    assert {line["level"] for line in about_vms} == {"debug", "info", "warning"}
    assert [line for line in about_vms if not re.fullmatch(ID, line.get("vm", ""))] == []


@story()
async def test_a_step_that_is_repeated_within_a_minute_makes_its_event_again(stage):
    db = await Database(stage).start(2)
    node = db.node("db-1")
    await ask_for_replacement(stage.api, "default", "db-1", assume_lost=False)
    await until(lambda: db.events("Cordoned"), "the cordon")
    stage.store.patch(NODES, "", node, {"spec": {"unschedulable": None}})
    await asyncio.sleep(30)
    first, second = db.events("Cordoned")
    assert first == second


@story()
async def test_a_long_message_keeps_its_vm_and_a_retry_makes_no_second_event(stage):
    events = Events(stage.api, stage.clock)
    sending = asyncio.create_task(events.run())
    for _ in range(2):
        events.emit(CLUSTERS, Meta("db", "default"), "CreateFailed", "x" * 9999, ending=" (VM one)")
    await asyncio.sleep(1)
    sending.cancel()
    [message] = Database(stage).events("CreateFailed")
    assert (len(message), message[-10:]) == (MESSAGE_LIMIT, "x (VM one)")
