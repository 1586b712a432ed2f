"""Each rule of the explorer can break, and the nearest harmless thing does not break it.

The test itself makes the writes of a plugin gone wrong.
"""

import asyncio
import dataclasses
import json

import pytest
from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLAIMS, NODES, POOLERS, POSTGRES_MACHINES
from cnpg_nstance.sandbox.objects import FENCE_ANNOTATION, key_of
from tests.harness.chaos.explorer import runner
from tests.harness.chaos.explorer.arena import Arena
from tests.harness.chaos.explorer.previews import check_preview
from tests.harness.chaos.explorer.sequence import Fleet, Sequence, Shape, Step
from tests.harness.virtual.process import Process
from tests.harness.virtual.run import virtual_loop
from tests.harness.virtual.script import until

PAIR = Shape("a", 2, open_to="primary")
LOCAL_PAIR = Shape("a", 2, storage="local")
LOCAL_SINGLE = Shape("a", storage="local")
SYNCHRONOUS_PAIR = Shape("a", 2, synchronous="any")


class Idle(Process):
    """Answers hooks as the plugin does, and is struck dumb otherwise."""

    async def halt_if_dead(self):
        if getattr(self.stage, "muted", False):
            await asyncio.Event().wait()
        await super().halt_if_dead()


class DumbFromTheFirstStep(Process):
    async def halt_if_dead(self):
        if self.stage.taken:
            await asyncio.Event().wait()
        await super().halt_if_dead()


def rules_broken_by(story, shape=PAIR, *, muted=True):
    async def play():
        arena = Arena(Fleet((shape,)), process=Idle)
        await arena.build()
        arena.muted = muted
        await story(arena.subjects[0])
        arena.referee.count_commits()
        return set(arena.referee.broken)

    errors = []
    with virtual_loop(errors) as loop:
        broken = loop.run_until_complete(play())
    assert not errors
    return broken


async def take(db, action, **fields):
    await db.stage.take(Step(action, db.name, **fields))


@pytest.mark.parametrize(
    ("write", "rules"),
    [
        (lambda db: db.delete_pod("a-2"), {"stopped-before-new-vm"}),
        (lambda db: db.delete_pod("a-1"), {"stopped-before-new-vm", "no-switchover"}),
        (lambda db: db.annotate(FENCE_ANNOTATION, '["a-1"]'), {"stopped-before-new-vm", "no-switchover"}),
        (lambda db: db.delete_pod("a-2", grace=0), {"stopped-before-new-vm", "early-failover"}),
        (lambda db: db.store.delete(NODES, "", db.node("a-2")), {"early-failover"}),
        (lambda db: db.store.delete(CLAIMS, db.key[0], "a-1"), {"discarded-primary"}),
        (lambda db: db.store.delete(CLAIMS, db.key[0], "a-2"), set()),
        (lambda db: db.change(instances=3), {"wrote-to-cluster"}),
    ],
)
def test_a_write_is_judged_as_it_lands(write, rules):
    async def story(db):
        with db.stage.referee.plugin_writing():
            write(db)

    assert rules_broken_by(story) == rules


@pytest.mark.parametrize(
    ("action", "write", "rule"),
    [
        ("evacuate", lambda db: db.store.delete(CLAIMS, db.key[0], "a-2"), "no-spare-copy"),
        ("window", lambda db: db.cordon("a-2"), "outside-window"),
    ],
)
def test_a_write_is_judged_by_what_was_asked_for(action, write, rule):
    async def story(db):
        await take(db, action)
        await asyncio.sleep(5)
        with db.stage.referee.plugin_writing():
            write(db)

    assert rules_broken_by(story) == {rule}


def test_a_preview_of_what_then_does_not_happen_is_reported():
    assert rules_broken_by(lambda db: check_preview(db, Step("preview", db.name, value="resize"))) == {
        "false-preview"
    }


@pytest.mark.parametrize(
    ("on_record", "to", "rules"),
    [
        (None, 3, {"wrote-to-cluster"}),
        (2, 4, {"wrote-to-cluster"}),
        (2, 3, {"scaled-before-new-vm"}),
        (1, 1, {"undid-a-person"}),
    ],
)
def test_a_surge_may_only_add_one_to_the_owners_number(on_record, to, rules):
    async def story(db):
        db.shape = replace(db.shape, surge=True)
        with db.stage.referee.plugin_writing():
            db.annotate(names.SURGE_ANNOTATION, on_record and json.dumps({"instances": on_record}))
            db.change(instances=to)
            db.annotate(names.SURGE_ANNOTATION, None)

    assert rules_broken_by(story) == rules


