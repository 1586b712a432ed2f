"""The plugin does without the rights whose lack `doctor` only warns of."""

import asyncio

import pytest

from cnpg_nstance.sandbox.simulated.clients import Clients
from tests.chaos.faults import KubeWire, resource_of
from tests.chaos.process import Process
from tests.chaos.scenarios import WRITERS
from tests.chaos.script import until
from tests.overlaps.story import Database, story

LACKING = {("PATCH", "clusters"), ("GET", "volumeattachments"), ("GET", "csinodes")}


class Forbidding(KubeWire):
    async def request(self, method, path, *rest):
        if (method, resource_of(path)) not in LACKING:
            return await super().request(method, path, *rest)
        await asyncio.sleep(0.002)
        return 403, b'{"message": "forbidden"}'


class UnderTheFirstRole(Process):
    kube_wire = Forbidding


@pytest.mark.parametrize("instances", [1, 2])
@story(process=UnderTheFirstRole)
async def test_a_resize_ends(stage, instances):
    db = await Database(stage).start(instances, WRITERS)
    db.resize()
    await until(lambda: db.types() == ["large"] * instances, "the resize")
    await db.settled()
    assert (len(stage.cloud.live()), len(stage.cloud.ledger())) == (instances, 2 * instances)
    assert len(db.events("WriteRefused")) == (instances == 1)
    db.assert_unharmed()


@story(process=UnderTheFirstRole, cloud="aws")
async def test_a_lost_instance_returns_once_kubernetes_has_freed_its_volume(stage):
    db = await Database(stage).start(1, WRITERS)
    stage.cloud.kill(db.vm("db-1"))
    await until(lambda: not db.is_healthy(), "the loss to show")
    await db.settled()
    assert len(stage.cloud.live()) == 1


@pytest.mark.parametrize(("instances", "noticed"), [(1, "db-1"), (2, "db-1"), (2, "db-2")])
@story(process=UnderTheFirstRole)
async def test_an_instance_with_open_connections_is_off_its_vm_by_the_deadline(stage, instances, noticed):
    db = await Database(stage).start(instances, Clients(held=10, fresh=2, readers=True))
    old = await db.give_notice(noticed)
    assert await db.gone(noticed) < 115
    await db.settled()
    assert (bool(old.ended_by), len(stage.cloud.live())) == (True, instances)
    assert db.events("WriteRefused")
    db.assert_unharmed()
