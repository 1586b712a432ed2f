"""Carrying out one action. Every write names the object version or UID that the plan was made from."""

from collections.abc import Callable
from typing import Any

import msgspec

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import CLUSTER_LABEL, INACTIVE
from cnpg_nstance.cnpg.objects import CLAIM_STATUS, PARKED, Claim, role_labels
from cnpg_nstance.cnpg.poolers import pause_patch
from cnpg_nstance.cnpg.scratch import scratch_claim
from cnpg_nstance.cnpg.surge_record import surge_annotation
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.errors import Conflict, KubeError, NotFound, Refused
from cnpg_nstance.kube.eviction import evict, pods_to_drain
from cnpg_nstance.kube.merge_patch import merge_patch
from cnpg_nstance.kube.meta import Meta, read_meta
from cnpg_nstance.kube.nodes import DEDICATED, Node, cordon_patch
from cnpg_nstance.kube.ownership import handed_back
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, Toleration
from cnpg_nstance.nstance.ids import new_instance_id
from cnpg_nstance.postgres.controller.caches import Caches
from cnpg_nstance.postgres.controller.reader import is_guest
from cnpg_nstance.postgres.controller.shard_calls import Contacts
from cnpg_nstance.postgres.plan.model import actions as do
from cnpg_nstance.postgres.plan.model.snapshot import Snapshot
from cnpg_nstance.postgres.record import (
    Notes,
    Record,
    Spec,
    group_key,
    manifest,
    notes_annotation,
    owned_by,
    read_record,
    sealed,
)
from cnpg_nstance.text.values import format_bytes, format_time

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
        """False if it was not done: a disruption budget refused, or there was no Lease to empty."""
        caches = self._caches
        match action:
            case do.CreateVm():
                await self._create(action, snapshot)
            case do.Reissue(name, spec, notes):
                await self._store(name, spec, notes, snapshot)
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
            case do.EvictIntruders(node):
                if not await self._evict_from(node, _slipped_on):
                    done = {"metadata": {"annotations": {names.NODE_UNSWEPT_ANNOTATION: None}}}
                    await self._patch(caches.nodes, node.meta, done)
            case do.EvictGuests(node):
                await self._evict_from(node, is_guest)
            case do.DeleteNode(node):
                await self._delete(caches.nodes, node.meta)
            case do.DeleteAttachment(attachment):
                await self._delete(caches.attachments, attachment.meta)
            case do.LiftGate(pod):
                others = [{"name": gate} for gate in pod.gates if gate != names.GATE]
                pin = {"nodeSelector": {HOSTNAME_LABEL: action.host}} if action.host else {}
                await self._patch(caches.pods, pod.meta, {"spec": {"schedulingGates": others, **pin}})
            case do.AnnotatePod(pod, key, value):
                await self._patch(caches.pods, pod.meta, {"metadata": {"annotations": {key: value}}})
            case do.DisownPod(pod):
                await self._patch(caches.pods, pod.meta, {"metadata": {"ownerReferences": None}})
            case do.LabelReplica(pod):
                await self._patch(caches.pods, pod.meta, {"metadata": {"labels": role_labels("replica")}})
            case do.GrowClaim(claim, size):
                requests = {"requests": {"storage": format_bytes(size // 1000)}}
                await self._patch(caches.claims, claim.meta, {"spec": {"resources": requests}})
            case do.SetFences():
                await self._set_fences(action)
            case do.SetSurge():
                await self._set_surge(action)
            case do.EndEvacuation(cluster):
                ended = dict.fromkeys((names.EVACUATE_ANNOTATION, names.EVACUATE_NOW_ANNOTATION))
                await self._patch(caches.clusters, cluster.meta, {"metadata": {"annotations": ended}})
            case do.AllowFailover(cluster):
                phase = {"phase": INACTIVE, "phaseReason": "The primary's VM went during its restart"}
                await self._patch(caches.clusters, cluster.meta, {"status": phase}, subresource="status")
            case do.Scale(cluster, instances):
                await self._scale(cluster.meta, instances)
            case do.PausePooler(pooler, since):
                await self._patch(caches.poolers, pooler.meta, pause_patch(since))
            case do.ResumePooler(pooler):
                await self._resume(pooler.meta)
            case do.EmptyLease(cluster, holder):
                return await self._empty_lease(cluster.meta, holder)
            case do.StopPod():
                return await self._stop(action)
            case do.DeleteJob(job):
                await self._delete(caches.jobs, job.meta)
            case do.DeleteClaim(claim):
                await self._delete(caches.claims, claim.meta, exact=True)
            case do.ParkClaim(claim, parked):
                status = {CLAIM_STATUS: PARKED if parked else "ready"}
                await self._patch(caches.claims, claim.meta, {"metadata": {"annotations": status}})
            case do.CreateScratchClaim(name, pgdata):
                return await self._create_scratch_claim(name, pgdata)
        return True

    async def _create(self, action: do.CreateVm, snapshot: Snapshot) -> None:
        instance_id = new_instance_id(ID_PREFIX, self._clock())
        group = action.spec.group or group_key(instance_id)
        spec = msgspec.structs.replace(action.spec, instance_id=instance_id, group=group)
        spec = sealed(snapshot.installation, snapshot.namespace, snapshot.name, action.name, spec)
        # The record first: a VM that no record names would be leaked by a crash.
        self._contacts.start(await self._store(action.name, spec, action.notes, snapshot), do.Call.LAUNCH)

    async def _store(self, name: str, spec: Spec, notes: Notes, snapshot: Snapshot) -> Record:
        assert snapshot.cluster is not None
        body = manifest(snapshot.namespace, snapshot.name, name, spec)
        body["metadata"]["ownerReferences"] = owned_by(snapshot.cluster.meta)
        body["metadata"]["annotations"] = {key: text for key, text in notes_annotation(notes).items() if text}
        stored = await self._api.create(resources.POSTGRES_MACHINES, body)
        self._caches.records.observe(stored)
        return read_record(stored, snapshot.installation)

    async def _amend(self, action: do.Amend, snapshot: Snapshot) -> None:
        record = action.record
        old, new = ({"instance": "", **msgspec.to_builtins(spec)} for spec in (record.spec, action.spec))
        metadata: Json = {"annotations": notes_annotation(action.notes)}
        if not record.labelled:
            metadata["labels"] = {CLUSTER_LABEL: record.cluster}
        if not record.finalized and not record.meta.deleting:
            metadata["finalizers"] = [*record.other_finalizers, names.FINALIZER]
        if action.adopt and snapshot.cluster:
            metadata["ownerReferences"] = owned_by(snapshot.cluster.meta)
        await self._patch(
            self._caches.records, record.meta, {"metadata": metadata, "spec": merge_patch(old, new)}
        )

    def _status(self, action: do.Report) -> Json:
        record, status, now = action.record, action.status, self._clock()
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
        if status.outdated:
            conditions.append(
                {
                    "type": "Outdated",
                    "status": "True",
                    "reason": "MoveDue",
                    "message": status.outdated,
                    "lastTransitionTime": format_time(
                        (record.status.outdated and record.outdated_since) or now
                    ),
                }
            )
        return {
            "status": {"phase": status.phase, "nodeName": status.node_name or None, "conditions": conditions}
        }

    async def _set_fences(self, action: do.SetFences) -> None:
        meta = action.cluster.meta
        for instance in action.added:
            await self._rehearse_deletion(meta.namespace, instance)
        changes = {"metadata": {"annotations": action.fences.annotations()}}
        await self._patch(self._caches.clusters, meta, changes)

    async def _set_surge(self, action: do.SetSurge) -> None:
        """The write that ends a surge also hands `instances` back, or its owner's next apply would fail."""
        meta, ended = action.cluster.meta, action.cluster.surge if action.surge is None else None
        metadata: Json = {"annotations": surge_annotation(action.surge)}
        if ended and (found := await self._api.get(resources.CLUSTERS, meta.namespace, meta.name)):
            metadata |= handed_back(found, ("spec", "instances"), ended.owners)
        await self._patch(self._caches.clusters, meta, {"metadata": metadata})

    async def _resume(self, pooler: Meta) -> None:
        """In two writes, since the one that changes `paused` makes us its owner. The second ends that."""
        cache = self._caches.poolers
        resumed = await self._patch(cache, pooler, {"spec": pause_patch(None)["spec"]})
        metadata = pause_patch(None)["metadata"] | handed_back(resumed, ("spec", "pgbouncer", "paused"))
        await self._patch(cache, read_meta(resumed), {"metadata": metadata})

    async def _scale(self, cluster: Meta, instances: int) -> None:
        """Through the subresource, so that a GitOps tool whose manifest omits the field leaves it alone."""
        place, changes = (cluster.namespace, cluster.name), {"spec": {"replicas": instances}}
        await self._api.patch(
            resources.CLUSTERS, *place, changes, subresource="scale", version=cluster.version
        )
        if scaled := await self._api.get(resources.CLUSTERS, *place):
            self._caches.clusters.observe(scaled)

    async def _create_scratch_claim(self, name: str, pgdata: Claim) -> bool:
        namespace, by_name = pgdata.meta.namespace, f"metadata.name={pgdata.meta.name}"
        cluster = await self._api.get(resources.CLUSTERS, namespace, pgdata.cluster)
        for found in await self._api.list(resources.CLAIMS, namespace, fields=by_name):
            kept = (
                found["metadata"]["uid"] == pgdata.meta.uid and "deletionTimestamp" not in found["metadata"]
            )
            if cluster and kept and (body := scratch_claim(cluster, found, name)):
                self._caches.claims.observe(await self._api.create(resources.CLAIMS, body))
                return True
        return False

    async def _empty_lease(self, cluster: Meta, holder: str) -> bool:
        place = (resources.LEASES, cluster.namespace, cluster.name)
        try:
            lease = await self._api.get(*place)
            if lease is None or lease.get("spec", {}).get("holderIdentity") != holder:
                return False
            version = lease["metadata"]["resourceVersion"]
            await self._api.patch(*place, {"spec": {"holderIdentity": None}}, version=version)
        except Refused:
            return False  # an install may leave that permission out
        return True

    async def _stop(self, action: do.StopPod) -> bool:
        meta, how = action.pod.meta, action.how
        if how is do.Stop.EVICT and self._granted.get(meta.uid, 0) < self._clock():
            return await self._evict(meta)
        forced = how is do.Stop.FORCE
        await self._delete(self._caches.pods, meta, exact=not forced, grace=0 if forced else action.grace)
        return True

    async def _rehearse_deletion(self, namespace: str, pod: str) -> None:
        """A fence on a pod that we may not delete would only keep the database down."""
        try:
            await self._api.delete(resources.PODS, namespace, pod, dry_run=True)
        except Refused as error:
            raise KubeError(f"pod {pod} could not be deleted afterwards: {error}", error.status) from error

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

    async def _evict_from(self, node: Node, chosen: Callable[[Json], bool]) -> bool:
        """False if no such pod is left."""
        pods = [pod["metadata"] for pod in await pods_to_drain(self._api, node.meta.name) if chosen(pod)]
        for pod in pods:
            if "deletionTimestamp" not in pod:
                await evict(self._api, pod["namespace"], pod["name"], uid=pod["uid"])
        return bool(pods)

    async def _patch(self, cache: Cache[Any], meta: Meta, changes: Json, *, subresource: str = "") -> Json:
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
        return changed

    async def _delete(
        self, cache: Cache[Any], meta: Meta, *, exact: bool = False, grace: int | None = None
    ) -> None:
        version = meta.version if exact else ""
        await self._api.delete(
            cache.resource, meta.namespace, meta.name, uid=meta.uid, version=version, grace=grace
        )


def _slipped_on(pod: Json) -> bool:
    tolerations = msgspec.convert(pod["spec"].get("tolerations") or (), tuple[Toleration, ...])
    return is_guest(pod) and not any(each.tolerates(DEDICATED) for each in tolerations)


def _node_patch(action: do.EditNode) -> Json:
    patch = cordon_patch(action.cordon) if action.cordon is not None else {"metadata": {}, "spec": {}}
    patch["metadata"]["labels"] = dict(action.labels)
    patch["metadata"]["annotations"] = {**patch["metadata"].get("annotations", {}), **action.annotations}
    if action.taints is not None:
        patch["spec"]["taints"] = msgspec.to_builtins(action.taints)
    return patch
