"""The rows of `status`, against what the simulated world knows."""

import asyncio
import re
from datetime import UTC, datetime

from cnpg_nstance import names
from cnpg_nstance.cli.status_text import COLUMNS, as_text, progress_text
from cnpg_nstance.commands.plugin_state import read_leader
from cnpg_nstance.commands.progress import progress_of
from cnpg_nstance.commands.status import overview
from cnpg_nstance.kube.resources import NODES
from cnpg_nstance.postgres.pod_notes import RowPhase
from cnpg_nstance.postgres.record import Phase
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.paths import ROOT
from tests.harness.virtual.fleet import renew, window
from tests.harness.virtual.script import until
from tests.harness.virtual.story import Database, story
from tests.harness.virtual.surroundings import Beat, as_a_team, stop_plugin


@story()
async def test_through_a_move_only_the_vm_with_the_pod_is_ready(stage):
    db = await Database(stage).start(1)
    old, seen = db.vm("db-1"), set()
    db.set_parameters(instanceType="large", revision="2")
    while not old.ended_by:
        before, rows = db.node("db-1"), await db.rows()
        if before == db.node("db-1"):
            assert {row.runs_on for row in rows} == {before}
            assert [row.node for row in rows if row.pod] == ([before] if before else [])
            assert all(row.node == before for row in rows if row.phase == "Ready")
            seen |= {(row.type, row.pod) for row in rows}
        await asyncio.sleep(0.5)
    assert {("small", "serving"), ("large", ""), ("large", "unready")} <= seen
    await db.settled()
    assert [(row.machine, row.revision, row.outdated) for row in await db.rows()] == [("db-vm2", "2", "")]
    labels = stage.store.need(NODES, "", db.node("db-1"))["metadata"]["labels"]
    assert (labels["cnpg.nstance.dev/namespace"], labels["cnpg.nstance.dev/cluster"]) == db.key


@story()
async def test_a_new_vm_that_waits_for_its_instance_is_prepared(stage):
    db = await Database(stage).start(1)
    db.resize()
    await db.shows("NewVM")
    db.annotate(names.PAUSE_ANNOTATION, "true")
    await asyncio.sleep(60)
    assert [(row.type, row.phase, row.pod) for row in await db.rows()] == [
        ("small", "Moving", "serving"),
        ("large", "Prepared", ""),
    ]


@story()
async def test_without_the_plugin_it_still_shows_an_edit_and_a_missing_pod(stage):
    db = await Database(stage).start(2)
    stop_plugin(stage)
    db.set_parameters(instanceType="large")
    db.delete_pod("db-2", grace=0)
    await until(lambda: not db.node("db-2"), "the pod to go")
    rows = await overview(as_a_team(stage), "default")
    assert [(row.phase, row.pod) for row in rows] == [("Ready", "serving"), ("NoPod", "")]
    assert {row.outdated for row in rows} == {"instanceType: small -> large"}


@story()
async def test_an_instance_on_an_ordinary_node_shows_there(stage):
    db = Database(stage).create(2, plugin=False)
    await until(lambda: db.serves("db-2"), "the instances")
    assert await db.rows() == []
    nodes = {name: db.node(name) for name in db.pods()}
    db.set_parameters()
    await db.shows("Joining")
    away = [row for row in await db.rows() if row.phase == "Elsewhere"]
    assert {row.instance: row.node for row in away} == nodes
    assert all(row.outdated and row.pod == "serving" and not row.vm for row in away)


@story()
async def test_a_fallback_type_is_shown_and_only_a_patch_outdates_it(stage):
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    db = Database(stage).create(1)
    db.set_parameters(instanceType="large", fallbackTypes="small", revision="7")
    await db.settled()
    [row] = await db.rows()
    assert (row.type, row.fallback, row.instead_of, row.outdated) == ("small", True, "large", "")
    assert "small(fallback)" in as_text([row])

    stage.faults.switch(Fault.SOLD_OUT, "large", on=False)
    old = db.vms()
    renew(stage, "may")
    await db.shows("NewVM")
    assert "templates.postgres.revision: (none) -> may" in as_text(await db.rows())
    await db.leaves(old)
    [row] = await db.rows()
    assert (row.type, row.fallback, row.revision, row.template_revision) == ("large", False, "7", "may")
    assert " 7@may " in as_text([row], wide=True)


@story()
async def test_who_leads_is_read_from_the_lease_by_those_who_may(stage):
    async def leads(api=stage.api):
        leader = await read_leader(api, stage.clock())
        return leader and leader.leads

    assert await leads() is False
    beat = Beat(stage)
    await asyncio.sleep(30)
    assert (await leads(), await leads(as_a_team(stage))) == (True, None)
    beat.kill()
    await asyncio.sleep(30)
    assert await leads() is False


def test_the_manual_lists_every_column_and_phase():
    docs = ROOT / "docs"
    manual = (docs / "commands.md").read_text() + (docs / "machines.md").read_text()
    assert {*COLUMNS, *RowPhase, *Phase} <= set(re.findall(r"`(\w+)`", manual))


@story()
async def test_a_dropped_stanza_shows_on_each_vm_that_is_still_in_use(stage):
    db = await Database(stage).start(2)
    db.change(plugins=None)
    await asyncio.sleep(60)
    rows = await db.rows()
    assert [(row.phase, row.reason) for row in rows] == [("Ready", "NoStanza")] * 2
    assert "`kubectl delete pod db-2 -n default`" in rows[1].message
    old = db.vm("db-2")
    db.delete_pod("db-2")
    await until(lambda: old.ended_by, "that VM to go, as the message says")


@story()
async def test_a_rollout_counts_the_clusters_that_are_done_moving_and_held(stage):
    _, moving, paused, *waiting = [await Database(stage, name).start(2) for name in "abcde"]
    paused.annotate(names.PAUSE_ANNOTATION, "true")
    hours, opens, _ = window(stage, 600, 60)
    for each in waiting:
        each.set_parameters(instanceType="large", maintenanceWindow=hours)
    paused.resize()
    for each in waiting:
        await each.shows("OutsideWindow")
    moving.resize()
    await moving.shows("NewVM")
    lines = progress_text(progress_of(await overview(stage.api, ""))).splitlines()
    assert lines == [
        "Of 5 Clusters: 1 done, 1 moving, 3 held.",
        f"  2 held by OutsideWindow, until {datetime.fromtimestamp(opens, UTC):%a %Y-%m-%d %H:%M} UTC",
        "  1 held by Paused",
    ]
    while any(row.outdated for row in await moving.rows()):
        assert progress_of(await moving.rows()).held == {}
        await asyncio.sleep(1)
    assert progress_of(await overview(stage.api, "")).done == 2
