"""NstanceCluster, and the Cluster and kubeconfig that Cluster API needs before it does anything."""

import asyncio
import base64
import logging
import math
from contextlib import suppress
from urllib.parse import urlsplit

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.context import RETRY, Context, on_intent
from cnpg_nstance.clusterapi.kinds import CAPI_CLUSTERS, NSTANCE_CLUSTERS
from cnpg_nstance.clusterapi.objects import Condition, is_deleting
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.cache import Key
from cnpg_nstance.kube.errors import Conflict, NotFound, Refused
from cnpg_nstance.kube.kubeconfig import kubeconfig_of
from cnpg_nstance.kube.meta import annotations_of, holds
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import CONFIG_MAPS, SECRETS, SERVICE_ACCOUNTS, Json
from cnpg_nstance.text.values import parse_time

log = logging.getLogger(__name__)

CHECK_EVERY = 60.0
TOKEN_SECONDS = 3600
RENEW_WITHIN = 600
IN_CLUSTER_SERVER = "https://kubernetes.default.svc:443"
ROOT_CA = "kube-root-ca.crt"
INITIALIZED = "ControlPlaneInitialized"


async def ensure_cluster(context: Context, namespace: str) -> None:
    """Cluster API cannot run, or even delete, a Machine whose namespace lacks its Cluster."""
    metadata = {"namespace": namespace, "name": context.cluster}
    endpoint = endpoint_of(context.config.environment.capi_endpoint or context.api.transport.server)
    for kind, spec in (
        (NSTANCE_CLUSTERS, {"controlPlaneEndpoint": endpoint}),
        (CAPI_CLUSTERS, {"infrastructureRef": kinds.infrastructure_ref(NSTANCE_CLUSTERS, context.cluster)}),
    ):
        if await context.api.get(kind, namespace, context.cluster) is None:
            with suppress(Conflict):
                await context.api.create(kind, {"metadata": metadata, "spec": spec})


async def declare_control_plane(context: Context, namespace: str) -> bool:
    """Whether it had to. Until then Cluster API calls no Machine Ready, and so finishes no rollout.

    It waits for a control plane of its own making, and ours is the one that it runs on.
    """
    cluster = await context.api.get(CAPI_CLUSTERS, namespace, context.cluster)
    if cluster is None or is_deleting(cluster) or context.is_paused(cluster):
        return False
    if holds(cluster, INITIALIZED) or "controlPlaneRef" in cluster["spec"]:
        return False
    await context.set_status(CAPI_CLUSTERS, cluster, Condition(INITIALIZED, True, "Initialized"))
    return True


def endpoint_of(address: str) -> Json:
    with suppress(ValueError):
        parts = urlsplit(address if "//" in address else f"//{address}")
        if parts.hostname:
            return {"host": parts.hostname, "port": parts.port or 443}
    raise UserError(f"NSTANCE_CAPI_ENDPOINT must be like https://HOST:PORT, not {address!r}.")


def due_in(secret: Json, now: float) -> float:
    """Seconds until its token must be replaced. A Secret without our expiry is someone else's."""
    expiry = annotations_of(secret).get(kinds.TOKEN_EXPIRY_ANNOTATION)
    try:
        return math.inf if expiry is None else (parse_time(expiry) or 0) - RENEW_WITHIN - now
    except ValueError:
        return 0


class ClusterController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._clusters = WorkQueue[Key]()
        self._bootstrap = WorkQueue[str]()
        self._control_plane = WorkQueue[str]()
        on_intent(context.clusters, lambda known: self._clusters.add(known.key))

    async def run(self) -> None:
        self._bootstrap.add(self._context.config.environment.namespace)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._clusters.run(self._provision, 1))
            group.create_task(self._bootstrap.run(self._keep, 1))
            group.create_task(self._control_plane.run(self._declare, 1))

    async def _provision(self, key: Key) -> float | None:
        """There is nothing to make: the shards exist before the cluster does."""
        obj = await self._context.api.get(NSTANCE_CLUSTERS, *key)
        if obj is None or is_deleting(obj):
            return None
        if self._context.is_paused(obj):
            return RETRY
        ready = Condition("Ready", True, "Provisioned")
        await self._context.set_status(NSTANCE_CLUSTERS, obj, ready, initialization={"provisioned": True})
        return None

    async def _keep(self, namespace: str) -> float:
        try:
            await ensure_cluster(self._context, namespace)
            self._control_plane.add(namespace)
            if not self._context.config.environment.capi_endpoint:
                return await self._keep_kubeconfig(namespace, f"{self._context.cluster}-kubeconfig")
        except (UserError, Refused, NotFound) as error:
            log.error("Cannot set up Cluster API's Cluster and kubeconfig (see the role): %s", error)
        return CHECK_EVERY

    async def _declare(self, namespace: str) -> float | None:
        try:
            # Look again, since Cluster API can write its own verdict over ours from an older read.
            return RETRY if await declare_control_plane(self._context, namespace) else None
        except Refused as error:
            log.warning("Cluster API's Machines will not become Ready (apply this version's role): %s", error)
            return None

    async def _keep_kubeconfig(self, namespace: str, name: str) -> float:
        context, api = self._context, self._context.api
        secret = await api.get(SECRETS, namespace, name)
        if secret and (left := due_in(secret, context.clock())) > 0:
            return min(left, CHECK_EVERY)
        if (root := await api.get(CONFIG_MAPS, namespace, ROOT_CA)) is None:
            raise UserError(f"ConfigMap {namespace}/{ROOT_CA} does not exist.")
        request = {
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenRequest",
            "spec": {"expirationSeconds": TOKEN_SECONDS},
        }
        account = context.config.environment.capi_serviceaccount
        issued = (await api.post(SERVICE_ACCOUNTS, namespace, account, "token", request))["status"]
        body = secret or {
            "metadata": {"namespace": namespace, "name": name},
            "type": "cluster.x-k8s.io/secret",
        }
        metadata = body["metadata"]
        metadata.setdefault("labels", {})[kinds.CLUSTER_LABEL] = context.cluster
        metadata.setdefault("annotations", {})[kinds.TOKEN_EXPIRY_ANNOTATION] = issued["expirationTimestamp"]
        kubeconfig = kubeconfig_of(
            context.cluster, IN_CLUSTER_SERVER, root["data"]["ca.crt"], issued["token"]
        )
        body["data"] = {"value": base64.b64encode(kubeconfig).decode()}
        await (api.replace if secret else api.create)(SECRETS, body)
        return CHECK_EVERY
