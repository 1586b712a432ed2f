"""The targets of `make bench-outage`, each judged against its baseline of the same run."""

from collections.abc import Iterator
from statistics import median

from bench.figures import Figure
from bench.outage_report import BASELINES, CATALOGUE, Results, gap
from tests.e2e.stack.stack import BOOT_SECONDS

# The longest gap, as a multiple of the baseline's.
_RATIOS = {
    "power-off": 0.25,
    "power-off-plain": 0.45,
    "resize": 1.1,
    "notice": 1.1,
    "resize-single-surge": 1.1,
    "one-edit": 1.1,
    "one-edit-2": 1.1,
    "one-edit-surge": 1.1,
}
_SINGLE, _ORDER_SECONDS, _RESTARTS = "power-off-single", 5, 1.3
_POOLED = ("resize-pooled", "resize-single-pooled")
_HELD, _HELD_SECONDS = "power-off-held", 2

HEADLINE = (*_RATIOS, _HELD, _SINGLE, *_POOLED)


def judge(results: Results) -> Iterator[Figure]:
    for name in HEADLINE:
        if name not in results or BASELINES[name] not in results:
            continue
        title, runs, baseline = CATALOGUE[name].title, results[name], results[BASELINES[name]]
        ours, theirs = gap(runs), gap(baseline)
        safe = all(run.whole for run in runs) and max(r.lost for r in runs) <= max(r.lost for r in baseline)
        if name in _RATIOS:
            result = f"{ours:.1f} s against {theirs:.1f} s: {ours / theirs:.2f}x"
            yield Figure(title, result, f"{_RATIOS[name]}x", safe and ours <= _RATIOS[name] * theirs)
        elif name == _HELD:
            result = f"{ours:.1f} s against {theirs:.1f} s"
            yield Figure(
                title, result, f"At most {_HELD_SECONDS} s more", safe and ours <= theirs + _HELD_SECONDS
            )
        elif name == _SINGLE:
            ordered, limit = median(run.ordered for run in runs), BOOT_SECONDS + _RESTARTS * theirs
            met = ordered <= _ORDER_SECONDS
            yield Figure(f"{title}: its new VM is ordered", f"{ordered:.1f} s", f"{_ORDER_SECONDS} s", met)
            target = f"A boot and {_RESTARTS}x a restart of {theirs:.1f} s: {limit:.1f} s"
            yield Figure(f"{title}: it serves again", f"{ours:.1f} s", target, safe and ours <= limit)
        else:
            failed, dropped = (sum(getattr(run, each) for run in runs) for each in ("failed", "dropped"))
            alone = sum(run.dropped for run in baseline)
            result = f"{failed} failed, {dropped} dropped; a bare promotion drops {alone}"
            yield Figure(title, result, "None", safe and not failed and not dropped)
