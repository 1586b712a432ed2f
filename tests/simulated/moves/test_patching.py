"""A template's revision and max_age, and the window in which they may move a Cluster."""

import asyncio
from dataclasses import replace

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands.status import overview
from cnpg_nstance.config.model import Defaults, Team, Template
from cnpg_nstance.config.window import parse_window
from cnpg_nstance.kube.resources import CLUSTERS, NAMESPACES, POSTGRES_MACHINES
from cnpg_nstance.postgres.plan.moves.maintenance import LEAD_SECONDS
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import condition, primaries
from tests.harness.clients import Clients
from tests.harness.virtual.fleet import cordons, reconfigure, renew, urge, window
from tests.harness.virtual.script import ANY_ONE, holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, bought, set_config, set_limits, story

LARGE_BY_DEFAULT = Defaults("postgres", "large")


def outdated(stage):
    found = (condition(record, "Outdated") for record in stage.store.all(POSTGRES_MACHINES))
    return sorted(each["message"] for each in found if each)


@story()
async def test_a_revision_renews_each_vm_at_its_own_size_and_only_those_of_its_template(stage):
    db, other = Database(stage).create(2), Database(stage, "other").create(1)
    other.set_parameters(template="postgres-large")
    await db.settled()
    db.connect(Clients(held=1, fresh=1))
    old, untouched, spec = db.vms(), other.vms(), stage.store.need(CLUSTERS, *db.key)["spec"]
    reconfigure(stage, templates={"postgres": Template("2")}, defaults=LARGE_BY_DEFAULT)
    await until(lambda: outdated(stage) == ["templates.postgres.revision: (none) -> 2"] * 2, "the condition")
    await db.leaves(old)
    assert (db.types(), len(bought(stage)), stage.referee.promotions) == (["small"] * 2, 5, 1)
    assert (other.vms(), outdated(stage)) == (untouched, [])
    assert stage.store.need(CLUSTERS, *db.key)["spec"] == spec
    db.assert_unharmed()

    reconfigure(stage, templates={})
    assert await holds_for(120, lambda: len(bought(stage)) == 5)


@story()
async def test_a_clusters_revision_and_its_templates_do_not_mask_each_other(stage):
    set_config(stage, templates={"postgres": Template("b")})
    db = Database(stage).create(1)
    db.set_parameters(revision="a")
    await db.settled()
    old = db.vms()
    db.set_parameters(revision="a@b")
    await db.leaves(old)
    assert len(bought(stage)) == 2


@story()
async def test_max_age_costs_one_switchover_in_each_round(stage):
    set_config(stage, templates={"postgres": Template(max_age=3600)})
    db = await Database(stage).start(3)
    for rounds in (1, 2):
        old = db.vms()
        await asyncio.sleep(3000)
        assert db.vms() == old
        await db.leaves(old)
        assert (stage.referee.promotions, len(bought(stage))) == (rounds, 3 + 3 * rounds)


@story()
async def test_a_max_age_shorter_than_a_boot_wastes_no_vm_and_reaches_the_primary(stage):
    db = await Database(stage).start(2)
    first = db.vm(db.primary())
    renew(stage, max_age=5)
    await until(lambda: first.ended_by, "the primary's turn")
    assert len(bought(stage)) <= 5


@pytest.mark.parametrize("fault", [Fault.BAD_IMAGE, Fault.NEVER_JOIN])
@story()
async def test_the_brake_stops_a_bad_patch_though_no_two_clusters_are_alike(stage, fault):
    set_config(stage, timeouts=replace(stage.config.timeouts, node_join=60, instance_start=60))
    fleet = [Database(stage, f"db{n}").create(1) for n in range(6)]
    for db in fleet:
        db.set_parameters(revision=db.key[1])
    await asyncio.gather(*(db.settled() for db in fleet))
    old, hit = [vm for db in fleet for vm in db.vms()], set()
    stage.store.listeners.append(
        lambda kind, before, new: (
            kind == kind_of(POSTGRES_MACHINES) and not before and hit.add(new["spec"]["instance"])
        )
    )
    stage.faults.switch(fault, "*", on=True)
    renew(stage, "bad")
    await asyncio.sleep(600)
    assert 1 <= len(hit) <= 5
    assert [vm for db in fleet for vm in db.vms()] == old
    spared = next(db for db in fleet if f"{db.key[1]}-1" not in hit)
    assert "RolloutStopped" in await spared.reasons()

    stage.faults.switch(fault, "*", on=False)
    renew(stage, "good")
    await fleet[0].leaves(old)
    assert len(stage.store.all(POSTGRES_MACHINES)) == 6


