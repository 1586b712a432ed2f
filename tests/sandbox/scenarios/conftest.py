"""One suite for both operators: the stand-in, or the real one when CNPG_MANAGER names its program."""

import pytest

from cnpg_nstance.kube.resources import SECRETS
from tests.harness.database import watched_database
from tests.harness.wait import wait_for


@pytest.fixture
def db(sandbox):
    sandbox.ensure_plugin()
    # Only one shard can register us, and the test may be about to take it down.
    wait_for(lambda: sandbox.kube.get(SECRETS, "cnpg-system", "nstance-operator-cert"), "registration")
    logged = sandbox.plugin_log.stat().st_size
    with watched_database(sandbox) as database:
        yield database
    assert b'"traceback"' not in sandbox.plugin_log.read_bytes()[logged:]
