"""A surge costs no commit, holds up no repair, and changes no number but its own."""

import asyncio
import json

import pytest

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import read_cluster
from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, JOBS
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.virtual.script import ANY_ONE, holds_for, until, within
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import story
from tests.simulated.moves.test_surge import SYNCHRONOUS, WRITERS, Surging


async def beside_a_stale_replica(stage):
    db = await Surging(stage).start(1, WRITERS)
    db.fault(Fault.NO_STREAMING, "db-2")
    db.ask_for("large")
    await until(lambda: db.serves("db-2"), "the extra replica")
    assert await holds_for(15, lambda: db.primary() == "db-1")
    return db


@story()
async def test_an_extra_replica_that_does_not_stream_is_removed_and_stops_the_rollout(stage):
    db = await beside_a_stale_replica(stage)
    assert await within(30, lambda: "db-2" not in db.pods())  # a failover would promote it
    await db.shows("RolloutStopped")
    await db.ends_with("small")
    assert (db.sizes, db.bought(), stage.referee.promotions) == ([1, 2, 1], ["small", "large"], 0)
    assert "gets no WAL" in db.events("RollingBack")[0]


@story(boot_seconds=150)
async def test_under_a_notice_the_primary_does_not_count_on_such_a_replica(stage):
    db = await beside_a_stale_replica(stage)
    claim = db.claims()["db-1"]
    await db.give_notice("db-1")
    await db.ends_with("large")
    assert (db.claims(), stage.referee.promotions) == ({"db-1": claim}, 0)


@story()
async def test_a_synchronous_replica_stays_until_the_extra_one_has_caught_up(stage):
    db = await Surging(stage).start(2, WRITERS, postgresql=ANY_ONE, primaryUpdateStrategy="supervised")
    db.set_lag("db-3", 300)
    db.ask_for("large")
    assert "db-3 stays more than a second behind" in await db.shows("ReplicaBehind")
    assert await holds_for(60, lambda: db.serves("db-2"))
    db.set_lag("db-3", 0)
    await until(lambda: "db-2" not in db.claims(), "the discard")
    stage.cloud.kill(db.vm("db-1"))
    await until(lambda: db.primary() == "db-3", "the failover")
    assert db.tally().lost == 0


@story()
async def test_no_synchronous_replica_moves_until_the_extra_one_can_keep_the_quorum(stage):
    db = await Surging(stage).start(2, WRITERS, postgresql=ANY_ONE)
    claim, vm = db.claims()["db-2"], db.vm("db-2")
    db.set_lag("db-3", 300)
    db.ask_for("large")
    await db.shows("ReplicaBehind")
    assert await holds_for(400, lambda: db.vm("db-2") is vm and db.serves("db-2"))
    db.set_lag("db-3", 0)
    await db.ends_with("large", "large")
    assert (db.claims()["db-2"], stage.referee.promotions, db.tally().fresh_gap < 15) == (claim, 1, True)


@pytest.mark.parametrize("new", ["db-3", "db-1"])
@story()
async def test_no_synchronous_instance_gives_way_to_one_that_does_not_stream(stage, new):
    db = await Surging(stage).start(2, WRITERS, postgresql=ANY_ONE)
    if new == "db-1":  # it gets the free number, and CloudNativePG's scale-down would remove another
        await ask_for_replacement(stage.api, db.key[0], "db-1", assume_lost=False)
        await until(lambda: db.sizes == [2, 3, 2], "the first surge")
        await db.ends_with("small", "small")
    claims, primary = db.claims(), db.primary()
    db.fault(Fault.NO_STREAMING, new)
    db.ask_for("large")
    await until(lambda: new in db.claims(), "the extra replica")
    await db.shows("RolloutStopped")
    await until(lambda: not db.surge() and len(stage.cloud.live()) == 2, "the end of the surge")
    await db.settled()
    assert (db.claims(), db.primary(), sorted(db.types())) == (claims, primary, ["small", "small"])
    assert db.tally().fresh_gap < 15
    db.assert_unharmed()


@story()
async def test_an_old_instance_that_is_lost_with_its_volume_gets_no_vm(stage):
    db = await Surging(stage).start(1, storage="local")
    old = db.vm("db-1")
    db.ask_for("large")
    await until(lambda: db.primary() == "db-2", "the switchover")
    stage.cloud.kill(old)
    await db.ends_with("large")
    assert db.bought() == ["small", "large"]


async def during_a_long_clone(stage, **spec):
    db = await Surging(stage).start(2, WRITERS, **SYNCHRONOUS, **spec)
    db.fault(Fault.HOLD_JOB, "db-3")
    db.ask_for("large")
    await db.cloning()
    await asyncio.sleep(30)
    return db


