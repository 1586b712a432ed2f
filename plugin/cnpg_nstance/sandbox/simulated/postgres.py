"""Instance managers: they keep each Cluster's simulated database in step with its pods, Nodes and status."""

import asyncio
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

from cnpg_nstance.cnpg.cluster import HEALTHY, IN_PLACE_RESTART
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import (
    CLUSTER_LABEL,
    INSTANCE_LABEL,
    Key,
    active,
    fenced,
    is_instance,
    is_replica_cluster,
    key_of,
    label,
    local_host,
    name_of,
    node_of,
    phase,
    primaries,
    ready,
)
from cnpg_nstance.sandbox.simulated.database import Database, Facts, Member
from cnpg_nstance.sandbox.simulated.settings import Settings
from cnpg_nstance.sandbox.simulated.synchronous import standbys_of
from cnpg_nstance.sandbox.simulated.wal import COMMIT_BYTES, Copy
from cnpg_nstance.sandbox.world import Delays, World, cluster_keys, on_event
from cnpg_nstance.text.values import parse_quantity

_DEFAULT_SMART_SHUTDOWN = 180


@dataclass(frozen=True)
class Report:
    """What an instance manager tells the operator."""

    is_primary: bool
    streaming: bool
    fenced: bool
    lsn: int
    timeline: int
    pending_restart: bool = False
    for_decrease: bool = False


@dataclass
class _Managed:
    database: Database
    # The last that was seen of each: pods outlive their Cluster, and deleting it loses no commit.
    cluster: Json
    copies: dict[str, Copy] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)


