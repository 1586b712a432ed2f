"""Moves through a temporary extra replica, and everything that can get in their way."""

import asyncio
from dataclasses import replace

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.resources import CLUSTERS, JOBS
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.clients import Clients
from tests.harness.virtual.referee import surge_of
from tests.harness.virtual.script import ANY_ONE, holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, break_image, set_config, set_limits, story
from tests.simulated.moves.test_poolers import Pooled

WRITERS = Clients(held=1, fresh=1)
ZONE = "topology.kubernetes.io/zone"
SYNCHRONOUS = {"postgresql": ANY_ONE}


class Surging(Database):
    async def start(self, instances, clients=None, **options):
        self.sizes = [instances]
        self.store.listeners.append(self._note_size)
        await super().start(instances, clients, **options)
        self.ask_for()
        return self

    def _note_size(self, kind, old, new):
        ours = kind == kind_of(CLUSTERS) and new and new["metadata"]["name"] == self.key[1]
        if ours and new["spec"]["instances"] != self.sizes[-1]:
            self.sizes.append(new["spec"]["instances"])

    def ask_for(self, instance_type="small"):
        self.set_parameters(instanceType=instance_type, moveStrategy="surge")

    def surge(self):
        return surge_of(self.store.need(CLUSTERS, *self.key))

    def bought(self):
        return [vm.instance_type for vm in self.stage.cloud.ledger() if vm.on_demand]

    async def cloning(self):
        await until(
            lambda: any(not job.get("status") or job["status"].get("active") for job in self._own(JOBS)),
            "the join",
        )

    async def ends_with(self, *types):
        """On those VMs and no other, with nothing of the surge left."""
        live = self.stage.cloud.live
        await until(lambda: self.types() == [vm.instance_type for vm in live()] == list(types), types)
        await self.settled()
        assert (self.types(), len(live()), len(self.claims())) == (list(types), len(types), len(types))
        assert self.surge() == {}
        self.assert_unharmed()


@pytest.mark.parametrize("storage", ["zonal", "local"])
@story()
async def test_a_single_instance_is_resized_with_one_switchover(stage, storage):
    set_limits(stage, machines=1)
    db = await Surging(stage).start(1, WRITERS, storage=storage)
    zone = db.vm("db-1").shard
    db.ask_for("large")
    await db.ends_with("large")
    assert (db.sizes, db.bought(), stage.referee.promotions) == ([1, 2, 1], ["small", "large"], 1)
    assert db.vm("db-2").shard == zone
    assert db.tally().fresh_gap < 10


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({"postgresql": ANY_ONE}, [2, 3, 2]), ({"storage": "local", **SYNCHRONOUS}, [2, 3, 2, 3, 2])],
    ids=["network", "local"],
)
@story()
async def test_two_synchronous_instances_need_no_approval_and_keep_their_zones_apart(stage, options, sizes):
    apart = {"podAntiAffinityType": "required", "topologyKey": ZONE}
    db = await Surging(stage).start(2, WRITERS, affinity=apart, **options)
    db.ask_for("large")
    await db.ends_with("large", "large")
    assert (db.sizes, stage.referee.promotions) == (sizes, 1)
    assert db.bought() == ["small", "small", "large", "large"]
    assert db.tally().fresh_gap < 10
    assert not db.events("NeedsApproval")


@story()
async def test_one_surge_serves_any_quorum_that_needs_every_replica(stage):
    db = await Surging(stage).start(3, WRITERS, postgresql={"synchronous": {"method": "any", "number": 2}})
    db.ask_for("large")
    await db.ends_with("large", "large", "large")
    assert (db.sizes, len(db.bought()), stage.referee.promotions) == ([3, 4, 3], 6, 1)
    assert db.tally().fresh_gap < 10


@story()
async def test_a_cluster_that_can_switch_over_is_not_scaled(stage):
    db = await Surging(stage).start(2)
    db.ask_for("large")
    await db.ends_with("large", "large")
    assert db.sizes == [2]


@story()
async def test_a_supervised_primary_waits_for_replace_which_surges_once(stage):
    db = await Surging(stage).start(1, primaryUpdateStrategy="supervised")
    db.ask_for("large")
    await db.shows("NeedsApproval")
    assert db.bought() == ["small"]
    db.ask_for("small")
    await ask_for_replacement(stage.api, db.key[0], "db-1", assume_lost=False)
    await until(lambda: db.primary() == "db-2", "the switchover")
    await db.ends_with("small")
    assert (db.sizes, db.bought()) == ([1, 2, 1], ["small", "small"])


