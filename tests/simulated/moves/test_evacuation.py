"""Taking a Cluster out of a zone, and keeping new VMs out of one."""

import asyncio
from dataclasses import replace

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands import evacuate
from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, STORAGE_CLASSES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import annotation, deleting, name_of
from tests.harness.clients import Clients
from tests.harness.virtual.fleet import reconfigure, renew, window
from tests.harness.virtual.script import QUORUM, holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, bought, story

ZONE = "topology.kubernetes.io/zone"
WRITERS = Clients(held=1, fresh=1)


class Evacuating(Database):
    async def start_in(self, shards, instances, parameters=None, **options):
        self.create(instances, **options).set_parameters(shards=shards)
        await self.settled()
        self.set_parameters(**parameters or {})
        self.connect(WRITERS)
        self.copies_left = []
        self.store.listeners.append(self._note_discard)
        return self

    def _note_discard(self, kind, old, new):
        if kind == kind_of(CLAIMS) and old and not deleting(old) and (not new or deleting(new)):
            self.copies_left.append(sum(map(self.serves, self.pods().keys() - {name_of(old)})))

    def evacuate(self, shard):
        self.annotate(names.EVACUATE_ANNOTATION, shard)

    async def evacuated(self):
        def asked():
            return annotation(self.store.need(CLUSTERS, *self.key), names.EVACUATE_ANNOTATION)

        await until(lambda: not asked(), "the end of the evacuation")
        await self.settled()
        assert len(self.stage.cloud.live()) == len(self.claims()) == len(self.pods())
        self.assert_unharmed()


@pytest.mark.parametrize("options", [{}, {"storage": "local"}, {"postgresql": QUORUM}])
@story()
async def test_replicas_are_rebuilt_one_at_a_time_and_the_primary_last(stage, options):
    db = await Evacuating(stage).start_in("zone-a", 3, **options)
    db.evacuate("zone-a")
    await db.evacuated()
    assert set(db.zones()) == {"zone-b", "zone-c"}
    assert (db.copies_left, stage.referee.promotions, len(bought(stage))) == ([2, 2, 2], 1, 6)
    assert stage.referee.violations == []


@pytest.mark.parametrize("instances", [1, 2])
@story()
async def test_a_small_cluster_is_refused_until_it_may_surge(stage, instances):
    db = await Evacuating(stage).start_in("zone-a", instances)
    db.evacuate("zone-a")
    assert "moveStrategy: surge" in await db.shows("CannotEvacuate")
    assert await holds_for(120, lambda: len(bought(stage)) == instances and db.is_healthy())
    db.set_parameters(moveStrategy="surge")
    await db.evacuated()
    assert "zone-a" not in db.zones()
    assert (min(db.copies_left), stage.referee.promotions, len(bought(stage))) == (
        instances,
        1,
        2 * instances,
    )


@story()
async def test_a_refused_evacuation_holds_up_no_resize(stage):
    db = await Evacuating(stage).start_in("zone-a", 2, {"instanceType": "large"})
    db.evacuate("zone-a")
    await db.leaves(db.vms())
    assert (db.types(), db.zones(), len(bought(stage))) == (["large"] * 2, ["zone-a"] * 2, 4)


@story()
async def test_a_copy_is_kept_if_the_spare_one_fails_while_it_stops(stage):
    db = await Evacuating(stage).start_in("zone-a,zone-b,zone-c", 3)
    claims, old = db.claims(), db.vm("db-2")
    stage.faults.switch(Fault.HOLD_SHUTDOWN, "*", on=True)
    db.evacuate(old.shard)
    await until(lambda: deleting(db.pod("db-2")), "the eviction")
    db.fault(Fault.POSTGRES_DOWN, "db-3")
    await until(lambda: not db.serves("db-3"), "the failure")
    stage.faults.switch(Fault.HOLD_SHUTDOWN, "*", on=False)
    await until(lambda: db.serves("db-2"), "its return")
    assert (db.claims(), db.vm("db-2")) == (claims, old)
    db.fault(Fault.POSTGRES_DOWN, "db-3", on=False)
    await db.evacuated()
    assert (db.copies_left, len(bought(stage))) == ([2], 4)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"affinity": {"podAntiAffinityType": "required", "topologyKey": ZONE}}, "anti-affinity"),
        ({}, "WaitForFirstConsumer"),
    ],
)
@story()
async def test_what_cannot_be_done_safely_stops_nothing_and_holds_up_no_patch(stage, options, remedy):
    db = await Evacuating(stage).start_in("", 3, **options)
    if not options:
        stage.store.patch(STORAGE_CLASSES, "", "zonal", {"volumeBindingMode": "Immediate"})
    db.evacuate(db.vm("db-2").shard)
    assert remedy in await db.shows("CannotEvacuate")
    assert await holds_for(60, lambda: len(bought(stage)) == 3 and db.is_healthy())
    renew(stage, "2")
    await db.leaves(db.vms())
    assert (db.copies_left, len(bought(stage))) == ([], 6)


@pytest.mark.parametrize("then", ["cancel", "another pod goes"])
@story()
async def test_a_crash_between_two_claims_leaves_no_pod_that_blocks_the_cluster(stage, then):
    db = await Database(stage).start(3, walStorage={"size": "1Gi", "storageClass": "zonal"})
    claims, crashed = db.claims(), asyncio.Event()

    def crash_once(kind, old, new):
        if kind == kind_of(CLAIMS) and new and deleting(new) and not crashed.is_set():
            crashed.set()
            stage.process.crash()

    stage.store.listeners.append(crash_once)
    db.annotate(names.EVACUATE_ANNOTATION, db.vm("db-2").shard)
    await crashed.wait()
    db.annotate(names.EVACUATE_ANNOTATION, None) if then == "cancel" else db.delete_pod("db-3", 0)
    await db.settled()
    gone = [name for name, uid in claims.items() if uid not in db.claims().values()]
    assert (sorted(gone), len(stage.cloud.live())) == (["db-2", "db-2-wal"], 3)


