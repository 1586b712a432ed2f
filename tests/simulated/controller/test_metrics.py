"""The series of each VM, each waiting instance and each watch."""

import asyncio
import time

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.resources import CLUSTERS, NODES
from cnpg_nstance.postgres.controller.gauges import inventory, unclaimed_nodes, unwritable
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.virtual import faults as chaos
from tests.harness.virtual.process import Process
from tests.harness.virtual.script import ANY_ONE, holds_for, until
from tests.harness.virtual.story import Database, set_limits, story


class Scraped(Process):
    def _parts(self, *arguments):
        self._caches, self._controller = parts = super()._parts(*arguments)
        return parts

    def series(self):
        found = list(inventory(self._caches, self.stage.config, self._controller.cluster_waits()))
        assert len(set(found)) == len(found)
        return found


@story(process=Scraped)
async def test_the_billed_series_are_the_clouds_vms(stage):
    def billed():
        return sorted((s.vm, s.type, s.zone) for s in stage.process.series() if s.billed == "true")

    def live():
        return sorted((vm.instance_id, vm.instance_type, vm.shard) for vm in stage.cloud.live())

    db = await Database(stage).start(1)
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    db.set_parameters(instanceType="large", revision="2")
    await db.shows("CreateFailed")
    assert (billed(), len(stage.process.series())) == (live(), 2)
    old = db.vms()
    stage.faults.switch(Fault.SOLD_OUT, "large", on=False)
    await until(lambda: len(live()) == 2, "the new VM")
    await asyncio.sleep(5)
    assert billed() == live()
    assert [s.type for s in stage.process.series() if s.outdated == "true"] == ["small"]
    await db.leaves(old)
    [one] = stage.process.series()
    assert (*one[:3], one.revision, one.phase, one.reason) == (*db.key, "db-1", "2", "Ready", "")


@story(process=Scraped)
async def test_what_waits_without_a_record_has_a_series_that_costs_nothing(stage):
    set_limits(stage, machines=1)
    await Database(stage).start(1)
    await Database(stage, "late").create(1).shows("LimitReached")
    # It has no pod to carry the reason.
    huge = Database(stage, "huge").create(1000)
    huge.annotate("cnpg.io/reconciliationLoop", "disabled")
    await asyncio.sleep(10)
    waiting = {(s.cluster, s.pg_instance, s.type, s.reason) for s in stage.process.series() if not s.vm}
    assert {("late", "late-1", "small", "LimitReached"), ("huge", "", "small", "TooManyInstances")} <= waiting
    assert [s.cluster for s in stage.process.series() if s.billed == "true"] == ["db"]


@story()
async def test_a_watch_ages_until_it_hears_something(stage):
    cache = Cache(stage.api, CLUSTERS, dict)
    watching = asyncio.create_task(cache.run())
    await cache.synced.wait()
    mark = time.monotonic()
    await asyncio.sleep(1)
    assert time.monotonic() - mark < cache.age
    Database(stage).create(1, plugin=False)
    await asyncio.sleep(1)
    assert cache.age < time.monotonic() - mark
    watching.cancel()


def causes(stage):
    return [cause for _, _, cause in unwritable(stage.process._caches)]


@story(process=Scraped)
async def test_a_cluster_is_unwritable_without_its_quorum_but_not_while_it_is_new_or_asleep(stage):
    db = Database(stage).create(2, postgresql=ANY_ONE)
    db.slow_clone(300)
    await until(lambda: db.serves("db-1"), "the primary")
    assert await holds_for(200, lambda: not causes(stage))
    await db.settled()
    db.fault(Fault.POSTGRES_DOWN, "db-2")
    await until(lambda: causes(stage) == ["NoQuorum"], "the lost quorum")
    assert await holds_for(200, lambda: causes(stage))
    db.fault(Fault.POSTGRES_DOWN, "db-2", on=False)
    await db.settled()
    assert causes(stage) == []
    await db.hibernate()
    assert causes(stage) == []


@story(process=Scraped)
async def test_a_cluster_is_unwritable_from_the_loss_of_its_only_vm_until_it_is_back(stage):
    Database(stage, "other").create(1, plugin=False).fault(Fault.POSTGRES_DOWN, "other-1")
    db = await Database(stage).start(1)
    assert causes(stage) == []
    stage.cloud.kill(db.vm("db-1"))
    assert await until(lambda: causes(stage) == ["NoPrimary"], "the loss") < 60
    await until(lambda: not causes(stage), "its return")
    assert db.serves("db-1")


@pytest.mark.parametrize("cloud", ["aws", "gcp", "proxmox"])
@story(process=Scraped)
async def test_the_vm_of_a_create_that_was_cut_off_is_named_until_it_is_gone(stage, cloud):
    cuts = [chaos.Fault.CUT_CREATE]
    stage.choose_fault = lambda what, faults: cuts.pop() if cuts and cuts[0] in faults else None
    db = await Database(stage).start(1)
    [lost] = [vm for vm in stage.cloud.live() if vm is not db.vm("db-1")]
    assert await holds_for(
        600, lambda: [name for name, _ in unclaimed_nodes(stage.process._caches)] == [lost.node]
    )
    # What the example template goes by.
    metadata = stage.store.need(NODES, "", lost.node)["metadata"]
    assert names.NODE_RECORD_ANNOTATION not in metadata.get("annotations", {})
    stage.cloud.kill(lost, state="stopped")
    await until(lambda: not list(unclaimed_nodes(stage.process._caches)), "its Node to go")
