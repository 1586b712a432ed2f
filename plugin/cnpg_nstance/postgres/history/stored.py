"""The PostgresHistory: one object for each Cluster, with its latest moves and losses."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import StrEnum

import msgspec
from msgspec import Struct, field

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import CLUSTER_LABEL
from cnpg_nstance.kube.meta import Meta, read_meta
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.postgres.record import owned_by

MOST_ENTRIES = 100


class Outcome(StrEnum):
    IN_PROGRESS = "in-progress"
    COMPLETED = "completed"  # the instance, or a replica in its place, is Ready on another VM
    ROLLED_BACK = "rolled-back"
    RECOVERED = "recovered"  # the VM that was silent came back
    CANCELLED = "cancelled"


class Entry(Struct, frozen=True, kw_only=True, rename="camel"):
    """The field names are those of `history -o json`."""

    instance: str
    cause: str
    started: str
    ended: str | None = None
    source: str = field(default="", name="from")
    target: str = field(default="", name="to")
    seconds_without_primary: float = 0
    outcome: str = Outcome.IN_PROGRESS

    @property
    def key(self) -> tuple[str, str, str]:
        return self.started, self.instance, self.source


class Progress(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """What a new leader needs to finish the entries that have not ended."""

    primary: str = ""  # the last instance that was seen to serve as one
    down_since: float = 0
    failed: tuple[str, ...] = ()  # the instances that did not start on their new VM


def entries_of(obj: Json | None, cluster_uid: str = "") -> list[Entry]:
    """Oldest first. With a UID, none that belong to an earlier Cluster of the same name."""
    if obj is None or (cluster_uid and read_meta(obj).owner_uid not in ("", cluster_uid)):
        return []
    entries = []
    for each in obj.get("entries") or ():
        with suppress(msgspec.ValidationError):  # a line that someone has edited must not cost the others
            entries.append(msgspec.convert(each, Entry))
    return entries


def progress_of(obj: Json) -> Progress:
    return msgspec.convert(obj.get("progress") or {}, Progress)


def merged(stored: Iterable[Entry], changed: Iterable[Entry]) -> list[Entry]:
    """`changed` has every entry that goes on, so any other that has not ended was cut off."""
    news = {entry.key: entry for entry in changed}
    entries = {entry.key: entry for entry in stored if entry.ended or entry.key in news} | news
    return [entries[key] for key in sorted(entries)][-MOST_ENTRIES:]


def manifest(cluster: Meta, entries: Sequence[Entry], progress: Progress) -> Json:
    unfinished = any(not entry.ended for entry in entries)
    labels = {CLUSTER_LABEL: cluster.name} | ({names.UNFINISHED_LABEL: "true"} if unfinished else {})
    place = {"namespace": cluster.namespace, "name": cluster.name}
    return {
        "metadata": {**place, "labels": labels, "ownerReferences": owned_by(cluster)},
        "entries": msgspec.to_builtins(entries),
        **({"progress": msgspec.to_builtins(progress)} if unfinished else {}),
    }
