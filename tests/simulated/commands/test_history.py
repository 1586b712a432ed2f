"""`history` has one line for each move and loss, and its seconds are those that a client saw."""

import asyncio
import json

import pytest
from prometheus_client import REGISTRY

from cnpg_nstance import names
from cnpg_nstance.commands.history import read_history
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import CLUSTERS, POSTGRES_HISTORIES
from cnpg_nstance.postgres.history.stored import MOST_ENTRIES
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.faults import KubeWire, resource_of
from tests.harness.virtual.fleet import kubectl_drain, renew, urge
from tests.harness.virtual.process import Process
from tests.harness.virtual.script import ANY_ONE, until
from tests.harness.virtual.story import Database, break_image, story

# The simulated clients see a promotion, a pod's readiness and a fence a moment before or after the plugin.
SLACK = 3


async def history(db):
    return await read_history(db.stage.api, *db.key)


async def lines(db):
    return [(each.instance, each.cause, each.outcome) for each in await history(db)]


def ids(vms):
    return sorted(vm.instance_id for vm in vms)


def measured(cause):
    return REGISTRY.get_sample_value("cnpg_nstance_seconds_without_primary_sum", {"cause": cause})


@pytest.mark.parametrize(
    ("instances", "storage", "parameters"),
    [
        (3, "zonal", {}),
        (1, "zonal", {}),
        (1, "zonal", {"moveStrategy": "surge"}),
        (2, "local", {"moveStrategy": "surge", "rebuildReplicas": "true"}),
        (3, "local", {"rebuildReplicas": "true"}),
    ],
)
@story()
async def test_a_resize_has_a_line_for_each_instance(stage, instances, storage, parameters):
    db = await Database(stage).start(instances, WRITERS, storage=storage)
    old, before = db.vms(), measured("resize")
    assert await history(db) == []
    db.set_parameters(instanceType="large", **parameters)
    await db.leaves(old)
    found = await history(db)
    assert {(each.cause, each.outcome) for each in found} == {("resize", "completed")}
    assert (sorted(e.source for e in found), sorted(e.target for e in found)) == (ids(old), ids(db.vms()))
    assert [each.started for each in found] == sorted(each.started for each in found)
    assert all(each.started < each.ended for each in found)
    down = {each.instance: each.seconds_without_primary for each in found if each.seconds_without_primary}
    assert down == {"db-1": pytest.approx(db.tally().fresh_gap, abs=SLACK)}
    assert measured("resize") - before == pytest.approx(down["db-1"])


@pytest.mark.parametrize("cloud", [None, "aws"])
@pytest.mark.parametrize(
    ("instances", "storage", "victim"),
    [(1, "zonal", "db-1"), (3, "zonal", "db-1"), (3, "zonal", "db-2"), (3, "local", "db-1")],
)
@story(probes=True)
async def test_a_loss_counts_from_the_last_sign_of_life(stage, cloud, instances, storage, victim):
    db = await Database(stage).start(instances, WRITERS, storage=storage)
    old = db.vms()
    stage.cloud.kill(lost := db.vm(victim))
    await until(lambda: not db.is_healthy(), "the loss")
    await db.settled()
    (entry,) = await history(db)
    assert (entry.instance, entry.cause, entry.outcome) == (victim, "lost", "completed")
    assert (entry.source, [entry.target]) == (lost.instance_id, ids(v for v in db.vms() if v not in old))
    assert entry.seconds_without_primary == pytest.approx(db.tally().fresh_gap, abs=SLACK)


@pytest.mark.parametrize("options", [{}, {"postgresql": ANY_ONE}])
@story(probes=True)
async def test_a_dead_host_is_a_loss_too(stage, options):
    db = await Database(stage).start(3, WRITERS, **options)
    stage.faults.switch(Fault.HANG, db.node("db-1"), True)
    seconds = await until(lambda: db.primary() != "db-1", "the failover")
    await db.settled()
    (entry,) = await history(db)
    assert (entry.instance, entry.cause, entry.outcome) == ("db-1", "lost", "completed")
    assert entry.seconds_without_primary == pytest.approx(seconds, abs=SLACK)


@story(probes=True)
async def test_a_primarys_vm_that_comes_back_has_recovered(stage):
    db = await Database(stage).start(3, WRITERS, postgresql=ANY_ONE)
    stage.faults.switch(Fault.HANG, node := db.node("db-1"), True)
    await until(lambda: db.primary() != "db-1", "the failover")
    stage.faults.switch(Fault.HANG, node, False)
    await db.settled()
    assert await lines(db) == [("db-1", "lost", "recovered")]


