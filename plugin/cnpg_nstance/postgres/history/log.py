"""Working out a Cluster's history from what one plan after another has seen.

An instance has one entry at a time. It begins when the instance is first disturbed, and ends when that
instance, or a replica in its place, is Ready again. Time without a primary goes to the entry of the instance
that was the primary.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from cnpg_nstance.postgres.history.stored import Entry, Outcome, Progress
from cnpg_nstance.postgres.plan.model.scene import Departure, Place, Scene
from cnpg_nstance.postgres.plan.scene import LOST
from cnpg_nstance.text.values import format_time, parse_time

# A claim's timestamp is rounded down to the second, and comes from another machine's clock.
_SKEW_SECONDS = 2


class Log:
    """Of one Cluster."""

    def __init__(self, entries: Iterable[Entry] = (), progress: Progress | None = None) -> None:
        """The arguments are what an earlier leader has stored."""
        progress = progress or Progress()
        self.open = {entry.instance: entry for entry in entries if not entry.ended}
        self.ended: list[Entry] = []  # until they are stored
        self._primary, self._down_since = progress.primary, progress.down_since
        self._failed = set(progress.failed)
        self._silent_since = 0.0
        self._has_watched = False

    @property
    def progress(self) -> Progress:
        return Progress(self._primary, round(self._down_since, 3), tuple(sorted(self._failed)))

    def note(self, scene: Scene) -> tuple[str, float] | None:
        """Returns the cause and the seconds of a time without a primary that has just ended."""
        departures = {each.instance: each for each in scene.departures}
        if not (self._has_watched or self._primary) and scene.primary in departures:
            self._primary = scene.primary  # it went down between two leaders
        if not scene.serves and not self._down_since and self._primary:
            self._down_since = min(filter(None, (scene.silent_since, self._silent_since, scene.now)))
        for departure in departures.values() if scene.in_use else ():
            self._follow(scene, departure)
        outage = self._end_outage(scene) if scene.serves or not scene.in_use else None
        for entry in list(self.open.values()):
            if entry.target in scene.failed:
                self._failed.add(entry.instance)
            if not (self._down_since and entry.instance == self._primary):
                self._end_if_over(scene, entry, departures.get(entry.instance))
        self._has_watched = True
        return outage

    def _follow(self, scene: Scene, departure: Departure) -> None:
        name, entry = departure.instance, self.open.get(departure.instance)
        if entry is None and departure.begun and departure.source:
            down_since = self._down_since if name == self._primary else 0
            started = format_time(min(filter(None, (departure.since, down_since, scene.now))))
            entry = Entry(instance=name, cause=departure.cause, started=started, source=departure.source)
        if entry and departure.source == entry.source:
            # A VM can be lost in mid-move, and is then the cause of what its clients see.
            cause = LOST if departure.cause == LOST and name == self._primary else entry.cause
            self.open[name] = replace(entry, cause=cause, target=departure.target or entry.target)

    def _end_outage(self, scene: Scene) -> tuple[str, float] | None:
        former, since = self._primary, self._down_since
        self._primary, self._down_since = scene.primary if scene.in_use else "", 0
        self._silent_since = scene.silent_since
        if not (entry := self.open.get(former)) or not (since or former != scene.primary):
            return None
        # What has happened between two leaders is known only from the objects' timestamps.
        until = scene.now if self._has_watched else min(max(scene.serving_since, since), scene.now)
        seconds = round(until - since if since else scene.promotion_seconds, 1)
        total = round(entry.seconds_without_primary + seconds, 1)
        self.open[former] = replace(entry, seconds_without_primary=total)
        return entry.cause, seconds

    def _end_if_over(self, scene: Scene, entry: Entry, departure: Departure | None) -> None:
        place = next((each for each in scene.places if each.instance == entry.instance), None)
        if place and place.ready and place.vm != entry.source:
            self._end(scene, entry, Outcome.COMPLETED, place.vm)
        elif not scene.in_use:
            self._end(scene, entry, Outcome.CANCELLED)
        elif place and place.ready and not (departure or scene.surging):
            self._end(scene, entry, Outcome.RECOVERED if entry.cause == LOST else Outcome.CANCELLED)
        elif place is None and scene.is_whole:
            successor = self._successor(scene, entry)
            self._end(scene, entry, Outcome.COMPLETED if successor else Outcome.CANCELLED, successor)

    def _successor(self, scene: Scene, entry: Entry) -> str:
        """The VM of the replica that was cloned in the instance's place. Empty after a scale-down."""
        taken = {each.target for each in (*self.ended, *self.open.values()) if each is not entry}
        started = (parse_time(entry.started) or 0) - _SKEW_SECONDS

        def is_new(place: Place) -> bool:
            return place.vm == entry.target or (place.born >= started and place.vm not in taken)

        new = [place.vm for place in scene.places if is_new(place)]
        return entry.target if entry.target in new else next(iter(new), "")

    def _end(self, scene: Scene, entry: Entry, outcome: Outcome, target: str = "") -> None:
        """After a rollback, `to` stays the VM on which the instance did not start."""
        if entry.instance in self._failed and entry.cause != LOST:
            outcome, target = Outcome.ROLLED_BACK, entry.target
        self._failed.discard(entry.instance)
        del self.open[entry.instance]
        self.ended.append(replace(entry, ended=format_time(scene.now), outcome=outcome, target=target))
