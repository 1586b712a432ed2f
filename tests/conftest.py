import os
from itertools import cycle

import pytest

from tests.support.kube import new_plane
from tests.support.sandbox import Sandbox


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with new_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    """Shared, so undo what you change. No plugin runs until a test calls `ensure_plugin`."""
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as running:
        yield running


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the users of a control plane on one worker."""
    lanes = cycle(range(max(int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) - 1, 1)))
    for item in items:
        if "sandbox" in item.fixturenames and not hasattr(item.module, "sandbox"):
            group = f"sandbox-{next(lanes)}"
        elif shared := {"own_sandbox", "control_plane"}.intersection(item.fixturenames):
            group = min(shared)
        else:
            group = item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
