"""An event loop with no I/O, whose clock jumps to the next timer."""

import asyncio
from contextvars import ContextVar

EPOCH = 1_800_000_000
_SPIN_LIMIT = 20_000
# A shorter wait is a request on its way, which is never held up.
_LATENCY_LIMIT = 0.01

# A dictionary, as an ordered set, that every task started in this context is added to.
TASKS = ContextVar("tasks", default=None)


class Stuck(Exception):
    """The code under test waits for nothing, or spins without ever waiting."""


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._selector = self
        self._clock_resolution = 1e-7
        self._now = 0.0
        self._spins = 0
        # Seconds by which the plugin's timers may fire late just now, so that its idle polls come together.
        self.slack = lambda: 0

    def time(self):
        return self._now

    def date(self):
        return EPOCH + self._now

    def select(self, timeout):
        self._spins = 0 if timeout else self._spins + 1
        if timeout is None or self._spins > _SPIN_LIMIT:
            raise Stuck(f"time stands still at {self._now:.3f} s")
        if timeout > _LATENCY_LIMIT and (slack := self.slack()) > timeout:
            timeout = min([slack, *(when - self._now for when in self._timers_of_the_world())])
        self._now += timeout
        return ()

    def _timers_of_the_world(self):
        return (
            each.when() for each in self._scheduled if not each.cancelled() and TASKS not in each._context
        )

    def create_task(self, coro, *, context=None, **options):
        task = super().create_task(coro, context=context, **options)
        if (tasks := TASKS.get() if context is None else context.get(TASKS)) is not None:
            tasks[task] = None
            task.add_done_callback(tasks.pop)
        return task

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
