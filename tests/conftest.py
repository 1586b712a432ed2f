import gc
import os
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.harness.kube import new_plane
from tests.harness.sandbox import Sandbox

# What a test in the shared sandbox takes, unless its mark `seconds` says otherwise.
USUAL_SECONDS = 20
# The folders of tests/sandbox, those with the longest tests first.
WAITING = ("scenarios", "world", "clusterapi", "serve", "install", "doctor")
_SHARED_SANDBOX = ExitStack()


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with new_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    """Shared, so undo what you change. No plugin runs until a test calls `ensure_plugin`."""
    with _SHARED_SANDBOX:
        yield _SHARED_SANDBOX.enter_context(Sandbox(tmp_path_factory.mktemp("sandbox")))


def pytest_collection_finish():
    """What is loaded by now stays, so the garbage collector need not walk it again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A run that names no path leaves the `thorough` tests out, so that CI keeps to its time."""
    if config.args_source is not config.ArgsSource.ARGS and not config.option.keyword:
        left_out = {item for item in items if item.get_closest_marker("thorough")}
        config.hook.pytest_deselected(items=[item for item in items if item in left_out])
        items[:] = [item for item in items if item not in left_out]
    _deal(items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Ends a worker's shared sandbox with its last test there. An idle one takes a tenth of a core."""
    try:
        return (yield)
    finally:
        if _is_in_a_lane(item) and not (nextitem and _is_in_a_lane(nextitem)):
            _SHARED_SANDBOX.close()


def _is_in_a_lane(item):
    return any(mark.args[0].startswith("sandbox-lane") for mark in item.iter_markers("xdist_group"))


def _deal(items):
    """Forms the groups that each stay on one worker, and puts them in the order that they are dealt in.

    All that waits starts early. Tests that only compute come last, so that no core idles while a sandbox
    finishes.
    """
    if not (workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))):
        return
    lanes = Counter({f"sandbox-lane-{number}": 0 for number in range(max(workers // 2, 1))})
    places = {item: _place(item, lanes) for item in items}
    sizes = Counter(group for _, group in places.values())
    for item, (_, group) in places.items():
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: (places[item][0], -sizes[places[item][1]]))


def _place(item, lanes):
    """Its turn and its group. `lanes` has the seconds that each shared sandbox has been given so far."""
    folders = item.nodeid.partition("::")[0].split("/")[1:-1]
    folder, file = (
        "".join(folders[1:2]) if folders[:1] == ["sandbox"] else "",
        "-".join([*folders, item.path.stem]),
    )
    if "sandbox" in item.fixturenames and not hasattr(item.module, "sandbox"):
        lane, mark = min(lanes, key=lanes.get), item.get_closest_marker("seconds")
        lanes[lane] += mark.args[0] if mark else USUAL_SECONDS
        return 0, lane
    if shared := {"own_sandbox", "control_plane"}.intersection(item.fixturenames):
        return 1, min(shared)
    return 2 + (WAITING.index(folder) if folder in WAITING else len(WAITING)), file
