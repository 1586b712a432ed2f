"""How both operators treat a plugin."""

from cnpg_nstance.kube.resources import PODS
from tests.harness.sandbox import SECOND_PLUGIN

PLUGINS = [{"name": SECOND_PLUGIN}]


def tolerate(obj):
    return (
        [{"op": "add", "path": "/spec/tolerations", "value": [{"key": "x"}]}] if obj["kind"] == "Pod" else []
    )


def test_only_advertised_verbs_are_called_and_patches_apply(db, sandbox):
    with sandbox.second_plugin(tolerate) as plugin:
        db.create(1, plugins=PLUGINS).healthy()
    assert list(dict.fromkeys(plugin.calls)) == [
        ("CREATE", "Job", "db-1-initdb"),
        ("EVALUATE", "Pod", "db-1"),
        ("CREATE", "Pod", "db-1"),
    ]
    assert db.pods()["db-1"]["spec"]["tolerations"][0]["key"] == "x"


def test_a_failing_pre_hook_shows_in_the_phase_and_blocks_a_failover(db, sandbox):
    with sandbox.second_plugin() as plugin:
        db.create(2, plugins=PLUGINS).healthy()
        plugin.refusal = "not today"
        db.annotate("example.com/poke", "1")
        db.wait(lambda: "not today" in db.status().get("phaseReason", ""), "the plugin's words")
        db.kube.delete(PODS, db.namespace, "db-1")
        db.wait(lambda: db.status().get("danglingPVC") == ["db-1"], "the operator to miss the primary")
        assert db.status()["targetPrimary"] == "db-1"
        plugin.refusal = ""
        db.annotate("example.com/poke", "2")
        db.healthy(lambda: db.status()["currentPrimary"] == "db-2")


def test_nothing_starts_while_a_plugin_is_down_or_unknown(db):
    db.create(1, plugins=PLUGINS)
    db.wait(lambda: "error while interacting" in db.status().get("phase", ""), "the plugin error")
    db.change(plugins=[{"name": "nobody.example"}])
    db.wait(lambda: "unknown plugin" in db.status()["phase"], "the unknown plugin")
    assert not db.all(PODS)
    db.change(plugins=[{"name": "nobody.example", "enabled": False}])
    db.healthy()
