"""A config that changes under a running plugin."""

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.kube.merge_patch import merged
from cnpg_nstance.kube.resources import LEASES
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from tests.harness.database import PATIENCE
from tests.harness.doctor import doctor
from tests.harness.replica import operators_replica


@pytest.mark.seconds(60)
def test_a_pause_a_mistake_and_a_new_shard_take_no_restart(db, sandbox):
    usual, file = yaml.safe_load(sandbox.folder.config.read_text()), sandbox.folder.state / "test-config.yaml"
    two_shards = {"shards": {"zone-c": None}}

    def write(changes):
        file.write_text(yaml.safe_dump(merged(usual, changes)))

    def term():
        spec = sandbox.kube.get(LEASES, NAMESPACE, names.LEASE)["spec"]
        return spec["holderIdentity"], spec["acquireTime"]

    with operators_replica(sandbox, config=two_shards) as plugin, plugin.always_answering():
        db.create(1).settled()
        first, nodes = term(), db.nodes()
        write(
            two_shards
            | {"namespaces": {db.namespace: {"pause": True}}, "templates": {"postgres": {"revision": "2"}}}
        )
        assert f"namespaces.{db.namespace}.pause" in db.waits_for("Paused")

        write(two_shards | {"pauze": False})
        plugin.wait(lambda: plugin.metric("config_refused"), "the refusal")
        db.wait(lambda: "pauze" in sandbox.run("status").stderr, "status to name the mistake")
        assert doctor(sandbox).lines("FAIL", "keeps the last good one", "pauze")
        write(two_shards | {"tenant": "other"})
        db.wait(lambda: "tenant cannot change" in sandbox.run("status").stderr, "the next refusal")
        assert ("Paused" in db.waits(), db.nodes(), len(db.vms())) == (True, nodes, 1)

        write({"templates": {"postgres": {"revision": "2"}}})
        assert sandbox.run("wait", "--all", "-n", db.namespace, f"--timeout={PATIENCE}s").returncode == 0
        assert db.nodes() != nodes
        other = db.sibling("other").create(1, {"shards": "zone-c"}).settled(other_vms=1)
        assert other.zones() == {"other-1": "zone-c"}
        assert (plugin.metric("config_refused"), sandbox.run("status").stderr, term()) == (0, "", first)
    sandbox.ensure_plugin()
