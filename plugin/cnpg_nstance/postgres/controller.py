"""The loop: read one Cluster, plan, read again if the plan has consequences, act."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from cnpg_nstance import metrics
from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.config import Config
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Conflict, KubeError, Refused
from cnpg_nstance.kube.events import Events
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.logs import about_cluster
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.types import DEFAULT_NOTICE_SECONDS, Notice, ShardFault
from cnpg_nstance.postgres.caches import Caches, Key
from cnpg_nstance.postgres.contacts import Contacts
from cnpg_nstance.postgres.execute import Executor
from cnpg_nstance.postgres.plan.actions import Action, Amend, AskShard, Buy, Call, Plan, StopPod, Why
from cnpg_nstance.postgres.plan.planner import plan as make_plan
from cnpg_nstance.postgres.plan.reasons import Wait
from cnpg_nstance.postgres.plan.report import event_for
from cnpg_nstance.postgres.plan.snapshot import Snapshot
from cnpg_nstance.postgres.record import StoredNotice
from cnpg_nstance.postgres.snapshots import Objects, Reader
from cnpg_nstance.postgres.strays import StraySweeper
from cnpg_nstance.values import format_time

log = logging.getLogger(__name__)

WORKERS = 8
FIRST_CONTACT_SECONDS = 2
WAKE_SECONDS = 0.5
TIDY_SECONDS = 300
# When a fresh read disagrees with the caches, no event may ever tell us that it no longer does.
DISAGREEMENT_SECONDS = 5


class Controller:
    """Made anew for each term as leader: all that it knows beyond Kubernetes can be forgotten."""

    def __init__(
        self,
        api: KubeApi,
        config: Config,
        caches: Caches,
        shards: Mapping[str, Shard],
        *,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._config, self._caches, self._shards, self._clock = config, caches, shards, clock
        self._queue: WorkQueue[Key] = WorkQueue()
        self._reader = Reader(api, caches)
        self._contacts = Contacts(shards, clock, self._add)
        self._executor = Executor(api, caches, self._contacts, clock)
        self._events = Events(api, clock)
        self._sweepers = {name: StraySweeper(api, shard, caches) for name, shard in shards.items()}
        self._early_notices: list[Notice] = []
        self._woken: set[Key] = set()  # filled by the hook threads
        self._cordon_is_notice = False
        self._moving: set[Key] = set()
        self._urgent: set[Key] = set()
        self._distrusted: set[Key] = set()  # a write failed, so the caches may be behind
        self._buying: dict[Key, int] = {}  # records that may be stored, but are not counted yet
        self._announced: dict[Key, tuple[Wait, ...]] = {}

    async def run(self) -> None:
        await self._caches.synced.wait()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._events.run())
                for sweeper in self._sweepers.values():
                    group.create_task(sweeper.run())
                with suppress(TimeoutError):  # so that the first plans know which shards are down
                    async with asyncio.timeout(FIRST_CONTACT_SECONDS):
                        for sweeper in self._sweepers.values():
                            await sweeper.tried.wait()

                self._caches.on_change, self._caches.on_wake = self._add, self._woken.add
                group.create_task(self._heed_hooks())
                self._resume()
                group.create_task(self._queue.run(self._reconcile, WORKERS))
                while True:
                    await asyncio.sleep(TIDY_SECONDS)
                    self._contacts.keep_only(lambda id_: bool(self._caches.records.count("id", id_)))
        finally:
            self._caches.on_change = self._caches.on_wake = None
            await self._contacts.cancel_all()

    def on_notice(self, notice: Notice) -> None:
        if not self._caches.synced.is_set():
            self._early_notices.append(notice)
            return
        now = self._clock()
        deadline = format_time(notice.delete_at or now + DEFAULT_NOTICE_SECONDS)
        stored = StoredNotice(format_time(now), deadline, notice.reason or notice.status, notice.instance_id)
        for record in self._caches.records.by("group", (notice.shard, notice.group)):
            spec = record.spec
            by_provider = (
                spec.mode == "groups" and spec.provider_id and spec.provider_id == notice.provider_id
            )
            if record.genuine and (spec.instance_id == notice.instance_id or by_provider):
                self._contacts.hear(record, stored)
                self._queue.add((record.meta.namespace, record.cluster), urgent=True)
                self._sweepers[notice.shard].alert()

    def on_fault(self, fault: ShardFault) -> None:
        for record in self._caches.records.by("group", (fault.shard, fault.group))[:1]:
            if cluster := self._caches.clusters.get(record.meta.namespace, record.cluster):
                message = f"Shard {fault.shard} reports: {fault.error}"
                self._events.emit(CLUSTERS, cluster.meta, "ShardError", message, warning=True)

    def read_cordons_as_notices(self, enabled: bool) -> None:
        """While another operator has the shards' streams, its cordon is all that we see of a notice."""
        if enabled != self._cordon_is_notice:
            self._cordon_is_notice = enabled
            for key in sorted(self._caches.keys()):
                self._add(key)

    def _add(self, key: Key) -> None:
        self._queue.add(key, urgent=key in self._urgent)

    async def _heed_hooks(self) -> None:
        """In batches, so that no hook competes with its own reconcile. The watches are the fast path."""
        while True:
            await asyncio.sleep(WAKE_SECONDS)
            while self._woken:
                self._add(self._woken.pop())

    def _resume(self) -> None:
        for notice in self._early_notices:
            self.on_notice(notice)
        for key in sorted(self._caches.keys()):
            records = [r for r in self._caches.records.by("cluster", key) if r.genuine and not r.spec.gone]
            assigned = [record.spec.instance for record in records if record.spec.instance]
            # A move that is under way keeps its turn. The first plan frees it if that was wrong.
            if (
                len(set(assigned)) < len(assigned)
                and len(self._moving) < self._config.limits.concurrent_moves
            ):
                self._moving.add(key)
            self._queue.add(key, urgent=any(record.spec.notice for record in records))

    async def _reconcile(self, key: Key) -> float | None:
        with about_cluster(*key):
            try:
                return await self._plan_and_act(key)
            except KubeError:
                self._distrusted.add(key)
                raise

    async def _plan_and_act(self, key: Key) -> float | None:
        objects = self._reader.cached(key)
        if _is_not_ours(objects) and key not in self._distrusted:
            self._note(key, Plan())
            return None
        snapshot = self._snapshot(key, objects)
        plan = cached_plan = make_plan(snapshot)
        if plan.needs_fresh_read or key in self._distrusted:
            snapshot, plan = await self._plan_afresh(key, deletes_vm=_deletes_vm(plan))
            self._distrusted.discard(key)
            self._buying.pop(key, None)

        # No await between planning and this, so that two Clusters cannot take the same room or turn.
        news = [wait for wait in plan.waits if wait not in self._announced.get(key, ())]
        self._note(key, plan)
        if buying := sum(isinstance(action, Buy) and action.counts for action in plan.actions):
            self._buying[key] = buying
        for machine in snapshot.machines:
            # Its shard may be replacing it, and our own next launch would end that VM but leave its Node.
            silent = machine.joined and not (machine.ready or machine.deleting or machine.spec.gone)
            if silent and machine.record.genuine and (sweeper := self._sweepers.get(machine.spec.shard)):
                sweeper.alert()
        for wait in news:
            self._tell(snapshot, event_for(wait))
        await self._act(snapshot, plan)
        self._buying.pop(key, None)

        if cached_plan.needs_fresh_read and not plan.needs_fresh_read:
            return min(plan.recheck or DISAGREEMENT_SECONDS, DISAGREEMENT_SECONDS)
        return plan.recheck

    async def _act(self, snapshot: Snapshot, plan: Plan) -> None:
        """A quota or a webhook can refuse one write for good. That must not starve a drain behind it."""
        key, refusal = (snapshot.namespace, snapshot.name), None
        for action in plan.actions:
            try:
                if await self._executor.execute(action, snapshot):
                    self._done(snapshot, action)
            except KubeError as error:
                if isinstance(error, Conflict) or not error.status:
                    raise
                self._tell(snapshot, Why("WriteRefused", f"Kubernetes refused a step: {error}", warning=True))
                if not action.stands_alone:
                    raise
                if isinstance(action, Buy) and isinstance(error, Refused):
                    # No such VM is coming, so its room and its turn are free for other Clusters.
                    self._buying.pop(key, None)
                    self._moving.discard(key)
                refusal = error
        if refusal:
            raise refusal

    async def _plan_afresh(self, key: Key, *, deletes_vm: bool) -> tuple[Snapshot, Plan]:
        snapshot = self._snapshot(key, await self._reader.fresh(key, deletes_vm=deletes_vm))
        plan = make_plan(snapshot)
        if _deletes_vm(plan) and not deletes_vm:
            return await self._plan_afresh(key, deletes_vm=True)
        return snapshot, plan

    def _snapshot(self, key: Key, objects: Objects) -> Snapshot:
        return Snapshot(
            now=self._clock(),
            config=self._config,
            installation=self._caches.installation,
            namespace=key[0],
            name=key[1],
            cluster=objects.cluster,
            machines=objects.machines(self._config, self._contacts.of),
            pods=tuple(objects.pods),
            jobs=tuple(objects.jobs),
            claims=tuple(objects.claims),
            volumes=objects.volumes,
            storage_classes={each.name: each for each in self._caches.storage_classes.values()},
            nodes=objects.nodes,
            backups=tuple(objects.backups),
            shards_down={
                name: shard.last_failure for name, shard in self._shards.items() if not shard.reachable
            },
            room=self._room(key),
            holds_move_slot=key in self._moving,
            move_slot_free=len(self._moving) < self._config.limits.concurrent_moves,
            cordon_is_notice=self._cordon_is_notice,
            being_removed=objects.being_removed,
        )

    def _room(self, key: Key) -> int | None:
        limits, usage = self._config.limits, self._caches.usage
        buying = {other: count for other, count in self._buying.items() if other != key}
        rooms = []
        if limits.machines is not None:
            rooms.append(limits.machines - usage.total() - sum(buying.values()))
        if limits.machines_per_namespace is not None:
            nearby = sum(count for other, count in buying.items() if other[0] == key[0])
            rooms.append(limits.machines_per_namespace - usage[key[0]] - nearby)
        return min(rooms, default=None)

    def _note(self, key: Key, plan: Plan) -> None:
        (self._moving.add if plan.moving else self._moving.discard)(key)
        (self._urgent.add if plan.urgent else self._urgent.discard)(key)
        metrics.MOVING.set(len(self._moving))
        if plan.waits:
            self._announced[key] = plan.waits
        else:
            self._announced.pop(key, None)

    def _done(self, snapshot: Snapshot, action: Action) -> None:
        self._tell(snapshot, action.why)
        if isinstance(action, StopPod) and action.why and action.pod.node:
            metrics.MOVES.labels(action.why.reason.lower()).inc()
        elif isinstance(action, Amend):
            before, after = action.record.spec, action.spec
            if after.node_name and not before.node_name:
                metrics.TIME_TO_READY.observe(max(self._clock() - action.record.meta.created, 0))
            if after.gone and not before.gone and not action.record.meta.deleting and after.node_name:
                metrics.MOVES.labels("lost").inc()
                if sweeper := self._sweepers.get(after.shard):
                    sweeper.alert()

    def _tell(self, snapshot: Snapshot, why: Why | None) -> None:
        if why is None:
            return
        log.log(logging.WARNING if why.warning else logging.INFO, "%s: %s", why.reason, why.message)
        if snapshot.cluster:
            self._events.emit(CLUSTERS, snapshot.cluster.meta, why.reason, why.message, warning=why.warning)


def _is_not_ours(objects: Objects) -> bool:
    uses_us = objects.cluster is not None and objects.cluster.stanza is not Stanza.ABSENT
    traces = any(pod.wait_note or (pod.pinned_to and not pod.node) for pod in objects.pods)
    return not (uses_us or objects.records or traces)


def _deletes_vm(plan: Plan) -> bool:
    """Giving up on a VM that was launched counts too, since that is never taken back."""
    return any(
        (isinstance(a, AskShard) and a.call in (Call.DESTROY, Call.ACKNOWLEDGE))
        or (isinstance(a, Amend) and a.spec.provider_id and a.spec.failure != a.record.spec.failure)
        for a in plan.actions
    )
