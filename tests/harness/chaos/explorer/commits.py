"""Whether lost commits are the plugin's doing.

A loss needs a blow from outside that explains it, and no warning that left time for a step that would have
kept the commits. Even then it is excused only once twin.py has lost as many without the plugin.
"""

from dataclasses import dataclass
from math import inf

from tests.harness.chaos.explorer.capacity import can_run_a_new_instance, seconds_for

# From a notice until a switchover or a fence has stopped the primary, with a restart of the plugin.
STOP_SECONDS = 25
# The part of a rescue that is neither boot, clone nor start: two pods, the switchover, and a margin.
RESCUE_SECONDS = 90
# With one of these, CloudNativePG may not switch over, or not to a replica that has every commit.
_NO_SWITCHOVER = {"lag", "no_streaming", "fence", "cordon", "drain", "hibernate", "oversize"}


@dataclass(frozen=True)
class Loss:
    """What the twin has to match. The counts are the Cluster's totals."""

    cluster: str
    text: str
    lost: int
    lost_before: int
    blow: int
    """The index of the step from which the twin has no plugin."""
    later_steps: list
    deaths: dict
    """By VM number, when the referee killed it."""
    at: float


@dataclass(frozen=True)
class _Blow:
    index: int
    at: float
    lost_before: int
    # Whether it is a notice that the plugin could hear, for a VM that would heed a fence. And whether the
    # Cluster was whole just then.
    warned: bool = False
    whole: bool = False


class Commits:
    def __init__(self, subject):
        self._db, self._stage = subject, subject.stage
        # By VM number, its latest blow. And the latest that disturbed the Cluster in another way.
        self._blows, self._meddling = {}, None
        # By instance, the VM that it last served on.
        self._homes = {}
        self._primary, self._consent = "", False
        self._lost, self._diverged = 0, set()

    def note_home(self, instance, vm):
        if vm:
            self._homes[instance] = vm

    def note_blow(self, vm, warned):
        db = self._db
        self._blows[vm.number] = self._blow(warned=warned, whole=warned and db.is_whole())
        if db.cluster and db.primary() != db.target() and vm is db.home(db.target()):
            self.note_meddling()

    def note_meddling(self):
        self._meddling = self._blow()

    def note_consent(self):
        """A person promotes an instance, and so gives up what it lacks."""
        self._consent = True

    def count(self):
        db, referee = self._db, self._stage.referee
        if not db.cluster:
            return
        # Just after a promotion, it is the former primary whose commits are missing.
        source, self._primary = self._primary or db.primary(), db.primary()
        tally, consent = db.tally(), self._consent
        lost, diverged = tally.lost - self._lost, sorted(set(tally.diverged) - self._diverged)
        self._lost, self._diverged = max(tally.lost, self._lost), set(tally.diverged)
        self._consent &= source == self._primary
        harms = [f"{lost} acknowledged commits were lost"] * (lost > 0)
        harms += [f"{name} diverged" for name in diverged]
        if consent or not harms:
            return
        text, vm = f"in Cluster {db.name}, {', and '.join(harms)}", self._homes.get(source)
        struck = self._blows.get(vm.number) if vm else None
        blow = max(filter(None, (struck, self._meddling)), key=lambda each: each.index, default=None)
        if not blow:
            referee.report("lost-commits", f"{text}, and nothing from outside had struck its primary")
        elif struck and struck.warned and (step := self._step_that_keeps(vm, struck)):
            referee.report("lost-commits", f"{text}, though the notice left time for {step}")
        else:
            later = self._stage.taken[blow.index + 1 :]
            total = tally.lost if lost > 0 else 0
            deaths, now = dict(referee.killed_at), self._stage.now()
            referee.losses.append(
                Loss(db.name, text, total, blow.lost_before, blow.index, later, deaths, now)
            )

    def _blow(self, **facts):
        return _Blow(len(self._stage.taken) - 1, self._stage.now(), self._lost, **facts)

    def _step_that_keeps(self, vm, notice):
        """In words, a step that the plugin could have taken under this notice. Empty if there was none."""
        db, stage = self._db, self._stage
        seconds = vm.deadline - stage.clock() + stage.now() - notice.at
        troubles = stage.troubles(db, since=notice.at)
        kinds = {step.do for step in troubles}
        refused = {step.value for step in troubles if step.do == "refuse_writes"}
        if seconds < STOP_SECONDS or self._is_switched_off(notice.at + seconds - STOP_SECONDS):
            return ""
        if not db.local and "clusters" not in refused and "reset_fences" not in kinds:
            return "a fence until the primary was back"
        if not notice.whole or kinds & _NO_SWITCHOVER or "cordons" in refused:
            return ""
        since = [each for each in self._blows.values() if each.at >= notice.at and each is not notice]
        others = [each for each in db.launched if each is not vm and each in self._homes.values()]
        if all(each.warned for each in since) and any(
            each.launched_at < stage.clock() - stage.now() + notice.at
            and not each.ended_by
            and each.deadline is None
            for each in others
        ):
            return "a switchover"
        can_scale = not refused and "reset_instances" not in kinds and can_run_a_new_instance(db, troubles)
        undisturbed = all(each.index == notice.index for each in since)
        if can_scale and undisturbed and seconds > RESCUE_SECONDS + seconds_for(db, troubles):
            return "a boot, a clone and a switchover"
        return ""

    def _is_switched_off(self, at):
        """Whether the stanza had `enabled: false` at that moment."""
        return any(
            (step.do, step.cluster) in (("disable", self._db.name), ("disable", "*"))
            and began <= at < began + (step.seconds or inf)
            for began, step in self._stage.taken
        )
