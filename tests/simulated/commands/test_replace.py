"""What `replace` stores and says, with --now, --cancel and --node."""

import asyncio

import pytest
from click.testing import CliRunner

from cnpg_nstance import names
from cnpg_nstance.cli import main
from cnpg_nstance.commands import replace_outcome
from cnpg_nstance.commands.cluster_objects import read_listing
from cnpg_nstance.commands.replace import ask_for_replacement, cancel_replacement, find_on_node
from cnpg_nstance.config.model import Defaults
from cnpg_nstance.config.window import parse_window
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import NODES, POSTGRES_MACHINES
from tests.harness.virtual.fleet import window
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, bought, set_config, story
from tests.harness.virtual.surroundings import as_a_team, stop_plugin


async def ask(stage, now=False):
    api = as_a_team(stage)
    before = await read_listing(api, "default", "db")
    await ask_for_replacement(api, "default", "db-1", assume_lost=False, now=now)
    return " ".join(
        await replace_outcome.after_request(api, before, "db-1", stage.clock(), plugin_may_answer=True)
    )


async def cancel(stage):
    api = as_a_team(stage)
    before = await read_listing(api, "default", "db")
    assert await cancel_replacement(api, before, "db-1")
    return " ".join(await replace_outcome.after_cancellation(api, before, "db-1", plugin_may_answer=True))


@story()
async def test_it_names_a_pause_and_the_configs_window_and_now_goes_past_both(stage):
    text, opens, _ = window(stage, 600, 60)
    set_config(stage, defaults=Defaults("postgres", "small", maintenance_window=parse_window(text)))
    db = await Database(stage).start(1)
    old = db.vms()
    assert parse_window(text).show(opens) in await ask(stage)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    assert "held (Paused)" in await ask(stage)
    assert await holds_for(60, lambda: len(bought(stage)) == 1)
    assert "nothing holds it" in await ask(stage, now=True)
    assert "nothing holds it" in await ask(stage)
    await db.leaves(old)


@story()
async def test_without_the_plugin_it_soon_says_what_the_cluster_shows(stage):
    db = await Database(stage).start(1)
    stop_plugin(stage)
    assert "has not answered" in await asyncio.wait_for(ask(stage), 6)
    text, opens, _ = window(stage, 600, 60)
    db.set_parameters(maintenanceWindow=text)
    assert parse_window(text).show(opens) in await ask(stage)


@story()
async def test_cancelling_in_time_leaves_no_trace_and_says_what_else_moves_it(stage):
    db = await Database(stage).start(1)
    pod = db.pod("db-1")["metadata"]["uid"]
    await ask(stage, now=True)
    assert await cancel(stage) == ""
    await db.settled()
    [record] = stage.store.all(POSTGRES_MACHINES)
    assert "replace" not in record["spec"]
    assert names.REPLACE_ANNOTATION not in record["metadata"].get("annotations", {})
    assert (db.pod("db-1")["metadata"]["uid"], len(stage.cloud.live())) == (pod, 1)
    assert not await cancel_replacement(stage.api, await read_listing(stage.api, *db.key), "db-1")

    db.resize()
    await ask(stage)
    assert "still due to move: instanceType: small -> large" in await cancel(stage)


@pytest.mark.parametrize("moment", ["stopped", "arrived"])
@story()
async def test_cancelling_too_late_says_so(stage, moment):
    db = await Database(stage).start(1)
    node = db.node("db-1")
    await ask(stage)
    await until(db.fences if moment == "stopped" else lambda: db.node("db-1") not in ("", node), moment)
    with pytest.raises(UserError, match="Too late: db-1 has " + ("been" if moment == "stopped" else "left")):
        await cancel(stage)
    await db.settled()
    assert len(stage.cloud.live()) == 1


@story()
async def test_on_an_ordinary_node_the_request_stands_on_the_pod(stage):
    db = Database(stage).create(1, plugin=False)
    await until(lambda: db.serves("db-1"), "the instance")
    db.annotate(names.PAUSE_ANNOTATION, "true")
    db.set_parameters()
    await db.shows("NeedsApproval")
    said = await ask(stage)
    assert ("Paused" in said, "NeedsApproval" in said) == (True, False)
    await cancel(stage)
    await db.shows("NeedsApproval")
    found = await find_on_node(stage.api, db.node("db-1"), "other", everywhere=True, any_vm=False)
    assert found == [("default", "db-1")]
    assert "nothing holds it" in await ask(stage, now=True)
    await db.settled()


@story()
async def test_a_node_stands_for_the_instance_on_it(stage):
    async def find(node, any_vm=False):
        return await find_on_node(as_a_team(stage), node, "default", everywhere=True, any_vm=any_vm)

    db = await Database(stage).start(1)
    assert await find(db.node("db-1")) == [("default", "db-1")]
    assert await find(db.node("db-1"), any_vm=True) == [("default", "db-vm1")]
    for node in ("worker-a", ""):
        with pytest.raises(UserError, match="No instance that uses the plugin in namespace default"):
            await find(node)
    await ask(stage)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    await asyncio.sleep(60)
    [empty] = [vm.node for vm in bought(stage) if vm.node != db.node("db-1")]
    assert stage.store.get(NODES, "", empty)
    with pytest.raises(UserError, match="the VM of db-vm2"):
        await find(empty)


@pytest.mark.parametrize("words", ["", "db-1 --node n", "db-1 --now --cancel", "db-1 --cancel --assume-lost"])
def test_flags_that_contradict_each_other_are_refused(words, tmp_path):
    result = CliRunner().invoke(main, ["replace", *words.split(), f"--kubeconfig={tmp_path}/none"])
    assert result.exit_code == 2
