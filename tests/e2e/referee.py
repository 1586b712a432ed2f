"""The verdict on a database, from what its clients were told and what its instances hold. No I/O."""

from collections import defaultdict
from itertools import combinations, pairwise

from msgspec import Struct


class Try(Struct, frozen=True):
    """One line of the clients' journal. Times are of the monotonic clock."""

    client: str
    sent: float
    done: float
    error: str = ""
    # With `client`, the row of an acknowledged commit.
    serial: int = 0
    # Who answered. For a commit, the address and the timeline, so each term as primary has its own name.
    server: str = ""


class Verdict(Struct, frozen=True):
    acknowledged: int
    lost: tuple[Try, ...]
    diverged: tuple[str, ...]
    two_writers: tuple[str, ...]

    @property
    def problems(self):
        servers = ", ".join(sorted({each.server for each in self.lost}))
        lost = f"{len(self.lost)} of {self.acknowledged} acknowledged commits are lost, from {servers}"
        return [
            *([] if self.acknowledged else ["no commit was ever acknowledged"]),
            *([lost] if self.lost else []),
            *self.diverged,
            *self.two_writers,
        ]


def judge(tries, primary, replicas):
    """`primary` is a set of rows. `replicas` maps each name to its rows, or to None if it does not answer."""
    commits = [each for each in tries if each.serial]
    return Verdict(
        acknowledged=len(commits),
        lost=tuple(each for each in commits if (each.client, each.serial) not in primary),
        diverged=tuple(
            _difference(name, rows, primary) for name, rows in replicas.items() if rows != primary
        ),
        two_writers=tuple(_overlaps(commits)),
    )


def longest_gap(tries, client, start, end):
    """The (from, to) of the client's longest time without a success, between `start` and `end`."""
    served = [each.done for each in tries if each.client == client and not each.error and each.done < end]
    since = max((moment for moment in served if moment <= start), default=start)
    moments = [since, *(moment for moment in served if moment > start), end]
    return max(pairwise(moments), key=lambda gap: gap[1] - gap[0])


def _difference(name, rows, primary):
    if rows is None:
        return f"replica {name} does not answer"
    missing, extra = len(primary - rows), len(rows - primary)
    return f"replica {name} lacks {missing} of the primary's rows, and has {extra} others"


def _overlaps(commits):
    """Two servers overlap if each took a commit that was sent after the other had acknowledged one."""
    terms = defaultdict(list)
    for each in commits:
        terms[each.server].append(each)
    spans = {name: (min(c.done for c in term), max(c.sent for c in term)) for name, term in terms.items()}
    for (one, (one_first, one_last)), (other, (other_first, other_last)) in combinations(spans.items(), 2):
        if one_last > other_first and other_last > one_first:
            yield f"{one} and {other} both acknowledged writes at once"
