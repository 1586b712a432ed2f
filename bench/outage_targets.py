"""The targets of `make bench-outage`, each judged against its baseline of the same run."""

from collections.abc import Iterator, Sequence
from statistics import median

from bench.figures import Figure
from bench.outage_report import CATALOGUE, Results, Run, baseline_key, between, gap
from tests.e2e.stack.stack import BOOT_SECONDS

# The longest gap, as a multiple of the baseline's.
_RATIOS = {
    **dict.fromkeys(("resize", "notice", "resize-single-surge"), 0.65),
    **dict.fromkeys(("resize-1s", "notice-1s", "surge-1s"), 0.5),
    **dict.fromkeys(("resize-loaded", "notice-loaded", "surge-loaded"), 0.7),
    **dict.fromkeys(("one-edit", "one-edit-2", "one-edit-surge"), 1.1),
    "dead-host-sync": 0.3,
    "dead-host": 1,
    "power-off": 0.25,
}
# The longest gap, in seconds.
_GAPS = {"dead-host-sync": 25, "resize-pooled": 6, "notice-pooled": 6}
# The most seconds from one moment to another.
_DELAYS = {"dead-host": ("promoted", "deletion asked", 5), "stop": ("off", "chosen", 5)}
_SINGLE, _ORDER_SECONDS, _RESTARTS = "power-off-single", 5, 1.3
_POOLED = ("resize-pooled", "notice-pooled", "resize-single-pooled")
_HELD, _HELD_SECONDS = "power-off-held", 2

HEADLINE = tuple(dict.fromkeys((*_RATIOS, *_GAPS, *_DELAYS, _HELD, _SINGLE, *_POOLED)))


def judge(results: Results) -> Iterator[Figure]:
    for name in HEADLINE:
        if name in results and baseline_key(name) in results:
            yield from _judge(name, results[name], results[baseline_key(name)])


def _judge(name: str, runs: Sequence[Run], baseline: Sequence[Run]) -> Iterator[Figure]:
    title, ours, theirs = CATALOGUE[name].title, gap(runs), gap(baseline)
    safe = all(run.whole for run in runs) and max(r.lost for r in runs) <= max(r.lost for r in baseline)
    both = f"{ours:.1f} s against {theirs:.1f} s"
    if ratio := _RATIOS.get(name):
        yield Figure(title, f"{both}: {ours / theirs:.2f}x", f"{ratio}x", safe and ours <= ratio * theirs)
    if seconds := _GAPS.get(name):
        yield Figure(title, both, f"{seconds} s", safe and ours <= seconds)
    if name in _DELAYS:
        first, second, seconds = _DELAYS[name]
        took = between(runs, first, second)
        result, met = ("never", False) if took is None else (f"{took:.1f} s", took <= seconds)
        yield Figure(f"{title}: from {first} to {second}", result, f"{seconds} s", safe and met)
    if name == _HELD:
        yield Figure(title, both, f"At most {_HELD_SECONDS} s more", safe and ours <= theirs + _HELD_SECONDS)
    if name == _SINGLE:
        ordered, limit = median(run.moments["ordered"] for run in runs), BOOT_SECONDS + _RESTARTS * theirs
        met = ordered <= _ORDER_SECONDS
        yield Figure(f"{title}: its new VM is ordered", f"{ordered:.1f} s", f"{_ORDER_SECONDS} s", met)
        target = f"A boot and {_RESTARTS}x a restart of {theirs:.1f} s: {limit:.1f} s"
        yield Figure(f"{title}: it serves again", f"{ours:.1f} s", target, safe and ours <= limit)
    if name in _POOLED:
        failed, dropped = (sum(getattr(run, each) for run in runs) for each in ("failed", "dropped"))
        result = (
            f"{failed} failed, {dropped} dropped; bare promotions drop {sum(r.dropped for r in baseline)}"
        )
        yield Figure(title, result, "None", safe and not failed and not dropped)
