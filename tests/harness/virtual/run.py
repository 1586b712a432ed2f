"""One run of one scenario, and its verdict."""

import asyncio
import logging
import random
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from cnpg_nstance.kube.cache import RELIST_SECONDS
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.sandbox.objects import key_of
from tests.harness.chaos.scenarios import WRITERS
from tests.harness.virtual.loop import Stuck, VirtualLoop
from tests.harness.virtual.outcome import Ledger
from tests.harness.virtual.stage import Stage

# A run is over when it has reached its end state and nobody has written anything for this long.
QUIET_SECONDS = 65
# The undisturbed run must stay quiet past every timer, a relist included.
LONG_QUIET_SECONDS = RELIST_SECONDS + 100
PATIENCE_SECONDS = 2 * RELIST_SECONDS
# Clients write for this long before the last step, so that it finds the replicas behind.
WRITING_SECONDS = 1


@dataclass
class Result:
    outcome: dict = field(default_factory=dict)
    problems: list = field(default_factory=list)
    leaked: int = 0
    doubled: int = 0
    wrongly_deleted: int = 0
    lost_commits: int = 0
    cut_off: int = 0  # of the leaked
    # From the scenario's last step to the last write.
    seconds: float = 0


def run(scenario, choose_fault=lambda what, faults: None, expected=None, on_result=None, **stage_options):
    """Without `expected`, the outcome of an undisturbed run, it is held to the scenario's own figures."""
    result = Result()
    with virtual_loop(result.problems) as loop:
        try:
            loop.run_until_complete(_play(scenario, choose_fault, expected, result, stage_options))
        except Stuck as error:
            result.problems.append(str(error))
        if on_result:
            on_result(result)
    return result


@contextmanager
def virtual_loop(errors):
    """A loop on which the same steps always take the same course. Logged errors are added to `errors`."""
    loop, state = VirtualLoop(), random.getstate()
    random.seed(0)  # for the addresses of pods
    try:
        # Instance ids are random, and their order decides ties.
        with mock.patch("os.urandom", random.Random(0).randbytes), _errors_into(errors):
            yield loop
    finally:
        random.setstate(state)
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


@contextmanager
def trace_to_stdout(on=True):
    """Prints every change, with its virtual time."""

    class VirtualTime(logging.Formatter):
        def formatTime(self, record, datefmt=None):
            return f"{asyncio.get_running_loop().time():8.3f}"

    handler, level = logging.StreamHandler(sys.stdout), logging.root.level
    handler.setFormatter(VirtualTime("%(asctime)s %(message)s"))
    if on:
        logging.root.addHandler(handler)
        logging.root.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logging.root.setLevel(level)


async def _play(scenario, choose_fault, expected, result, stage_options):
    loop = asyncio.get_running_loop()
    stage = Stage(**scenario.stage, **stage_options)
    await stage.start()
    stage.start_plugin()
    *preparation, last = scenario.steps
    for step in preparation:
        await step(stage)
        await stage.quiet_for(QUIET_SECONDS, loop.time() + PATIENCE_SECONDS)
    for cluster in stage.store.all(CLUSTERS):
        stage.postgres.connect(key_of(cluster), WRITERS)
    await asyncio.sleep(WRITING_SECONDS)

    ledger, started = Ledger(stage), loop.time()
    stage.referee.planned, stage.choose_fault, stage.active_at = scenario.planned, choose_fault, started
    await last(stage)
    wanted = expected or {key: getattr(scenario, key) for key in ("types", "ready", "bought", "promotions")}
    limit = started + PATIENCE_SECONDS
    while settled := await stage.quiet_for(QUIET_SECONDS if expected else LONG_QUIET_SECONDS, limit):
        if ledger.cut_off():
            # That create failed, and a shard that fails is rightly passed over.
            wanted = {key: value for key, value in wanted.items() if key not in ("zones", "groups")}
        if wanted.items() <= ledger.outcome().items() or loop.time() > limit:
            break
        await asyncio.sleep(QUIET_SECONDS)

    outcome = result.outcome = ledger.outcome()
    result.seconds = stage.active_at - started
    result.leaked, result.cut_off = len(ledger.leaked()), len(ledger.cut_off())
    result.doubled = max(outcome["bought"] - wanted["bought"], 0)
    missing = set(wanted.get("kept", ())) - set(outcome["kept"])
    lost = {vm.instance_id for vm in stage.cloud.ledger() if vm.hostname in missing}
    result.wrongly_deleted = len(stage.referee.wrongly_deleted | lost)
    result.lost_commits = max(stage.referee.lost_commits() - scenario.may_lose, 0)
    result.problems += stage.referee.violations
    result.problems += [f"{result.lost_commits} commits were lost"] if result.lost_commits else []
    result.problems += [f"replica {name} diverged" for name in stage.referee.diverged()]
    result.problems += [] if settled else ["it never stopped writing"]
    result.problems += [f"Node {name} outlived its VM" for name in ledger.dead_nodes()]
    result.problems += [f"{vm.instance_id} leaked" for vm in ledger.leaked() if vm not in ledger.cut_off()]
    # The plugin cannot prevent a cut-off VM. A database's then has to stay unclaimed, and be named.
    unnamed = [vm for vm in ledger.cut_off() if vm.tainted and vm.node not in ledger.named()]
    result.problems += [f"{vm.instance_id} leaked, and no alert names it" for vm in unnamed]
    result.problems += [_contrast(key, outcome[key], v) for key, v in wanted.items() if outcome[key] != v]


def _contrast(key, found, wanted):
    if isinstance(found, list):
        found, wanted = [x for x in found if x not in wanted] or found, [x for x in wanted if x not in found]
    return f"{key}: {found}, not {wanted}"


@contextmanager
def _errors_into(problems):
    """An error in the log is a bug, even if a retry hides it."""

    class Collector(logging.Handler):
        def emit(self, record):
            cause = "\n" + logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
            problems.append(f"{record.name} logged {record.getMessage()[:200]}{cause}")

    handler = Collector(logging.ERROR)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
