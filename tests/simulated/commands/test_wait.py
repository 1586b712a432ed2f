"""`wait` returns when the VMs are as wanted, and at no other time."""

import asyncio

import pytest
from click.testing import CliRunner

from cnpg_nstance import names
from cnpg_nstance.cli import main
from cnpg_nstance.commands.wait import wait_until_as_wanted
from cnpg_nstance.config.loader import CONFIGMAP
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import CONFIG_MAPS
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.serve.lease_note import Report
from cnpg_nstance.text.documents import digest
from tests.harness.virtual.fleet import renew
from tests.harness.virtual.story import Database, story
from tests.harness.virtual.surroundings import Beat, as_a_team, stop_plugin


async def wait(stage, timeout=1800, api=None, name="db"):
    await wait_until_as_wanted(api or as_a_team(stage), "default", name, timeout, print, stage.clock)


def live_types(stage):
    return [vm.instance_type for vm in stage.cloud.live()]


@story()
async def test_it_follows_each_edit_to_its_end(stage):
    db = Database(stage).create(1)
    await wait(stage)
    assert db.is_healthy()
    db.resize()
    await wait(stage)
    assert (db.types(), live_types(stage)) == (["large"], ["large"])
    db.set_parameters()  # only the plugin knows that the default is another type
    await wait(stage)
    assert live_types(stage) == ["small"]
    db.change(instances=2)
    await wait(stage)
    assert db.types() == ["small", "small"]
    db.annotate("cnpg.io/hibernation", "on")
    await wait(stage)
    assert live_types(stage) == []
    db.wake()
    await wait(stage)
    assert db.is_healthy()


@story()
async def test_an_edit_that_no_plugin_has_seen_is_not_done(stage):
    db = await Database(stage).start(1)
    stop_plugin(stage)
    await wait(stage, 0)
    for parameters, said in (({"revision": "2"}, "revision"), ({"vars.A": "b"}, "vars.A")):
        db.set_parameters(**parameters)
        with pytest.raises(UserError, match=f"(?s)Timed out.*{said}: .none. ->"):
            await wait(stage, 10)
    db.set_parameters()
    db.change(instances=2)
    with pytest.raises(UserError, match="asks for 2 instances"):
        await wait(stage, 0)


@story()
async def test_a_leader_must_prove_itself_and_a_new_one_gets_time_for_its_config(stage):
    db = await Database(stage).start(1)
    old, beat = db.vm("db-1"), Beat(stage)
    await wait(stage, 0, stage.api)
    beat.kill()  # its Lease looks held for 20 s more
    with pytest.raises(UserError, match="No replica of the plugin is leading"):
        await wait(stage, 0, stage.api)
    stage.process.crash()
    renew(stage, "may")
    Beat(stage)
    await wait(stage, api=stage.api)
    assert old.ended_by


@story()
async def test_a_fallback_type_and_an_excluded_zone_are_as_wanted_and_a_hold_is_named(stage):
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    db, parameters = Database(stage).create(1), {"instanceType": "large", "fallbackTypes": "small"}
    db.set_parameters(**parameters, shards="zone-a")
    await wait(stage)
    db.set_parameters(**parameters, shards="zone-b")
    await db.shows("ExcludedZone")
    await wait(stage, 0)
    assert db.types() == ["small"]

    db.annotate(names.PAUSE_ANNOTATION, "true")
    db.set_parameters(**parameters, revision="2")
    began = asyncio.get_running_loop().time()
    with pytest.raises(UserError, match=r"db-1 on db-vm\d: .*Paused"):
        await wait(stage, 20)
    assert asyncio.get_running_loop().time() - began < 22


@story()
async def test_it_fails_at_once_where_waiting_cannot_help(stage):
    db = Database(stage).create(1, plugin=False)
    for name in ("dbs", "no name,\x1b"):
        with pytest.raises(UserError, match=r"There is no Cluster .* The Clusters are db\."):
            await wait(stage, name=name)
    with pytest.raises(UserError, match="does not use"):
        await wait(stage)
    db.set_parameters(instanceTyp="large")
    with pytest.raises(UserError, match=r"^Unknown parameter"):
        await wait(stage)


