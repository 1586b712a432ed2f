"""A Stage that holds a fleet, and plays steps on it."""

import asyncio
import logging
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, replace
from math import inf

from msgspec.structs import replace as replace_fields

from cnpg_nstance.config.model import Limits, Timeouts
from cnpg_nstance.kube.resources import CLUSTERS, JOBS, NODES, PODS, POSTGRES_MACHINES, Resource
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
from tests.harness.chaos.explorer.actions import ACTIONS
from tests.harness.chaos.explorer.convergence import converge, shortfalls
from tests.harness.chaos.explorer.lookout import Lookout
from tests.harness.chaos.explorer.previews import check_preview
from tests.harness.chaos.explorer.referee import StrictReferee
from tests.harness.chaos.explorer.remedies import clone_diverged_replicas
from tests.harness.chaos.explorer.sequence import EVERY_CLUSTER, Step
from tests.harness.chaos.explorer.subject import Subject
from tests.harness.virtual.process import Process
from tests.harness.virtual.stage import NAMESPACE, Stage
from tests.harness.virtual.store import kind_of

log = logging.getLogger(__name__)

# A step whose cue does not come goes ahead after this long.
CUE_SECONDS = 200
# Longer than the slowest boot.
NODE_JOIN_SECONDS = 180
# Once nothing has been written for IDLE_SECONDS, the plugin's timers may be late by up to SLACK_SECONDS.
IDLE_SECONDS = 6
SLACK_SECONDS = 30
_DISK_POOLS = Resource("openebs.io/v1beta3", "DiskPool", "diskpools")
# These strike the whole fleet, whichever Cluster their step names.
_FLEET_WIDE = ("limit", "sold_out", "never_join", "bad_image", "shard_down", "amnesia", "hang", "slow_boot")
# These have CloudNativePG stop or replace a primary, with or without the plugin.
_MEDDLING = ("drain", "cordon", "fence", "hibernate", "oversize")
_NEW_WISHES = ("resize", "revision", "scale", "replace", "hibernate", "disable", "remove_stanza")
_NEW_WISHES += ("patch", "age", "evacuate", "drain", "cordon", "urge")


@dataclass(eq=False)
class _Effect:
    step: Step
    subject: Subject
    end: object
    began_at: float
    ended_at: float = inf

    @property
    def action(self):
        return self.step.do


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
        self.fleet, self.has_plugin = fleet, True
        self.remedies = []
        # Each step so far with its time, and with the name of the instance that its `who` meant.
        self.taken = []
        self.lookout = Lookout(self)
        self._effects, self._past_effects = [], []
        self._timed_until = 0
        self._awaited = None
        for subject in self.subjects:
            self.referee.watch(subject)
        self.store.listeners.append(self._listen_for_cue)
        self._loop.slack = self._slack

    def now(self):
        return self._loop.time()

    def start_plugin(self):
        if self.has_plugin:
            super().start_plugin()

    async def build(self):
        """Returns once every Cluster is as wanted and has clients, or has had ample time."""
        await self.start()
        # Mayastor keeps its data on an ordinary Node.
        pool = {"metadata": {"namespace": NAMESPACE, "name": "pool"}, "spec": {"node": "worker-zone-a"}}
        self.store.create(_DISK_POOLS, pool)
        self.start_plugin()
        for subject in self.subjects:
            subject.apply()
        for _ in range(40):
            await asyncio.sleep(30)
            unmet = [text for db in self.subjects for _, text in shortfalls(db)]
            if not unmet or self.referee.broken:
                break
        else:
            self.referee.report("never-started", unmet[0])
        for subject in self.subjects:
            subject.connect_clients()
        await asyncio.sleep(10)
        self._tasks.append(asyncio.create_task(self.lookout.run(), context=Context()))

    async def play(self, steps):
        if self.referee.broken:
            return  # while the fleet was built
        previews = [step for step in steps if step.do == "preview"]
        for step in (each for each in steps if each not in previews):
            await self.reach(step)
            await self.take(step)
        deadlines = [vm.deadline - self.clock() for vm in self.cloud.live() if vm.deadline]
        await asyncio.sleep(max([self._timed_until - self.now(), *deadlines, 0]))
        log.warning("THE STEPS ARE OVER")
        await converge(self)
        for step in previews:
            if self.referee.broken:
                break
            # No preview knows of faults, nor of when a hold will pass.
            for effect in [each for each in self._effects if each.action not in ("pause", "limit")]:
                self._end(effect)
            self.choose_fault = lambda what, faults: None
            for db in self.subjects:
                if db.cluster:
                    clone_diverged_replicas(db, None)
            await converge(self)
            if not self.referee.broken:
                await check_preview(
                    next(db for db in self.subjects if step.cluster in (db.name, EVERY_CLUSTER)), step
                )
        self.referee.count_commits()

    def is_in_effect(self, action, subject):
        return bool(self._in_effect(action, subject))

    def has_lasted(self, action, subject, seconds):
        return any(self.now() - each.began_at > seconds for each in self._in_effect(action, subject))

    def troubles(self, subject, since=None):
        """The steps whose effect this Cluster is under, or has been at any time since then."""
        past = [each for each in self._past_effects if since is not None and each.ended_at >= since]
        found = self._effects + past
        return [each.step for each in found if each.action in _FLEET_WIDE or each.subject is subject]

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
            self._past_effects.append(effect)
            self.active_at = effect.ended_at = self.now()
            effect.end()

    async def reach(self, step):
        await self._await_cue(step)
        await asyncio.sleep(step.after)

    async def take(self, step):
        log.warning("STEP %s", step)
        self.referee.count_commits()
        self.taken.append((self.now(), self._by_name(step)))
        self.active_at = self.now()
        for subject in self.subjects:
            if step.cluster not in (subject.name, EVERY_CLUSTER) or not subject.cluster:
                continue
            if step.do in _NEW_WISHES:
                for each in self.subjects if step.do == "patch" else [subject]:
                    self.referee.forgive_failed_joins(each)
            if step.do in _MEDDLING:
                self.referee.commits[subject.name].note_meddling()
            if end := await ACTIONS[step.do](subject, step):
                self._effects.append(effect := _Effect(step, subject, end, self.now()))
                if step.seconds:
                    self._loop.call_later(step.seconds, self._end, effect)
                    self._timed_until = max(self._timed_until, self.now() + step.seconds)

    def _by_name(self, step):
        db = next((each for each in self.subjects if each.name == step.cluster), None)
        if not db or step.who in ("cluster", "zone", "everything"):
            return step
        if step.who == "newest":
            found = [name for name in db.members() if db.home(name) in db.vms()[-1:]]
        else:
            found = [db.instance(step.who)]
        return replace_fields(step, who=next(filter(None, found), f"{db.name}-0"))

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