@story()
async def test_a_window_holds_a_move_and_only_the_first_vm_boots_before_it(stage):
    db, begun = await Database(stage).start(2), cordons(stage)
    old, (text, opens, _) = db.vms(), window(stage, 20, 60)
    db.set_parameters(instanceType="large", maintenanceWindow=text)
    assert f"next opens Fri 2027-01-15 {text[4:9]} UTC" in await db.shows("OutsideWindow")
    await asyncio.sleep(opens - stage.clock() - 1)
    (early,) = bought(stage)[2:]
    assert (early.launched_at, bool(early.node), begun) == (
        pytest.approx(opens - LEAD_SECONDS, abs=2),
        True,
        [],
    )
    await db.leaves(old)
    assert (begun[0][0], len(bought(stage))) == (pytest.approx(opens, abs=2), 4)


@story()
async def test_a_step_that_has_begun_is_finished_and_the_next_waits_without_a_vm(stage):
    db = await Database(stage).start(2)
    text, _, closes = window(stage, -1, 3)
    stage.faults.switch(Fault.HOLD_SHUTDOWN, "*", on=True)
    db.set_parameters(instanceType="large", maintenanceWindow=text)
    await asyncio.sleep(closes - stage.clock() + 10)
    stage.faults.switch(Fault.HOLD_SHUTDOWN, "*", on=False)
    await db.settled()
    assert (db.types(), len(bought(stage)), len(stage.cloud.live())) == (["small", "large"], 3, 2)
    assert "2027-01-22" in await db.shows("OutsideWindow")


@pytest.mark.parametrize(("left", "vms"), [(10, 1), (40, 2)])
@story()
async def test_no_vm_is_bought_too_late_for_the_window_and_one_that_misses_it_is_released(stage, left, vms):
    db, begun = await Database(stage).start(1), cordons(stage)
    text, _, closes = window(stage, -1, 3)
    await asyncio.sleep(closes - stage.clock() - left)
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=True)
    db.set_parameters(instanceType="large", maintenanceWindow=text)
    await asyncio.sleep(left + 5)
    stage.faults.switch(Fault.HOLD_BOOT, "*", on=False)
    await db.settled()
    assert (begun, len(bought(stage)), stage.cloud.live()) == ([], vms, db.vms())


@story()
async def test_a_surge_that_has_begun_is_finished(stage):
    db = await Database(stage).start(1)
    old, (text, _, closes) = db.vms(), window(stage, -1, 3)
    stage.faults.switch(Fault.HOLD_JOB, "*", on=True)
    db.set_parameters(instanceType="large", moveStrategy="surge", maintenanceWindow=text)
    await asyncio.sleep(closes - stage.clock() + 10)
    stage.faults.switch(Fault.HOLD_JOB, "*", on=False)
    await db.leaves(old)
    assert (db.types(), len(bought(stage))) == (["large"], 2)


@story()
async def test_a_quorum_that_will_surge_asks_for_no_approval_while_it_waits(stage):
    db = await Database(stage).start(2, postgresql=ANY_ONE)
    db.set_parameters(instanceType="large", moveStrategy="surge", maintenanceWindow=window(stage, 600, 60)[0])
    await db.settled()
    assert list(await db.reasons()) == ["OutsideWindow"]


