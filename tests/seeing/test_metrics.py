"""The series of each VM, each waiting instance and each watch."""

import asyncio
import time

from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.postgres.inventory import inventory
from cnpg_nstance.sandbox.faults import Fault
from tests.chaos.process import Process
from tests.chaos.script import until
from tests.overlaps.story import Database, set_limits, story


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
