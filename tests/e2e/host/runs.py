"""A run's folder and cgroups, which are all that can outlast its processes.

A janitor process removes them when the run ends, however it ends. If it is killed too, the next run does.
"""

import fcntl
import json
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.host import cgroups
from tests.e2e.host.cache import CACHE

RUNS = CACHE / "runs"
PREFIX = "cnpg-nstance-e2e-"


@contextmanager
def exclusive():
    """Keeps other runs from preparing, starting or sweeping meanwhile."""
    RUNS.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def new_run():
    """Yields the run's folder. Enter it under `exclusive`."""
    folder = RUNS / f"{PREFIX}{secrets.token_hex(4)}"
    folder.mkdir()
    with (folder / "cgroups.json").open("w") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        # The record comes first, so that no cgroup exists that a sweep would not find.
        json.dump(list(map(str, cgroups.folders(folder.name))), record)
        record.flush()
        # It shares the lock, and wakes when the kernel closes our end of its standard input.
        with subprocess.Popen(
            [sys.executable, "-m", __name__, folder],
            stdin=subprocess.PIPE,
            pass_fds=[record.fileno()],
            start_new_session=True,
        ):
            cgroups.create(group_of(folder))
            yield folder


def group_of(folder, *below):
    recorded = json.loads((folder / "cgroups.json").read_text() or "[]")
    return [Path(each, *below) for each in recorded]


def sweep():
    """Removes what dead runs have left, and returns whether another is alive. Call it under `exclusive`."""
    others = False
    for folder in RUNS.iterdir():
        try:
            with (folder / "cgroups.json").open("a") as record:
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)
        except (BlockingIOError, FileNotFoundError):  # it runs, or its janitor is at work
            others = True
    return others


def _remove(folder):
    cgroups.remove(group_of(folder))
    # The record goes last: it holds the lock that keeps a sweep away.
    for each in filter(Path.is_dir, folder.iterdir()):
        shutil.rmtree(each)
    shutil.rmtree(folder)


if __name__ == "__main__":
    sys.stdin.read()
    _remove(Path(sys.argv[1]))