@pytest.mark.parametrize("storage", ["zonal", "local"])
@story()
async def test_a_clone_gives_way_to_a_repair_and_keeps_its_vm(stage, storage):
    db = await during_a_long_clone(stage, storage=storage)
    db.delete_pod("db-2", 0)
    await asyncio.sleep(120)
    assert (db.serves("db-2"), db.tally().fresh_gap < 60) == (True, True)
    assert db.bought() == ["small", "small", "large"]
    bought = stage.cloud.live()[-1]
    db.fault(Fault.HOLD_JOB, "db-3", on=False)
    await until(lambda: db.serves("db-3"), "the second clone")
    assert db.vm("db-3") is bought


@story()
async def test_a_failed_join_gives_way_to_a_repair(stage):
    db = await during_a_long_clone(stage)
    db.delete_pod("db-2", 0)
    failed = {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}
    stage.store.patch(JOBS, db.key[0], "db-3-join", failed, "status")
    await asyncio.sleep(120)
    assert (db.serves("db-2"), db.tally().fresh_gap < 60) == (True, True)


@story()
async def test_a_clone_gives_way_to_a_switchover_under_notice(stage):
    db = await during_a_long_clone(stage)
    await db.give_notice("db-1")
    assert await within(45, lambda: db.primary() == "db-2")
    assert db.tally().lost == 0


@story()
async def test_a_lowering_that_is_refused_for_a_while_makes_no_replica(stage):
    db = await Surging(stage).start(1)
    db.ask_for("large")
    await db.cloning()
    stage.store.refuses_scaling = True
    await until(lambda: "db-1" not in db.claims(), "the discard")
    history = stage.store.history[kind_of(JOBS)]
    before = len(history)
    assert await holds_for(60, lambda: all(old for _, old, _ in history[before:]))
    stage.store.refuses_scaling = False
    await db.ends_with("large")
    assert db.bought() == ["small", "large"]


@story()
async def test_a_sync_that_restores_the_raised_number_has_the_last_word(stage):
    def sync(kind, old, new):
        if kind == kind_of(CLUSTERS) and new["spec"]["instances"] == 1 and len(db.sizes) < 10:
            asyncio.get_running_loop().call_soon(lambda: db.change(instances=2))

    db = await Surging(stage).start(1)
    db.ask_for("large")
    await db.cloning()
    stage.store.listeners.append(sync)
    await db.ends_with("large", "large")
    assert db.sizes == [1, 2, 1, 2]


def owner(manager, **more):
    """An entry of `managedFields`."""
    return {"manager": manager, "fieldsV1": {"f:spec": {"f:instances": {}}}, **more}


@story()
async def test_a_persons_number_after_a_refused_raise_stays(stage):
    db = await Surging(stage).start(1)
    stage.store.refuses_scaling = True
    db.ask_for("large")
    await until(db.surge, "the note")
    edit = {"metadata": {"managedFields": [owner("kubectl-edit")]}, "spec": {"instances": 2}}
    stage.store.patch(CLUSTERS, *db.key, edit)
    stage.store.refuses_scaling = False
    await db.ends_with("large", "large")
    assert db.sizes == [1, 2]


@pytest.mark.parametrize(
    ("owners", "edited"),
    [
        ([], False),
        ([owner("cnpg-nstance", subresource="scale")], False),
        ([owner("cnpg-nstance", subresource="scale"), owner("argocd-controller")], False),
        ([owner("kubectl", subresource="scale")], True),
        ([owner("argocd-controller")], True),
    ],
)
def test_a_number_is_someone_elses_only_if_its_owners_say_so(owners, edited):
    metadata = {"name": "db", "namespace": "default", "managedFields": owners}
    assert read_cluster({"metadata": metadata}).instances_edited is edited


@story()
async def test_a_copied_annotation_scales_nothing(stage):
    db = await Surging(stage).start(1)
    db.ask_for("large")
    await db.cloning()
    copy = Surging(stage, "copy").create(2)
    copy.annotate(names.SURGE_ANNOTATION, json.dumps(db.surge()))
    await copy.settled()
    assert (stage.store.need(CLUSTERS, *copy.key)["spec"]["instances"], len(copy.pods())) == (2, 2)


CANCELS = {
    "reverted": ("zonal", lambda db: db.ask_for("small")),
    "strategy-removed": ("zonal", lambda db: db.resize("large")),
    "wal-goes-first": ("local", lambda db: db.resize("large")),
}


@pytest.mark.parametrize("cancel", CANCELS)
@story()
async def test_a_half_discarded_instance_is_finished_after_a_crash(stage, cancel):
    def crash(kind, old, new):
        going = kind == kind_of(CLAIMS) and old and (not new or new["metadata"].get("deletionTimestamp"))
        if going and not first:
            first.append(old["metadata"]["name"])
            stage.process.crash()
            asyncio.get_running_loop().call_soon(change, db)

    (storage, change), first = CANCELS[cancel], []
    db = await Surging(stage).start(1, storage=storage, walStorage={"size": "1Gi", "storageClass": "zonal"})
    stage.store.listeners.append(crash)
    db.ask_for("large")
    await until(lambda: first, "the first claim")
    assert first == ["db-1-wal" if storage == "local" else "db-1"]
    assert await within(300, lambda: db.sizes[:3] == [1, 2, 1] and db.is_healthy())