def test_a_vm_that_only_hangs_may_not_be_written_off():
    async def story(db):
        await take(db, "hang")
        await until(lambda: not db.stage.world.reads_ready(db.node("a-1")), "its Node to be missed")
        with db.stage.referee.plugin_writing():
            db.store.delete(NODES, "", db.node("a-1"))

    assert rules_broken_by(story) == {"live-vm-written-off"}


def test_a_pause_may_not_outlast_its_limit():
    async def story(db):
        db.store.patch(POOLERS, *db.key, {"spec": {"pgbouncer": {"paused": True}}})
        await asyncio.sleep(80)

    assert rules_broken_by(story, replace(PAIR, pooled=True)) == {"long-pause"}


def test_a_vm_in_use_and_its_record_must_stay():
    async def story(db):
        first, second = db.vm("a-1"), db.vm("a-2")
        await take(db, "bystander")
        await db.stage.cores[first.shard].delete_instance("default", first.instance_id)
        record = key_of(db.record_of(second))
        db.store.patch(POSTGRES_MACHINES, *record, {"metadata": {"finalizers": None}})
        db.store.delete(POSTGRES_MACHINES, *record)

    in_use = {"deleted-under-database", "deleted-under-bystander", "deleted-while-attached"}
    assert rules_broken_by(story) == {*in_use, "leaked-vm"}


def test_a_second_instance_must_not_stop_and_a_persons_fence_must_stay():
    async def story(db):
        await take(db, "fence", who="replica")
        await asyncio.sleep(5)
        with db.stage.referee.plugin_writing():
            db.annotate(FENCE_ANNOTATION, '["a-1"]')

    assert rules_broken_by(story) == {"two-at-once", "undid-a-person", "stopped-before-new-vm"}


@pytest.mark.parametrize(
    ("action", "value", "seconds_ago", "rules"),
    [
        ("notice", 120, 2, {"discarded-copy:other-under-notice"}),
        ("notice", 120, 0.5, set()),
        ("loss", "", 10, {"discarded-copy:other-dead"}),
        ("loss", "", 1, set()),
    ],
)
def test_a_copy_goes_only_beside_one_that_is_safe_as_far_as_can_be_known(action, value, seconds_ago, rules):
    async def story(db):
        await take(db, action, value=value)
        await asyncio.sleep(seconds_ago)
        with db.stage.referee.plugin_writing():
            db.store.delete(CLAIMS, db.key[0], "a-2")

    assert rules_broken_by(story, LOCAL_PAIR) == rules


@pytest.mark.parametrize(
    ("shape", "steps", "objection"),
    [
        (PAIR, [Step("loss", "a")], ""),
        (PAIR, [Step("notice", "a", value=10)], ""),
        (PAIR, [Step("notice", "a", value=30)], "time for a fence"),
        (PAIR, [Step("sold_out", "a"), Step("notice", "a", value=120)], "time for a fence"),
        (LOCAL_PAIR, [Step("notice", "a", value=30)], "time for a switchover"),
        (LOCAL_PAIR, [Step("no_streaming", "a", who="replica"), Step("notice", "a", value=30)], ""),
        (LOCAL_SINGLE, [Step("notice", "a", value=300)], "time for a boot, a clone"),
        (LOCAL_SINGLE, [Step("notice", "a", value=120)], ""),
        (LOCAL_SINGLE, [Step("sold_out", "a"), Step("notice", "a", value=300)], ""),
        (
            LOCAL_SINGLE,
            [Step("sold_out", "a", value="zone"), Step("notice", "a", value=300)],
            "time for a boot",
        ),
        (LOCAL_SINGLE, [Step("slow_clone", "a", value=600), Step("notice", "a", value=300)], ""),
    ],
)
def test_lost_commits_are_excused_only_if_no_step_could_have_kept_them(shape, steps, objection):
    sequence = Sequence(Fleet((shape,)), tuple(steps))
    outcome = runner.play(sequence, "lost-commits", process=DumbFromTheFirstStep)
    if objection:
        assert objection in outcome.broken["lost-commits"]
    else:
        assert outcome.losses
        assert "lost-commits" not in outcome.broken


