"""A fence of ours stands when it saves commits, and never for longer than that takes."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.fences import FENCED_INSTANCES, Fences, OwnFence
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.cnpg.poolers import Pooler
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.postgres.plan.last_resort import let_clients_in
from cnpg_nstance.postgres.plan.model.actions import ResumePooler, SetFences
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import annotation, deleting
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.apiserver import route
from tests.harness.virtual.script import until, within
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, story


def refuse(stage, method, plural, status, when=lambda: True):
    """The API server answers so to the plugin's requests of that kind. Returns the refused paths."""
    request, refused = stage.process.kube_wire.request, []

    class Wire(stage.process.kube_wire):
        async def request(self, verb, path, *rest):
            if (verb, route(path)[0].plural) == (method, plural) and when():
                refused.append(path)
                return status, b'{"message": "refused by a webhook"}'
            return await request(self, verb, path, *rest)

    stage.process.kube_wire = Wire  # before the story's first wait, when the plugin starts
    return refused


@pytest.mark.parametrize("errors", [0, 1])
@story()
async def test_one_server_error_does_not_cost_the_primary_its_fence(stage, errors):
    refused = refuse(stage, "PATCH", "clusters", 500, lambda: len(refused) < errors)
    db = await Database(stage).start(2, WRITERS)
    db.fault(Fault.POSTGRES_DOWN, "db-2")
    await db.give_notice("db-1")
    await until(lambda: deleting(db.pod("db-1")), "the stop")
    db.fault(Fault.POSTGRES_DOWN, "db-2", on=False)
    await asyncio.sleep(600)
    assert db.tally().lost == 0


@story()
async def test_a_designated_primary_is_unfenced_once_its_new_pod_runs(stage):
    db = await Database(stage).start(2, replica={"enabled": True, "source": "origin"})
    db.fault(Fault.POSTGRES_DOWN, "db-2")
    await db.give_notice("db-1")
    await until(db.fences, "the fence")
    assert await until(lambda: not db.fences(), "its end") < 60


@pytest.mark.parametrize("notice", [0, 30, 60])
@story(boot_seconds=200)
async def test_a_notice_for_a_hung_primary_does_not_hold_its_failover(stage, notice):
    db = await Database(stage).start(3, WRITERS)
    vm = db.vm("db-1")
    stage.faults.switch(Fault.HANG, vm.node, on=True)
    if notice:
        await stage.give_notice(vm, notice)
    await asyncio.sleep(900)
    assert db.tally().fresh_gap < 100


@story()
async def test_a_fence_is_not_held_for_a_pod_that_cloudnativepg_will_not_make(stage):
    """db-2 has every commit. db-3 is stuck Terminating, which bars both a switchover and any new pod."""
    db = await Database(stage).start(3, WRITERS)
    db.fault(Fault.HOLD_SHUTDOWN, "db-3")
    db.delete_pod("db-3")
    await db.give_notice("db-1")
    await asyncio.sleep(900)
    assert db.tally().fresh_gap < 100


@story()
async def test_a_fence_is_lifted_when_the_pod_cannot_be_deleted(stage):
    refuse(stage, "DELETE", "pods", 403)
    db = await Database(stage).start(1, WRITERS)
    db.resize()
    await asyncio.sleep(500)
    assert db.tally().fresh_gap < 400, db.fences()


@pytest.mark.parametrize(("method", "plural"), [("PATCH", "postgresmachines"), ("GET", "backups")])
@story()
async def test_a_fence_is_lifted_whatever_else_is_refused(stage, method, plural):
    broken = []
    refuse(stage, method, plural, 403, lambda: broken)
    db = await Database(stage).start(1, WRITERS)
    db.resize()
    await until(lambda: deleting(db.pod("db-1")), "the stop")
    broken.append(True)
    assert await within(1800, lambda: not db.fences())


@pytest.mark.parametrize("seconds", [25, 45])
@story(boot_seconds=60)
async def test_a_fence_stands_on_a_pod_that_cannot_be_deleted_if_its_vm_goes_anyway(stage, seconds):
    broken = []
    refuse(stage, "DELETE", "pods", 500, lambda: broken)
    db = await Database(stage).start(2, WRITERS)
    db.fault(Fault.POSTGRES_DOWN, "db-2")
    await db.give_notice("db-1")
    await until(db.fences, "the fence")
    broken.append(True)
    db.fault(Fault.POSTGRES_DOWN, "db-2", on=False)
    await asyncio.sleep(seconds)
    broken.clear()
    await db.settled()
    assert (db.primary(), db.tally().lost, db.fences()) == ("db-1", 0, None)


@pytest.mark.parametrize("trouble", [Fault.NEVER_JOIN, Fault.BAD_IMAGE])
@story()
async def test_a_new_pod_that_does_not_start_holds_no_failover_to_a_replica_with_every_commit(stage, trouble):
    """db-3 is down, which bars a switchover to db-2."""
    db = await Database(stage).start(3, WRITERS)
    db.fault(Fault.POSTGRES_DOWN, "db-3")
    await asyncio.sleep(60)
    stage.faults.switch(trouble, "*", on=True)
    await db.give_notice("db-1")
    await asyncio.sleep(900)
    assert (db.primary(), db.tally().lost) == ("db-2", 0)
    assert db.tally().fresh_gap < 60


@story()
async def test_a_sync_that_keeps_lifting_the_fence_is_named_and_the_move_ends_without_one(stage):
    db = await Database(stage).start(1, WRITERS)

    def sync(kind, old, new):
        if kind == kind_of(CLUSTERS) and db.fences() != "[]":
            asyncio.get_running_loop().call_later(0.5, db.annotate, FENCED_INSTANCES, "[]")

    db.annotate(FENCED_INSTANCES, "[]")
    stage.store.listeners.append(sync)
    db.resize()
    await until(lambda: db.types() == ["large"], "the resize")
    assert FENCED_INSTANCES in db.events("FenceReverted")[0]
    fences = {annotation(new, names.FENCE_ANNOTATION) for _, _, new in stage.store.history[kind_of(CLUSTERS)]}
    assert len(set(filter(None, fences))) == 3


@pytest.mark.parametrize("instances", [1, 2])
@story()
async def test_any_plugin_that_starts_lifts_the_fence_of_a_cluster_that_has_lost_its_stanza(stage, instances):
    db = await Database(stage).start(instances, WRITERS)
    db.fault(Fault.NO_STREAMING, "db-2")
    await db.give_notice("db-1")
    await until(db.fences, "the fence")
    stage.process.crash()
    db.change(plugins=None)
    await until(lambda: not db.fences() and db.serves("db-1"), "its end")
    assert db.tally().lost == 0


@pytest.mark.parametrize(
    ("instances", "is_back", "lifted"), [(1, False, True), (2, False, False), (2, True, True)]
)
def test_without_a_plan_only_the_fence_of_an_absent_primary_with_replicas_stays(instances, is_back, lifted):
    fences = Fences().with_own({"db-1": OwnFence("old", 0)})
    cluster = Cluster(
        Meta("db"), instances=instances, current_primary="db-1", primary_ip="127.0.0.2", fences=fences
    )
    pods = [Pod(Meta("db-1"), "db", "db-1", ip="127.0.0.2")] * is_back
    pooler = Pooler(Meta("main"), "db", paused=True, our_pause=1)
    assert list(let_clients_in(cluster, pods, [pooler])) == [
        ResumePooler(pooler),
        *[SetFences(cluster, Fences())] * lifted,
    ]
