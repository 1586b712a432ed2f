"""pgbench, from the PostgreSQL image's files, and what its report says."""

import re
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CLIENTS = 4
_PER_SECOND = 20
TABLE = "CREATE TABLE pgbench (client int)"
# Each client spends about half of its time inside a transaction, so that a pause has some to wait for.
_SCRIPT = "BEGIN;\nINSERT INTO pgbench VALUES (:client_id);\n\\sleep 100 ms\nCOMMIT;\n"


@dataclass(frozen=True)
class Report:
    committed: int
    # pgbench's own count, plus the one that each aborted client was in, which pgbench leaves out.
    failed: int
    # Clients that lost their connection or got an error. They never come back.
    aborted: int

    @classmethod
    def parse(cls, output):
        committed = re.search(r"^number of transactions actually processed: (\d+)", output, re.M)
        failed = re.search(r"^number of failed transactions: (\d+)", output, re.M)
        assert committed, f"pgbench gave no report:\n{output}"
        assert failed, f"pgbench gave no report:\n{output}"
        aborted = len(set(re.findall(r"\bclient (\d+) (?:script \d+ )?aborted", output)))
        assert bool(aborted) == ("Run was aborted" in output), f"pgbench ended in an unknown way:\n{output}"
        return cls(int(committed[1]), int(failed[1]) + aborted, aborted)


def initialise(stack, address, scale):
    """The tables of its built-in script."""
    argv = _command(stack, "--initialize", "--init-steps=dtGp", f"--scale={scale}", "--quiet", address)
    subprocess.run(argv, check=True, capture_output=True)


def _command(stack, *arguments):
    """In an ordinary Node's network."""
    root = Path(stack.assets.postgres_root)
    (program,) = root.glob("usr/lib/postgresql/*/bin/pgbench")
    enter = ["nsenter", f"--net={stack.workers[0].network_namespace}", "chroot", root]
    return [*enter, f"/{program.relative_to(root)}", *arguments]


@contextmanager
def running(stack, address, reports, heavy=False):
    """Our script at a fixed rate, or the built-in one flat out. Its Report is added to `reports`."""
    load = [] if heavy else ["--file=-", f"--rate={_PER_SECOND}"]
    argv = _command(stack, "--no-vacuum", f"--client={CLIENTS}", "--time=86400", *load, address)
    log = stack.logs / f"pgbench-{len(reports) + 1}.log"
    with log.open("w") as output:
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=output, stderr=output, text=True)
    try:
        with process.stdin:
            process.stdin.write(_SCRIPT)
        yield
        # The signal by which its time runs out. Any other would end it without a report.
        process.send_signal(signal.SIGALRM)
        stack.wait(lambda: process.poll() is not None, "pgbench to end")
    finally:
        process.kill()
        process.wait()
    reports.append(Report.parse(log.read_text()))
    stack.timeline.note("client", f"pgbench: {reports[-1]}")
