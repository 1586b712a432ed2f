"""The table and the chart of `make bench-outage`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from bench.chart import OURS, THEIRS, Bar, bars
from tests.e2e.application import EVERY_CLIENT
from tests.e2e.events import EVENTS
from tests.e2e.pooled import POOLED_EVENTS
from tests.e2e.resizes import HELD_FAILOVERS, ONE_EDITS
from tests.e2e.surges import SURGES

CATALOGUE = EVENTS | POOLED_EVENTS | SURGES | ONE_EDITS | HELD_FAILOVERS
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
    "power-off-plain": "dead-node",
    "resize-pooled": "promote-pooled",
    "resize-single-pooled": "promote-pooled",
}


@dataclass(frozen=True)
class Run:
    lost: int
    # By client, in seconds.
    gaps: Mapping[str, float]
    # The Cluster ended healthy, with the same rows on every instance.
    whole: bool
    # Seconds from the event's start until the plugin ordered a VM.
    ordered: float = 0
    # Through a Pooler, pgbench's failed transactions and dropped clients.
    failed: int = 0
    dropped: int = 0

    @property
    def gap(self) -> float:
        """That of the writer that waited longest."""
        return max(self.gaps.get(client, 0) for client in ("held", "fresh"))


Results = Mapping[str, Sequence[Run]]


def table(events: Sequence[str], results: Results) -> str:
    """Each baseline, then the events that it stands beside."""
    clients = map(str.capitalize, EVERY_CLIENT)
    rows = [["Event", "Commits lost", "Failed in pgbench", *clients, "Writers, each run", "Ended whole"]]
    rows.append(["---"] * len(rows[0]))
    for baseline, group in _groups(events).items():
        rows.append(_row(f"*Baseline: {CATALOGUE[baseline].title}*", baseline, results))
        rows += [_row(CATALOGUE[name].title, name, results) for name in group]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(events: Sequence[str], results: Results) -> str:
    def bar(name: str, colour: str) -> Bar:
        return CATALOGUE[name].title, gap(results[name]), colour

    groups = [
        ("", [bar(baseline, THEIRS), *(bar(name, OURS) for name in group)])
        for baseline, group in _groups(events).items()
    ]
    title = "Longest gap between commits, in seconds. Grey is the baseline"
    return bars(title, groups, left=320)


def _groups(events: Sequence[str]) -> dict[str, list[str]]:
    return {BASELINES[name]: [e for e in events if BASELINES[e] == BASELINES[name]] for name in events}


def gap(runs: Sequence[Run]) -> float:
    return median(run.gap for run in runs)


def _gap(runs: Sequence[Run], client: str) -> float:
    return median(run.gaps[client] for run in runs)


def _row(title: str, name: str, results: Results) -> list[str]:
    runs = results[name]
    lost = [run.lost for run in runs]
    return [
        title,
        f"**{median(lost):,.0f}** (worst {max(lost):,})" if any(lost) else "0",
        ", ".join(str(run.failed) for run in runs) if name in POOLED_EVENTS else "-",
        *(f"{_gap(runs, client):.1f}" if client in runs[0].gaps else "-" for client in EVERY_CLIENT),
        ", ".join(f"{each:.1f}" for each in sorted(run.gap for run in runs)),
        f"{sum(run.whole for run in runs)} of {len(runs)}",
    ]