class Postgres:
    new_database = Database

    def __init__(self, world: World) -> None:
        self.on_change: Callable[[Key], None] = lambda cluster: None
        """Called when one of a Cluster's servers starts, stops or begins to shut down."""
        self._world = world
        self._queue = WorkQueue[Key]()
        self._delays = Delays()
        self._managed: dict[Key, _Managed] = {}
        self._on_volume: dict[str, Copy] = {}
        on_event(world.clusters, lambda cluster: self._changed([key_of(cluster)]))
        on_event(world.quorums, lambda quorum: self._queue.add(key_of(quorum)))
        on_event(world.pods, lambda pod: self._changed(cluster_keys(pod) if is_instance(pod) else []))
        world.on_node(self._node_changed)
        world.volumes.on_change(self._volume_changed)
        world.faults.on_change(lambda: self._changed(list(self._managed)))

    async def run(self) -> None:
        await self._queue.run(self._sync, self._world.workers)

    # For the kubelet and the operator

    def cluster_of(self, pod: Json) -> Json | None:
        return next((self._world.clusters.get(*key) for key in cluster_keys(pod)), None)

    def accepts_connections(self, pod: Json) -> bool:
        return self._running(pod).get(pod["metadata"]["uid"], False)

    def passes_probes(self, pod: Json) -> bool:
        managed = self._managed_for(pod)
        started = managed is not None and pod["metadata"]["uid"] in managed.database.started()
        return started and self.accepts_connections(pod)

    def runs(self, pod: Json) -> bool:
        """True during a smart shutdown too."""
        return pod["metadata"]["uid"] in self._running(pod)

    def can_clone(self, job_pod: Json) -> bool:
        managed = self._managed_for(job_pod)
        return bool(managed and managed.database.open_primary())

    def finish_clone(self, job_pod: Json) -> None:
        for key in cluster_keys(job_pod):
            managed = self._update(key)
            source, copy = managed.database.open_primary(), managed.copies.get(label(job_pod, INSTANCE_LABEL))
            if source and copy:
                copy.follow(source)
                copy.position = source.position

    def report(self, pod: Json) -> Report | None:
        """None when the instance does not answer."""
        cluster, managed, name = self.cluster_of(pod), self._managed_for(pod), name_of(pod)
        if not cluster or not managed or not (active(pod) and self._answers(pod)):
            return None
        if self._world.faults.hits_pod(Fault.NO_STATUS, pod):
            return None
        current, target = primaries(cluster)
        leads, follows_source = name == (current or target), is_replica_cluster(cluster)
        is_primary = leads and not follows_source
        if fenced(cluster, name) and name != _stepping_down(cluster):
            return Report(is_primary, streaming=False, fenced=True, lsn=0, timeline=0)
        if managed.settings.restarting == pod["metadata"]["uid"]:
            return Report(is_primary, streaming=False, fenced=True, lsn=0, timeline=0)
        if not self.accepts_connections(pod):
            return None
        managed.database.advance(_now())
        copy = managed.copies.get(name) or Copy()
        return Report(
            is_primary=is_primary,
            streaming=follows_source if leads else managed.database.receives(name),
            fenced=False,
            # A designated primary has no other way to sort before a replica that has caught up.
            lsn=copy.lsn + leads,
            timeline=copy.timeline.number,
            pending_restart=managed.settings.is_pending(pod["metadata"]["uid"], cluster),
            for_decrease=managed.settings.is_decreased(pod["metadata"]["uid"], cluster),
        )

    def status(self, pod: Json) -> Json | None:
        """The same, as /pg/status has it."""
        if not (report := self.report(pod)):
            return None
        leads = name_of(pod) == primaries(self.cluster_of(pod) or {})[0]
        written, replayed = (f"{n >> 32:X}/{n & 0xFFFFFFFF:X}" for n in (report.lsn - leads, report.lsn))
        positions = (
            {"currentLsn": written} if report.is_primary else {"receivedLsn": written, "replayLsn": replayed}
        )
        return {
            "pod": {"metadata": {"name": name_of(pod)}},
            "isPrimary": report.is_primary,
            "isWalReceiverActive": report.streaming,
            "mightBeUnavailable": report.fenced,
            "pendingRestart": report.pending_restart,
            "pendingRestartForDecrease": report.for_decrease,
            **({} if report.fenced else positions),
            "systemID": str(zlib.crc32(label(pod, CLUSTER_LABEL).encode())),
            "timeLineID": report.timeline,
        }

    def _managed_for(self, pod: Json) -> _Managed | None:
        return next((self._managed.get(key) for key in cluster_keys(pod)), None)

    def _running(self, pod: Json) -> dict[str, bool]:
        managed = self._managed_for(pod)
        return managed.database.running() if managed else {}

    def _answers(self, pod: Json) -> bool:
        return self._world.runs_postgres(pod)

    def _node_changed(self, node: str) -> None:
        for pod in filter(is_instance, self._world.pods.by("node", node)):
            self._changed(cluster_keys(pod))

    def _volume_changed(self, old: Json | None, new: Json | None) -> None:
        if old and not new:
            self._on_volume.pop(name_of(old), None)

    def _changed(self, keys: list[Key]) -> None:
        """Updates at once, so that commits are counted up to the very moment of the change."""
        for key in keys:
            self._update(key)
            self._queue.add(key)

    def _update(self, key: Key) -> _Managed:
        managed, cluster = self._managed.get(key), self._world.clusters.get(*key)
        if not managed or (cluster and cluster["metadata"]["uid"] != managed.cluster["metadata"].get("uid")):
            unknown: Json = {"metadata": {}, "spec": {}}
            managed = self._managed[key] = _Managed(self.new_database(self._world.timings, _now()), unknown)
        if cluster:
            managed.cluster, managed.copies = cluster, self._copies(key)
        database = managed.database
        before = database.running(), database.started(), database.open_primary() is None
        database.update(_now(), self._facts(key, managed))
        managed.settings.note_running(set(database.running()), managed.cluster)
        if (database.running(), database.started(), database.open_primary() is None) != before:
            self.on_change(key)
        return managed

    def _copies(self, key: Key) -> dict[str, Copy]:
        """By instance, what its data volume holds. A local volume ends with its VM."""
        world, copies = self._world, {}
        for claim in world.claims.by("cluster", key):
            volume = world.volumes.get("", claim["spec"].get("volumeName", ""))
            if (
                volume
                and name_of(claim) == label(claim, INSTANCE_LABEL)
                and local_host(volume) not in world.ended
            ):
                copies[name_of(claim)] = self._on_volume.setdefault(name_of(volume), Copy())
        return copies

    def _facts(self, key: Key, managed: _Managed) -> Facts:
        cluster = managed.cluster
        current, target = primaries(cluster)
        members = {
            name_of(pod): Member(
                uid=pod["metadata"]["uid"],
                copy=managed.copies.get(name_of(pod)) or Copy(),
                halted=fenced(cluster, name_of(pod)) or name_of(pod) == _stepping_down(cluster),
                grace=pod["metadata"].get("deletionGracePeriodSeconds", _restart_grace(managed, pod)),
                can_stream=not self._world.faults.hits_pod(Fault.NO_STREAMING, pod),
            )
            for pod in self._world.pods.by("cluster", key)
            if is_instance(pod) and phase(pod) == "Running" and self._answers(pod)
            if managed.settings.can_run(
                pod["metadata"]["uid"], cluster, self._world.nodes.get("", node_of(pod))
            )
        }
        smart_shutdown = cluster["spec"].get("smartShutdownTimeout", _DEFAULT_SMART_SHUTDOWN)
        standbys = standbys_of(cluster)
        return Facts(members, current or target, target, standbys, smart_shutdown, _ready_within(cluster))

    async def _sync(self, key: Key) -> float | None:
        world, managed = self._world, self._update(key)
        promotion_in = None
        if cluster := world.clusters.get(*key):
            await self._publish_standbys(cluster, managed.database)
            promotion_in = await self._promote(cluster, managed.database)
            promotion_in = promotion_in or await self._restart_in_place(managed)
        elif not managed.database.is_watched and not world.pods.count("cluster", key):
            del self._managed[key]
            self._delays.forget(key)
        stop = managed.database.next_stop()
        return promotion_in if stop is None else min(stop - _now(), promotion_in or float("inf"))

    async def _publish_standbys(self, cluster: Json, database: Database) -> None:
        """The operator's quorum check reads them from the FailoverQuorum."""
        quorum, standbys = self._world.quorums.get(*key_of(cluster)), database.standbys
        if quorum and database.open_primary():
            status = {
                "method": standbys.method.upper(),
                "primary": primaries(cluster)[0] or None,
                "standbyNames": list(standbys.names) or None,
                "standbyNumber": standbys.number or None,
            }
            if any(quorum.get("status", {}).get(name) != value for name, value in status.items()):
                await self._world.patch(self._world.quorums, quorum, {"status": status})

    async def _restart_in_place(self, managed: _Managed) -> float | None:
        """A smart shutdown of the primary and a new start: at the operator's word, or for a lower setting."""
        world, key, settings = self._world, key_of(managed.cluster), managed.settings
        cluster = world.clusters.get(*key) or managed.cluster
        pod = world.pods.get(key[0], primaries(cluster)[0])
        uid = pod["metadata"]["uid"] if pod and not _stepping_down(cluster) else ""
        asked = cluster.get("status", {}).get("phase") == IN_PLACE_RESTART
        lowered = (
            settings.is_decreased(uid, cluster)
            and cluster["spec"].get("primaryUpdateStrategy") != "supervised"
        )
        if settings.restarting and settings.restarting not in managed.database.running():
            if left := self._delays.left((key, "restart"), settings.restarting, world.timings.readiness):
                return left
            self._delays.forget((key, "restart"))
            settings.restarting = ""
        elif not settings.restarting and settings.is_pending(uid, cluster) and (asked or lowered):
            settings.restarting = uid
        else:
            if asked and not settings.restarting and pod and ready(pod):
                await world.patch(world.clusters, cluster, {"status": {"phase": HEALTHY}})
            return None
        self._changed([key])
        return None

    async def _promote(self, cluster: Json, database: Database) -> float | None:
        world, key = self._world, key_of(cluster)
        current, target = primaries(cluster)
        old, new = world.pods.get(key[0], current), world.pods.get(key[0], target)
        # A primary in a smart shutdown still holds the Cluster's Lease.
        old_still_up = database.runs(current) or (
            old is not None and active(old) and ready(old) and world.alive(node_of(old))
        )
        if current == target or old_still_up or not (new and self.accepts_connections(new)):
            self._delays.forget(key)
            return None
        seconds = world.timings.promotion + (world.timings.primary_lease if database.lease_holder else 0)
        if current and (left := self._delays.left(key, (target, database.lease_holder), seconds)):
            return left
        status = {"currentPrimary": target, "currentPrimaryTimestamp": world.timestamp()}
        await world.patch(world.clusters, cluster, {"status": status})
        return None


def _restart_grace(managed: _Managed, pod: Json) -> float | None:
    return float("inf") if managed.settings.restarting == pod["metadata"]["uid"] else None


def _ready_within(cluster: Json) -> float | None:
    """A streaming readiness probe counts as a startup probe: a replica that falls behind stays Ready."""
    probes = cluster["spec"].get("probes", {}).values()
    limits = [each.get("maximumLag") for each in probes if each.get("type") == "streaming"]
    sizes = (float("inf") if each is None else parse_quantity(each) / 1000 for each in limits)
    return min((size / COMMIT_BYTES for size in sizes), default=None)


def _stepping_down(cluster: Json) -> str:
    current, target = primaries(cluster)
    return current if current != target else ""


def _now() -> float:
    return asyncio.get_running_loop().time()