@pytest.mark.parametrize("timeout", ["soon", "-1", "5x", "1m30", "", "nan"])
def test_a_bad_timeout_is_refused_with_an_example(timeout, tmp_path):
    result = CliRunner().invoke(main, ["wait", "db", f"--timeout={timeout}", f"--kubeconfig={tmp_path}/none"])
    assert (result.exit_code, "1h30m" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("options", "parameters", "reason"),
    [
        ({"storage": "local"}, {"instanceType": "large"}, "LocalVolume"),
        ({}, {"shards": "nowhere"}, "BadParameters"),
        ({}, {"template": "postgress"}, "CreateFailed"),
        ({}, {"instanceType": "lrge"}, "CreateFailed"),
    ],
)
@story()
async def test_it_gives_up_on_what_only_a_person_can_end(stage, options, parameters, reason):
    db = await Database(stage).start(2, **options)
    db.set_parameters(**parameters)
    with pytest.raises(UserError, match=f"(?s)^Waiting cannot help.*{reason}"):
        await wait(stage, 300)
    db.set_parameters()  # the reason stands until the plugin has seen this
    await wait(stage)


@story()
async def test_it_outlasts_a_type_that_is_sold_out(stage):
    db = await Database(stage).start(1)
    stage.faults.switch(Fault.SOLD_OUT, "large", on=True)
    asyncio.get_running_loop().call_later(200, stage.faults.switch, Fault.SOLD_OUT, "large", False)
    db.resize()
    await wait(stage)
    assert db.types() == ["large"]


@story()
async def test_a_config_that_the_plugin_has_not_read_or_cannot_apply_is_not_done(stage):
    await Database(stage).start(1)
    beat, read = Beat(stage), digest([{"tenant": "a"}])
    stored = {
        "metadata": {"namespace": "default", "name": CONFIGMAP},
        "data": {"config.yaml": "tenant: a # read"},
    }
    stage.store.create(CONFIG_MAPS, stored)
    beat.report(Report(config=read, misspelt={"otherr": "other"}))
    await wait(stage, 60, stage.api)
    beat.report(Report(config=read, misspelt={"postgress": "postgres"}))
    await asyncio.sleep(3)
    with pytest.raises(UserError, match=r"(?s)^Waiting cannot help.*postgress"):
        await wait(stage, api=stage.api)
    beat.report(Report(config=read))
    stage.store.patch(CONFIG_MAPS, "default", CONFIGMAP, {"data": {"config.yaml": "tenant: b"}})
    with pytest.raises(UserError, match=r"(?s)^Waiting cannot help.*has changed since"):
        await wait(stage, api=stage.api)


@story()
async def test_without_a_name_it_waits_for_every_cluster_that_uses_the_plugin(stage):
    with pytest.raises(UserError, match="No Cluster uses the plugin in namespace default"):
        await wait(stage, name="")
    first, second = [await Database(stage, name).start(1) for name in ("first", "second")]
    Database(stage, "plain").create(1, plugin=False)
    second.annotate(names.PAUSE_ANNOTATION, "true")
    first.resize()
    second.resize()
    with pytest.raises(UserError, match=r"(?s)Timed out.*default/second: second-1.*Paused") as raised:
        await wait(stage, 600, name="")
    assert "first" not in str(raised.value)
    second.annotate(names.PAUSE_ANNOTATION, None)
    Beat(stage)
    await wait_until_as_wanted(stage.api, "", "", 1800, print, stage.clock)
    assert live_types(stage) == ["large", "large"]
    first.set_parameters(instancetype="small")
    with pytest.raises(UserError, match="Cluster default/first: Unknown parameter"):
        await wait(stage, name="")


@story()
async def test_under_a_refused_config_one_cluster_is_done_with_a_warning_and_the_fleet_is_not(stage, capsys):
    await Database(stage).start(1)
    Beat(stage).report(Report(config="a", refused="limitz is an unknown key"))
    await wait(stage, 60, stage.api)
    assert "limitz" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"(?s)^Waiting cannot help.*limitz"):
        await wait(stage, api=stage.api, name="")
