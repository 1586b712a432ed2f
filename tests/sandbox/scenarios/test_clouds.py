"""Each cloud's habits, under the real API server and the shipped role. The details are in simulated/."""

import pytest

from cnpg_nstance.kube.resources import NODES
from tests.harness.database import watched_database
from tests.harness.sandbox import Sandbox


@pytest.mark.parametrize("cloud", ["aws", "gcp", "proxmox"])
@pytest.mark.thorough
def test_an_instance_is_created_resized_drained_healed_and_deleted(tmp_path, cloud):
    with Sandbox(tmp_path, f"--cloud={cloud}") as sandbox:
        sandbox.start_plugin()
        with watched_database(sandbox) as db:
            # As CloudNativePG recommends for dedicated Nodes.
            role = "node-role.kubernetes.io/postgres"
            tolerations = [{"key": role, "operator": "Exists", "effect": "NoSchedule"}]
            db.create(1, affinity={"nodeSelector": {role: ""}, "tolerations": tolerations}).settled()
            for event in (lambda node: db.ask_for(template="postgres-large"), sandbox.drain, sandbox.kill):
                event(node := db.nodes()["db-1"])
                db.moved_from([node])
            assert "WriteRefused" not in dict(db.events())
            db.delete()
            db.wait(lambda: not db.records() and len(db.kube.list(NODES)) == 3, "the records and Nodes to go")
            assert (db.vms(), sandbox.groups()) == ([], [])
