import signal

import pytest

from tests.harness.chaos import sigkill
from tests.harness.database import watched_database


@pytest.mark.thorough
def test_a_plugin_killed_while_it_releases_vms_leaves_none(sandbox):
    # No kill while VMs are bought: one that cuts a create short makes the shard lose that VM.
    sandbox.ensure_plugin()
    first = sandbox.plugin
    killer = sigkill.Killer(sandbox, seed=1, kills_per_step=2)
    with watched_database(sandbox) as db:
        db.create(2).settled()
        sigkill.delete(db, killer.until)
    assert first.returncode == -signal.SIGKILL
    sandbox.restart_plugin()  # the last one may not be answering yet
