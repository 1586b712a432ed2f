"""What the tests of early failovers share."""

from cnpg_nstance.kube.nodes import OUT_OF_SERVICE
from cnpg_nstance.kube.resources import NODES
from cnpg_nstance.sandbox.objects import taint_keys
from tests.harness.virtual.script import holds_for

# Just short of when Kubernetes gives up on a Node.
EARLY_SECONDS = 48


def is_written_off(db, node):
    found = db.store.get(NODES, "", node)
    return not found or OUT_OF_SERVICE.key in taint_keys(found)


async def assert_left_alone(db, seconds=EARLY_SECONDS):
    uid, node = db.pod("db-1")["metadata"]["uid"], db.node("db-1")

    def untouched():
        same_pod = db.serves("db-1") and db.pod("db-1")["metadata"]["uid"] == uid
        return same_pod and db.target() == "db-1" and not is_written_off(db, node)

    assert await holds_for(seconds, untouched)
    assert db.stage.referee.violations == []
