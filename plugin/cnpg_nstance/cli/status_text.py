"""`status` for a person: the table, the messages below it, and a rollout's progress."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from cnpg_nstance.cnpg.sizing import in_words
from cnpg_nstance.commands.progress import Progress
from cnpg_nstance.postgres.record import joint_revision
from cnpg_nstance.postgres.standing.rows import Row
from cnpg_nstance.text.tables import table
from cnpg_nstance.text.values import parse_time
from cnpg_nstance.text.wording import listed, printable


def age(row: Row) -> str:
    if not row.created:
        return ""
    seconds = max(int(time.time() - (parse_time(row.created) or 0)), 0)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"


COLUMNS: dict[str, Callable[[Row], str]] = {
    "NAMESPACE": lambda row: row.namespace,
    "CLUSTER": lambda row: row.cluster,
    "INSTANCE": lambda row: row.instance,
    "ROLE": lambda row: row.role,
    "POD": lambda row: row.pod,
    "MACHINE": lambda row: row.machine,
    "VM": lambda row: row.vm,
    "TYPE": lambda row: f"{row.type}(fallback)" if row.fallback else row.type,
    "REVISION": lambda row: joint_revision(row.revision, row.template_revision),
    "ZONE": lambda row: row.zone,
    "NODE": lambda row: row.node,
    "AGE": age,
    "PHASE": lambda row: row.phase,
    "REASON": lambda row: row.reason,
}
_ONLY_WIDE = ("VM", "REVISION", "NODE", "AGE")
# What a narrow terminal goes without, in this order.
_DISPENSABLE = ("MACHINE", "ZONE", "POD", "ROLE", "TYPE")
# Of the instances that share a message, so many are named.
_NAMED = 3


def as_text(rows: Sequence[Row], *, namespaces: bool = False, wide: bool = False, width: int = 0) -> str:
    """`width` is the terminal's, or zero without one."""
    hidden = set() if wide else set(_ONLY_WIDE)
    if not namespaces:
        hidden.add("NAMESPACE")
    if not wide and all(row.instance or row.machine for row in rows):
        hidden.add("CLUSTER")  # their names begin with it
    dispensable = [] if wide or not width else list(_DISPENSABLE)
    while True:
        shown = [name for name in COLUMNS if name not in hidden]
        lines = table(shown, ([COLUMNS[name](row) for name in shown] for row in rows))
        if not dispensable or max(map(len, lines)) <= width:
            break
        hidden.add(dispensable.pop(0))
    every = (f"{_subject(row)}: {note}" for row in rows for note in _notes(row))
    notes = list(every if wide else _each_once(rows))
    return "\n".join([*lines, "", *map(printable, notes)] if notes else lines)


def progress_text(progress: Progress) -> str:
    lines = [
        f"Of {progress.total} Clusters: {progress.done} done, {progress.moving} moving, "
        f"{progress.held.total()} held."
    ]
    for (reason, until), count in progress.held.most_common():
        lines.append(f"  {count} held by {reason}" + (f", until {until}" if until else ""))
    return "\n".join(map(printable, lines))


def _subject(row: Row) -> str:
    return f"{row.namespace}/{row.instance or row.machine or row.cluster}"


def _notes(row: Row) -> Iterator[str]:
    if row.outdated:
        yield f"Outdated: {row.outdated}"
    if row.fallback:
        wanted = row.instead_of or "the template's own"
        yield f"{row.machine} is of the fallback type {row.type}, in place of {wanted}"
    if row.sizing:
        yield f"Sizing: {in_words(row.sizing)}"
    if row.message:
        yield row.message


def _each_once(rows: Sequence[Row]) -> Iterator[str]:
    """Messages that differ only in their Cluster's own names count as one. The first is shown as it is."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        own = rf"-n {re.escape(row.namespace)}\b|(?<![\w-]){re.escape(row.cluster)}(-(vm)?\d+)?(?![\w-])"
        for note in _notes(row):
            alike[re.sub(own, "", note)].setdefault(_subject(row), note)
    for notes in alike.values():
        first, *others = notes
        yield f"{first}: {notes[first]}"
        if others:
            more = f" and {len(others) - _NAMED} more" if len(others) > _NAMED else ""
            yield f"  The same for {listed(others[:_NAMED])}{more}"
