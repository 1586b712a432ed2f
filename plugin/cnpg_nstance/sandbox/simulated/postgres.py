"""Instance managers. How an instance is follows from its pod, its Node and its Cluster; no data exists."""

from dataclasses import dataclass

from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import (
    Key,
    active,
    fenced,
    is_replica_cluster,
    key_of,
    name_of,
    node_of,
    primaries,
    ready,
)
from cnpg_nstance.sandbox.world import WORKERS, Delays, World, cluster_keys, on_event

PROMOTION_SECONDS = 0.2


@dataclass(frozen=True)
class Report:
    """What an instance manager tells the operator."""

    is_primary: bool
    streaming: bool
    fenced: bool
    position: int


class Postgres:
    def __init__(self, world: World) -> None:
        self._world = world
        self._queue = WorkQueue[Key]()
        self._delays = Delays()
        on_event(world.clusters, lambda cluster: self._queue.add(key_of(cluster)))
        on_event(world.pods, self._pod_changed)

    async def run(self) -> None:
        await self._queue.run(self._promote, WORKERS)

    def cluster_of(self, pod: Json) -> Json | None:
        return next((self._world.clusters.get(*key) for key in cluster_keys(pod)), None)

    def accepts_connections(self, pod: Json) -> bool:
        cluster = self.cluster_of(pod)
        return self._answers(pod, cluster) and not (cluster and fenced(cluster, name_of(pod)))

    def primary_serves(self, cluster: Json) -> bool:
        pod = self._world.pods.get(cluster["metadata"]["namespace"], primaries(cluster)[0])
        return pod is not None and self.accepts_connections(pod)

    def report(self, pod: Json) -> Report | None:
        """None when the instance does not answer."""
        cluster = self.cluster_of(pod)
        if not cluster or not self._answers(pod, cluster):
            return None
        current, target = primaries(cluster)
        leads, follows_source = name_of(pod) == (current or target), is_replica_cluster(cluster)
        is_fenced = fenced(cluster, name_of(pod))
        return Report(
            is_primary=leads and not follows_source,
            streaming=not is_fenced and (follows_source if leads else self.primary_serves(cluster)),
            fenced=is_fenced,
            position=0 if is_fenced else 2 if leads else 1,
        )

    def _answers(self, pod: Json, cluster: Json | None) -> bool:
        current, target = primaries(cluster or {})
        demoting = name_of(pod) == current != target
        return (
            active(pod)
            and self._world.alive(node_of(pod))
            and not demoting
            and not self._world.faults.hits_pod(Fault.POSTGRES_DOWN, pod)
        )

    def _pod_changed(self, pod: Json) -> None:
        for key in cluster_keys(pod):
            self._queue.add(key)

    async def _promote(self, key: Key) -> float | None:
        world = self._world
        cluster = world.clusters.get(*key)
        current, target = primaries(cluster or {})
        old, new = world.pods.get(key[0], current), world.pods.get(key[0], target)
        old_still_up = old is not None and active(old) and ready(old)
        if not cluster or current == target or old_still_up or not (new and self.accepts_connections(new)):
            self._delays.forget(key)
            return None
        if current and (left := self._delays.left(key, target, PROMOTION_SECONDS)):
            return left
        status = {"currentPrimary": target, "currentPrimaryTimestamp": world.timestamp()}
        await world.patch(world.clusters, cluster, {"status": status})
        return None
