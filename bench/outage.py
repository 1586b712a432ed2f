"""`make bench-outage`: what a database's clients see of each event, beside CloudNativePG alone."""

import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click

from bench.outage_report import BASELINES, CATALOGUE, Run, chart, table
from bench.outage_targets import HEADLINE, judge
from tests.e2e.database import Database
from tests.e2e.events import Event, play
from tests.e2e.host.outer import REPORTS, is_inside, run_inside
from tests.e2e.pooled import NEEDS_PGBOUNCER, POOLED_EVENTS, PooledDatabase
from tests.e2e.stack.stack import real_stack


def measure(name: str, count: int) -> list[Run]:
    """Plays the event so often. A stack is used again only while its database has come to no harm."""
    event, runs = CATALOGUE[name], list[Run]()
    while len(runs) < count:
        with real_stack(f"{name}-{len(runs) + 1}", event.plugin) as stack:
            db, reusable = event.create(stack), True
            while reusable and len(runs) < count:
                runs.append(_run(db, event))
                click.echo(f"{name}: {runs[-1]}, load {os.getloadavg()[0]:.1f}", err=True)
                reusable = event.repeatable and runs[-1].whole and not runs[-1].lost
    return runs


def _run(db: Database, event: Event) -> Run:
    db.await_rest()
    outcome = play(db, event.act, event.clients)
    gaps = {client: to - since for client, (since, to) in outcome.gaps.items()}
    whole = outcome.settled and not (outcome.verdict.diverged or outcome.verdict.two_writers)
    orders = (each.time for each in db.stack.timeline.entries if "ordered by the plugin" in each.text)
    ordered = min((at - outcome.began for at in orders if at > outcome.began), default=0)
    run = Run(len(outcome.verdict.lost), gaps, whole, ordered)
    if isinstance(db, PooledDatabase):
        return replace(run, failed=db.pgbench_reports[-1].failed, dropped=db.pgbench_reports[-1].aborted)
    return run


@click.command()
@click.argument("events", nargs=-1, type=click.Choice(list(BASELINES)))
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Of each event.")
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
    names = dict.fromkeys(each for name in events for each in (name, BASELINES[name]))
    results, failed = {}, []
    with ProcessPoolExecutor(lanes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        # Those that take a new stack for each run are the slowest, and go first.
        jobs = {
            n: pool.submit(measure, n, runs) for n in sorted(names, key=lambda n: CATALOGUE[n].repeatable)
        }
        for name, job in jobs.items():
            if error := job.exception():
                failed.append(name)
                traceback.print_exception(error)
            else:
                results[name] = job.result()

    measured = [name for name in events if name in results and BASELINES[name] in results]
    click.echo("| Event | Result | Target | |\n|---|---|---|---|")
    click.echo("\n".join(map(str, judge(results))))
    click.echo(f"\n{table(measured, results)}")
    if failed:
        raise click.ClickException(f"{', '.join(failed)} did not finish: see the timelines in {REPORTS}.")
    if chart_file:
        chart_file.write_text(chart(measured, results))


if __name__ == "__main__":
    main()
