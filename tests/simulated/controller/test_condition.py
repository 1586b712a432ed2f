"""The Settled condition on the Cluster says what `wait` sees, and is written only when that changes."""

import asyncio

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.meta import condition
from cnpg_nstance.kube.resources import CLUSTERS, POSTGRES_MACHINES
from cnpg_nstance.sandbox.objects import primaries
from tests.harness.virtual.fleet import renew, window
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, story


class Told(Database):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.writes = []  # each new condition, with the Cluster's primaries and the live VMs' types
        self.store.listeners.append(self._note)

    def _note(self, kind, old, new):
        if kind == kind_of(CLUSTERS) and old and new and ours(old) != ours(new):
            types = [vm.instance_type for vm in self.stage.cloud.live()]
            self.writes.append((ours(new), primaries(new), types))

    def told(self):
        """The reason, if the condition is of the present generation."""
        cluster = self.store.need(CLUSTERS, *self.key)
        found = ours(cluster)
        assert not found or (found["status"] == "True") == (found["reason"] == "Settled")
        return found["reason"] if found.get("observedGeneration") == cluster["metadata"]["generation"] else ""

    async def tells(self, reason):
        await until(lambda: self.told() == reason, reason)
        return ours(self.store.need(CLUSTERS, *self.key))["message"]


def ours(cluster):
    return condition(cluster, names.SETTLED_CONDITION)


@pytest.mark.parametrize(("instances", "strategy"), [(1, "restart"), (1, "surge"), (3, "restart")])
@story()
async def test_it_is_true_only_once_an_edit_is_carried_out(stage, instances, strategy):
    db = Told(stage).create(instances)
    await db.tells("Settled")
    assert db.is_healthy()
    db.writes.clear()
    db.set_parameters(instanceType="large", moveStrategy=strategy)
    assert await until(db.told, "an answer") < 1
    await db.settled()
    assert [types for found, _, types in db.writes if found["status"] == "True"] == [["large"] * instances]
    assert len({found["lastTransitionTime"] for found, _, _ in db.writes}) == 2
    assert len(db.writes) < 8 * instances
    written = len(db.writes)
    stage.process.crash()
    assert await holds_for(1500, lambda: len(db.writes) == written and db.told() == "Settled")


@story()
async def test_it_names_the_hold_in_the_words_of_status(stage):
    db = await Told(stage).start(3)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    db.resize()
    assert await db.tells("Paused") == (await db.reasons())["Paused"]
    db.set_parameters(instanceType="large", maintenanceWindow=window(stage, 3000, 60)[0])
    db.annotate(names.PAUSE_ANNOTATION, None)
    assert "next opens" in await db.tells("OutsideWindow")
    db.set_parameters(instanceTyp="large")
    assert "instanceType" in await db.tells("BadParameters")
    db.set_parameters()
    await db.tells("Settled")


@story()
async def test_a_new_cluster_that_cannot_get_a_vm_says_why(stage):
    db = Told(stage).create(1)
    db.set_parameters(shards="nowhere")
    assert "nowhere" in await db.tells("BadParameters")


@story()
async def test_a_changed_config_and_a_loss_show_without_an_edit(stage):
    db = await Told(stage).start(2)
    old = db.vms()
    renew(stage, "may")
    assert await until(lambda: db.told() != "Settled", "the patch to show") < 1
    await db.tells("Settled")
    assert all(vm.ended_by for vm in old)
    stage.cloud.kill(db.vm(db.primary()))
    await until(lambda: db.told() != "Settled", "the loss to show")
    await db.tells("Settled")
    assert db.is_healthy()


@story()
async def test_it_is_never_true_of_an_edit_whose_plan_cannot_be_carried_out(stage):
    db = await Told(stage).start(2)
    await db.tells("Settled")

    def refuse_records(write):
        return write.by_plugin and write.plural == POSTGRES_MACHINES.plural and (500, "etcd is full")

    stage.store.admission.append(refuse_records)
    db.resize()
    assert await holds_for(300, lambda: db.told() != "Settled")
    assert db.told()
    stage.store.admission.remove(refuse_records)
    await db.tells("Settled")
    assert [vm.instance_type for vm in stage.cloud.live()] == ["large"] * 2


@story()
async def test_it_is_not_written_during_a_switchover(stage):
    db = await Told(stage).start(3)
    for instance_type in ("large", "small"):
        db.resize(instance_type)
        await db.settled()
    assert stage.referee.promotions == 2
    assert [each for _, each, _ in db.writes if each[0] and each[0] != each[1]] == []


@story()
async def test_a_cluster_that_does_not_use_the_plugin_has_none(stage):
    db = await Told(stage).start(1, plugin=False)
    assert db.writes == []
    db.set_parameters()
    await db.tells("NeedsApproval")
    db.change(plugins=None)
    await asyncio.sleep(60)
    assert ours(db.store.need(CLUSTERS, *db.key)) == {}
