"""A Stage that holds a fleet, and plays steps on it."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from cnpg_nstance.config import Limits, Timeouts
from cnpg_nstance.kube.resources import CLUSTERS, JOBS, NODES, PODS, POSTGRES_MACHINES
from cnpg_nstance.sandbox.objects import (
    CLUSTER_LABEL,
    deleting,
    is_instance,
    label,
    name_of,
    node_of,
    primaries,
    ready,
)
from tests.chaos.explorer.actions import ACTIONS
from tests.chaos.explorer.convergence import converge, shortfalls
from tests.chaos.explorer.previews import check_preview
from tests.chaos.explorer.referee import StrictReferee
from tests.chaos.explorer.sequence import EVERY_CLUSTER
from tests.chaos.explorer.subject import Subject
from tests.chaos.process import Process
from tests.chaos.stage import Stage
from tests.chaos.store import kind_of

log = logging.getLogger(__name__)

# A step whose cue does not come goes ahead after this long.
CUE_SECONDS = 200
NODE_JOIN_SECONDS = 120
# Once nothing has been written for IDLE_SECONDS, the plugin's timers may be late by up to SLACK_SECONDS.
IDLE_SECONDS = 6
SLACK_SECONDS = 30
# These strike the whole fleet, whichever Cluster their step names.
_FLEET_WIDE = ("limit", "sold_out", "never_join", "bad_image", "shard_down", "amnesia", "hang")
_NEW_WISHES = ("resize", "revision", "scale", "replace", "hibernate", "disable", "remove_stanza")
_NEW_WISHES += ("patch", "age", "evacuate", "drain", "cordon", "urge")


@dataclass(eq=False)
class _Effect:
    action: str
    subject: Subject
    end: object


class Arena(Stage):
    def __init__(self, fleet, process=Process):
        super().__init__(
            mode=fleet.mode,
            cloud=fleet.cloud,
            boot_seconds=fleet.boot_seconds,
            probes=fleet.probes,
            process=process,
            referee=StrictReferee,
        )
        limits = Limits(concurrent_moves=fleet.concurrent_moves)
        self.config = replace(self.config, limits=limits, timeouts=Timeouts(node_join=NODE_JOIN_SECONDS))
        self.watches_end, self.agent_timeout = False, fleet.agent_timeout
        self.subjects = [Subject(self, shape) for shape in fleet.clusters]
        self.remedies = []
        self._effects = []
        self._timed_until = 0
        self._awaited = None
        for subject in self.subjects:
            self.referee.watch(subject)
        self.store.listeners.append(self._listen_for_cue)
        self._loop.slack = self._slack

    def now(self):
        return self._loop.time()

    async def build(self):
        """Returns once every Cluster is as wanted and has clients, or has had ample time."""
        await self.start()
        self.start_plugin()
        for subject in self.subjects:
            subject.apply()
        for _ in range(40):
            await asyncio.sleep(30)
            if not (unmet := [text for db in self.subjects for _, text in shortfalls(db)]):
                break
        else:
            self.referee.report("never-started", unmet[0])
        for subject in self.subjects:
            subject.connect_clients()
        await asyncio.sleep(10)

    async def play(self, steps):
        previews = [step for step in steps if step.do == "preview"]
        for step in (each for each in steps if each not in previews):
            await self._await_cue(step)
            await asyncio.sleep(step.after)
            await self._take(step)
        deadlines = [vm.deadline - self.clock() for vm in self.cloud.live() if vm.deadline]
        await asyncio.sleep(max([self._timed_until - self.now(), *deadlines, 0]))
        log.warning("THE STEPS ARE OVER")
        await converge(self)
        for step in previews:
            # No preview knows of faults, nor of when a hold will pass.
            for effect in [each for each in self._effects if each.action not in ("pause", "limit")]:
                self._end(effect)
            self.choose_fault = lambda what, faults: None
            await converge(self)
            if not self.referee.broken:
                await check_preview(
                    next(db for db in self.subjects if step.cluster in (db.name, EVERY_CLUSTER)), step
                )
        self.referee.count_commits()

    def is_in_effect(self, action, subject):
        return bool(self._in_effect(action, subject))

    def end(self, action, subject):
        """Ends the lasting effects of this kind of step. Returns whether there were any."""
        effects = self._in_effect(action, subject)
        for effect in effects:
            self._end(effect)
        return bool(effects)

    def _in_effect(self, action, subject):
        found = [each for each in self._effects if each.action == action]
        return [each for each in found if action in _FLEET_WIDE or each.subject is subject]

    def _end(self, effect):
        if effect in self._effects:
            log.warning("END of %s cluster=%s", effect.action, effect.subject.name)
            self._effects.remove(effect)
            self.active_at = self.now()
            effect.end()

    async def _take(self, step):
        log.warning("STEP %s", step)
        self.referee.count_commits()
        for commits in self.referee.commits.values():
            commits.forget_blows_if_whole()
        self.active_at = self.now()
        for subject in self.subjects:
            if step.cluster not in (subject.name, EVERY_CLUSTER) or not subject.cluster:
                continue
            if step.do in _NEW_WISHES:
                for each in self.subjects if step.do == "patch" else [subject]:
                    self.referee.forgive_failed_joins(each)
            if end := await ACTIONS[step.do](subject, step):
                self._effects.append(effect := _Effect(step.do, subject, end))
                if step.seconds:
                    self._loop.call_later(step.seconds, self._end, effect)
                    self._timed_until = max(self._timed_until, self.now() + step.seconds)

    async def _await_cue(self, step):
        if step.cue:
            self._awaited = (step, came := asyncio.Event())
            with suppress(TimeoutError):
                async with asyncio.timeout(CUE_SECONDS):
                    await came.wait()
            self._awaited = None

    def _listen_for_cue(self, kind, old, new):
        if not self._awaited:
            return
        step, came = self._awaited
        if _cue_of(kind, old, new) == step.cue and step.cluster in (EVERY_CLUSTER, self._about(new or old)):
            came.set()

    def _about(self, obj):
        """The name of the Cluster that an object belongs to."""
        nodes = {vm.node: db.name for db in self.subjects for vm in db.launched}
        return label(obj, CLUSTER_LABEL) or nodes.get(name_of(obj), name_of(obj))

    def _slack(self):
        """Idle polls would cost most of a run. No timer is late while a deadline or a pause is running."""
        idle = self.now() - self.active_at
        if idle < IDLE_SECONDS or self.referee.pauses or any(vm.deadline for vm in self.cloud.live()):
            return 0
        return min(idle / 2, SLACK_SECONDS)


def _cue_of(kind, old, new):
    if kind == kind_of(PODS) and is_instance(new or old):
        if not new:
            return "stopped"
        if old and deleting(new) and not deleting(old):
            return "stopping"
        return "starting" if old and node_of(new) and not node_of(old) else ""
    if not old:
        return {kind_of(JOBS): "job", kind_of(POSTGRES_MACHINES): "launch"}.get(kind, "")
    if new and kind == kind_of(NODES):
        if new["spec"].get("unschedulable") and not old["spec"].get("unschedulable"):
            return "cordon"
        return "not_ready" if ready(old) and not ready(new) else ""
    if new and kind == kind_of(CLUSTERS) and primaries(old)[1] != primaries(new)[1]:
        return "election"
    return ""
