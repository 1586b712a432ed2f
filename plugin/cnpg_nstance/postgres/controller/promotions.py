"""Labelling a new primary straight from the Cluster's watch, without waiting for a plan or its turn."""

import asyncio
import logging
from contextlib import suppress

from cnpg_nstance.cnpg.cluster import CLUSTER_LABEL, Cluster, read_cluster
from cnpg_nstance.cnpg.objects import INSTANCE_LABEL, read_pod, role_labels
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Conflict
from cnpg_nstance.kube.resources import CLUSTERS, PODS
from cnpg_nstance.postgres.plan.pods import promoted
from cnpg_nstance.telemetry.logs import about_cluster

log = logging.getLogger(__name__)

# The pod's kubelet may write to it at the same moment.
TRIES = 3


class Promotions:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._promoted: asyncio.Queue[Cluster] = asyncio.Queue()

    def note(self, cluster: Cluster) -> None:
        self._promoted.put_nowait(cluster)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                meta = (await self._promoted.get()).meta
                with about_cluster(meta.namespace, meta.name):
                    group.create_task(self._try_to_label(meta.namespace, meta.name))

    async def _try_to_label(self, namespace: str, name: str) -> None:
        try:
            for _ in range(TRIES):
                with suppress(Conflict):
                    return await self._label(namespace, name)
        except Exception as error:
            log.warning("the new primary's label is left to CloudNativePG: %s", error)

    async def _label(self, namespace: str, name: str) -> None:
        """Both are read afresh, the Cluster last, so that it cannot name a primary that has gone since."""
        pods = await self._api.list(PODS, namespace, labels=f"{CLUSTER_LABEL}={name},{INSTANCE_LABEL}")
        cluster = await self._api.get(CLUSTERS, namespace, name)
        if cluster and (pod := promoted.pod_to_label(read_cluster(cluster), [*map(read_pod, pods)])):
            changes = {"metadata": {"labels": role_labels("primary")}}
            await self._api.patch(PODS, namespace, pod.meta.name, changes, version=pod.meta.version)
            log.info("labelled pod %s as the primary", pod.meta.name)