@pytest.mark.parametrize("trouble", ["notice", "loss"])
@story()
async def test_notices_and_losses_ignore_the_window_and_do_not_begin_the_resize(stage, trouble):
    db = await Database(stage).start(2)
    db.set_parameters(instanceType="large", maintenanceWindow=window(stage, 600, 60)[0])
    await db.shows("OutsideWindow")
    vm = db.vm("db-2")
    await db.give_notice("db-2") if trouble == "notice" else stage.cloud.kill(vm)
    await db.leaves([vm])
    assert db.types() == ["small", "small"]


@pytest.mark.parametrize("hold", ["Paused", "OutsideWindow"])
@story()
async def test_replace_now_takes_one_instance_past_the_hold(stage, hold):
    db = await Database(stage).start(2)
    db.annotate(names.PAUSE_ANNOTATION, str(hold == "Paused"))
    db.set_parameters(instanceType="large", maintenanceWindow=window(stage, 600, 60)[0])
    await db.shows(hold)
    old = db.vm("db-1")
    urge(db, "db-1")
    await db.leaves([old])
    assert (db.types(), list(await db.reasons())) == (["large", "small"], [hold])


@story()
async def test_a_window_goes_by_the_wall_clock_after_that_was_set(stage):
    jump, true_time = 0, stage.clock
    stage.clock = lambda: true_time() + jump
    db = await Database(stage).start(1)
    old = db.vms()
    db.set_parameters(instanceType="large", maintenanceWindow=window(stage, 24 * 60, 60)[0])
    await db.shows("OutsideWindow")
    jump = 24 * 3600 + 120
    await until(lambda: db.vms() and db.vms() != old, "the move")


@story()
async def test_a_primary_that_waits_for_approval_does_not_keep_the_replicas_from_ageing(stage):
    db = await Database(stage).start(2, primaryUpdateStrategy="supervised")
    renew(stage, max_age=100)
    await until(lambda: len(bought(stage)) == 4, "the replica's second renewal")
    assert db.vm("db-1") is bought(stage)[0] or db.vm("db-1") is bought(stage)[1]


@pytest.mark.thorough
@story(boot_seconds=5)
async def test_forty_clusters_in_three_namespaces_are_patched_in_their_windows(stage):
    async def outdated_rows():
        return [row for row in await overview(stage.api, "") if row.outdated]

    stage.watches_end = False
    spans = {"dev": window(stage, 10, 10), "prod": window(stage, 26, 20)}
    teams = tuple(
        Team(f"{name}*", replace(stage.config.defaults, maintenance_window=parse_window(text)))
        for name, (text, _, _) in spans.items()
    )
    set_config(stage, teams=teams)
    set_limits(stage, concurrent_moves=8)
    namespaces = {"dev": 14, "prod-eu": 13, "prod-us": 13}
    for name in namespaces:
        stage.store.create(NAMESPACES, {"metadata": {"name": name}})
    fleet = [
        Database(stage, f"db{n}", name).create(2) for name in namespaces for n in range(namespaces[name])
    ]
    await until(lambda: all(db.is_healthy() for db in fleet), "the fleet")
    await asyncio.sleep(10)
    old, begun, switchovers = stage.cloud.live(), cordons(stage), []

    def note_switchover(kind, before, new):
        if kind == kind_of(CLUSTERS) and primaries(before)[0] != primaries(new)[0]:
            switchovers.append((new["metadata"]["namespace"], new["metadata"]["name"]))

    stage.store.listeners.append(note_switchover)
    renew(stage, "2027-01")
    await asyncio.sleep(30)
    assert len(await outdated_rows()) == 80
    await asyncio.sleep(spans["dev"][2] - stage.clock())
    assert {row.namespace for row in await outdated_rows()} == {"prod-eu", "prod-us"}
    await asyncio.sleep(spans["prod"][2] - stage.clock())

    assert await outdated_rows() == []
    assert sorted(switchovers) == sorted(db.key for db in fleet)
    assert len(begun) == 80
    for at, namespace, _ in begun:
        _, opens, closes = spans[namespace.partition("-")[0]]
        assert opens <= at < closes
    assert all(vm.ended_by for vm in old)
    assert (len(bought(stage)), len(stage.cloud.live()), stage.referee.violations) == (160, 80, [])
    assert all(db.is_healthy() for db in fleet)
