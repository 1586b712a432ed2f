"""Plays sequences. A fleet is built once, and each sequence plays on it in a forked process."""

import gc
import os
import pickle
import signal
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.chaos.explorer.arena import Arena
from tests.chaos.loop import Stuck
from tests.chaos.run import virtual_loop

# A sequence that takes more CPU than this is spinning.
CPU_SECONDS = 60


@dataclass
class Outcome:
    broken: dict = field(default_factory=dict)
    """By rule, its first violation in words."""
    remedies: list = field(default_factory=list)
    virtual_seconds: float = 0
    cpu_seconds: float = 0


@contextmanager
def fleet_of(fleet, **options):
    """Yields `play(steps, until="")`, which returns an Outcome. It stops early once the rule `until` breaks.

    The calling process must have no other thread.
    """
    errors = []

    async def build():
        arena = Arena(fleet, **options)
        await arena.build()
        return arena

    with virtual_loop(errors) as loop:
        arena = loop.run_until_complete(build())

        def play(steps, until=""):
            reading, writing = os.pipe()
            if not (child := os.fork()):
                _play_and_exit(loop, arena, errors, steps, until, writing)
            os.close(writing)
            with open(reading, "rb") as pipe:
                report = pipe.read()
            os.waitpid(child, 0)
            return pickle.loads(report) if report else Outcome({"spins": "the run used up its CPU time"})

        yield play


def play(sequence, until="", **options):
    with fleet_of(sequence.fleet, **options) as play_steps:
        return play_steps(sequence.steps, until)


def _play_and_exit(loop, arena, errors, steps, until, pipe):
    referee, started = arena.referee, loop.time()

    def finish():
        try:
            if errors:
                referee.broken["error"] = errors[0]
            outcome = Outcome(referee.broken, arena.remedies, loop.time() - started, time.process_time())
            with open(pipe, "wb") as stream:
                pickle.dump(outcome, stream)
        finally:
            os._exit(0)

    try:
        gc.disable()  # a collection would copy every page
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        referee.on_violation = lambda rule: rule == until and finish()
        loop.run_until_complete(arena.play(steps))
    except Stuck as error:
        referee.broken["spins"] = str(error)
    except BaseException:
        errors.insert(0, traceback.format_exc())
    finish()