@story()
async def test_nothing_is_scaled_until_the_vm_can_be_had(stage):
    db = await Surging(stage).start(1)
    stage.faults.switch(Fault.SOLD_OUT, "large", True)
    db.ask_for("large")
    await db.shows("CreateFailed")
    assert await holds_for(30, lambda: db.sizes == [1] and not db.surge())


CANCELS = {
    "reverted": lambda db: db.ask_for("small"),
    "stanza-removed": lambda db: db.change(plugins=[]),
}


@pytest.mark.parametrize("cancel", CANCELS)
@story()
async def test_a_cancelled_surge_is_taken_back_even_after_a_crash(stage, cancel):
    db = await Surging(stage).start(1)
    claims = db.claims()
    db.ask_for("large")
    await db.cloning()
    stage.process.crash()
    CANCELS[cancel](db)
    await db.ends_with("small")
    assert (db.sizes, db.claims(), stage.referee.promotions) == ([1, 2, 1], claims, 0)


@story()
async def test_a_wish_that_is_reverted_after_the_switchover_keeps_the_old_vm(stage):
    db = await Surging(stage).start(1, WRITERS)
    db.ask_for("large")
    await until(lambda: db.target() == "db-2", "the switchover")
    db.ask_for("small")
    await db.ends_with("small")
    assert (db.sizes, db.bought()) == ([1, 2, 1], ["small", "large"])


@story()
async def test_an_extra_replica_that_never_starts_is_removed_and_stops_the_rollout(stage):
    set_config(stage, timeouts=replace(stage.config.timeouts, instance_start=60))
    db = await Surging(stage).start(1, storage="local")
    break_image(stage, "large")
    db.ask_for("large")
    await db.shows("RolloutStopped")
    await db.ends_with("small")
    assert (db.sizes, db.bought(), stage.referee.promotions) == ([1, 2, 1], ["small", "large"], 0)


@story()
async def test_a_reset_of_instances_is_not_fought(stage):
    def sync(kind, old, new):
        if syncing and kind == kind_of(CLUSTERS) and new["spec"]["instances"] != 1:
            asyncio.get_running_loop().call_soon(lambda: db.change(instances=1))

    db, syncing = await Surging(stage).start(1), True
    stage.store.listeners.append(sync)
    db.ask_for("large")
    message = await db.shows("SurgeReset")
    assert "RespectIgnoreDifferences" in message
    stage.process.crash()
    await db.settled()
    assert (db.sizes, len(stage.cloud.live())) == ([1, 2, 1], 1)

    syncing = False
    db.annotate(names.SURGE_ANNOTATION, None)
    await db.ends_with("large")


@story()
async def test_a_persons_own_number_of_instances_stays(stage):
    db = await Surging(stage).start(1)
    db.ask_for("large")
    await db.cloning()
    db.change(instances=3)
    await db.ends_with("large", "large", "large")
    assert db.sizes == [1, 2, 3]


QUORUMS = {
    "required": SYNCHRONOUS,
    "preferred": {"postgresql": {"synchronous": {**ANY_ONE["synchronous"], "dataDurability": "preferred"}}},
    "maxSyncReplicas": {"maxSyncReplicas": 1},
}


@pytest.mark.parametrize("quorum", QUORUMS)
@story()
async def test_a_quorum_that_is_raised_keeps_the_extra_replica(stage, quorum):
    db = await Surging(stage).start(1)
    db.ask_for("large")
    await db.cloning()
    db.change(**QUORUMS[quorum])
    await db.ends_with("large", "large")
    assert min(db.sizes[1:]) == 2


@story()
async def test_a_paused_surge_that_gets_a_notice_buys_no_other_vm(stage):
    db = await Surging(stage).start(1, WRITERS)
    db.ask_for("large")
    await db.cloning()
    db.annotate(names.PAUSE_ANNOTATION, "true")
    await until(lambda: db.serves("db-2"), "the extra replica")
    assert await holds_for(20, lambda: db.target() == "db-1")
    await db.give_notice("db-1")
    await db.ends_with("large")
    assert (db.sizes, db.bought()) == ([1, 2, 1], ["small", "large"])


