"""A run's control groups: one folder in each hierarchy, with a subfolder for each VM."""

import os
import time
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
# Those that a kubelet needs under cgroup v1.
_CONTROLLERS = {"cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids"}
_REMOVAL_SECONDS = 60


def is_v2():
    return (_ROOT / "cgroup.controllers").exists()


def folders(name):
    """Where a run's group goes: below our own, but for v2, where a group with processes has no children."""
    if is_v2():
        return [_ROOT / name]
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return [
        Path(f"{_ROOT}/{controllers}/{ours}/{name}")
        for _, controllers, ours in rows
        if _CONTROLLERS.intersection(controllers.split(","))
    ]


def create(group):
    for folder in group:
        if is_v2() and folder.parent != _ROOT:
            offered = (folder.parent / "cgroup.controllers").read_text().split()
            (folder.parent / "cgroup.subtree_control").write_text(" ".join(f"+{each}" for each in offered))
        folder.mkdir()
        if not is_v2() and (folder / "cpuset.cpus").exists():
            # A new cpuset has no CPUs, and so takes no process.
            for name in ("cpuset.cpus", "cpuset.mems"):
                (folder / name).write_text((folder.parent / name).read_text())
            (folder / "cgroup.clone_children").write_text("1")


def weigh(group, times):
    """Under load, it gets this many times the CPU of a group beside it."""
    for folder in group:
        for name, usual in (("cpu.shares", 1024), ("cpu.weight", 100)):
            if (folder / name).exists():
                (folder / name).write_text(str(usual * times))


def processes(group):
    """Those of the groups below it too."""
    pids = set()
    for folder, _, _ in os.walk(group[0]):
        with suppress(OSError):  # a container has ended meanwhile
            pids.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
    return pids


def freeze(group, on):
    for folder in group:
        for name, values in (("freezer.state", ("THAWED", "FROZEN")), ("cgroup.freeze", ("0", "1"))):
            if (folder / name).exists():
                (folder / name).write_text(values[on])


def joining(group):
    """The start of a command line that runs its rest in this group."""
    script = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
    return ["sh", "-ec", script, "-", *map(str, group), "--"]


def remove(group):
    """Waits for its killed processes to end, since only an empty group can go."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    while left := [folder for folder in group if folder.exists()]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the cgroup {left[0]} still has processes")
        for folder in left:
            for path, _, _ in os.walk(folder, topdown=False):
                with suppress(OSError):
                    os.rmdir(path)
        time.sleep(0.05)