@story()
async def test_a_cordon_in_the_zone_costs_no_second_move(stage):
    db = await Evacuating(stage).start_in("", 3, {"onDrain": "replace"})
    db.evacuate(db.vm("db-2").shard)
    db.cordon("db-2")
    await db.evacuated()
    assert len(bought(stage)) == 4


@story()
async def test_a_surge_that_is_under_way_clones_nothing_into_the_zone(stage):
    db = await Evacuating(stage).start_in("zone-a", 1, {"instanceType": "large", "moveStrategy": "surge"})
    await until(lambda: len(bought(stage)) == 2, "the spare")
    db.evacuate("zone-a")
    await db.evacuated()
    assert (db.types(), db.copies_left) == (["large"], [1])


@story()
async def test_a_spread_counts_only_the_zones_that_are_left(stage):
    spread = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchLabels": {"cnpg.io/cluster": "db"}}
    db = await Evacuating(stage).start_in("", 3, topologySpreadConstraints=[spread])
    db.evacuate("zone-a")
    await db.evacuated()
    assert ("zone-a" in db.zones(), len(bought(stage))) == (False, 4)


@story()
async def test_cancelling_releases_the_new_vm_and_keeps_every_copy(stage):
    db = await Evacuating(stage).start_in("", 3)
    old = db.vms()
    db.evacuate("zone-a")
    await until(lambda: len(bought(stage)) == 4, "the new VM")
    db.evacuate(None)
    await db.evacuated()
    assert (db.vms(), db.copies_left) == (old, [])


@story()
async def test_an_instance_in_an_excluded_zone_says_so_and_returns_there_only_for_its_volume(stage):
    zonal, local = Database(stage).create(2), Database(stage, "local").create(2, storage="local")
    for db in (zonal, local):
        db.set_parameters(shards="zone-a")
    await asyncio.gather(zonal.settled(), local.settled())
    for db in (zonal, local):
        db.set_parameters(shards="zone-b")
        assert "evacuate zone-a -n default" in await db.shows("ExcludedZone")
    await zonal.leaves([await zonal.give_notice("db-2", 300), await local.give_notice("local-2", 300)])
    assert (zonal.zones(), local.zones()) == (["zone-a", "zone-a"], ["zone-a", "zone-b"])


@story()
async def test_a_cordoned_shard_gets_only_the_vms_that_no_other_could_take(stage):
    db = await Database(stage).start(3)
    shards = stage.config.shards
    reconfigure(stage, shards={**shards, "zone-a": replace(shards["zone-a"], cordoned=True)})
    new = await Database(stage, "new").start(3)
    assert set(new.zones()) == {"zone-b", "zone-c"}
    stage.cloud.kill(lost := next(vm for vm in db.vms() if vm.shard == "zone-a"))
    await until(lambda: lost not in db.vms() and db.is_healthy(), "the repair")
    assert db.zones() == ["zone-a", "zone-b", "zone-c"]


@pytest.mark.parametrize(("instances", "strategy"), [(3, "restart"), (1, "surge")])
@story()
async def test_with_now_it_goes_past_a_pause_and_a_window_and_the_next_one_does_not(
    stage, instances, strategy
):
    parameters = {"maintenanceWindow": window(stage, 3000, 60)[0], "moveStrategy": strategy}
    db = await Evacuating(stage).start_in("zone-a", instances, parameters)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    reconfigure(stage, pause=True)
    await evacuate.ask(stage.api, *db.key, "zone-a", at_once=True)
    await db.evacuated()
    assert "zone-a" not in db.zones()
    vms = db.vms()
    await evacuate.ask(stage.api, *db.key, vms[0].shard, at_once=False)
    assert await holds_for(600, lambda: stage.cloud.live() == sorted(vms, key=lambda vm: vm.launched_at))


@story()
async def test_now_lifts_no_other_hold_and_moves_no_other_zone(stage):
    db = await Evacuating(stage).start_in("zone-a,zone-b", 3, postgresql={"synchronous": {"number": 2}})
    db.annotate(names.PAUSE_ANNOTATION, "true")
    vms = db.vms()
    await evacuate.ask(stage.api, *db.key, "zone-b", at_once=True)
    await db.shows("NeedsApproval")
    db.change(postgresql=None)
    await evacuate.cancel(stage.api, *db.key, "zone-b")
    await evacuate.ask(stage.api, *db.key, "zone-b", at_once=False)
    await evacuate.ask(stage.api, *db.key, "zone-c", at_once=True)
    assert await holds_for(600, lambda: db.vms() == vms)
    assert "Paused" in await db.reasons()


@story()
async def test_now_is_forgotten_when_the_request_is_removed_by_hand(stage):
    db = await Evacuating(stage).start_in("zone-a", 3)
    db.annotate(names.EVACUATE_NOW_ANNOTATION, "zone-a")
    await db.settled()
    assert not annotation(db.store.need(CLUSTERS, *db.key), names.EVACUATE_NOW_ANNOTATION)


@story()
async def test_now_also_frees_a_paused_resize_that_has_its_vm_in_the_zone(stage):
    db = await Evacuating(stage).start_in("zone-a", 3)
    db.resize()
    await until(lambda: len(stage.cloud.live()) == 4, "the resize's first VM")
    db.annotate(names.PAUSE_ANNOTATION, "true")
    await db.shows("Paused")
    await evacuate.ask(stage.api, *db.key, "zone-a", at_once=True)
    await db.evacuated()
    assert "zone-a" not in db.zones()
