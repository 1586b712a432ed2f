"""A permission that the role lacks holds the planned moves that need it, and never a repair."""

import asyncio
import json

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.meta import condition
from cnpg_nstance.kube.resources import CLUSTERS
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.clients import Clients
from tests.harness.virtual.faults import KubeWire, resource_of
from tests.harness.virtual.process import Process
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, bought, set_limits, story

FENCE, ATTACHMENTS, DRIVERS = ("patch", "clusters"), ("list", "volumeattachments"), ("list", "csinodes")
POOLERS = ("list", "poolers")


class Forbidding(KubeWire):
    """Refuses what is in the stage's `lacking`, in the API server's words."""

    async def request(self, method, path, *rest):
        verb, resource = (
            {"GET": "list"}.get(method, method.lower()),
            resource_of(path) + "/scale" * path.endswith("/scale"),
        )
        if (verb, resource) not in self._stage.lacking:
            return await super().request(method, path, *rest)
        await asyncio.sleep(0.002)
        message = (
            f'{resource} is forbidden: User "plugin" cannot {verb} resource "{resource}" in API group ""'
        )
        return 403, json.dumps({"message": message}).encode()


class Restricted(Process):
    kube_wire = Forbidding


@pytest.mark.parametrize(("lacking", "vms"), [(FENCE, 2), (ATTACHMENTS, 1), (DRIVERS, 1)])
@story(process=Restricted)
async def test_a_resize_waits_for_the_permission_and_then_ends(stage, lacking, vms):
    stage.lacking = {lacking}
    db = await Database(stage).start(1, WRITERS)
    pod = db.pod("db-1")["metadata"]["uid"]
    db.resize()
    assert f"may not {' '.join(lacking)}" in await db.shows("MissingPermission")
    assert await holds_for(300, lambda: db.pod("db-1")["metadata"]["uid"] == pod and db.is_healthy())
    assert len(bought(stage)) == vms
    stage.lacking = set()
    await until(lambda: db.types() == ["large"], "the resize")
    await db.settled()
    assert (len(stage.cloud.live()), len(stage.cloud.ledger())) == (1, 2)
    db.assert_unharmed()


@story(process=Restricted)
async def test_a_move_that_needs_neither_a_fence_nor_the_poolers_goes_on_without(stage):
    stage.lacking = {FENCE, POOLERS}
    db = await Database(stage).start(2, WRITERS)
    db.resize()
    await until(lambda: db.types() == ["large"] * 2, "the resize")
    await db.settled()
    assert (len(stage.cloud.live()), len(stage.cloud.ledger()), db.events("WriteRefused")) == (2, 4, [])
    db.set_parameters(instanceType="small", pausePoolers="true")
    assert "may not list poolers" in await db.shows("MissingPermission")
    db.assert_unharmed()


@story(process=Restricted)
async def test_a_surge_that_may_not_scale_keeps_neither_writing_nor_its_slot(stage):
    stage.lacking = {("patch", "clusters/scale")}
    set_limits(stage, concurrent_moves=1)
    db, other = await Database(stage).start(1), await Database(stage, "other").start(1)
    db.set_parameters(instanceType="large", moveStrategy="surge")
    assert "may not patch clusters/scale" in await db.shows("MissingPermission")

    def told():
        return condition(db.store.need(CLUSTERS, *db.key), names.SETTLED_CONDITION)["reason"]

    await until(lambda: told() == "MissingPermission", "the condition")
    version = db.store.need(CLUSTERS, *db.key)["metadata"]["resourceVersion"]
    other.resize()
    await until(lambda: other.types() == ["large"], "the other Cluster's resize")
    assert await holds_for(
        300, lambda: db.store.need(CLUSTERS, *db.key)["metadata"]["resourceVersion"] == version
    )
    stage.lacking = set()
    await until(lambda: db.types() == ["large"], "the surge")
    assert len(bought(stage)) == 4


@story(process=Restricted)
async def test_a_vm_is_kept_while_its_volumes_cannot_be_seen_to_detach(stage):
    stage.lacking = {ATTACHMENTS}
    db = await Database(stage).start(2)
    db.change(instances=1)
    await db.shows("MissingPermission")
    assert await holds_for(300, lambda: len(stage.cloud.live()) == 2)
    stage.lacking = set()
    await until(lambda: len(stage.cloud.live()) == 1, "the release")


@story(process=Restricted, cloud="aws")
async def test_a_lost_instance_returns_once_kubernetes_has_freed_its_volume(stage):
    stage.lacking = {FENCE, ATTACHMENTS, DRIVERS}
    db = await Database(stage).start(1, WRITERS)
    stage.cloud.kill(db.vm("db-1"))
    await until(lambda: not db.is_healthy(), "the loss to show")
    await until(db.is_healthy, "the repair")
    stage.lacking = set()
    await until(lambda: len(stage.cloud.live()) == 1, "the release of any VM that it has left")


@pytest.mark.parametrize(("instances", "noticed"), [(1, "db-1"), (2, "db-1"), (2, "db-2")])
@story(process=Restricted)
async def test_an_instance_with_open_connections_is_off_its_vm_by_the_deadline(stage, instances, noticed):
    stage.lacking = {FENCE, ATTACHMENTS, DRIVERS}
    db = await Database(stage).start(instances, Clients(held=10, fresh=2, readers=True))
    old = await db.give_notice(noticed)
    assert await db.gone(noticed) < 115
    await db.settled()
    assert (bool(old.ended_by), len(stage.cloud.live())) == (True, instances)
    assert db.events("WriteRefused")
    db.assert_unharmed()
