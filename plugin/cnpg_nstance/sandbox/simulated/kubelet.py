"""Every Node's kubelet, and what Kubernetes does with the pods of a Node that has none. Nothing runs."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cnpg_nstance.kube.errors import NotFound
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import JOBS, Json
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import (
    CLUSTER_LABEL,
    INSTANCE_LABEL,
    JOB_ROLE_LABEL,
    Key,
    deleting,
    finished,
    is_instance,
    key_of,
    label,
    node_of,
    out_of_service,
    owner,
    phase,
    ready,
)
from cnpg_nstance.sandbox.simulated.postgres import Postgres
from cnpg_nstance.sandbox.simulated.volumes import Volumes
from cnpg_nstance.sandbox.world import Delays, World, on_event

_ADDRESSES = 254 * 254
_FOREVER = 2**31 - 1
# A real crash loop never ends. This one stops counting, so that a world at rest writes nothing.
_MOST_RESTARTS = 3


class Kubelet:
    def __init__(self, world: World, volumes: Volumes, postgres: Postgres) -> None:
        self.before_start: Callable[[Json, str], Awaitable[None]] | None = None
        """Called with an instance's pod and its address, before anyone else learns the address."""
        self.start_seconds: dict[Key, float] = {}
        """By instance or Cluster, how long PostgreSQL needs to start in a new pod."""
        self.clone_seconds: dict[Key, float] = {}
        """By instance or Cluster, how much longer than usual a clone takes."""
        self._world = world
        # By pod, its UID, and when its PostgreSQL will have started.
        self._starts: dict[Key, tuple[str, float]] = {}
        self._volumes = volumes
        self._postgres = postgres
        self._queue = WorkQueue[Key]()
        self._delays = Delays()
        # Random, so that sandboxes on one machine do not meet.
        self._network, self._address = random.randint(1, 254), random.randrange(_ADDRESSES)
        volumes.on_attached = lambda pod: self._wake([pod])
        postgres.on_change = lambda cluster: self._wake(world.pods.by("cluster", cluster))
        on_event(world.pods, lambda pod: self._wake([pod]))
        world.on_node(lambda node: self._wake(world.pods.by("node", node)))
        world.faults.on_change(lambda: self._wake(world.pods.values()))

    async def run(self) -> None:
        await self._queue.run(self._sync, self._world.workers)

    def _wake(self, pods: list[Json]) -> None:
        for pod in pods:
            self._queue.add(key_of(pod))

    async def _sync(self, key: Key) -> float | None:
        world = self._world
        pod = world.pods.get(*key)
        if not pod or not node_of(pod) or pod["metadata"].get("deletionGracePeriodSeconds") == 0:
            self._delays.forget(key)
            world.starting.discard(self._starts.pop(key, ("", 0))[0])
            return None
        if not world.alive(node_of(pod)):
            return await self._without_kubelet(pod)
        if deleting(pod):
            if self._postgres.runs(pod) or world.faults.hits_pod(Fault.HOLD_SHUTDOWN, pod):
                return None
            return await self._delete_after(pod, "shutdown", world.timings.pod_stop, grace=0)
        if finished(pod):
            return None
        if phase(pod) == "Pending":
            return await self._start(pod) if self._volumes.mountable(pod) else None
        if owner(pod, "Job"):
            return await self._run_job(pod)
        return await self._probe(pod)

    def _left(self, pod: Json, step: str, seconds: float) -> float:
        return self._delays.left(key_of(pod), (pod["metadata"]["uid"], step), seconds)

    async def _delete_after(self, pod: Json, step: str, seconds: float, grace: int | None) -> float | None:
        if left := self._left(pod, step, seconds):
            return left
        await self._world.delete(self._world.pods, pod, grace=grace)
        return None

    async def _without_kubelet(self, pod: Json) -> float | None:
        timings, node = self._world.timings, self._world.nodes.get("", node_of(pod))
        if node and ready(node):
            self._delays.forget(key_of(pod))
            return None  # Kubernetes has yet to miss the kubelet
        if ready(pod):
            await self._set(pod, phase(pod), is_ready=False)
            return None
        if not node:
            return await self._delete_after(pod, "orphaned", timings.orphan_collection, grace=0)
        if out_of_service(node):
            return await self._delete_after(pod, "collection", timings.pod_collection, grace=0)
        return (
            None if deleting(pod) else await self._delete_after(pod, "eviction", timings.pod_eviction, None)
        )

    async def _start(self, pod: Json) -> float | None:
        if left := self._left(pod, "start", self._world.timings.pod_start):
            return left
        self._address = (self._address + 1) % _ADDRESSES
        address = f"127.{self._network}.{self._address // 254 + 1}.{self._address % 254 + 1}"
        if self.before_start and is_instance(pod):
            await self.before_start(pod, address)
        if is_instance(pod) and (seconds := _setting(self.start_seconds, pod)):
            self._starts[key_of(pod)] = pod["metadata"]["uid"], self._world.clock() + seconds
            self._world.starting.add(pod["metadata"]["uid"])
        started = {"podIP": address, "podIPs": [{"ip": address}], "startTime": self._world.timestamp()}
        await self._set(pod, "Running", is_ready=not is_instance(pod), more=started)
        return None

    async def _probe(self, pod: Json) -> float | None:
        if is_instance(pod) and self._world.crashes(pod):
            return await self._crash(pod)
        if "waiting" in _container(pod).get("state", {}):
            await self._set(pod, "Running", is_ready=False)
            return None
        if pod["metadata"]["uid"] in self._world.starting:
            if (left := self._starts[key_of(pod)][1] - self._world.clock()) > 0.001:
                return left
            self._world.finish_start(pod)
        up = not is_instance(pod) or self._postgres.passes_probes(pod)
        if up and not ready(pod) and (left := self._left(pod, "readiness", self._world.timings.readiness)):
            return left
        if up != ready(pod):
            await self._set(pod, "Running", is_ready=up)
        self._delays.forget(key_of(pod))
        return None

    async def _crash(self, pod: Json) -> float | None:
        if ready(pod):
            await self._set(pod, "Running", is_ready=False)
            return None
        container = _container(pod)
        restarts = container.get("restartCount", 0)
        if restarts >= _MOST_RESTARTS and "waiting" in container["state"]:
            return None
        seconds = self._world.timings.crash_backoff * 2 ** min(restarts, _MOST_RESTARTS)
        if left := self._left(pod, f"restart {restarts}", seconds):
            return left
        await self._set(pod, "Running", is_ready=False, crashed=True)
        return None

    async def _run_job(self, pod: Json) -> float | None:
        timings, clones = self._world.timings, label(pod, JOB_ROLE_LABEL) == "join"
        if clones and not self._postgres.can_clone(pod):
            self._delays.forget(key_of(pod))  # it starts over
            return None
        seconds = timings.clone + _setting(self.clone_seconds, pod) if clones else timings.job
        left = self._left(pod, "job", seconds)
        if left or self._world.faults.hits_pod(Fault.HOLD_JOB, pod):
            return left or None
        if clones:
            self._postgres.finish_clone(pod)
        await self._set(pod, "Succeeded", is_ready=False)
        # The Job controller sits on pod changes for a second, but looks at once at a changed spec.
        await asyncio.sleep(0.02)
        job = (pod["metadata"]["namespace"], (owner(pod, "Job") or {})["name"])
        with suppress(NotFound):
            await self._world.api.patch(JOBS, *job, {"spec": {"ttlSecondsAfterFinished": _FOREVER}})
        return None

    async def _set(
        self, pod: Json, new_phase: str, *, is_ready: bool, crashed: bool = False, more: Json | None = None
    ) -> None:
        now = self._world.timestamp()
        readiness = str(is_ready)
        ours = {"Initialized": "True", "ContainersReady": readiness, "Ready": readiness}
        conditions = [each for each in pod["status"].get("conditions", ()) if each["type"] not in ours]
        conditions += [
            {"type": kind, "status": value, "lastTransitionTime": now} for kind, value in ours.items()
        ]
        running = {"running": {"startedAt": pod["status"].get("startTime", now)}}
        completed = {"terminated": {"exitCode": 0, "reason": "Completed"}}

        def describe(container: Json, *, init: bool) -> Json:
            done = new_phase == "Succeeded" or (init and container.get("restartPolicy") != "Always")
            identity = {key: container[key] for key in ("name", "image")}
            status = {**identity, "ready": is_ready, "started": not done, "restartCount": 0}
            return {**status, "state": completed if done else running, **({} if init or done else main)}

        before = _container(pod)
        main: Json = {
            "started": is_ready or (before.get("started", False) and not crashed),
            "restartCount": before.get("restartCount", 0) + crashed,
        }
        if main["restartCount"]:
            main["lastState"] = {"terminated": {"exitCode": 1, "reason": "Error"}}
        if crashed:
            main["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}

        spec = pod["spec"]
        status = {
            "phase": new_phase,
            "conditions": conditions,
            "initContainerStatuses": [describe(each, init=True) for each in spec.get("initContainers", ())],
            "containerStatuses": [describe(each, init=False) for each in spec["containers"]],
            **(more or {}),
        }
        await self._world.patch(self._world.pods, pod, {"status": status})


def _container(pod: Json) -> Json:
    """The status of the pod's first container."""
    return dict(next(iter(pod["status"].get("containerStatuses", ())), {}))


def _setting(seconds: dict[Key, float], pod: Json) -> float:
    """That of the pod's instance, or else that of its Cluster."""
    namespace = key_of(pod)[0]
    of_cluster = seconds.get((namespace, label(pod, CLUSTER_LABEL)), 0)
    return seconds.get((namespace, label(pod, INSTANCE_LABEL)), of_cluster)
