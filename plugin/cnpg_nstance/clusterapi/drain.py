"""Emptying Nodes: for a shard's deletion notice, and before we delete a VM ourselves."""

import logging
from dataclasses import replace

from cnpg_nstance import names
from cnpg_nstance.clusterapi.context import Context
from cnpg_nstance.clusterapi.kinds import is_database_group
from cnpg_nstance.clusterapi.objects import is_deleting, title_of, uid_of
from cnpg_nstance.kube.errors import Conflict, KubeError
from cnpg_nstance.kube.eviction import evict, pods_to_drain
from cnpg_nstance.kube.locality import NodeList, locate
from cnpg_nstance.kube.meta import key_of
from cnpg_nstance.kube.nodes import NOTICE_ANNOTATION, Node, cordon_patch, read_node
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import NODES, VOLUMES, Json
from cnpg_nstance.kube.volumes import read_volume
from cnpg_nstance.nstance.errors import InstanceNotFound, ShardError
from cnpg_nstance.nstance.types import DEFAULT_NOTICE_SECONDS, Notice
from cnpg_nstance.text.values import format_time, parse_time

log = logging.getLogger(__name__)

POLL = 1.0
WORKERS = 16


class Drain:
    """One VM's drain. Each step starts from fresh reads, so it can begin again at any time."""

    def __init__(self, context: Context, instance_id: str, provider_id: str) -> None:
        self._context = context
        self._ids = instance_id, provider_id
        self._empty_since: float | None = None
        self._volume = ""

    async def step(self) -> str:
        """What we still wait for. Empty once the VM has no Node, or nothing on it."""
        nodes = await self._context.fresh_nodes(*self._ids)
        if len(nodes) > 1:
            return f"Several Nodes claim to be this VM: {', '.join(node.meta.name for node in nodes)}."
        return await self._empty(nodes[0]) if nodes else ""

    async def _empty(self, node: Node) -> str:
        context, name = self._context, node.meta.name
        if names.NODE_CLUSTER_LABEL in node.labels:
            return f"Node {name} belongs to a PostgreSQL Cluster."
        if not node.cordoned:
            await context.api.patch(NODES, "", name, cordon_patch(True), version=node.meta.version)
        now = context.clock()
        pods = [pod for pod in await pods_to_drain(context.api, name) if not _is_stranded(pod, node, now)]
        if pods:
            self._empty_since = None
            refused = await evict_all(context, pods)
            what = "Eviction is refused for" if refused else "Waiting for"
            return f"{what} {', '.join(map(title_of, (refused or pods)[:5]))} on Node {name}."
        if self._empty_since is None:
            self._empty_since = now
        if node.attached_volumes and now - self._empty_since < context.config.timeouts.volume_detach:
            return f"Waiting for volumes to detach from Node {name}."
        if volume := await self._local_data(node):
            return f"Node {name} holds the node-local volume {volume}, and goes when that is deleted."
        return ""

    async def _local_data(self, node: Node) -> str:
        api = self._context.api

        async def holding(objects: list[Json]) -> str:
            volumes = [volume for volume in map(read_volume, objects) if volume.holds_data]
            # Only the other Nodes tell whether a label singles this one out.
            if any(node.labels.get(key) == value for volume in volumes for key, value in volume.labels):
                nodes = NodeList(map(read_node, await api.list(NODES)))
                volumes = [locate(volume, nodes) for volume in volumes]
            return next((each.name for each in volumes if each.holds_data_on(node.hosts)), "")

        # This can be a long wait, so the volume that held us last time spares the list.
        last = await api.get(VOLUMES, "", self._volume) if self._volume else None
        self._volume = await holding([last] if last else []) or await holding(await api.list(VOLUMES))
        return self._volume


def _is_stranded(pod: Json, node: Node, now: float) -> bool:
    """Past its grace period, with no kubelet to confirm that it has stopped."""
    due = parse_time(pod["metadata"].get("deletionTimestamp"))
    return not node.ready and due is not None and due < now


async def evict_all(context: Context, pods: list[Json]) -> list[Json]:
    """Ask once for each, and return those that were refused. No pod's trouble spares another."""
    refused = []
    for pod in pods:
        try:
            if not is_deleting(pod) and not await evict(context.api, *key_of(pod), uid=uid_of(pod)):
                refused.append(pod)
        except Conflict:
            continue  # another pod has its name by now
        except KubeError as error:
            log.warning("Cannot evict %s: %s", title_of(pod), error)
            refused.append(pod)
    return refused


class DrainCoordinator:
    """Acknowledging a notice deletes the VM, so a drain that fails is left to the shard's deadline."""

    def __init__(self, context: Context, *, cordon_databases: bool) -> None:
        self._context = context
        self._cordon_databases = cordon_databases
        self._queue = WorkQueue[tuple[str, str]]()
        self._pending: dict[tuple[str, str], tuple[Notice, Drain]] = {}

    def heard(self, notice: Notice) -> None:
        key = notice.shard, notice.instance_id
        if notice.status in ("deleting", "deleted"):
            return
        if is_database_group(notice.group) and not self._cordon_databases:
            return
        earlier, drain = self._pending.get(key, (notice, None))
        if drain is None or earlier.provider_id != notice.provider_id:
            log.info("Shard %s will delete %s (%s)", *key, notice.reason)
            drain = Drain(self._context, notice.instance_id, notice.provider_id)
        deadline = notice.delete_at or earlier.delete_at or self._context.clock() + DEFAULT_NOTICE_SECONDS
        self._pending[key] = replace(notice, delete_at=deadline), drain
        self._queue.add(key)

    async def run(self) -> None:
        await self._queue.run(self._advance, WORKERS)

    async def _advance(self, key: tuple[str, str]) -> float | None:
        if key not in self._pending:
            return None
        notice, drain = self._pending[key]
        if is_database_group(notice.group):
            await self._pass_on(notice)
            del self._pending[key]
            return None
        try:
            wait = await drain.step()
            if not (wait or notice.provider_id):
                wait = "Without a provider id, its Node cannot be told from the others."
            if not wait:
                await self._context.shards[notice.shard].acknowledge_drained(notice.instance_id)
                log.info("Drained %s", notice.instance_id)
        except InstanceNotFound:
            wait = ""
        except (KubeError, ShardError) as error:
            wait = str(error)
        if wait and self._context.clock() < (notice.delete_at or 0):
            return POLL
        if wait:
            log.warning("%s was not drained by its deadline. %s", notice.instance_id, wait)
        del self._pending[key]
        return None

    async def _pass_on(self, notice: Notice) -> None:
        """The database plugin has left us the streams. The annotation tells this cordon from a person's."""
        note = {NOTICE_ANNOTATION: format_time(notice.delete_at or 0)}
        for node in await self._context.fresh_nodes(notice.instance_id, notice.provider_id):
            if names.NODE_CLUSTER_LABEL in node.labels:
                patch = {"metadata": {"annotations": note}, "spec": {"unschedulable": True}}
                await self._context.api.patch(NODES, "", node.meta.name, patch)
