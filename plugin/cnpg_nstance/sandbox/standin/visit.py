"""One reconcile of one Cluster: what it sees, and the writes that its steps share."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from cnpg_nstance.cnpg.cluster import IN_PLACE_RESTART, INACTIVE, PRIMARY_RESTART
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import (
    INSTANCE_LABEL,
    ROLE_LABEL,
    annotation,
    condition,
    deleting,
    key_of,
    label,
    name_of,
    owner,
    primaries,
    ready,
)
from cnpg_nstance.sandbox.simulated.postgres import Report
from cnpg_nstance.sandbox.standin import specs
from cnpg_nstance.sandbox.standin.plugins import Chain, PluginError
from cnpg_nstance.sandbox.world import World

# Events end nearly every wait. This is for the rest, and slow enough for a thousand waiting Clusters.
RECHECK_SECONDS = 5.0


class Phase(StrEnum):
    HEALTHY = "Cluster in healthy state"
    FIRST_PRIMARY = "Setting up primary"
    NEW_REPLICA = "Creating a new replica"
    INACTIVE = INACTIVE
    SWITCHOVER = "Switchover in progress"
    FAILOVER = "Failing over"
    ROLLOUT = "Upgrading cluster"
    PRIMARY_RESTART = PRIMARY_RESTART
    IN_PLACE_RESTART = IN_PLACE_RESTART
    WAITING_FOR_USER = "Waiting for user action"
    MAJOR_UPGRADE = "Upgrading Postgres major version"
    UNRECOVERABLE = "Cluster is unrecoverable and needs manual intervention"
    UNKNOWN_PLUGIN = "Cluster cannot proceed to reconciliation due to an unknown plugin being required"
    PLUGIN_ERROR = "Cluster cannot proceed to reconciliation due to an error while interacting with plugins"


class Stop(Exception):
    """Ends the visit. Without a time, only an event starts the next."""

    def __init__(self, again_in: float | None = RECHECK_SECONDS) -> None:
        self.again_in = again_in


@dataclass(frozen=True)
class Instance:
    """A running pod, and its answer if it gave one."""

    pod: Json
    report: Report | None

    @property
    def name(self) -> str:
        return name_of(self.pod)

    @property
    def streaming(self) -> bool:
        return self.report is not None and self.report.streaming


class Visit:
    chain: Chain

    def __init__(self, world: World, cluster: Json) -> None:
        self.world = world
        self.cluster = cluster
        self.pods = self._owned(world.pods)
        self.jobs = self._owned(world.jobs)
        self.claims = self._owned(world.claims)
        self.instances: list[Instance] = []
        """The best candidate for primary first."""

    def _owned(self, cache: Cache[Json]) -> list[Json]:
        labelled = cache.by("cluster", key_of(self.cluster))
        return sorted((each for each in labelled if owner(each, "Cluster")), key=name_of)

    @property
    def spec(self) -> Json:
        return dict(self.cluster["spec"])

    @property
    def status(self) -> Json:
        return dict(self.cluster.get("status", {}))

    @property
    def current_primary(self) -> str:
        return primaries(self.cluster)[0]

    @property
    def target_primary(self) -> str:
        return primaries(self.cluster)[1]

    @property
    def initialized(self) -> bool:
        return condition(self.cluster, "Initialized").get("status") == "True"

    @property
    def reporting(self) -> int:
        return sum(ready(each.pod) or bool(each.report and each.report.fenced) for each in self.instances)

    def count(self, field: str) -> int:
        return int(self.status.get(field, 0))

    async def set_status(self, **fields: Any) -> None:
        """Writes what differs. Zero and empty values are left out, as Go leaves them out."""
        status = self.status
        changes = {key: value or None for key, value in fields.items() if (value or None) != status.get(key)}
        for key, value in changes.items():
            if isinstance(value, dict):  # a merge patch keeps the keys that it does not name
                changes[key] = dict.fromkeys(status.get(key, ())) | value
        if changes:
            self.cluster = await self.world.patch(self.world.clusters, self.cluster, {"status": changes})

    def conditions(self, changes: dict[str, tuple[bool, str] | None]) -> list[Json]:
        """The Cluster's conditions with each of these set to (status, reason), or removed."""
        found = {each["type"]: each for each in self.status.get("conditions", ())}
        for kind, change in changes.items():
            old = found.get(kind, {})
            if change is None:
                found.pop(kind, None)
            elif (old.get("status"), old.get("reason")) != (str(change[0]), change[1]):
                state = {"status": str(change[0]), "reason": change[1], "message": change[1]}
                found[kind] = {"type": kind, **state, "lastTransitionTime": self.world.timestamp()}
        return list(found.values())

    async def set_phase(self, phase: Phase, reason: str = "", **fields: Any) -> None:
        readiness = (True, "ClusterIsReady") if phase == Phase.HEALTHY else (False, "ClusterIsNotReady")
        conditions = self.conditions({"Ready": readiness})
        await self.set_status(phase=phase.value, phaseReason=reason, conditions=conditions, **fields)

    async def choose_primary(self, name: str, phase: Phase, reason: str) -> None:
        await self.set_phase(phase, reason, targetPrimary=name, targetPrimaryTimestamp=self.world.timestamp())

    async def create(self, cache: Cache[Json], body: Json) -> None:
        if not cache.get(*key_of(body)):
            metadata = {**body["metadata"], "ownerReferences": specs.owner_references(self.cluster)}
            hooked = await self.chain.lifecycle("CREATE", self.cluster, {**body, "metadata": metadata})
            await self.world.create(cache, hooked)

    async def patch(self, cache: Cache[Json], obj: Json, changes: Json) -> None:
        await self.chain.lifecycle("PATCH", self.cluster, obj)
        await self.world.patch(cache, cache.get(*key_of(obj)) or obj, changes)

    async def delete(self, cache: Cache[Json], *objects: Json) -> None:
        for obj in objects:
            if not deleting(obj):
                await self.chain.lifecycle("DELETE", self.cluster, obj)
                await self.world.delete(
                    cache, obj, propagation="Foreground" if obj["kind"] == "Job" else "Background"
                )

    async def set_role(self, cache: Cache[Json], obj: Json, role: str) -> None:
        if label(obj, ROLE_LABEL) != role:
            await self.patch(cache, obj, {"metadata": {"labels": specs.role_labels(role)}})

    async def build_pod(self, instance: str) -> Json:
        built = specs.pod(self.cluster, instance, self.world.operator_version, self.world.operator_image)
        pod = await self.chain.lifecycle("EVALUATE", self.cluster, built)
        pod["metadata"]["annotations"][specs.STORED_SPEC] = json.dumps(pod["spec"], sort_keys=True)
        return pod

    async def outdated(self, pod: Json) -> bool:
        """Compares what EVALUATE gave then and gives now; what CREATE added plays no part."""
        if pod["spec"]["containers"][0]["image"] != self.status["image"]:
            return True
        if annotation(self.cluster, "cnpg.io/reconcilePodSpec") == "disabled":
            return False
        try:
            fresh = await self.build_pod(name_of(pod))
        except PluginError:
            return False
        return annotation(fresh, specs.STORED_SPEC) != annotation(pod, specs.STORED_SPEC)


def of_instance(objects: list[Json], instance: str) -> list[Json]:
    return [each for each in objects if label(each, INSTANCE_LABEL) == instance]


def succeeded(job: Json) -> bool:
    return bool(job.get("status", {}).get("succeeded"))
