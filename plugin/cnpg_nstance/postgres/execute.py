"""Carrying out one action. Every write names the object version or UID that the plan was made from."""

from collections.abc import Callable
from typing import Any

import msgspec

from cnpg_nstance import names
from cnpg_nstance.cnpg.objects import INSTANCE_LABEL, Pod
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.errors import Conflict, NotFound
from cnpg_nstance.kube.eviction import evict, pods_to_drain
from cnpg_nstance.kube.meta import Meta, labels_of
from cnpg_nstance.kube.nodes import DEDICATED, cordon_patch
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import Toleration
from cnpg_nstance.nstance.ids import new_instance_id
from cnpg_nstance.postgres.caches import Caches
from cnpg_nstance.postgres.contacts import Contacts
from cnpg_nstance.postgres.plan import actions as do
from cnpg_nstance.postgres.plan.snapshot import Snapshot
from cnpg_nstance.postgres.record import Record, Spec, group_key, manifest, owned_by, read_record, sealed
from cnpg_nstance.values import format_time

ID_PREFIX = "pgm"
GRANT_SECONDS = 120


class Executor:
    def __init__(self, api: KubeApi, caches: Caches, contacts: Contacts, clock: Callable[[], float]) -> None:
        self._api = api
        self._caches = caches
        self._contacts = contacts
        self._clock = clock
        self._granted: dict[str, float] = {}  # by pod UID

    async def execute(self, action: do.Action, snapshot: Snapshot) -> bool:
        """False if a disruption budget refused."""
        caches = self._caches
        match action:
            case do.Buy():
                await self._buy(action, snapshot)
            case do.Reissue(name, spec):
                await self._store(name, spec, snapshot)
            case do.Amend():
                await self._amend(action, snapshot)
            case do.Release(record):
                await self._delete(caches.records, record.meta, exact=True)
            case do.Forget(record):
                await self._patch(
                    caches.records, record.meta, {"metadata": {"finalizers": record.other_finalizers}}
                )
            case do.Report(record):
                await self._patch(caches.records, record.meta, self._status(action), subresource="status")
            case do.AskShard(record, call):
                self._contacts.start(record, call)
            case do.EditNode(node):
                await self._patch(caches.nodes, node.meta, _node_patch(action))
            case do.SweepNode():
                await self._sweep(action)
            case do.DeleteNode(node):
                await self._delete(caches.nodes, node.meta)
            case do.LiftGate(pod):
                others = [{"name": gate} for gate in pod.gates if gate != names.GATE]
                await self._patch(caches.pods, pod.meta, {"spec": {"schedulingGates": others}})
            case do.AnnotatePod(pod, key, value):
                await self._patch(caches.pods, pod.meta, {"metadata": {"annotations": {key: value}}})
            case do.StopPod(pod, how):
                return await self._stop(pod, how)
            case do.DeleteJob(job):
                await self._delete(caches.jobs, job.meta)
            case do.DeleteClaim(claim):
                await self._delete(caches.claims, claim.meta, exact=True)
        return True

    async def _buy(self, action: do.Buy, snapshot: Snapshot) -> None:
        instance_id = new_instance_id(ID_PREFIX, self._clock())
        group = action.spec.group or group_key(instance_id)
        spec = msgspec.structs.replace(action.spec, instance_id=instance_id, group=group)
        spec = sealed(snapshot.installation, snapshot.namespace, snapshot.name, action.name, spec)
        # The record first: a VM that no record names would be leaked by a crash.
        self._contacts.start(await self._store(action.name, spec, snapshot), do.Call.LAUNCH)

    async def _store(self, name: str, spec: Spec, snapshot: Snapshot) -> Record:
        assert snapshot.cluster is not None
        body = manifest(snapshot.namespace, snapshot.name, name, spec)
        body["metadata"]["ownerReferences"] = owned_by(snapshot.cluster.meta)
        stored = await self._api.create(resources.POSTGRES_MACHINES, body)
        self._caches.records.observe(stored)
        return read_record(stored, snapshot.installation)

    async def _amend(self, action: do.Amend, snapshot: Snapshot) -> None:
        record = action.record
        old, new = ({"instance": "", **msgspec.to_builtins(spec)} for spec in (record.spec, action.spec))
        metadata: Json = {}
        if not record.finalized and not record.meta.deleting:
            metadata["finalizers"] = [*record.other_finalizers, names.FINALIZER]
        if action.adopt and snapshot.cluster:
            metadata["ownerReferences"] = owned_by(snapshot.cluster.meta)
        await self._patch(
            self._caches.records, record.meta, {"metadata": metadata, "spec": _difference(old, new)}
        )

    def _status(self, action: do.Report) -> Json:
        record, status, now = action.record, action.status, self._clock()
        # Time limits are counted from here, so it changes only with the kind of wait.
        same_wait = (status.reason, status.phase) == (record.status.reason, record.status.phase)
        waiting_since = (same_wait and record.waiting_since) or now
        ready_since = (action.ready == record.ready and record.ready_since) or now
        conditions = [
            {
                "type": "Ready",
                "status": str(action.ready),
                "reason": "NodeReady" if action.ready else status.phase,
                "lastTransitionTime": format_time(ready_since),
            }
        ]
        if status.reason:
            conditions.append(
                {
                    "type": "Waiting",
                    "status": "True",
                    "reason": status.reason,
                    "message": status.message,
                    "lastTransitionTime": format_time(waiting_since),
                }
            )
        return {
            "status": {"phase": status.phase, "nodeName": status.node_name or None, "conditions": conditions}
        }

    async def _stop(self, pod: Pod, how: do.Stop) -> bool:
        meta = pod.meta
        if how is do.Stop.EVICT and self._granted.get(meta.uid, 0) < self._clock():
            return await self._evict(meta)
        forced = how is do.Stop.FORCE
        await self._delete(self._caches.pods, meta, exact=not forced, grace=0 if forced else None)
        return True

    async def _evict(self, pod: Meta) -> bool:
        try:
            return await evict(self._api, pod.namespace, pod.name, uid=pod.uid, version=pod.version)
        except Conflict as error:
            # The API server charges the budget before it checks the preconditions, and would now refuse
            # this very pod for two minutes. So if the next plan still wants it stopped, we use that grant.
            if "precondition" in str(error).lower():
                now = self._clock()
                self._granted = {uid: until for uid, until in self._granted.items() if until > now}
                self._granted[pod.uid] = now + GRANT_SECONDS
            raise

    async def _sweep(self, action: do.SweepNode) -> None:
        node = action.node.meta
        strangers = [pod for pod in await pods_to_drain(self._api, node.name) if _slipped_on(pod)]
        for pod in strangers:
            metadata = pod["metadata"]
            if "deletionTimestamp" not in metadata:
                await evict(self._api, metadata["namespace"], metadata["name"], uid=metadata["uid"])
        if not strangers:
            swept = {"metadata": {"annotations": {names.NODE_UNSWEPT_ANNOTATION: None}}}
            await self._patch(self._caches.nodes, node, swept)

    async def _patch(self, cache: Cache[Any], meta: Meta, changes: Json, *, subresource: str = "") -> None:
        try:
            changed = await self._api.patch(
                cache.resource,
                meta.namespace,
                meta.name,
                changes,
                subresource=subresource,
                version=meta.version,
            )
        except NotFound as error:
            raise Conflict(f"{meta.name} is gone") from error
        cache.observe(changed)

    async def _delete(
        self, cache: Cache[Any], meta: Meta, *, exact: bool = False, grace: int | None = None
    ) -> None:
        version = meta.version if exact else ""
        await self._api.delete(
            cache.resource, meta.namespace, meta.name, uid=meta.uid, version=version, grace=grace
        )


def _slipped_on(pod: Json) -> bool:
    # Another database is left to its own operator: evicting it could take its only volume away.
    tolerations = msgspec.convert(pod["spec"].get("tolerations") or (), tuple[Toleration, ...])
    return INSTANCE_LABEL not in labels_of(pod) and not any(each.tolerates(DEDICATED) for each in tolerations)


def _node_patch(action: do.EditNode) -> Json:
    patch = cordon_patch(action.cordon) if action.cordon is not None else {"metadata": {}, "spec": {}}
    patch["metadata"]["labels"] = dict(action.labels)
    patch["metadata"]["annotations"] = {**patch["metadata"].get("annotations", {}), **action.annotations}
    if action.taints is not None:
        patch["spec"]["taints"] = msgspec.to_builtins(action.taints)
    return patch


def _difference(old: Json, new: Json) -> Json:
    """The merge patch from one to the other. Fields that a later release added are left as they are."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            patch[key] = _difference(old[key], value)
        elif old.get(key) != value:
            patch[key] = value
    return patch
