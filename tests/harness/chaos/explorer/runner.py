"""Plays sequences. A fleet is built once, and each sequence plays on it in a forked process."""

import gc
import os
import pickle
import signal
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from tests.harness.chaos.explorer import twin
from tests.harness.chaos.explorer.arena import Arena
from tests.harness.virtual.loop import Stuck
from tests.harness.virtual.run import virtual_loop

# A sequence that takes more CPU than this is spinning.
CPU_SECONDS = 60


@dataclass
class Outcome:
    broken: dict = field(default_factory=dict)
    """By rule, its first violation in words."""
    remedies: list = field(default_factory=list)
    virtual_seconds: float = 0
    losses: list = field(default_factory=list)
    """Those that had to be played again without the plugin."""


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
            outcome = _in_a_child(partial(_play, loop, arena, errors, steps, until))
            for loss in outcome.losses:
                if "lost-commits" not in outcome.broken and until in ("", "lost-commits"):
                    outcome.broken |= _judge_loss(loop, arena, steps, loss)
            return outcome

        yield play


def play(sequence, until="", **options):
    with fleet_of(sequence.fleet, **options) as play_steps:
        return play_steps(sequence.steps, until)


def _judge_loss(loop, arena, steps, loss):
    """The rule that it breaks, unless some pool with no plugin loses as much."""
    for pool in twin.POOLS:
        if not (broken := _in_a_child(partial(_play_twin, loop, arena, steps, loss, pool)).broken):
            break
    return broken


def _in_a_child(work):
    """Calls `work(finish)` in a copy of this process, which ends when it calls `finish(outcome)`."""
    reading, writing = os.pipe()

    def finish(outcome):
        try:
            with open(writing, "wb") as stream:
                pickle.dump(outcome, stream)
        finally:
            os._exit(0)

    if not (child := os.fork()):
        try:
            gc.disable()  # a collection would copy every page
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            work(finish)
        finally:
            finish(Outcome({"error": traceback.format_exc()}))
    os.close(writing)
    with open(reading, "rb") as pipe:
        report = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(report) if report else Outcome({"spins": "the run used up its CPU time"})


def _play(loop, arena, errors, steps, until, finish):
    referee, started = arena.referee, loop.time()

    def end():
        if errors:
            referee.broken["error"] = errors[0]
        finish(Outcome(referee.broken, arena.remedies, loop.time() - started, referee.losses))

    referee.on_violation = lambda rule: rule == until and end()
    try:
        loop.run_until_complete(arena.play(steps))
    except Stuck as error:
        referee.broken["spins"] = str(error)
    except Exception:
        errors.insert(0, traceback.format_exc())
    end()


def _play_twin(loop, arena, steps, loss, pool, finish):
    objection = loop.run_until_complete(twin.objection_to(loss, arena, steps, pool))
    finish(Outcome({"lost-commits": objection} if objection else {}))
