"""How far a rollout has come: how many Clusters are done, how many move, and what holds the others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from cnpg_nstance.config.window import opening_in
from cnpg_nstance.postgres.plan.model.reasons import UNDER_WAY, Reason
from cnpg_nstance.postgres.standing.rows import SERVING, Row

_MOVING = UNDER_WAY - {Reason.INSTANCE_NOT_READY}
_NO_HOLDS = {"", Reason.NOT_ITS_TURN, Reason.UNCONFIRMED, Reason.INSTANCE_NOT_READY, Reason.EXCLUDED_ZONE}


@dataclass
class Progress:
    done: int = 0
    moving: int = 0
    # By reason, and by when it ends if that is known.
    held: Counter[tuple[str, str]] = field(default_factory=Counter)

    @property
    def total(self) -> int:
        return self.done + self.moving + self.held.total()


def progress_of(rows: Sequence[Row]) -> Progress:
    clusters, progress = defaultdict(list), Progress()
    for row in rows:
        clusters[row.namespace, row.cluster].append(row)
    for own in clusters.values():
        if not any(row.outdated for row in own):
            progress.done += 1
        elif hold := _hold(own):
            progress.held[hold.reason, opening_in(hold.message)] += 1
        else:
            progress.moving += 1
    return progress


def _hold(rows: Sequence[Row]) -> Row | None:
    """The row that says why this Cluster does not move."""
    if any(row.reason in _MOVING for row in rows):
        return None
    instances = [row.instance for row in rows if row.instance]
    # Between two moves a Cluster is unhealthy for a while, which is no hold.
    is_sick = any(row.pod != SERVING for row in rows if row.instance) and len({*instances}) == len(instances)
    passing = _NO_HOLDS if is_sick else {*_NO_HOLDS, Reason.CLUSTER_UNHEALTHY}
    due = {row.instance for row in rows if row.outdated}
    return next((row for row in rows if row.instance in due and row.reason not in passing), None)
