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


class Kubelet:
    def __init__(self, world: World, volumes: Volumes, postgres: Postgres) -> None:
        self.before_start: Callable[[Json, str], Awaitable[None]] | None = None
        """Called with an instance's pod and its address, before anyone else learns the address."""
        self._world = world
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
        started = {"podIP": address, "podIPs": [{"ip": address}], "startTime": self._world.timestamp()}
        await self._set(pod, "Running", is_ready=not is_instance(pod), more=started)
        return None

    async def _probe(self, pod: Json) -> float | None:
        up = not is_instance(pod) or self._postgres.passes_probes(pod)
        if up and not ready(pod) and (left := self._left(pod, "readiness", self._world.timings.readiness)):
            return left
        if up != ready(pod):
            await self._set(pod, "Running", is_ready=up)
        self._delays.forget(key_of(pod))
        return None

    async def _run_job(self, pod: Json) -> float | None:
        timings, clones = self._world.timings, label(pod, JOB_ROLE_LABEL) == "join"
        if clones and not self._postgres.can_clone(pod):
            self._delays.forget(key_of(pod))  # it starts over
            return None
        left = self._left(pod, "job", timings.clone if clones else timings.job)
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

    async def _set(self, pod: Json, new_phase: str, *, is_ready: bool, more: Json | None = None) -> None:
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
            return {**identity, "ready": is_ready, "state": completed if done else running}

        spec = pod["spec"]
        status = {
            "phase": new_phase,
            "conditions": conditions,
            "initContainerStatuses": [describe(each, init=True) for each in spec.get("initContainers", ())],
            "containerStatuses": [describe(each, init=False) for each in spec["containers"]],
            **(more or {}),
        }
        await self._world.patch(self._world.pods, pod, {"status": status})
