"""What `status` shows: one row for each VM, and for each instance that waits without one."""

import asyncio

from msgspec import Struct

from cnpg_nstance.cnpg import objects
from cnpg_nstance.cnpg.cluster import Cluster, Stanza, read_cluster
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import NotFound, Refused
from cnpg_nstance.kube.nodes import read_node
from cnpg_nstance.kube.resources import Json, Resource
from cnpg_nstance.postgres.record import read_record
from cnpg_nstance.values import format_time


class Row(Struct, frozen=True, rename="camel"):
    """The field names are those of `status -o json`."""

    namespace: str
    cluster: str
    instance: str = ""
    role: str = ""
    machine: str = ""
    vm: str = ""
    type: str = ""
    shard: str = ""
    zone: str = ""
    node: str = ""
    created: str = ""
    phase: str = "Pending"
    reason: str = ""
    message: str = ""


async def list_installed(api: KubeApi, resource: Resource, namespace: str, labels: str = "") -> list[Json]:
    try:
        return await api.list(resource, namespace, labels=labels)
    except NotFound:
        raise UserError(
            f"This Kubernetes cluster has no {resource.kind} CRD. Run `cnpg-nstance doctor`."
        ) from None


async def overview(api: KubeApi, namespace: str) -> list[Row]:
    """An empty namespace means all."""
    records = [
        read_record(obj, None) for obj in await list_installed(api, resources.POSTGRES_MACHINES, namespace)
    ]
    listed, pods, zones = await asyncio.gather(
        list_installed(api, resources.CLUSTERS, namespace),
        api.list(resources.PODS, namespace, labels=objects.OF_AN_INSTANCE),
        _zones(api),
    )
    clusters = {(c.meta.namespace, c.meta.name): c for c in map(read_cluster, listed)}
    rows = [
        Row(
            record.meta.namespace,
            record.cluster,
            record.spec.instance,
            _role(clusters.get((record.meta.namespace, record.cluster)), record.spec.instance),
            record.meta.name,
            record.spec.instance_id,
            record.spec.settings.instance_type,
            record.spec.shard,
            zones.get(record.status.node_name) or record.spec.shard,
            record.status.node_name,
            format_time(record.meta.created),
            record.status.phase or "Provisioning",
            record.status.reason,
            record.status.message,
        )
        for record in records
    ]
    for pod in map(objects.read_pod, pods):
        if pod.wait_note and not pod.finished:
            reason, _, message = pod.wait_note.partition(": ")
            key = (pod.meta.namespace, pod.cluster)
            rows.append(
                Row(
                    *key,
                    pod.instance,
                    _role(clusters.get(key), pod.instance),
                    zone=zones.get(pod.node, ""),
                    node=pod.node,
                    phase="Blocked" if reason in ("LocalVolume", "OnlyCopy") else "Pending",
                    reason=reason,
                    message=message,
                )
            )
    shown = {(row.namespace, row.cluster) for row in rows}
    rows += [_without_vm(c) for key, c in clusters.items() if c.stanza is Stanza.ENABLED and key not in shown]
    return sorted(
        rows, key=lambda row: (row.namespace, row.cluster, not row.instance, row.instance, row.created)
    )


async def _zones(api: KubeApi) -> dict[str, str]:
    try:
        return {node.meta.name: node.zone for node in map(read_node, await api.list(resources.NODES))}
    except Refused:
        return {}  # a namespace's own user may not list Nodes; the shard then stands for the zone


def _role(cluster: Cluster | None, instance: str) -> str:
    return cluster.role_of(instance) if cluster else ""


def _without_vm(cluster: Cluster) -> Row:
    meta = cluster.meta
    if cluster.hibernated:
        return Row(meta.namespace, meta.name, phase="Hibernated")
    return Row(
        meta.namespace, meta.name, reason="NoVM", message=cluster.phase_reason or "See the Cluster's Events"
    )
