"""`python -m tests.chaos explore`, `replay` and `shrink`."""

import json
import logging
import os
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path

import click

from cnpg_nstance.errors import UserError
from tests.harness.chaos.explorer import generate, runner
from tests.harness.chaos.explorer.sequence import load
from tests.harness.chaos.explorer.shrink import shrink
from tests.harness.virtual.run import trace_to_stdout


@click.command()
@click.option("--count", default=500, show_default=True, type=click.IntRange(1), help="How many sequences.")
@click.option("--seed", default=1, show_default=True)
@click.option("--first", default=0, type=click.IntRange(0), help="The number of the first sequence.")
@click.option("--jobs", default=os.cpu_count(), show_default=True, type=click.IntRange(1), help="Processes.")
@click.option(
    "--save",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="Shrink one sequence for each broken rule, and write it to this folder.",
)
@click.option("--rule", "rules", multiple=True, help="Heed only the rules that match this pattern.")
def explore(count, seed, first, jobs, save, rules):
    """Plays random sequences of overlapping actions and faults."""
    logging.root.setLevel(logging.ERROR)
    by_fleet = groupby(range(first, first + count), lambda number: number // generate.PER_FLEET)
    outcomes, numbers = {}, defaultdict(list)
    with ProcessPoolExecutor(jobs, get_context("fork")) as pool:
        for batch in pool.map(partial(_play_batch, seed), [list(batch) for _, batch in by_fleet]):
            outcomes |= batch
            for number, outcome in batch.items():
                for rule, text in outcome.broken.items():
                    if not rules or any(fnmatch(rule, pattern) for pattern in rules):
                        if rule not in numbers:
                            print(f"Sequence {number} breaks {rule} {text}", flush=True)
                        numbers[rule].append(number)
        if save:
            save.mkdir(parents=True, exist_ok=True)
            sequences = {rule: [generate.sequence(seed, each) for each in numbers[rule]] for rule in numbers}
            shortest = [min(each, key=lambda sequence: len(sequence.steps)) for each in sequences.values()]
            for small in pool.map(shrink, shortest, sequences):
                small.save(path := save / f"{small.broke.replace(':', '-')}.json")
                print(f"{path}: {'; '.join(map(str, small.steps))}", flush=True)
    _summarise(seed, outcomes, numbers)
    if numbers:
        sys.exit("\nTo see one: python -m tests.chaos replay --trace SEED:NUMBER, or a file from --save")


@click.command()
@click.argument("sequences", nargs=-1, required=True)
@click.option("--trace", is_flag=True, help="Print every step, write and change.")
@click.option("--json", "as_json", is_flag=True, help="Print the broken rules of each, as one JSON object.")
def replay(sequences, trace, as_json):
    """Plays each of the SEQUENCES: a file, or SEED:NUMBER."""
    logging.root.setLevel(logging.ERROR)
    results = {}
    for name, sequence in [(name, _named(name)) for name in sequences]:
        if not as_json:
            print(f"{name}: {sequence.fleet}", *sequence.steps, sep="\n  ", flush=True)
        with runner.fleet_of(sequence.fleet) as play, trace_to_stdout(trace):
            results[name] = play(sequence.steps).broken
        if not as_json:
            print(*[f"{rule} {text}" for rule, text in results[name].items()] or ["No rule broke."], sep="\n")
    if as_json:
        print(json.dumps(results))
    sys.exit(any(results.values()))


@click.command("shrink")
@click.argument("sequence")
@click.argument("rule")
@click.argument("file", type=click.Path(dir_okay=False, writable=True, path_type=Path))
def shrink_command(sequence, rule, file):
    """Shrinks a SEQUENCE that breaks this RULE, and writes it to FILE."""
    logging.root.setLevel(logging.ERROR)
    found = _named(sequence)
    if not file.parent.is_dir():
        raise click.ClickException(f"There is no folder {file.parent}. Make it first.")
    if rule not in (broken := runner.play(found, rule).broken):
        raise click.ClickException(f"It does not break {rule}. It breaks: {', '.join(broken) or 'nothing'}.")
    small = shrink(found, rule)
    small.save(file)
    print(small.fleet, *small.steps, sep="\n  ")


def _named(name):
    seed, _, number = name.partition(":")
    if seed.removeprefix("-").isdecimal() and number.isdecimal():
        return generate.sequence(int(seed), int(number))
    try:
        return load(name)
    except UserError as error:
        raise click.ClickException(str(error)) from None


def _play_batch(seed, numbers):
    sequences = {number: generate.sequence(seed, number) for number in numbers}
    with runner.fleet_of(sequences[numbers[0]].fleet) as play:
        return {number: play(sequence.steps) for number, sequence in sequences.items()}


def _summarise(seed, outcomes, numbers):
    if numbers:
        print(f"\n{'sequences':>9}  {'rule':<48}first ones")
    for rule, found in sorted(numbers.items(), key=lambda item: -len(item[1])):
        print(f"{len(found):>9}  {rule:<48}{' '.join(map(str, found[:8]))}")
    remedies = Counter(reason for outcome in outcomes.values() for reason in outcome.remedies)
    failed = {number for found in numbers.values() for number in found}
    hours = sum(outcome.virtual_seconds for outcome in outcomes.values()) / 3600
    print(f"\nRemedies applied: {', '.join(f'{r} {n}' for r, n in remedies.most_common()) or 'none'}.")
    print(
        f"Seed {seed}: {len(outcomes)} sequences, of which {len(failed)} broke a rule. "
        f"{hours:.0f} virtual hours, {sum(os.times()[:4]):.0f} s of CPU."
    )
