"""The table and the chart of `make bench-outage`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from bench.chart import OURS, THEIRS, Bar, bars
from tests.e2e.application import EVERY_CLIENT
from tests.e2e.events import EVENTS
from tests.e2e.loaded import LOADED_EVENTS, SWITCHOVERS
from tests.e2e.pooled import POOLED_EVENTS
from tests.e2e.resizes import HELD_FAILOVERS, ONE_EDITS
from tests.e2e.surges import SURGES

_QUICK_LEASE = {"primaryLease": {"retryPeriodSeconds": 1}}
_WITH_A_QUICK_LEASE = {
    f"{name}-1s": replace(
        event, title=f"{event.title}, Lease retried every second", cluster=event.cluster | _QUICK_LEASE
    )
    for name, event in SWITCHOVERS.items()
}
CATALOGUE = _WITH_A_QUICK_LEASE | EVENTS | POOLED_EVENTS | SURGES | ONE_EDITS | HELD_FAILOVERS | LOADED_EVENTS
# For each event, the nearest thing under CloudNativePG alone. For one edit, the same without it.
BASELINES = {
    "resize": "promote",
    "notice": "promote",
    "notice-local": "promote",
    "notice-sidecar": "promote",
    "notice-helm": "promote",
    "leader-loss": "promote",
    "notice-in-resize": "promote",
    "notices": "promote",
    "resize-single-surge": "promote",
    "resize-local-surge": "promote",
    "one-edit": "resize",
    "one-edit-2": "resize-2",
    "one-edit-surge": "resize-single-surge",
    "power-off-held": "power-off-2",
    "resize-sync": "promote-sync",
    "resize-sync-surge": "promote-sync",
    "notices-sync": "promote-sync",
    "resize-single": "restart",
    "resize-single-unused": "restart",
    "notice-single": "restart",
    "power-off-single": "restart",
    "power-off": "dead-node",
    "dead-host": "dead-node",
    "dead-host-sync": "dead-node-sync",
    "stop": "stopped-node",
    **dict.fromkeys(("resize-1s", "notice-1s", "surge-1s"), "promote"),
    **dict.fromkeys(("resize-loaded", "notice-loaded", "surge-loaded"), "promote-loaded"),
    "notice-pooled": "promote-pooled",
    "resize-pooled": "promote-pooled",
    "resize-single-pooled": "promote-pooled",
}
# What a run notes the time of, and how the stack's timeline says it.
MOMENTS = {
    "off": r"is ended by (a power loss|its owner)",
    "paused": r"PoolerPaused",
    "Lease emptied": r"LeaseEmptied",
    "ordered": r"ordered by the plugin",
    "chosen": r"primary \S+ -> (?!pending)",
    "promoted": r"primary [^ ,]+$",
    "labelled": r"Ready, primary,",
    "resumed": r"PoolerResumed",
    "served": r"fresh: commits on",
    "deletion asked": r"is to be deleted",
}
AFTER_THE_CHOICE = ("promoted", "labelled", "served")


def baseline_key(name: str) -> str:
    """In the results. A Cluster without the plugin takes turns with each event, which so has its own runs."""
    return BASELINES[name] if CATALOGUE[BASELINES[name]].has_plugin else f"beside {name}"


@dataclass(frozen=True)
class Run:
    lost: int
    # By client, in seconds.
    gaps: Mapping[str, float]
    # The Cluster ended healthy, with the same rows on every instance.
    whole: bool
    # Those of MOMENTS that came, in seconds from the event's start.
    moments: Mapping[str, float]
    # Through a Pooler, pgbench's failed transactions and dropped clients.
    failed: int = 0
    dropped: int = 0

    @property
    def gap(self) -> float:
        """That of the writer that waited longest."""
        return max(self.gaps.get(client, 0) for client in ("held", "fresh"))


Results = Mapping[str, Sequence[Run]]


def table(events: Sequence[str], results: Results) -> str:
    """Each event, then its baseline."""
    clients = map(str.capitalize, EVERY_CLIENT)
    head = ["Event", "Commits lost", "Failed in pgbench", *clients, "Writers, each run", "Ended whole"]
    return _markdown(head, [_row(title, results[key]) for title, key in _with_baselines(events)])


def timelines(events: Sequence[str], results: Results) -> str:
    """Medians of the seconds from CloudNativePG's choice of the next primary."""

    def cell(runs: Sequence[Run], moment: str) -> str:
        return f"{seconds:.1f}" if (seconds := between(runs, "chosen", moment)) is not None else "-"

    moments = [each for each in MOMENTS if each not in ("chosen", "ordered")]
    rows = [
        [title, *(cell(results[key], each) for each in moments)] for title, key in _with_baselines(events)
    ]
    return _markdown(["From the choice until", *moments], rows)


def chart(events: Sequence[str], results: Results) -> str:
    def bar(name: str, key: str, colour: str) -> Bar:
        return CATALOGUE[name].title, gap(results[key]), colour

    groups = [("", [bar(BASELINES[n], baseline_key(n), THEIRS), bar(n, n, OURS)]) for n in events]
    return bars("Longest gap between commits, in seconds. Grey is the baseline", groups, left=320)


def between(runs: Sequence[Run], first: str, second: str) -> float | None:
    """The median of the seconds between two moments. None unless every run had both."""
    if not all(run.moments.keys() >= {first, second} for run in runs):
        return None
    return median(run.moments[second] - run.moments[first] for run in runs)


def _with_baselines(events: Sequence[str]) -> Iterator[tuple[str, str]]:
    for name in events:
        yield CATALOGUE[name].title, name
        yield f"*{CATALOGUE[BASELINES[name]].title}*", baseline_key(name)


def _markdown(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def gap(runs: Sequence[Run]) -> float:
    return median(run.gap for run in runs)


def _gap(runs: Sequence[Run], client: str) -> float:
    return median(run.gaps[client] for run in runs)


def _row(title: str, runs: Sequence[Run]) -> list[str]:
    lost = [run.lost for run in runs]
    return [
        title,
        f"**{median(lost):,.0f}** (worst {max(lost):,})" if any(lost) else "0",
        str(sum(run.failed for run in runs)),
        *(f"{_gap(runs, client):.1f}" if client in runs[0].gaps else "-" for client in EVERY_CLIENT),
        ", ".join(f"{each:.1f}" for each in sorted(run.gap for run in runs)),
        f"{sum(run.whole for run in runs)} of {len(runs)}",
    ]
