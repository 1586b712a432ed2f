"""What the simulated parts and the stand-in operator share: one set of caches, the clock and the faults."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterable

from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.faults import Fault, Faults
from cnpg_nstance.sandbox.objects import (
    CLUSTER_LABEL,
    Key,
    claim_names,
    key_of,
    label,
    local_host,
    name_of,
    node_of,
    ready,
)
from cnpg_nstance.sandbox.timings import Timings
from cnpg_nstance.text.values import format_time

FAILOVER_QUORUMS = resources.Resource("postgresql.cnpg.io/v1", "FailoverQuorum", "failoverquorums")


class World:
    """Writes go through here, so that the writer never again sees the copy from before its write."""

    def __init__(
        self,
        api: KubeApi,
        clock: Callable[[], float] = time.time,
        timings: Timings | None = None,
        workers: int = 10,
    ) -> None:
        """Each simulated controller gets `workers` tasks. One is enough where the API answers at once."""
        self.workers = workers
        self.api = api
        self.clock = clock
        self.timings = timings or Timings()
        self.faults = Faults()
        # The truth about VMs, by Node, which Kubernetes learns late or never. An ended VM is silent too.
        self.silent: set[str] = set()
        self.ended: set[str] = set()
        # Nodes on which PostgreSQL does not start.
        self.bad_images: set[str] = set()
        # The UIDs of the pods whose PostgreSQL is still starting.
        self.starting: set[str] = set()
        # Nodes on which the storage driver does not run yet.
        self.driverless: set[str] = set()
        # What the stand-in says of itself in its pods. Without an image, they use PostgreSQL's.
        self.operator_version, self.operator_image = "1.30.0", ""
        self._node_listeners: list[Callable[[str], None]] = []
        self.nodes = self._cache(resources.NODES)
        self.classes = self._cache(resources.STORAGE_CLASSES)
        self.clusters = self._cache(resources.CLUSTERS)
        self.volumes = self._cache(resources.VOLUMES, claim=_bound_claim)
        self.attachments = self._cache(resources.VOLUME_ATTACHMENTS)
        self.quorums = self._cache(FAILOVER_QUORUMS)
        self.claims = self._cache(resources.CLAIMS, cluster=cluster_keys)
        self.jobs = self._cache(resources.JOBS, cluster=cluster_keys)
        self.budgets = self._cache(resources.DISRUPTION_BUDGETS)
        self.pods = self._cache(
            resources.PODS, cluster=cluster_keys, claim=claim_keys, node=lambda pod: [node_of(pod)]
        )
        self.caches = [each for each in vars(self).values() if isinstance(each, Cache)]

    def _cache(
        self, resource: resources.Resource, **indexes: Callable[[Json], Iterable[Hashable]]
    ) -> Cache[Json]:
        def view(obj: Json) -> Json:
            metadata = {key: value for key, value in obj["metadata"].items() if key != "managedFields"}
            return {**obj, "apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata}

        return Cache(self.api, resource, view, indexes=indexes)

    def timestamp(self) -> str:
        return format_time(self.clock())

    def reads_ready(self, node: str) -> bool:
        found = self.nodes.get("", node)
        return found is not None and ready(found)

    def alive(self, node: str) -> bool:
        """Whether its kubelet and its pods answer."""
        return node not in self.silent and self.reads_ready(node)

    def crashes(self, pod: Json) -> bool:
        """Whether PostgreSQL exits as soon as it is started in this pod."""
        if node_of(pod) in self.bad_images or self.faults.hits_pod(Fault.POSTGRES_DOWN, pod):
            return True
        # On any Node but its first, a hostPath volume is an empty directory.
        volumes = self.volumes.by("claim", key_of(pod))
        return any("hostPath" in v["spec"] and local_host(v) not in ("", node_of(pod)) for v in volumes)

    def runs_postgres(self, pod: Json) -> bool:
        """Whether this running pod has a PostgreSQL that can answer."""
        return (
            self.alive(node_of(pod)) and pod["metadata"]["uid"] not in self.starting and not self.crashes(pod)
        )

    def finish_start(self, pod: Json) -> None:
        self.starting.discard(pod["metadata"]["uid"])
        self._tell_of(node_of(pod))

    def on_node(self, listener: Callable[[str], None]) -> None:
        """Calls the listener with a Node's name when the Node changes, or its VM does."""
        self._node_listeners.append(listener)
        on_event(self.nodes, lambda node: listener(name_of(node)))

    def set_vm_state(self, node: str, *, silent: bool, ended: bool = False) -> None:
        if (silent, ended) != (node in self.silent, node in self.ended):
            (self.silent.add if silent else self.silent.discard)(node)
            (self.ended.add if ended else self.ended.discard)(node)
            self._tell_of(node)

    def add_driver(self, node: str) -> None:
        self.driverless.discard(node)
        self._tell_of(node)

    def _tell_of(self, node: str) -> None:
        for listener in self._node_listeners:
            listener(node)

    async def create(self, cache: Cache[Json], body: Json) -> None:
        cache.observe(await self.api.create(cache.resource, body))

    async def patch(self, cache: Cache[Json], obj: Json, changes: Json) -> Json:
        """Raises Conflict unless `obj` is current. Changes are to the status alone, or to the rest."""
        answer = await self.api.patch(
            cache.resource,
            *key_of(obj),
            changes,
            subresource="status" if "status" in changes else "",
            version=obj["metadata"]["resourceVersion"],
        )
        cache.observe(answer)
        return cache.view(answer) or answer

    async def delete(
        self, cache: Cache[Json], obj: Json, *, grace: int | None = None, propagation: str = "Background"
    ) -> None:
        key, uid = key_of(obj), obj["metadata"]["uid"]
        await self.api.delete(cache.resource, *key, uid=uid, grace=grace, propagation=propagation)
        if grace is None and (left := await self.api.get(cache.resource, *key)):
            cache.observe(left)


def on_event(cache: Cache[Json], listener: Callable[[Json], None]) -> None:
    """Calls the listener with each object that appears, changes or goes."""
    cache.on_change(lambda old, new: listener(new or old or {}))


def cluster_keys(obj: Json) -> list[Key]:
    cluster = label(obj, CLUSTER_LABEL)
    return [(obj["metadata"]["namespace"], cluster)] if cluster else []


def claim_keys(pod: Json) -> list[Key]:
    return [(pod["metadata"]["namespace"], name) for name in claim_names(pod["spec"])]


def _bound_claim(volume: Json) -> list[Key]:
    claim = volume["spec"].get("claimRef")
    return [(claim["namespace"], claim["name"])] if claim else []


class Delays:
    """Makes a step take time in a controller that must not sleep."""

    def __init__(self) -> None:
        self._since: dict[Hashable, tuple[Hashable, float]] = {}

    def left(self, subject: Hashable, step: Hashable, seconds: float) -> float:
        """The time that is left, counted from when the subject was first asked about this step."""
        now = asyncio.get_running_loop().time()
        if subject not in self._since or self._since[subject][0] != step:
            self._since[subject] = (step, now)
        left = self._since[subject][1] + seconds - now
        return left if left > 0.001 else 0

    def forget(self, subject: Hashable) -> None:
        self._since.pop(subject, None)