@pytest.mark.parametrize(
    ("steps", "objection"),
    [
        ([Step("hang", "a", seconds=30)], "seconds=30` on, 0 are lost"),
        ([Step("sold_out", "a"), Step("hang", "a", who="replica", seconds=1)], "nothing from outside"),
    ],
)
def test_a_blow_does_not_excuse_commits_that_only_the_plugin_loses(steps, objection):
    class KillsThePrimary(DumbFromTheFirstStep):
        async def _run(self):
            await asyncio.gather(super()._run(), self._kill())

        async def _kill(self):
            await until(lambda: self.stage.taken, "the first step")
            await asyncio.sleep(5)
            self.stage.subjects[0].delete_pod("a-1", grace=0)

    lag = Step("lag", "a", who="replica", value=3)
    sequence = Sequence(Fleet((PAIR,)), (lag, replace(steps[0], after=2), *steps[1:]))
    assert objection in runner.play(sequence, process=KillsThePrimary).broken["lost-commits"]


@pytest.mark.parametrize(
    ("shape", "trouble", "victim", "rules"),
    [
        (Shape("a"), {}, "primary", {"stays-down"}),
        (Shape("a"), {"action": "sold_out", "value": "zone"}, "primary", set()),
        (Shape("a"), {"action": "never_join"}, "primary", set()),
        (
            SYNCHRONOUS_PAIR,
            {"action": "sold_out", "value": "zone", "who": "replica"},
            "replica",
            {"short-of-quorum"},
        ),
        (SYNCHRONOUS_PAIR, {"action": "sold_out"}, "replica", set()),
        (PAIR, {}, "replica", set()),
    ],
)
def test_a_database_may_go_without_writes_only_while_it_cannot_be_healed(shape, trouble, victim, rules):
    async def story(db):
        if trouble:
            await take(db, **trouble)
        await take(db, "loss", who=victim)
        await asyncio.sleep(1000)

    assert rules_broken_by(story, shape) == rules


@pytest.mark.parametrize(
    ("extra", "seconds", "broken"), [(1, 1200, False), (2, 60, False), (2, 1200, True), (3, 0, True)]
)
def test_vms_must_be_accounted_for(extra, seconds, broken):
    async def story(db):
        (vm,) = db.vms()
        for number in range(extra):
            db.stage.referee.note_launch(
                db, dataclasses.replace(vm, number=100 + number, joined_at=None, hostname="x")
            )
        await asyncio.sleep(seconds)

    assert rules_broken_by(story, Shape("a")) == ({"unaccounted-vms"} if broken else set())


@pytest.mark.parametrize(
    ("trouble", "rules"),
    [
        ({"action": "refuse_pods"}, {"next-pod-refused"}),
        ({"action": "oversize", "value": 48}, {"next-pod-refused"}),
        ({"action": "oversize", "value": 16}, set()),
    ],
)
def test_a_planned_move_stops_nothing_whose_next_pod_is_refused(trouble, rules):
    async def story(db):
        await take(db, "resize")
        await until(lambda: len(db.vms()) == 2, "the new VM")
        db.stage.muted = True
        db.change(primaryUpdateStrategy="supervised")  # so that the operator does not restart it either
        await until(lambda: len(db.nodes()) == 2, "the new Node")
        await take(db, **trouble)
        await asyncio.sleep(5)
        with db.stage.referee.plugin_writing():
            db.delete_pod("a-1")

    assert rules_broken_by(story, Shape("a"), muted=False) == rules


@pytest.mark.parametrize("step", [Step("resize", "a"), Step("loss", "a", who="replica")], ids=str)
def test_a_plugin_that_does_nothing_is_found_out(step):
    assert rules_broken_by(lambda db: db.stage.play([step])) == {"no-reason"}


@pytest.mark.parametrize(
    ("shape", "holds", "rule"),
    [
        (LOCAL_PAIR, [], "stuck:LocalVolume"),
        (Shape("a"), [Step("pause", "a", seconds=100)], "false-reason:Paused"),
    ],
    ids=["a remedy that does nothing", "a reason that has passed"],
)
def test_a_reason_must_be_true_and_its_remedy_must_work(shape, holds, rule):
    async def story(db):
        def mute():
            db.stage.muted = True

        asyncio.get_running_loop().call_later(20, mute)
        await db.stage.play([*holds, Step("resize", "a")])

    assert rules_broken_by(story, shape, muted=False) == {rule}
