"""A maintenance window: the same hours on some days of the week, by a time zone's wall clock."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cnpg_nstance.text.wording import quoted

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WEEKDAY = {name: number for number, day in enumerate(_DAYS) for name in (day, day[:3])}
_TIME = r"(?:[01]?[0-9]|2[0-3]):[0-5][0-9]"
_OPENING = re.compile(r"next opens (\w+ \S+ \S+ [^\s.]+)")
_FORM = re.compile(rf"([A-Za-z, -]+) ({_TIME}) ?- ?({_TIME}|24:00)(?: (\S+))?")


class BadWindow(ValueError):
    """Its text is the end of a sentence about the setting."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f'{problem}: write DAYS HH:MM-HH:MM [ZONE], as in "Sun 02:00-06:00 Europe/Berlin", '
            '"Mon-Fri 22:00-01:00" or "daily 03:00-04:00"'
        )


@dataclass(frozen=True)
class Window:
    text: str
    days: frozenset[int]  # on which it opens; Monday is 0
    # From that day's midnight, so `closes` can be on the next day.
    opens: timedelta
    closes: timedelta
    zone: tzinfo

    def span(self, now: float) -> tuple[float, float]:
        """When it opens and closes: the present time round if it is open, or else the next."""
        today = datetime.fromtimestamp(now, self.zone).date()
        days = (today + timedelta(days=ahead) for ahead in range(-1, 15))
        midnights = (datetime.combine(day, time(), self.zone) for day in days if day.weekday() in self.days)
        return next((opens, closes) for opens, closes in map(self._span_from, midnights) if now < closes)

    def _span_from(self, midnight: datetime) -> tuple[float, float]:
        start, end = midnight + self.opens, midnight + self.closes
        opens, closes = start.timestamp(), end.timestamp()
        # A start that daylight saving skips comes that much later, which must not use the window up.
        skipped = opens - start.replace(fold=1).timestamp()
        if skipped > 0:
            closes = max(closes, opens + min((self.closes - self.opens).total_seconds(), skipped))
        return opens, closes

    def show(self, moment: float) -> str:
        return f"{datetime.fromtimestamp(moment, self.zone):%a %Y-%m-%d %H:%M} {self.zone}"

    def say_opening(self, moment: float) -> str:
        """For a wait's message, from which `opening_in` takes the time again."""
        return f"next opens {self.show(moment)}"


def opening_in(message: str) -> str:
    """A command learns it this way, since only the plugin knows a window that its config sets."""
    return found[1] if (found := _OPENING.search(message)) else ""


@lru_cache(maxsize=256)
def parse_window(text: str) -> Window:
    """Raises BadWindow."""
    tidy = " ".join(text.split())
    if not (found := _FORM.fullmatch(tidy)):
        raise BadWindow(f"cannot be {quoted(text)}")
    opens, closes = (timedelta(hours=int(each[:-3]), minutes=int(each[-2:])) for each in found.group(2, 3))
    if opens == closes:
        raise BadWindow("ends when it begins")
    overnight = timedelta(days=closes < opens)
    return Window(tidy, _days(found[1]), opens, closes + overnight, _zone(found[4]))


def _days(text: str) -> frozenset[int]:
    if text.lower() == "daily":
        return frozenset(range(7))
    days: set[int] = set()
    for part in text.split(","):
        ends = [_WEEKDAY.get(name.strip().lower(), -1) for name in part.split("-")]
        if -1 in ends or len(ends) > 2:
            raise BadWindow(f"has {quoted(part.strip())}, which is no day or range of days")
        days |= {(ends[0] + ahead) % 7 for ahead in range((ends[-1] - ends[0]) % 7 + 1)}
    return frozenset(days)


def _zone(name: str | None) -> tzinfo:
    try:
        return ZoneInfo(name) if name else UTC
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise BadWindow(f"has the unknown time zone {quoted(name or '')}") from None