@story()
async def test_each_cause_has_its_name(stage):
    db = await Database(stage).start(3, WRITERS)
    db.set_parameters(onDrain="replace")

    async def evacuate():
        db.annotate(names.EVACUATE_ANNOTATION, db.vm("db-3").shard)

    async def replace():
        urge(db, "db-2")

    async def patch():
        renew(stage, "may")

    for act, cause, count, switches in (
        (lambda: db.give_notice(db.primary()), "notice", 1, True),
        (lambda: kubectl_drain(db, db.node(db.primary())), "drain", 1, True),
        (replace, "replace", 1, False),
        (patch, "patch", 3, True),
        (evacuate, "evacuation", 1, False),
    ):
        earlier, primary = len(await history(db)), db.primary()
        await act()
        await asyncio.sleep(5)
        await db.settled()
        new = (await history(db))[earlier:]
        assert [(each.cause, each.outcome) for each in new] == [(cause, "completed")] * count
        assert any(each.seconds_without_primary for each in new) == (db.primary() != primary)
        assert not switches or db.primary() != primary


@pytest.mark.parametrize("parameters", [{}, {"moveStrategy": "surge"}])
@story()
async def test_a_move_that_fails_is_rolled_back(stage, parameters):
    db = await Database(stage).start(1, WRITERS)
    break_image(stage, "large")
    db.set_parameters(instanceType="large", **parameters)
    await db.shows("RolloutStopped")
    await db.settled()
    (entry,) = await history(db)
    (failed,) = (vm for vm in stage.cloud.ledger() if vm.instance_type == "large")
    assert (entry.outcome, entry.target) == ("rolled-back", failed.instance_id)
    assert entry.seconds_without_primary == pytest.approx(db.tally().fresh_gap, abs=SLACK)


@story()
async def test_what_is_no_move_and_no_loss_has_no_line(stage):
    db = await Database(stage).start(3)
    db.delete_pod("db-1")
    await db.settled()
    db.change(instances=2)
    await db.settled()
    await db.hibernate()
    db.wake()
    await db.settled()
    db.resize()
    await until(lambda: len(stage.cloud.live()) == 3, "a new VM")
    db.resize("small")
    await db.settled()
    assert await history(db) == []


@pytest.mark.parametrize("after", [0, 1, 5])
@pytest.mark.parametrize("instances", [1, 2])
@story()
async def test_a_line_outlives_a_crash_in_mid_move(stage, instances, after):
    db = await Database(stage).start(instances, WRITERS)
    old = db.vms()
    db.resize()
    await until(lambda: db.fences() or db.target() != "db-1", "the primary's turn")
    await asyncio.sleep(after)
    stage.process.crash()
    await db.leaves(old)
    found = await history(db)
    assert [each.outcome for each in found] == ["completed"] * instances
    assert found[-1].seconds_without_primary == pytest.approx(db.tally().fresh_gap, abs=SLACK)


@story()
async def test_it_keeps_the_latest_lines_and_goes_with_its_cluster(stage):
    db = await Database(stage).start(1)
    ancient = [
        {"instance": f"db-{n:03}", "cause": "patch", "started": "2020-01-01T00:00:00Z"}
        | {"ended": "2020-01-01T00:01:00Z"}
        for n in range(MOST_ENTRIES)
    ]
    place = {"namespace": "default", "name": "db"}
    stage.store.create(POSTGRES_HISTORIES, {"metadata": place, "entries": ancient})
    db.resize()
    await db.leaves(db.vms())
    found = await history(db)
    assert (len(found), found[0].instance, found[-1].cause) == (MOST_ENTRIES, "db-001", "resize")
    stage.store.delete(CLUSTERS, *db.key)
    await until(lambda: not stage.store.all(POSTGRES_HISTORIES), "the history to go")
    with pytest.raises(UserError, match="There is no Cluster"):
        await history(db)


class Refusing(Process):
    class kube_wire(KubeWire):
        async def request(self, method, path, *rest):
            if self._stage.refuses and (
                resource_of(path) == "postgreshistories" or "/clusters/db/status" in path
            ):
                return 403, json.dumps({"message": "forbidden"}).encode()
            return await super().request(method, path, *rest)


@story(process=Refusing)
async def test_a_role_without_its_permissions_holds_no_move_and_loses_no_line(stage):
    stage.refuses = True
    db = await Database(stage).start(2)
    db.resize()
    await db.leaves(db.vms())
    stage.refuses = False
    await asyncio.sleep(120)
    assert await lines(db) == [("db-2", "resize", "completed"), ("db-1", "resize", "completed")]


@story()
async def test_an_entry_that_someone_has_spoilt_stops_no_plan(stage):
    db = await Database(stage).start(1)
    metadata = {"namespace": "default", "name": "db", "labels": {names.UNFINISHED_LABEL: "true"}}
    entry = {"instance": "db-7", "cause": "lost", "started": "2020-01-01T00:00:00z", "from": "a"}
    stage.store.create(POSTGRES_HISTORIES, {"metadata": metadata, "entries": [entry]})
    stage.process.crash()
    db.resize()
    await db.leaves(db.vms())
    assert await lines(db) == [("db-1", "resize", "completed")]


@story()
async def test_a_loss_between_two_leaders_counts_from_the_new_ones_start(stage):
    db = await Database(stage).start(1, WRITERS)
    stage.process.crash()
    stage.cloud.kill(lost := db.vm("db-1"))
    await db.leaves([lost])
    (entry,) = await history(db)
    assert 20 < entry.seconds_without_primary <= db.tally().fresh_gap + SLACK
