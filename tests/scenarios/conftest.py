"""One suite for both operators: the stand-in, or the real one when CNPG_MANAGER names its program."""

import pytest

from tests.support.database import watched_database


@pytest.fixture
def db(sandbox):
    sandbox.ensure_plugin()
    logged = sandbox.plugin_log.stat().st_size
    with watched_database(sandbox) as database:
        yield database
    assert b'"traceback"' not in sandbox.plugin_log.read_bytes()[logged:]
