"""An event loop with no I/O, whose clock jumps to the next timer.

A story makes some ten thousand callbacks, so their way through the loop is cut to what a test needs. They
run in the same order as in asyncio's own loop.
"""

import asyncio
from contextvars import ContextVar, copy_context
from heapq import heapify, heappop, heappush

EPOCH = 1_800_000_000
_SPIN_LIMIT = 20_000
# A shorter wait is a request on its way, or a pause within a survey, and is never held up.
_LATENCY_LIMIT = 0.51
# Timers that are this close fire together.
_RESOLUTION = 1e-7
# Above this many timers, the cancelled ones are swept out once they are the greater half.
_SWEEP_ABOVE = 100

# A dictionary, as an ordered set, that every task started in this context is added to.
TASKS = ContextVar("tasks", default=None)


class Stuck(Exception):
    """The code under test waits for nothing, or spins without ever waiting."""


class _Call:
    __slots__ = ("args", "callback", "context")

    def cancel(self):
        self.callback = self.args = None


class _Timer(float):
    """It is its own time, which the heap can compare without calling Python."""

    __slots__ = ("args", "callback", "context", "loop")

    def __bool__(self):
        return True

    def when(self):
        return float(self)

    def cancel(self):
        if self.callback is not None and self.loop:
            self.loop.cancelled_timers += 1
        self.callback = self.args = None


class VirtualLoop(asyncio.BaseEventLoop):
    # Every new future asks. bool() is False, and no Python call.
    get_debug = bool

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._spins = 0
        self.cancelled_timers = 0
        # Seconds by which the plugin's timers may fire late just now, so that its idle polls come together.
        self.slack = lambda: 0

    def time(self):
        return self._now

    def date(self):
        return EPOCH + self._now

    def call_soon(self, callback, *args, context=None):
        call = _Call()
        call.callback, call.args, call.context = (
            callback,
            args,
            copy_context() if context is None else context,
        )
        self._ready.append(call)
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self._add_timer(self._now + delay, callback, args, context)

    def call_at(self, when, callback, *args, context=None):
        return self._add_timer(when, callback, args, context)

    def create_task(self, coro, *, context=None, **options):
        task = super().create_task(coro, context=context, **options)
        if (tasks := TASKS.get() if context is None else context.get(TASKS)) is not None:
            tasks[task] = None
            task.add_done_callback(tasks.pop)
        return task

    def _add_timer(self, when, callback, args, context):
        timer = _Timer(when)
        timer.callback, timer.args, timer.loop = callback, args, self
        timer.context = copy_context() if context is None else context
        heappush(self._scheduled, timer)
        return timer

    def _run_once(self):
        """Unlike asyncio's, it goes on until the loop is stopped."""
        ready, timers = self._ready, self._scheduled
        while True:
            if len(timers) > _SWEEP_ABOVE and 2 * self.cancelled_timers > len(timers):
                timers[:] = [timer for timer in timers if timer.callback is not None]
                heapify(timers)
                self.cancelled_timers = 0
            while timers and timers[0].callback is None:
                heappop(timers)
                self.cancelled_timers -= 1

            if not (ready or self._stopping) and timers and timers[0] > self._now:
                self._jump(timers[0] - self._now)
            else:
                self._spins += 1
                if self._spins > _SPIN_LIMIT or not (ready or timers or self._stopping):
                    raise Stuck(f"time stands still at {self._now:.3f} s")

            due = self._now + _RESOLUTION
            while timers and timers[0] < due:
                ready.append(timer := heappop(timers))
                timer.loop = None
            for _ in range(len(ready)):
                call = ready.popleft()
                if (callback := call.callback) is not None:
                    try:
                        call.context.run(callback, *call.args)
                    except (SystemExit, KeyboardInterrupt):
                        raise
                    except BaseException as error:
                        self.call_exception_handler({"message": f"{callback!r} failed", "exception": error})
            if self._stopping:
                return

    def _jump(self, seconds):
        if seconds > _LATENCY_LIMIT and (slack := self.slack()) > seconds:
            of_the_world = (t for t in self._scheduled if t.callback is not None and TASKS not in t.context)
            seconds = min([slack, *(timer - self._now for timer in of_the_world)])
        self._spins = 0
        self._now += seconds
