"""Poolers are paused across our switchovers and restarts, and at no other time."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS, PODS, POOLERS
from cnpg_nstance.sandbox.faults import Fault
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.faults import Fault as WireFault
from tests.harness.virtual.faults import KubeWire, resource_of
from tests.harness.virtual.process import Process
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, story


class Pooled(Database):
    """Its clients come through Poolers."""

    async def start(self, instances):
        await super().start(instances, WRITERS)
        self.set_parameters(pausePoolers="true")
        self.add_pooler("main")
        return self

    def add_pooler(self, name, mode="transaction", kind="rw", paused=False):
        spec = {"cluster": {"name": "db"}, "type": kind, "pgbouncer": {"poolMode": mode, "paused": paused}}
        self.store.create(POOLERS, {"metadata": {"namespace": self.key[0], "name": name}, "spec": spec})

    def add_pgbouncer(self, address, load):
        """A pod of the Pooler. `load` is its connections to PostgreSQL and its waiting clients."""
        metadata = {"namespace": self.key[0], "name": address, "labels": {"cnpg.io/poolerName": "main"}}
        spec = {"nodeName": "elsewhere", "containers": [{"name": "pgbouncer", "image": "pgbouncer"}]}
        self.store.create(PODS, {"metadata": metadata, "spec": spec})
        self.store.patch(PODS, self.key[0], address, {"status": {"podIP": address}}, "status")
        text = 'cnpg_pgbouncer_lists_used_servers {}\ncnpg_pgbouncer_pools_cl_waiting{{database="app"}} {}\n'
        self.stage.pgbouncers[address] = lambda: text.format(*load).encode() if load else b"\na{,\t=a}gauge"

    def pooler(self, name="main"):
        return self.store.need(POOLERS, self.key[0], name)

    def is_paused(self):
        return self.pooler()["spec"]["pgbouncer"]["paused"]

    def resize(self):
        self.set_parameters(pausePoolers="true", instanceType="large")

    def takes_writes(self):
        return any(self.stage.postgres.accepts_connections(pod) for pod in self.primary_pods())

    def primary_pods(self):
        return [pod for name, pod in self.pods().items() if name == self.primary() == self.target()]

    async def watch(self, is_over):
        """Until then: the seconds with no primary and no pause, and those with both."""
        exposed = idle = 0
        while not is_over():
            exposed += 0.1 * (not self.takes_writes() and not self.is_paused())
            idle += 0.1 * (self.takes_writes() and self.is_paused())
            await asyncio.sleep(0.1)
        return exposed, idle

    def is_resized(self):
        return self.is_healthy() and set(self.types()) == {"large"}

    async def assert_resumed(self):
        await self.settled()
        assert not self.is_paused()
        assert names.POOLER_ANNOTATION not in self.pooler()["metadata"].get("annotations", {})
        self.assert_unharmed()


@pytest.mark.parametrize("instances", [1, 2])
@story()
async def test_one_pause_covers_the_whole_interruption_and_little_more(stage, instances):
    db = await Pooled(stage).start(instances)
    db.add_pooler("sessions", mode="session")
    db.add_pooler("readers", kind="ro")
    db.add_pooler("theirs", paused=True)
    others = [db.pooler(name) for name in ("sessions", "readers", "theirs")]
    db.resize()
    exposed, idle = await db.watch(db.is_resized)
    assert (exposed, idle < 8) == (0, True)
    await db.assert_resumed()
    assert len(db.events("PoolerPaused")) == 1
    assert [db.pooler(name) for name in ("sessions", "readers", "theirs")] == others


@pytest.mark.parametrize(
    ("loads", "lead"),
    [
        ([(0, 3)], 0),
        ([(0, 3), (1, 3)], 2),  # one of the two is in a transaction
        ([(0, 0)], 2),  # it is idle, so it may not have paused yet
        ([None], 2),
    ],
)
@story()
async def test_the_switchover_begins_once_every_pgbouncer_only_queues(stage, loads, lead):
    db = await Pooled(stage).start(2)
    for number, load in enumerate(loads):
        db.add_pgbouncer(f"127.2.0.{number + 1}", load)
    await db.give_notice("db-1")
    await until(db.is_paused, "the pause")
    assert await until(lambda: db.target() != "db-1", "the switchover") == pytest.approx(lead, abs=0.3)
    await db.assert_resumed()


@story()
async def test_a_notice_with_time_to_spare_pauses_too(stage):
    db = await Pooled(stage).start(3)
    old = await db.give_notice("db-1")
    assert (await db.watch(lambda: old.ended_by))[0] == 0
    await db.assert_resumed()


@story()
async def test_the_pause_outlasts_an_operator_that_is_late_to_switch_over(stage):
    db = await Pooled(stage).start(2)
    db.resize()
    await until(db.is_paused, "the pause")
    hooks, stage.process.hooks = stage.process.hooks, {}
    assert await holds_for(30, lambda: db.is_paused() and db.target() == "db-1")
    stage.process.hooks = hooks
    assert (await db.watch(db.is_resized))[0] == 0
    await db.assert_resumed()


@pytest.mark.parametrize(("late_by", "is_covered"), [(90, True), (150, True), (600, False)])
@story()
async def test_a_switchover_that_misses_its_pause_gets_one_more(stage, late_by, is_covered):
    db = await Pooled(stage).start(2)
    db.resize()
    await until(db.is_paused, "the pause")
    stage.hooks_hang_until = stage.clock() + late_by
    exposed, idle = await db.watch(db.is_resized)
    assert (exposed == 0, idle < 2 * 61) == (is_covered, True)
    await db.assert_resumed()
    assert (len(db.events("PoolerPaused")), stage.referee.promotions) == (2, 1)


@story()
async def test_nothing_is_paused_without_the_parameter_or_for_a_failover(stage):
    db = await Pooled(stage).start(2)
    stage.cloud.kill(db.vm("db-1"))
    await until(lambda: db.primary() == "db-2", "the failover")
    await db.settled()
    db.set_parameters(instanceType="large")
    await until(db.is_resized, "the resize")
    assert db.events("PoolerPaused") == []


@story()
async def test_a_pause_ends_at_its_limit_and_is_not_repeated(stage):
    db = await Pooled(stage).start(1)
    db.fault(Fault.HOLD_SHUTDOWN, "db-1")
    db.resize()
    await until(db.is_paused, "the pause")
    assert await until(lambda: not db.is_paused(), "its end") <= 60.5
    assert await holds_for(200, lambda: not db.is_paused())
    assert "timeouts.pooler_pause" in db.events("PoolerResumed")[0]


@pytest.mark.parametrize("fault", [WireFault.CRASH_AFTER, WireFault.LOST_REPLY])
@story()
async def test_a_pause_is_lifted_after_a_crash(stage, fault):
    db = await Pooled(stage).start(2)
    once = iter([fault])
    stage.choose_fault = lambda what, faults: next(once, None) if what == "PATCH poolers main" else None
    db.resize()
    assert (await db.watch(db.is_resized))[0] == 0
    await db.assert_resumed()
    assert next(once, None) is None


@pytest.mark.parametrize("change", ["paused", "stanza removed", "deleted"])
@story()
async def test_a_move_that_is_called_off_lifts_its_pause(stage, change):
    db = await Pooled(stage).start(2)
    db.resize()
    await until(db.is_paused, "the pause")
    stage.process.crash()
    if change == "paused":
        db.annotate(names.PAUSE_ANNOTATION, "true")
    elif change == "deleted":
        stage.store.delete(CLUSTERS, *db.key)
    else:
        db.change(plugins=[])
    assert await until(lambda: not db.is_paused(), "its end") < 10


@story()
async def test_a_person_who_resumes_it_is_not_fought(stage):
    db = await Pooled(stage).start(1)
    db.resize()
    await until(db.is_paused, "the pause")
    stage.store.patch(POOLERS, db.key[0], "main", {"spec": {"pgbouncer": {"paused": False}}})
    await until(db.is_resized, "the resize")
    await db.assert_resumed()
    assert len(db.events("PoolerPaused")) == 1


@story()
async def test_a_missed_change_to_the_pooler_does_not_prolong_its_pause(stage):
    db = await Pooled(stage).start(2)
    db.resize()
    await until(db.is_paused, "the pause")
    await asyncio.sleep(0.5)
    once = iter([WireFault.DROP])
    stage.choose_fault = lambda what, faults: next(once, None) if "MODIFIED poolers" in what else None
    stage.store.patch(POOLERS, db.key[0], "main", {"status": {"phase": "paused"}}, "status")
    assert await until(lambda: not db.is_paused(), "its end") < 20
    assert next(once, None) is None


class Forbidding(KubeWire):
    async def request(self, method, path, *rest):
        if (method, resource_of(path)) == ("PATCH", getattr(self._stage, "forbidden", "")):
            return 403, b'{"message": "forbidden"}'
        return await super().request(method, path, *rest)


class WithoutTheRight(Process):
    kube_wire = Forbidding


@pytest.mark.parametrize("instances", [1, 2])
@story(process=WithoutTheRight)
async def test_a_pause_that_is_refused_holds_no_move_up(stage, instances):
    stage.forbidden = "poolers"
    db = await Pooled(stage).start(instances)
    db.resize()
    await until(db.is_resized, "the resize")
    assert "pause Pooler main" in db.events("WriteRefused")[0]
    await db.assert_resumed()


@pytest.mark.parametrize("cause", ["notice", "resize"])
@story(process=WithoutTheRight)
async def test_a_cordon_that_is_refused_carries_no_pause_past_its_limit(stage, cause):
    db = await Pooled(stage).start(2)
    await db.give_notice("db-1", 300) if cause == "notice" else db.resize()
    await until(db.is_paused, "the pause")
    stage.forbidden = "nodes"
    assert await until(lambda: not db.is_paused(), "its end") <= 60.5
    assert await holds_for(100, lambda: not db.is_paused())
