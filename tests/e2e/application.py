"""The tests' side of the clients: starting and stopping them, and reading their journal."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import groupby

import msgspec

from tests.e2e import clients
from tests.e2e.referee import Try

EVERY_CLIENT = ("held", "fresh", "idle", "reader")

_DECODER = msgspec.json.Decoder(Try)


class Application:
    def __init__(self, stack, name="clients"):
        self._stack = stack
        self._journal = stack.logs / f"{name}.jsonl"
        self._journal.touch()
        self._tries, self._offset = [], 0

    @property
    def tries(self):
        with self._journal.open("rb") as journal:
            journal.seek(self._offset)
            lines, _, _ = journal.read().rpartition(b"\n")
        if lines:
            self._offset += len(lines) + 1
            self._tries += _DECODER.decode_lines(lines)
        return self._tries

    def forget(self):
        """So that the next verdict is of the next event alone."""
        self.tries.clear()

    @contextmanager
    def running(self, names, *, writes, reads, vm=None):
        """The block begins once each client has been served. `writes` and `reads` are connection strings.

        They run on an ordinary Node, or on this VM.
        """
        settings = json.dumps({"clients": names, "writes": writes, "reads": reads})
        enter = ["nsenter", f"--net={(vm or self._stack.workers[0]).network_namespace}"]
        earlier = len(self.tries)
        with self._journal.open("ab") as journal:
            argv = [*enter, sys.executable, clients.__file__, settings]
            process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=journal)
        try:
            self.await_service(names)
            yield
        except BaseException:
            process.kill()
            raise
        finally:
            process.communicate()
            self._note_changes([each for each in self.tries[earlier:] if each.client in names])
        assert process.returncode == 0, "the clients crashed"

    def await_service(self, names):
        """Until each of these clients has had a success that it asked for from now on."""
        now = time.monotonic()
        self._stack.wait(
            lambda: {each.client for each in self.tries if each.sent > now and not each.error} >= set(names),
            f"the clients {', '.join(names)} to be served",
        )

    def _note_changes(self, tries):
        def state(each):
            # The readers change replicas all the time.
            return each.error or (f"commits on {each.server}" if each.serial else "served")

        for client in {each.client for each in tries}:
            for text, run in groupby((each for each in tries if each.client == client), state):
                self._stack.timeline.note("client", f"{client}: {text}", at=next(run).done)
