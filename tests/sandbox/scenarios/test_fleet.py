"""Running a fleet: patches in a window, `kubectl drain`, fallback types and teams."""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from cnpg_nstance.sandbox.processes import Children
from tests.harness.database import watched_database


def types(db):
    """By instance."""
    of_node = {vm["node"]: vm["instance_type"] for vm in db.vms()}
    return {instance: of_node[node] for instance, node in db.nodes().items()}


@pytest.fixture
def kubectl_drain(sandbox, tmp_path):
    """Starts the command for a Node, and returns it."""
    command = [sandbox.kubectl, f"--kubeconfig={sandbox.kubeconfig}", "drain", "--delete-emptydir-data"]
    with closing(Children(tmp_path)) as children:
        yield lambda node: children.start(node, [*command, node], env={"HOME": str(tmp_path)})


def finishes(db, drain):
    db.wait(lambda: drain.process.poll() is not None, "the drain to finish")
    assert drain.process.returncode == 0, drain.output()


@pytest.mark.thorough
def test_a_patch_waits_for_its_window_and_keeps_the_size(db, sandbox):
    day = datetime.now(ZoneInfo("Asia/Tokyo")) + timedelta(days=3)
    db.create(2, {"maintenanceWindow": f"{day:%a} 02:00-06:00 Asia/Tokyo"}).settled()
    nodes, mark = db.nodes(), db.watcher.mark()
    sandbox.restart_plugin(
        config={"templates": {"postgres": {"revision": "2"}}, "defaults": {"instanceType": "large"}}
    )
    assert f"next opens {day:%a %Y-%m-%d} 02:00 Asia/Tokyo" in db.waits_for("OutsideWindow")
    assert (len(db.watcher.ledger()), db.watcher.since(mark).stopped) == (2, [])

    opens, closes = (datetime.now(UTC) + timedelta(hours=hours) for hours in (-1, 1))
    db.ask_for(maintenanceWindow=f"daily {opens:%H:%M}-{closes:%H:%M}")
    db.moved_from(nodes.values())
    story = db.watcher.since(mark)
    assert (story.stopped, story.primaries, story.most_down) == (["db-2", "db-1"], ["db-2"], 1)
    assert [vm["instance_type"] for vm in db.watcher.ledger()] == ["small"] * 4


def test_a_single_instance_blocks_a_drain_until_it_may_be_replaced(db, kubectl_drain):
    node, mark = db.create(1).settled().nodes()["db-1"], db.watcher.mark()
    drain = kubectl_drain(node)
    message = db.waits_for("NodeCordoned")
    assert f"`cnpg-nstance replace db-1 -n {db.namespace}`, as onDrain: replace would do" in message
    db.wait(lambda: "disruption budget" in drain.output(), "the eviction to be refused")
    assert (len(db.watcher.ledger()), db.watcher.since(mark).stopped) == (1, [])

    db.ask_for(onDrain="replace")
    finishes(db, drain)
    db.moved_from([node])
    assert (len(db.watcher.ledger()), db.watcher.since(mark).stopped) == (2, ["db-1"])


@pytest.mark.thorough
def test_a_drained_replica_waits_for_its_node_or_is_replaced(db, kubectl_drain):
    node, zones, mark = db.create(2).settled().nodes()["db-2"], db.zones(), db.watcher.mark()
    finishes(db, kubectl_drain(node))
    advice = f"db-2 waits for it. Run `kubectl uncordon {node}`"
    db.wait(lambda: advice in db.waits().get("NodeCordoned", ""), "the way to go on")
    db.cordon(node, False)
    db.settled()
    assert len(db.watcher.ledger()) == 2

    db.ask_for(onDrain="replace")
    finishes(db, kubectl_drain(node))
    db.moved_from([node])
    story = db.watcher.since(mark)
    assert (story.stopped, story.primaries) == (["db-2", "db-2"], [])
    assert (len(db.watcher.ledger()), db.zones()) == (3, zones)


@pytest.mark.thorough
def test_a_fallback_type_serves_until_the_next_move(db, sandbox):
    with sandbox.fault("sold_out", "large"):
        db.create(1, {"instanceType": "large", "fallbackTypes": "small"}).settled()
    assert types(db) == {"db-1": "small"}
    told = "of the fallback type small in place of large"
    db.wait(lambda: any(told in message for _, message in db.events()), "an Event to name both types")

    # The wanted type can be had again, which moves nothing.
    node = db.nodes()["db-1"]
    db.change(instances=2)
    db.settled(lambda: len(db.pods()) == 2)
    assert types(db) == {"db-1": "small", "db-2": "large"}

    db.replace("db-1")
    db.moved_from([node])
    assert types(db) == {"db-1": "large", "db-2": "large"}


@pytest.mark.thorough
def test_a_team_has_its_own_defaults_and_rules(db, sandbox):
    glob = f"{db.namespace[:-1]}*"
    team = {"defaults": {"instanceType": "large"}, "allow": {"shards": ["zone-b"]}, "limits": {"machines": 1}}
    sandbox.restart_plugin(config={"allow": {"subnet_pools": ["default"]}, "namespaces": {glob: team}})
    db.create(1, {"subnetPool": "default"}).settled()
    assert (types(db), db.zones()) == ({"db-1": "large"}, {"db-1": "zone-b"})

    def refusal(name, reason, **parameters):
        refused = db.sibling(name).create(1, parameters)
        return refused.wait(lambda: dict(refused.events()).get(reason), f"the Event {reason}")

    message = refusal("far", "BadParameters", shards="zone-a")
    assert '"zone-a"' in message
    assert f"namespaces.{glob}.allow.shards in the plugin's config, which lists zone-b" in message
    message = refusal("exposed", "BadParameters", subnetPool="public")
    assert '"public"' in message
    assert " allow.subnet_pools in the plugin's config, which lists default" in message
    assert f"namespaces.{glob}.limits.machines is 1" in refusal("second", "LimitReached")
    assert len(db.watcher.ledger()) == 1

    with watched_database(sandbox) as outsider:
        outsider.create(1, {"shards": "zone-a"}).settled()
        assert (types(outsider), outsider.zones()) == ({"db-1": "small"}, {"db-1": "zone-a"})
