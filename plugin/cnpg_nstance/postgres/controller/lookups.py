"""The hooks' look-ups in the caches. They run on the hooks' threads, in every replica of the plugin."""

import asyncio
import time
from collections.abc import Callable

from cnpg_nstance.cnpg import passes
from cnpg_nstance.cnpg.cluster import read_cluster
from cnpg_nstance.cnpg.placement import LOADING_SECONDS, Placement, RestartHold
from cnpg_nstance.cnpg.pod_spec import read_built
from cnpg_nstance.cnpg.sizing import Share
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.volumes import Volume
from cnpg_nstance.postgres.controller.caches import Caches, Key
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.plan.pods import new_pod, rollout_hold
from cnpg_nstance.postgres.record import Record


class Lookups:
    def __init__(self, caches: Caches, clock: Callable[[], float] = time.time) -> None:
        self._caches, self._clock = caches, clock
        self._elapsed = asyncio.get_running_loop().time
        self._began = self._elapsed()
        self._draining_since: dict[str, float] = {}  # by Node
        caches.nodes.on_change(self._note_drain)

    def wake(self, namespace: str, cluster: str) -> None:
        if on_wake := self._caches.on_wake:
            on_wake((namespace, cluster))

    def placement(self, namespace: str, cluster: str, cluster_uid: str, instance: str) -> Placement:
        caches = self._caches
        if not caches.synced.is_set():
            return Placement.WAITING
        known = caches.clusters.get(namespace, cluster)
        data: list[Volume] = []
        scratch: list[Volume] = []
        for claim in caches.claims.by("cluster", (namespace, cluster)):
            own = claim.instance == instance and claim.meta.owner_uid in ("", cluster_uid)
            if own and not claim.meta.deleting and (volume := caches.volumes.get("", claim.volume)):
                temporary = known is not None and claim.meta.name.endswith(known.scratch_suffixes)
                (scratch if temporary else data).append(caches.locations.locate(volume))
        return new_pod.place(
            cluster_uid, instance, self._records((namespace, cluster)), data, scratch, self._node
        )

    def share(self, namespace: str, cluster: str, instance: str) -> Share | None:
        return new_pod.share(instance, self._records((namespace, cluster)), self._node)

    def hold_pass(self, config: Config, cluster: Json) -> int:
        if not passes.could_only_roll_out(cluster):
            return 0
        if not self._caches.synced.is_set():
            return int(self._elapsed() - self._began < LOADING_SECONDS)  # it may be in the middle of a resize
        if not (snapshot := self._snapshot(config, cluster)):
            return 0
        primary = self._caches.pods.get(snapshot.namespace, cluster["status"]["currentPrimary"])
        now = self._elapsed()
        return rollout_hold.hold_pass(
            snapshot, now - self._draining_since.get(primary.node if primary else "", now)
        )

    def hold_restart(self, config: Config, cluster: Json, pod: Json) -> RestartHold | None:
        # CloudNativePG builds a new pod by the same call. That instance is not Ready, so it is never held.
        name = pod["metadata"].get("name", "")
        if not passes.is_ready(cluster, name) or not (snapshot := self._snapshot(config, cluster)):
            return None
        in_place = bool(cluster["status"].get("onlineUpdateEnabled"))
        return rollout_hold.hold_restart(snapshot, name, read_built(pod["spec"]), in_place=in_place)

    def _snapshot(self, config: Config, payload: Json) -> Snapshot | None:
        """With the Cluster of the request, since our own copy can be older than the edit."""
        caches, key = self._caches, (payload["metadata"].get("namespace", ""), payload["metadata"]["name"])
        if not caches.synced.is_set() or not (records := self._records(key)):
            return None
        pods = tuple(caches.pods.by("cluster", key))
        nodes = {pod.node: node for pod in pods if (node := self._node(pod.node))}
        machines = tuple(
            Machine(r, node=nodes.get(r.spec.node_name), node_name=r.spec.node_name) for r in records
        )
        cluster = read_cluster(payload)
        return Snapshot(
            self._clock(), config, caches.installation, *key, cluster, machines, pods, nodes=nodes
        )

    def _records(self, key: Key) -> list[Record]:
        return [record for record in self._caches.records.by("cluster", key) if record.genuine]

    def _node(self, name: str) -> Node | None:
        return self._caches.nodes.get("", name)

    def _note_drain(self, old: Node | None, new: Node | None) -> None:
        if new and rollout_hold.is_draining(new):
            self._draining_since.setdefault(new.meta.name, self._elapsed())
        elif old:
            self._draining_since.pop(old.meta.name, None)