@story()
async def test_a_notice_for_the_only_local_copy_starts_a_surge(stage):
    db = await Surging(stage).start(1, WRITERS, storage="local")
    await db.give_notice("db-1", 300)
    await until(lambda: db.primary() == "db-2", "the switchover")
    await db.ends_with("small")
    assert (db.sizes, db.bought()) == ([1, 2, 1], ["small", "small"])


@story()
async def test_the_old_copy_stays_if_the_new_primary_gets_a_notice(stage):
    db = await Surging(stage).start(1, WRITERS, storage="local")
    old = db.claims()["db-1"]
    db.ask_for("large")
    await until(lambda: db.primary() == "db-2", "the switchover")
    await db.give_notice("db-2")
    await until(lambda: db.primary() == "db-1", "the switchover back")
    assert db.claims()["db-1"] == old
    await db.ends_with("large")


@story()
async def test_a_primary_that_is_lost_during_the_clone_returns(stage):
    db = await Surging(stage).start(1)
    db.ask_for("large")
    await db.cloning()
    stage.cloud.kill(db.vm("db-1"))
    await db.ends_with("large")
    assert db.sizes == [1, 2, 1]


@story()
async def test_hibernation_ends_a_surge(stage):
    db = await Surging(stage).start(1)
    db.ask_for("large")
    await db.cloning()
    await db.hibernate()
    assert (db.sizes, db.surge(), list(db.claims()), stage.cloud.live()) == ([1, 2, 1], {}, ["db-1"], [])


@story()
async def test_a_surge_keeps_its_slot_but_takes_no_room(stage):
    set_limits(stage, concurrent_moves=1, machines=3)
    db, other = await asyncio.gather(Surging(stage).start(1), Surging(stage, "other").start(1))
    db.ask_for("large")
    await db.cloning()
    other.ask_for("large")
    third = Database(stage, "third").create(1)
    await until(lambda: db.primary() == "db-2", "the switchover")
    assert (other.sizes, third.events("LimitReached")) == ([1], [])
    await until(lambda: other.sizes == [1, 2, 1], "the second surge")


@story()
async def test_an_adopted_single_instance_needs_only_a_promotion(stage):
    db = await Surging(stage).start(1, plugin=False, storage="local")
    assert "promote db db-2" in await db.shows("NeedsPromotion")
    stage.store.patch(CLUSTERS, *db.key, {"status": {"targetPrimary": "db-2"}}, "status")
    await until(lambda: db.sizes == [1, 2, 1], "the scale-down")
    await db.settled()
    assert (list(db.claims()), db.bought(), db.surge()) == (["db-2"], ["small"], {})


@story()
async def test_a_surge_whose_vm_is_lost_for_good_is_taken_back(stage):
    set_config(stage, timeouts=replace(stage.config.timeouts, node_join=60))
    db = await Surging(stage).start(1)
    db.ask_for("large")
    await db.cloning()
    stage.faults.switch(Fault.SOLD_OUT, "large", True)
    stage.cloud.kill(stage.cloud.live()[-1])
    await until(lambda: db.sizes == [1, 2, 1] and not db.surge(), "the end of the surge")
    await until(lambda: db.is_healthy() and len(stage.cloud.live()) == 1, "the Cluster as it was")
    assert (list(db.claims()), db.bought()) == (["db-1"], ["small", "large"])


@story()
async def test_a_join_that_fails_is_removed_and_stops_the_rollout(stage):
    db = await Surging(stage).start(1)
    db.fault(Fault.HOLD_JOB, "db-2")
    db.ask_for("large")
    await db.cloning()
    failed = {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}
    stage.store.patch(JOBS, db.key[0], "db-2-join", failed, "status")
    assert "db-2-join failed" in await db.shows("NeverReady")
    await db.ends_with("small")
    assert (db.sizes, "RolloutStopped" in await db.reasons()) == ([1, 2, 1], True)


@story()
async def test_poolers_are_paused_for_the_switchover_alone(stage):
    db = await Pooled(stage).start(1)
    db.set_parameters(pausePoolers="true", moveStrategy="surge", instanceType="large")
    exposed, idle = await db.watch(db.is_resized)
    assert (exposed, idle < 8, len(db.events("PoolerPaused"))) == (0, True, 1)
    assert (db.primary(), db.is_paused()) == ("db-2", False)
