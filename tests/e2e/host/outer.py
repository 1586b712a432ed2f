"""The outer namespaces, which hold a whole run. They have no route out, and end with their first process."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec

from cnpg_nstance.errors import UserError
from tests.e2e.host import assets, cache, cgroups, preflight, runs

# The run's folder as seen from inside, where paths must be short enough for sockets.
RUN = Path("/run/e2e")
# Timelines and logs, which outlast the run.
REPORTS = Path(__file__).parents[3] / "build" / "e2e"

_NAMESPACES = ("--net", "--mount", "--pid", "--ipc", "--uts", "--fork", "--kill-child", "--mount-proc")
_SETUP = f"""
mount -t tmpfs tmpfs /run
mount --mkdir --bind "$1" {RUN}
mkdir {RUN}/tmp
chroot "$2" ip link set lo up
echo 1 >/proc/sys/net/ipv4/ip_forward
shift 2
"$@"
"""


def is_inside():
    return assets.VARIABLE in os.environ


def run_inside(argv):
    """Prepares what the stack needs, runs the command inside, and exits with its status."""
    if problem := preflight.problem():
        sys.exit(problem)
    try:
        sys.exit(_run(argv))
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run(argv):
    with ExitStack() as stack:
        with runs.exclusive():
            others = runs.sweep()
            prepared = assets.prepare()
            if not others:
                cache.drop_unused()
            folder = stack.enter_context(runs.new_run())
        # Tests and control planes share a group. Starved of CPU, they would make every Lease time out.
        cgroups.create(group := runs.group_of(folder, "outer"))
        cgroups.weigh(group, 16)
        # No proxy, kubeconfig or PostgreSQL setting of the user's applies in there.
        env = {
            name: os.environ[name]
            for name in ("PATH", "TERM", "XDG_CACHE_HOME", "HOME", "PGBOUNCER")
            if name in os.environ
        }
        env |= {assets.VARIABLE: msgspec.json.encode(prepared).decode(), "TMPDIR": f"{RUN}/tmp"}
        env |= {"GRPC_VERBOSITY": "ERROR", "GRPC_ENABLE_FORK_SUPPORT": "0"}
        command = [
            *cgroups.joining(group),
            *("setpriv", "--pdeathsig=KILL", "unshare", *_NAMESPACES),
            *("sh", "-ec", _SETUP, "-", folder, prepared.node_root, *argv),
        ]
        process = stack.enter_context(subprocess.Popen(command, env=env))
        stack.callback(process.kill)
        return process.wait()
