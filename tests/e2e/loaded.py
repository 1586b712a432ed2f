"""Switchovers under pgbench's heaviest write load, so that their checkpoints have work to do."""

from contextlib import contextmanager
from dataclasses import replace

from tests.e2e import pgbench
from tests.e2e.application import EVERY_CLIENT
from tests.e2e.database import Database
from tests.e2e.events import EVENTS
from tests.e2e.surges import SURGES

# 300 MB of rows, all of which fit into the buffers.
SCALE, BUFFERS = 20, "512MB"
# Before the event. They dirty about a third of the table's pages.
TRANSACTIONS = 15_000


class LoadedDatabase(Database):
    """pgbench's clients end with the first switchover, as it never connects again."""

    def __init__(self, stack, **arguments):
        super().__init__(stack, postgresql={"parameters": {"shared_buffers": BUFFERS}}, **arguments)
        self._reports = []
        pgbench.initialise(stack, self._service("rw"), SCALE)

    @contextmanager
    def clients(self, names=EVERY_CLIENT):
        enough = self._transactions() + TRANSACTIONS
        with pgbench.running(self.stack, self._service("rw"), self._reports, heavy=True):
            self.stack.wait(lambda: self._transactions() >= enough, "pgbench's transactions")
            with super().clients(names):
                yield

    def _transactions(self):
        with self._connect(self.primary) as connection:
            return connection.execute("SELECT count(*) FROM pgbench_history").fetchone()[0]


SWITCHOVERS = {"resize": EVENTS["resize"], "notice": EVENTS["notice"], "surge": SURGES["resize-single-surge"]}
LOADED_EVENTS = {
    f"{name}-loaded": replace(event, title=f"{event.title}, under load", kind=LoadedDatabase)
    for name, event in (SWITCHOVERS | {"promote": EVENTS["promote"]}).items()
}
