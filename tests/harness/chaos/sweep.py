"""Every fault at every point of a scenario.

The scenario runs undisturbed, and at each point the process forks once for each fault. The child suffers
it and plays on to the end, so no run pays again for what came before its fault.
"""

import asyncio
import gc
import os
import pickle
import traceback
from dataclasses import dataclass

from tests.harness.virtual.faults import Fault
from tests.harness.virtual.run import Result, run


@dataclass(frozen=True)
class Case:
    scenario: str
    fault: Fault | None = None
    # Counted from the scenario's last step, writes and events alike.
    point: int = 0
    what: str = ""

    def __str__(self):
        return f"{self.scenario}:{self.fault}:{self.point}" if self.fault else self.scenario


class Points:
    """A `choose_fault` that numbers the points, and strikes at most once."""

    def __init__(self, scenario, strikes=lambda case: False):
        self.seen = []
        self.struck = None
        self._scenario = scenario
        self._strikes = strikes

    def __call__(self, what, faults):
        if self.struck:
            return None
        self.seen.append(what)
        for fault in faults:
            if self._strikes(case := Case(self._scenario.name, fault, len(self.seen), what)):
                self.struck = case
                return fault
        return None


def replay(scenario, strikes, **stage_options):
    """Without forking: the first case that `strikes` accepts, and its result."""
    points = Points(scenario, strikes)
    result = run(scenario, points, run(scenario).outcome, **stage_options)
    return points.struck, result


def sweep(scenario, wanted=lambda case: True):
    """[(case, result)], starting with the undisturbed run. The calling process must have no other thread."""
    first = Points(scenario)
    undisturbed = run(scenario, first)
    results = [(Case(scenario.name), undisturbed)]
    if undisturbed.problems:
        return results
    report_to = None

    def in_a_child(case):
        nonlocal report_to
        if not wanted(case):
            return False
        loop, (reading, writing) = asyncio.get_running_loop(), os.pipe()
        if not (child := os.fork()):
            asyncio._set_running_loop(loop)  # asyncio forgets it in a child
            gc.disable()  # a collection would copy every page
            report_to = writing
            return True
        os.close(writing)
        with open(reading, "rb") as pipe:
            report = pipe.read()
        os.waitpid(child, 0)
        results.append((case, pickle.loads(report) if report else Result(problems=["the run died"])))
        return False

    second = Points(scenario, in_a_child)

    def report(result):
        if report_to is not None:
            os.write(report_to, pickle.dumps(result))
            os._exit(0)

    try:
        again = run(scenario, second, undisturbed.outcome, on_result=report)
    except BaseException:
        report(Result(problems=[traceback.format_exc()]))
        raise
    if again.problems or second.seen != first.seen[: len(second.seen)]:
        undisturbed.problems.append(f"a second undisturbed run differed from the first: {again.problems}")
    return results
