"""`make bench-outage`: what a database's clients see of each event, beside CloudNativePG alone."""

import multiprocessing
import os
import re
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click

from bench.outage_report import (
    AFTER_THE_CHOICE,
    BASELINES,
    CATALOGUE,
    MOMENTS,
    Run,
    baseline_key,
    chart,
    table,
    timelines,
)
from bench.outage_targets import HEADLINE, judge
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import primaries
from tests.e2e.database import BASELINE, NAME, Database
from tests.e2e.events import Event, play
from tests.e2e.host.outer import REPORTS, is_inside, run_inside
from tests.e2e.pooled import NEEDS_PGBOUNCER, POOLED_EVENTS, PooledDatabase
from tests.e2e.stack.stack import BOOT_SECONDS, Stack, real_stack

# No writer waits for a boot, except for a single instance's.
QUICK_BOOT_SECONDS = 5
# While its primary changes, and for so many seconds more, a stack gets so many times the CPU of another lane.
_FAVOUR, _FAVOUR_SECONDS = 16, 8


def measure(name: str, count: int) -> dict[str, list[Run]]:
    """Plays the event so often, in turns with its baseline if that is a Cluster without the plugin.

    A stack is used again only while its databases have come to no harm.
    """
    events = {name: CATALOGUE[name]}
    if name in BASELINES and baseline_key(name) != BASELINES[name]:
        events[baseline_key(name)] = CATALOGUE[BASELINES[name]]
    runs: dict[str, list[Run]] = {key: [] for key in events}
    boot_seconds = BOOT_SECONDS if BASELINES.get(name) == "restart" else QUICK_BOOT_SECONDS
    while len(runs[name]) < count:
        with real_stack(f"{name}-{len(runs[name]) + 1}", events[name].plugin, boot_seconds) as stack:
            with ThreadPoolExecutor() as pool:
                made = {
                    key: pool.submit(event.create, stack, name=NAME if key == name else BASELINE)
                    for key, event in events.items()
                }
            _favour_promotions(stack)
            reusable = True
            while reusable and len(runs[name]) < count:
                for key, event in events.items():
                    runs[key].append(run := _run(made[key].result(), event))
                    click.echo(f"{key}: {run}, load {os.getloadavg()[0]:.1f}", err=True)
                    reusable = reusable and event.repeatable and run.whole
    return runs


def _favour_promotions(stack: Stack) -> None:
    """Other lanes must not lengthen the seconds that are measured, of either Cluster."""

    def weigh(times: int) -> None:
        for vm in list(stack.cloud.vms.values()):
            vm.weigh(times)

    def changed(old: Json | None, new: Json | None) -> None:
        was, now = (len(set(primaries(each or {}))) > 1 for each in (old, new))
        if now and not was:
            weigh(_FAVOUR)
        elif was and not now:
            threading.Timer(_FAVOUR_SECONDS, weigh, [1]).start()

    stack.watches.clusters.on_change(changed)


def _run(db: Database, event: Event) -> Run:
    db.await_rest()
    db.application.forget()
    outcome = play(db, event.act, event.clients)
    gaps = {client: to - since for client, (since, to) in outcome.gaps.items()}
    whole = outcome.settled and not (outcome.verdict.diverged or outcome.verdict.two_writers)
    run = Run(len(outcome.verdict.lost), gaps, whole, _moments(db, outcome.began))
    if isinstance(db, PooledDatabase):
        return replace(run, failed=db.pgbench_reports[-1].failed, dropped=db.pgbench_reports[-1].aborted)
    return run


def _moments(db: Database, began: float) -> dict[str, float]:
    """Each in seconds from the event's start, as the stack's timeline first has it."""
    entries = sorted(each for each in db.stack.timeline.entries if each.time > began)
    chosen = next((each.time for each in entries if re.search(MOMENTS["chosen"], each.text)), began)
    found = {}
    for moment, pattern in MOMENTS.items():
        since = chosen if moment in AFTER_THE_CHOICE else began
        if at := next((e.time for e in entries if e.time >= since and re.search(pattern, e.text)), None):
            found[moment] = round(at - began, 2)
    return found


@click.command()
@click.argument("events", nargs=-1, type=click.Choice(list(BASELINES)))
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True, help="Of each event.")
@click.option(
    "--lanes", type=click.IntRange(1, 16), default=1, show_default=True, help="Stacks side by side."
)
@click.option(
    "--chart", "chart_file", type=click.Path(path_type=Path), help="Draw the gaps into this SVG file."
)
def main(events: tuple[str, ...], runs: int, lanes: int, chart_file: Path | None) -> None:
    """Measure the EVENTS with a target, or the named ones, each with its baseline. Use an idle machine."""
    if not is_inside():
        run_inside([sys.executable, "-m", "bench.outage", *sys.argv[1:]])
    events = events or HEADLINE
    if not os.environ.get("PGBOUNCER") and POOLED_EVENTS.keys() & events:
        click.echo(f"Nothing is measured through a Pooler, which {NEEDS_PGBOUNCER}.", err=True)
        events = tuple(name for name in events if name not in POOLED_EVENTS)
    names = dict.fromkeys((*events, *(key for key in map(baseline_key, events) if key in CATALOGUE)))
    results, failed = {}, []
    with ProcessPoolExecutor(lanes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = {name: pool.submit(measure, name, runs) for name in names}
        for name, job in jobs.items():
            if error := job.exception():
                failed.append(name)
                traceback.print_exception(error)
            else:
                results |= job.result()

    measured = [name for name in events if name in results and baseline_key(name) in results]
    click.echo("| Event | Result | Target | |\n|---|---|---|---|")
    click.echo("\n".join(map(str, judge(results))))
    click.echo(f"\n{table(measured, results)}\n\n{timelines(measured, results)}")
    if failed:
        raise click.ClickException(f"{', '.join(failed)} did not finish: see the timelines in {REPORTS}.")
    if chart_file:
        chart_file.write_text(chart(measured, results))


if __name__ == "__main__":
    main()
