"""Time, as a plan sees it."""

from collections import defaultdict
from math import floor

from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer

# A stored time that is further ahead than this was written under another clock.
SKEW_SECONDS = 5


class Clock:
    """The one thing that planning writes to: it collects what the plan is waiting for.

    A timer runs for as long as every plan consults it. Its start is kept in the record's notes, so that
    neither a restart nor a change of the reason on display starts it again.
    """

    def __init__(self, now: float) -> None:
        self.now = now
        self.recheck: float | None = None
        self.timers: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by machine, then by name
        self.survey_due = False
        self.awaits_slot = False
        self.rehearsals: set[str] = set()  # the instances whose next pod a survey is to try

    def look_again(self, seconds: float) -> None:
        seconds = max(seconds, 0.05)
        self.recheck = seconds if self.recheck is None else min(self.recheck, seconds)

    def reached(self, moment: float) -> bool:
        """Whether the time has come. If not, we plan again when it does."""
        if self.now < moment:
            self.look_again(moment - self.now)
        return self.now >= moment

    def elapsed(self, seconds: float, since: float) -> bool:
        """For a stored time. If a clock was set back since, the wait is over rather than that much longer."""
        return since > self.now + SKEW_SECONDS or self.reached(since + seconds)

    def started(self, machine: Machine, timer: Timer, subject: object = None) -> float:
        """Keeps the timer running, and returns when it began. Each `subject` has a timer of its own."""
        name = timer.value if subject is None else f"{timer}/{subject}"
        since = machine.notes.timers.get(name)
        if since is None or since > self.now + SKEW_SECONDS:
            since = min(floor(self.now * 1000) / 1000, self.now)  # short to store, and never ahead
        self.timers[machine.name][name] = since
        return since

    def waited(self, machine: Machine, timer: Timer, seconds: float, subject: object = None) -> bool:
        since = self.started(machine, timer, subject)
        return seconds <= 0 or self.reached(since + seconds)
