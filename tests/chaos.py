"""`python -m tests.chaos`: the sweep, one case of it with a trace, the explorer, or the SIGKILL sample."""

import logging
import os
import sys
import tempfile
import zlib
from contextlib import ExitStack

import click

from tests.harness.chaos.explorer import commands as explorer
from tests.harness.chaos.scenarios import SCENARIOS
from tests.harness.chaos.sigkill import STEPS, Killer
from tests.harness.chaos.sweep import replay, sweep
from tests.harness.database import watched_database
from tests.harness.sandbox import Sandbox
from tests.harness.virtual.faults import Fault
from tests.harness.virtual.run import trace_to_stdout

HARMS = ("leaked", "doubled", "wrongly_deleted", "lost_commits")


@click.group(invoke_without_command=True)
@click.pass_context
def main(context):
    """Without a command, runs the whole sweep."""
    if not context.invoked_subcommand:
        context.invoke(sweep_command)


@main.command("sweep")
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--fault", "faults", multiple=True, type=click.Choice([each.value for each in Fault]))
@click.option("--one-in", default=1, type=click.IntRange(1), help="Try only a fixed sample of the cases.")
def sweep_command(scenarios, faults, one_in):
    """Every fault at every write and watch event, on a virtual clock."""
    logging.root.setLevel(logging.ERROR)

    def wanted(case):
        return (not faults or case.fault in faults) and zlib.crc32(str(case).encode()) % one_in == 0

    columns = ("scenario", *Fault, "faults", *HARMS, "failed", "slowest")
    _print_row(columns, columns)
    results = []
    for name in scenarios or SCENARIOS:
        found = sweep(SCENARIOS[name], wanted)
        _print_row(columns, (name, *_figures(found)))
        for case, result in found:
            if result.problems:
                print(f"FAILED {case} ({case.what})", *result.problems[:5], sep="\n  ", flush=True)
        results += found
    _print_row(columns, ("all", *_figures(results)))
    if cut := [result.cut_off for case, result in results if case.fault is Fault.CUT_CREATE]:
        print(
            f"\nOf the leaked, {sum(cut)} were lost by the shard in the {len(cut)} {Fault.CUT_CREATE} runs."
        )
    print(f"{sum(os.times()[:4]):.0f} s of CPU.")
    if any(result.problems for _, result in results):
        sys.exit("\nTo see one: python -m tests.chaos trace CASE")


@main.command()
@click.argument("case")
def trace(case):
    """Runs one CASE, such as drain:crash-after:5 or drain, and prints every change."""
    if not (scenario := SCENARIOS.get(case.partition(":")[0])):
        raise click.BadParameter(f"the scenarios are {', '.join(SCENARIOS)}")
    logging.root.setLevel(logging.ERROR)

    def strikes(each):
        if not logging.root.isEnabledFor(logging.DEBUG):
            tracing.enter_context(trace_to_stdout())
        return str(each) == case

    with ExitStack() as tracing:
        struck, result = replay(scenario, strikes)
    if ":" in case and not struck:
        raise click.BadParameter("the scenario has no such case")
    print(result.outcome, *result.problems, sep="\n")
    sys.exit(bool(result.problems))


@main.command()
@click.option("--seed", default=1, show_default=True)
@click.option("--kills", default=4, show_default=True, help="At most, for each step.")
def sigkill(seed, kills):
    """Takes a Cluster through its life in the sandbox, killing the plugin's process on the way."""
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder, Sandbox(folder) as sandbox:
        sandbox.start_plugin()
        killer = Killer(sandbox, seed, kills)
        with watched_database(sandbox) as db:
            for step in STEPS:
                before = killer.kills
                step(db, killer.until)
                print(f"{step.__name__:<14}{killer.kills - before} kills", flush=True)
    print(f"Seed {seed}: {killer.kills} kills, and no VM leaked, doubled or wrongly deleted.")


for command in (explorer.explore, explorer.replay, explorer.shrink_command):
    main.add_command(command)


def _figures(results):
    tried = [sum(case.fault is fault for case, _ in results) for fault in Fault]
    harms = [sum(getattr(result, harm) for _, result in results) for harm in HARMS]
    failed = sum(bool(result.problems) for _, result in results)
    return *tried, sum(tried), *harms, failed, f"{max(result.seconds for _, result in results):.0f} s"


def _print_row(columns, cells):
    rest = (f"{cell:>{len(column)}}" for column, cell in zip(columns[1:], cells[1:], strict=True))
    print(f"{cells[0]:<14}", *rest, sep="  ", flush=True)


if __name__ == "__main__":
    # The order of a set of strings can decide which write goes first, and so what a case's number means.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})
    main(prog_name="python -m tests.chaos")
