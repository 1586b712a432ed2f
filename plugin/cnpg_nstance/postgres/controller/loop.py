"""The loop: read one Cluster, plan, read again if the plan has consequences, act."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.poolers import any_paused_by_us
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube import keepalive
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Conflict, KubeError, Refused
from cnpg_nstance.kube.events import Events
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.types import Notice, ShardFault
from cnpg_nstance.postgres.controller.budget import Budget
from cnpg_nstance.postgres.controller.caches import Caches, Key
from cnpg_nstance.postgres.controller.conditions import Conditions
from cnpg_nstance.postgres.controller.events import Announcer, subject_vms
from cnpg_nstance.postgres.controller.execute import Executor
from cnpg_nstance.postgres.controller.historian import Historian
from cnpg_nstance.postgres.controller.pauses import Pauses, fetch_metrics
from cnpg_nstance.postgres.controller.probes import Lateness, Probes
from cnpg_nstance.postgres.controller.promotions import Promotions
from cnpg_nstance.postgres.controller.reader import Objects, Reader
from cnpg_nstance.postgres.controller.refusals import Refusals
from cnpg_nstance.postgres.controller.shard_calls import Contacts
from cnpg_nstance.postgres.controller.stray_cleanup import Strays
from cnpg_nstance.postgres.controller.surveys import Fetch, Surveys, fetch_status
from cnpg_nstance.postgres.plan import last_resort
from cnpg_nstance.postgres.plan.model.actions import (
    DELETING_CALLS,
    Action,
    Amend,
    AskShard,
    CreateVm,
    PausePooler,
    Plan,
    SetFences,
    StopPod,
    Why,
    lets_clients_in,
)
from cnpg_nstance.postgres.plan.model.reasons import Wait
from cnpg_nstance.postgres.plan.model.snapshot import Snapshot
from cnpg_nstance.postgres.plan.observe.notices import by_our_clock, is_unconfirmed, spot_seconds
from cnpg_nstance.postgres.plan.planner import plan as make_plan
from cnpg_nstance.postgres.plan.report import event_for
from cnpg_nstance.telemetry import metrics
from cnpg_nstance.telemetry.logs import about_cluster, about_vm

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
        hold: keepalive.Hold = keepalive.hold,
        fetch: Fetch = fetch_status,
        scrape: Fetch = fetch_metrics,
    ) -> None:
        self._config, self._caches, self._shards, self._clock = config, caches, shards, _steady(clock)
        self._wall_clock = clock
        self._queue: WorkQueue[Key] = WorkQueue()
        self._reader = Reader(api, caches)
        self._contacts = Contacts(shards, self._clock, self._queue.add)
        self._probes = Probes(api, hold, self._on_suspicion)
        self._surveys = Surveys(api, fetch, self._clock, self._queue.add)
        self._promotions = Promotions(api)
        self._pauses = Pauses(api, scrape, self._queue.add)
        self._executor = Executor(api, caches, self._contacts, clock)
        self._events = Events(api, clock)
        self._announcer = Announcer(self._events, caches)
        self.conditions = Conditions(api, caches, clock)
        self._historian = Historian(api, self._queue.add)
        self._strays = Strays(
            api, shards, caches, lambda shard: self._config.zone_of(shard), self._contacts.note_replacement
        )
        self._budget = Budget(config, caches)
        self._early_notices: list[Notice] = []
        self._woken: set[Key] = set()  # filled by the hook threads
        self._cordon_is_notice = False
        self._refusals = Refusals(self._clock)
        self._distrusted: set[Key] = set()  # a write failed, so the caches may be behind
        self._announced: dict[Key, tuple[Wait, ...]] = {}
        self._unplanned: set[Key] | None = None  # under the present config. None before the first plans

    async def run(self) -> None:
        await self._caches.synced.wait()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._events.run())
                group.create_task(self.conditions.run())
                group.create_task(self._historian.run())
                group.create_task(self._strays.run())
                group.create_task(self._pauses.run())
                group.create_task(self._promotions.run())
                self._caches.on_promotion = self._promotions.note
                with suppress(TimeoutError):  # so that the first plans know which shards are down
                    async with asyncio.timeout(FIRST_CONTACT_SECONDS):
                        await self._strays.each_shard_tried()

                self._caches.on_change, self._caches.on_wake = self._queue.add, self._woken.add
                group.create_task(self._heed_hooks())
                self._resume()
                group.create_task(self._queue.run(self._reconcile, WORKERS))
                while True:
                    await asyncio.sleep(TIDY_SECONDS)
                    self._contacts.keep_only(lambda id_: bool(self._caches.records.count("id", id_)))
                    self._surveys.forget_before(self._clock() - TIDY_SECONDS)
        finally:
            self._caches.on_change = self._caches.on_wake = self._caches.on_promotion = None
            await self._probes.cancel_all()
            await self._surveys.cancel_all()
            await self._contacts.cancel_all()

    def use(self, config: Config) -> None:
        """A config with the same shards. Moves that are under way keep their slots."""
        self._config = self._budget.config = config
        if self._unplanned is not None:
            self._unplanned = self._caches.keys()
            for key in sorted(self._unplanned):
                self._queue.add(key)

    @property
    def is_catching_up(self) -> bool:
        """Some Cluster has not been planned under the present config, so its records may be out of date."""
        return self._unplanned is None or bool(self._unplanned)

    def on_notice(self, notice: Notice) -> None:
        if not self._caches.synced.is_set():
            self._early_notices.append(notice)
            return
        for record in self._caches.records.by("group", (notice.shard, notice.group)):
            spec = record.spec
            by_provider = (
                spec.mode == "groups" and spec.provider_id and spec.provider_id == notice.provider_id
            )
            if record.genuine and (spec.instance_id == notice.instance_id or by_provider):
                known = bool(spec.notice or self._contacts.of(record).notice)
                spot = spot_seconds(self._config, spec, notice, is_known=known)
                self._contacts.hear(record, by_our_clock(notice, self._clock(), spot))
                self._queue.add_first((record.meta.namespace, record.cluster))
                self._strays.alert(notice.shard)

    def on_fault(self, fault: ShardFault) -> None:
        records = self._caches.records.by("group", (fault.shard, fault.group))
        # In a group of size 0, a shard creates nothing but replacements.
        if fault.error.startswith("Failed to create") and all(r.spec.mode == "instances" for r in records):
            self._contacts.note_replacement(records)
        for record in records[:1]:
            if cluster := self._caches.clusters.get(record.meta.namespace, record.cluster):
                self._announcer.shard_fault(cluster.meta, fault)

    def cluster_waits(self) -> dict[Key, tuple[Wait, ...]]:
        """Those that belong to no record and no pod. Other threads may ask."""
        return self._announced.copy()

    def read_cordons_as_notices(self, enabled: bool) -> None:
        """While another operator has the shards' streams, its cordon is all that we see of a notice."""
        if enabled != self._cordon_is_notice:
            self._cordon_is_notice = enabled
            for key in sorted(self._caches.keys()):
                self._queue.add(key)

    def _on_suspicion(self, key: Key, instance_id: str, late: Lateness | None) -> None:
        self._queue.add(key, urgent=late is not None)
        self._contacts.suspect(key, instance_id, late)

    async def _heed_hooks(self) -> None:
        """In batches, so that no hook competes with its own reconcile. The watches are the fast path."""
        while True:
            await asyncio.sleep(WAKE_SECONDS)
            while self._woken:
                self._queue.add(self._woken.pop())

    def _resume(self) -> None:
        for notice in self._early_notices:
            self.on_notice(notice)
        self._budget.resume()
        self._unplanned = self._caches.keys()
        for key in sorted(self._unplanned):
            records = self._caches.records.by("cluster", key)
            self._queue.add(
                key, urgent=any(record.spec.notice and not record.spec.gone for record in records)
            )

    async def _reconcile(self, key: Key) -> float | None:
        config = self._config
        with about_cluster(*key):
            try:
                return await self._plan_and_act(key)
            except KubeError:
                self._distrusted.add(key)
                self._note_failure(key)
                await self._let_clients_in(key)
                raise
            except Exception:
                self._note_failure(key)
                await self._give_up_planning(key)
                raise
            finally:
                if self._unplanned and config is self._config:
                    self._unplanned.discard(key)

    async def _give_up_planning(self, key: Key) -> None:
        """A fault of ours must not leave a fence or a pause standing."""
        caches, cluster = self._caches, self._caches.clusters.get(*key)
        snapshot = Snapshot(self._clock(), self._config, caches.installation, *key, cluster)
        message = "The plugin has failed to plan for this Cluster, so its VMs are not managed. See its log"
        self._announcer.tell(snapshot, Why("PlanFailed", message, warning=True))
        pods, poolers = caches.pods.by("cluster", key), caches.poolers.by("cluster", key)
        for action in last_resort.let_clients_in(cluster, pods, poolers):
            await self._executor.execute(action, snapshot)

    async def _let_clients_in(self, key: Key) -> None:
        """A fence or a pause keeps a database down, so no other request that fails may keep it standing."""
        cluster = self._caches.clusters.get(*key)
        if not (cluster and cluster.fences.own) and not any_paused_by_us(
            self._caches.poolers.by("cluster", key)
        ):
            return
        snapshot = self._snapshot(key, self._reader.cached(key))
        plan = make_plan(snapshot)
        self._ask(key, plan)
        self._keep_time(key, plan)
        for action in filter(lets_clients_in, plan.actions):
            await self._executor.execute(action, snapshot)
            self._done(snapshot, action)

    async def _plan_and_act(self, key: Key) -> float | None:
        objects = self._reader.cached(key)
        if _is_not_ours(objects) and key not in self._distrusted:
            self._remember(key, Plan())
            self._historian.note(key, None, None)
            tagged = objects.cluster if objects.cluster and objects.cluster.settled else None
            self.conditions.note_plan(key, tagged, (), done=True)
            return None
        snapshot = self._snapshot(key, objects)
        plan = cached_plan = make_plan(snapshot)
        self._ask(key, plan)
        if plan.needs_fresh_read or key in self._distrusted:
            snapshot, plan = await self._plan_afresh(key, deletes_vm=_deletes_vm(plan))
            self._ask(key, plan)
            self._distrusted.discard(key)
            self._budget.creating.pop(key, None)

        # No await between planning and this, so that two Clusters cannot take the same room or turn.
        news = [wait for wait in plan.waits if wait not in self._announced.get(key, ())]
        self._remember(key, plan)
        if creating := sum(isinstance(action, CreateVm) and action.counts for action in plan.actions):
            self._budget.creating[key] = creating
        for machine in snapshot.machines:
            # Its shard may be replacing it, and our own next launch would end that VM but leave its Node.
            doubtful = machine.silent or machine.contact.suspected_at or is_unconfirmed(snapshot, machine)
            if doubtful and not machine.deleting and machine.record.genuine:
                self._strays.alert(machine.spec.shard)
        for wait in news:
            self._announcer.tell(snapshot, event_for(wait))
        self._keep_time(key, plan)
        self._historian.note(key, snapshot.cluster.meta if snapshot.cluster else None, plan.scene)
        self.conditions.note_plan(key, snapshot.cluster, plan.waits, done=False)
        await self._act(snapshot, plan)
        self.conditions.note_plan(key, snapshot.cluster, plan.waits, done=True)
        self._budget.creating.pop(key, None)

        if cached_plan.needs_fresh_read and not plan.needs_fresh_read:
            return min(plan.recheck or DISAGREEMENT_SECONDS, DISAGREEMENT_SECONDS)
        return plan.recheck

    def _keep_time(self, key: Key, plan: Plan) -> None:
        """The retry of a failed write backs off, which must not carry a deadline or a pause too far."""
        if plan.recheck is not None:
            self._queue.add_after(key, plan.recheck)

    def _ask(self, key: Key, plan: Plan) -> None:
        if plan.questions:
            self._surveys.start(key, plan.questions)

    async def _act(self, snapshot: Snapshot, plan: Plan) -> None:
        """A quota or a webhook can refuse one write for good. That must not starve a drain behind it."""
        key, refusal = (snapshot.namespace, snapshot.name), None
        for action in plan.actions:
            vms = subject_vms(snapshot, action)
            try:
                with about_vm(*vms):
                    is_done = await self._executor.execute(action, snapshot)
                if is_done:
                    self._done(snapshot, action)
            except KubeError as error:
                if isinstance(error, Conflict) or not error.status:
                    raise
                self._refusals.note_error(key, action, error)
                why = Why("WriteRefused", f"Kubernetes refused to {action}: {error}", warning=True)
                self._announcer.tell(snapshot, why, vms)
                if not action.stands_alone:
                    raise
                if isinstance(action, CreateVm) and isinstance(error, Refused):
                    # No such VM is coming, so its room and its turn are free for other Clusters.
                    self._budget.creating.pop(key, None)
                    self._note_slot(key, moving=False, waiting=False)
                refusal = error
        if refusal:
            raise refusal

    async def _plan_afresh(self, key: Key, *, deletes_vm: bool) -> tuple[Snapshot, Plan]:
        objects = await self._reader.fresh(key, deletes_vm=deletes_vm)
        await self._probes.confirm(key)
        snapshot = self._snapshot(key, objects)
        plan = make_plan(snapshot)
        if _deletes_vm(plan) and not deletes_vm:
            return await self._plan_afresh(key, deletes_vm=True)
        return snapshot, plan

    def _snapshot(self, key: Key, objects: Objects) -> Snapshot:
        now = self._clock()
        return replace(
            self._reader.snapshot(key, objects, self._config, now, self._contacts.of),
            shards_down={
                name: shard.last_failure for name, shard in self._shards.items() if not shard.reachable
            },
            survey=self._surveys.of(key),
            queueing_poolers=self._pauses.in_effect(objects.poolers),
            suspects=self._probes.suspects,
            wall_offset=self._wall_clock() - now,
            cordon_is_notice=self._cordon_is_notice,
            missing_permissions=(
                *self._caches.missing_permissions(),
                *self._refusals.missing_permissions(key),
            ),
            can_fence=self._refusals.can_fence(key),
            can_cordon=self._refusals.can_cordon(key),
            **self._budget.facts(key),
        )

    def _remember(self, key: Key, plan: Plan) -> None:
        self._note_slot(key, moving=plan.moving, waiting=plan.awaits_slot)
        self._queue.set_urgent(key, plan.urgent)
        self._probes.keep(key, plan.probes)
        metrics.MOVING.set(len(self._budget.moving))
        if plan.waits:
            self._announced[key] = plan.waits
        else:
            self._announced.pop(key, None)

    def _note_slot(self, key: Key, *, moving: bool, waiting: bool) -> None:
        if next_in_line := self._budget.note_plan(key, moving=moving, waiting=waiting):
            self._queue.add(next_in_line)

    def _note_failure(self, key: Key) -> None:
        """The condition still follows the pods, and a free slot goes to the Clusters behind this one."""
        waits = self._announced.get(key, ())
        self.conditions.note_plan(key, self._caches.clusters.get(*key), waits, done=False)
        if not self._budget.slot_rule(key):
            self._note_slot(key, moving=key in self._budget.moving, waiting=False)

    def _done(self, snapshot: Snapshot, action: Action) -> None:
        self._announcer.done(snapshot, action)
        if isinstance(action, SetFences):
            key = (snapshot.namespace, snapshot.name)
            self._announcer.tell(snapshot, self._refusals.note_fences(key, action))
        if isinstance(action, PausePooler):
            self._pauses.watch(action.pooler)
        reason = action.why.reason if action.why else ""
        if isinstance(action, StopPod) and action.pod.node and reason in ("Moving", "Deadline"):
            metrics.MOVES.labels(reason.lower()).inc()
        elif isinstance(action, Amend):
            before, after = action.record.spec, action.spec
            if after.node_name and not before.node_name:
                metrics.TIME_TO_READY.observe(max(self._clock() - action.record.meta.created, 0))
            if after.gone and not before.gone and not action.record.meta.deleting and after.node_name:
                metrics.MOVES.labels("lost").inc()
                self._strays.alert(after.shard)


def _steady(clock: Callable[[], float]) -> Callable[[], float]:
    """It starts at the clock's time, and then ignores its jumps, which would stretch or cut every wait."""
    elapsed = asyncio.get_running_loop().time
    offset = clock() - elapsed()
    return lambda: offset + elapsed()


def _is_not_ours(objects: Objects) -> bool:
    cluster = objects.cluster
    uses_us = cluster is not None and (
        cluster.stanza is not Stanza.ABSENT or cluster.fences.own or cluster.surge
    )
    traces = any(pod.wait_note or (pod.pinned_to and not pod.node) for pod in objects.pods)
    return not (uses_us or objects.records or traces or any_paused_by_us(objects.poolers))


def _deletes_vm(plan: Plan) -> bool:
    """Giving up on a VM that was launched counts too, since that is never taken back."""
    return any(
        (isinstance(a, AskShard) and a.call in DELETING_CALLS)
        or (isinstance(a, Amend) and a.spec.provider_id and a.spec.failure != a.record.spec.failure)
        for a in plan.actions
    )
