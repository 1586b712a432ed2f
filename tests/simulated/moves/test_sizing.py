"""`sizing: auto`: a pod's requests follow its VM, and never keep it from starting."""

from dataclasses import replace

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands.preview.fleet import preview
from cnpg_nstance.kube.resources import PODS
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import name_of
from tests.harness.virtual.edits import History, edit
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, break_image, set_config, story

AUTO = {"sizing": "auto"}
# Four fifths of what the Node can allocate: 1.9 CPUs and 7.5 GiB, or 7.9 and 31.5.
SMALL, LARGE = {"cpu": "1520m", "memory": "6144Mi"}, {"cpu": "6320m", "memory": "25804Mi"}


async def start(stage, instances, parameters=None, **spec):
    db = Database(stage).create(instances, **spec)
    edit(db, {}, **AUTO, **parameters or {})
    await db.settled()
    return db


def requests(db):
    return [
        pod["spec"]["containers"][0].get("resources", {}).get("requests")
        for _, pod in sorted(db.pods().items())
    ]


@pytest.mark.parametrize("storage", ["zonal", "local"])
@story()
async def test_the_requests_follow_a_resize_up_and_down(stage, storage):
    db = await start(stage, 2, {"rebuildReplicas": "true"}, storage=storage)
    assert requests(db) == [SMALL] * 2
    for size, expected in (("large", LARGE), ("small", SMALL)):
        old, history = db.vms(), History(db)
        edit(db, {}, **AUTO, instanceType=size, rebuildReplicas="true")
        await db.leaves(old)
        assert (requests(db), len(history.replaced), history.rollouts) == ([expected] * 2, 2, [])
    assert db.events("Sizing") == []


@story()
async def test_it_can_be_the_default_and_restarts_nothing_when_it_is_turned_on(stage):
    set_config(stage, defaults=replace(stage.config.defaults, sizing="auto"))
    db = Database(stage).create(1)
    edit(db, {}, sizing="manual")
    await db.settled()
    history = History(db)
    edit(db, {})
    assert await holds_for(300, lambda: requests(db) == [None] and not history.replaced)
    db.delete_pod("db-1")
    await until(lambda: db.serves("db-1") and requests(db) == [SMALL], "a sized pod")


@story()
async def test_what_the_user_sets_wins(stage):
    own = {"resources": {"requests": {"cpu": "100m"}}, "postgresql": {"parameters": {"work_mem": "1MB"}}}
    db = await start(stage, 1, **own)
    assert requests(db) == [SMALL | {"cpu": "100m"}]
    (row,) = await db.rows()
    assert (row.sizing["work_mem"], row.sizing["shared_buffers"]) == ("1MB", "1920MB")
    assert (row.sizing["requests.memory"], "requests.cpu" in row.sizing) == ("6144Mi", False)


@story()
async def test_a_rollback_gives_the_old_size(stage):
    db = await start(stage, 2)
    break_image(stage, "large")
    edit(db, {}, **AUTO, instanceType="large")
    await db.shows("RolloutStopped")
    await until(db.is_healthy, "the rollback")
    assert requests(db) == [SMALL] * 2


@story()
async def test_a_lost_instance_is_sized_for_its_fallback_type(stage):
    db = await start(stage, 2, {"instanceType": "large", "fallbackTypes": "small"})
    stage.faults.switch(Fault.SOLD_OUT, "large", True)
    stage.cloud.kill(db.vm("db-2"))
    await until(lambda: db.types() == ["large", "small"] and db.is_healthy(), "its next VM")
    assert requests(db) == [LARGE, SMALL]


@story()
async def test_a_woken_cluster_is_sized(stage):
    db = await start(stage, 3)
    await db.hibernate()
    db.wake()
    await db.settled()
    assert requests(db) == [SMALL] * 3


@story()
async def test_a_daemon_that_comes_later_leaves_the_next_pod_less(stage):
    db = await start(stage, 1)
    daemon = {"name": "agent", "image": "agent", "resources": {"requests": {"memory": "2560Mi"}}}
    spec = {"nodeName": db.node("db-1"), "containers": [daemon], "tolerations": [{"operator": "Exists"}]}
    stage.store.create(PODS, {"metadata": {"namespace": "default", "name": "agent"}, "spec": spec})
    db.delete_pod("db-1")
    await db.gone("db-1")
    assert await until(lambda: db.serves("db-1"), "its next pod") < 30
    assert requests(db) == [SMALL | {"memory": "4096Mi"}]


def refuse_our_requests(stage, instance):
    def quota(write):
        asks = write.plural == "pods" and write.verb == "create" and name_of(write.new) == instance
        return asks and write.new["spec"]["containers"][0].get("resources") and (403, "exceeded quota")

    stage.store.admission.append(quota)


@story()
async def test_a_pod_that_admission_refuses_does_without_our_requests(stage):
    db = await start(stage, 1)
    refuse_our_requests(stage, "db-1")
    db.delete_pod("db-1")
    await db.gone("db-1")
    assert await until(lambda: db.serves("db-1"), "its next pod") < 60
    assert requests(db) == [None]
    assert "a ResourceQuota or a LimitRange" in db.events("Sizing")[0]


@story()
async def test_so_does_a_primary_that_cloudnativepg_restarts(stage):
    db = await start(stage, 2)
    refuse_our_requests(stage, "db-1")
    db.change(env=[{"name": "TZ", "value": "UTC"}])
    await db.gone("db-1")
    assert await until(lambda: db.serves("db-1"), "its next pod") < 60
    assert (db.primary(), requests(db)) == ("db-1", [None, SMALL])


@story()
async def test_the_preview_shows_the_settings_of_a_known_size(stage):
    db = await start(stage, 1)

    async def sizing_of(size):
        plugins = [{"name": names.PLUGIN, "parameters": AUTO | {"instanceType": size}}]
        manifest = {"metadata": {"namespace": "default", "name": "db"}, "spec": {"plugins": plugins}}
        return (await preview(stage.api, stage.config, stage.clock(), [manifest]))[0].sizing

    assert await sizing_of("large") == {}
    other = Database(stage, "other").create(1)
    other.resize()
    await other.settled()
    said = await sizing_of("large")
    old = db.vms()
    edit(db, {}, **AUTO, instanceType="large")
    await db.leaves(old)
    (row,) = await db.rows()
    assert (said["shared_buffers"], said.items() <= row.sizing.items()) == ("8064MB", True)
