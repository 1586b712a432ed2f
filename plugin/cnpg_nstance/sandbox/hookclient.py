"""Calls a CNPG-I plugin over gRPC, as the operator does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import msgspec

from cnpg_nstance.certificates import SERVER_NAME, CertificateFiles
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.standin.plugins import PluginError, Stage, Verb, Verdict
from cnpg_nstance.wire import cnpgi_identity_pb2 as identity
from cnpg_nstance.wire import cnpgi_lifecycle_pb2 as lifecycle
from cnpg_nstance.wire import cnpgi_reconciler_pb2 as reconciler
from cnpg_nstance.wire.cnpgi_identity_pb2_grpc import IdentityStub
from cnpg_nstance.wire.cnpgi_lifecycle_pb2_grpc import OperatorLifecycleStub
from cnpg_nstance.wire.cnpgi_reconciler_pb2_grpc import ReconcilerHooksStub

_CONNECTIONS = 5
_DEADLINE = 30
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 200),
]


class GrpcPlugin:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel
        self._identity = IdentityStub(channel)
        self._lifecycle = OperatorLifecycleStub(channel)
        self._reconciler = ReconcilerHooksStub(channel)
        self._pool = asyncio.Semaphore(_CONNECTIONS)
        self._introduced = False
        self._reconciles_clusters = False
        self._verbs: set[tuple[str, str, int]] = set()

    @classmethod
    def over_tls(cls, address: str, files: CertificateFiles) -> "GrpcPlugin":
        credentials = grpc.ssl_channel_credentials(
            files.server_cert.read_bytes(), files.client_key.read_bytes(), files.client_cert.read_bytes()
        )
        options = [*_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)]
        return cls(grpc.aio.secure_channel(address, credentials, options))

    @classmethod
    def over_socket(cls, path: Path) -> "GrpcPlugin":
        return cls(grpc.aio.insecure_channel(f"unix:{path}", _OPTIONS))

    async def close(self) -> None:
        await self._channel.close()

    async def probe(self) -> None:
        async with self._calling():
            if not self._introduced:
                await self._read_capabilities()
            await self._identity.Probe(identity.ProbeRequest(), timeout=_DEADLINE)

    async def reconcile(self, stage: Stage, cluster: Json) -> Verdict:
        if not self._reconciles_clusters:
            return Verdict()
        body = msgspec.json.encode(cluster)
        request = reconciler.ReconcilerHooksRequest(cluster_definition=body, resource_definition=body)
        async with self._calling():
            hook = self._reconciler.Pre if stage == "Pre" else self._reconciler.Post
            result = await hook(request, timeout=_DEADLINE)
        if result.behavior == result.BEHAVIOR_REQUEUE:
            return Verdict(proceed=False, requeue_after=result.requeue_after or 1)
        return Verdict(proceed=result.behavior != result.BEHAVIOR_TERMINATE)

    async def lifecycle(self, verb: Verb, cluster: Json, obj: Json) -> list[Json]:
        operation = lifecycle.OperatorOperationType(
            type=lifecycle.OperatorOperationType.Type.Value(f"TYPE_{verb}")
        )
        if (obj["apiVersion"].rpartition("/")[0], obj["kind"], operation.type) not in self._verbs:
            return []
        request = lifecycle.OperatorLifecycleRequest(
            operation_type=operation,
            cluster_definition=msgspec.json.encode(cluster),
            object_definition=msgspec.json.encode(obj),
        )
        async with self._calling():
            response = await self._lifecycle.LifecycleHook(request, timeout=_DEADLINE)
            return msgspec.json.decode(response.json_patch or b"[]", type=list[Json])

    @asynccontextmanager
    async def _calling(self) -> AsyncIterator[None]:
        try:
            async with self._pool:
                yield
        except grpc.aio.AioRpcError as error:
            self._introduced = False  # another program may be listening by the next call
            raise PluginError(f"{error.code().name}: {error.details()}") from error
        except msgspec.DecodeError as error:
            raise PluginError(f"unreadable patch: {error}") from error

    async def _read_capabilities(self) -> None:
        await self._identity.GetPluginMetadata(identity.GetPluginMetadataRequest(), timeout=_DEADLINE)
        plugin = await self._identity.GetPluginCapabilities(
            identity.GetPluginCapabilitiesRequest(), timeout=_DEADLINE
        )
        services = {each.service.type for each in plugin.capabilities}
        verbs: set[tuple[str, str, int]] = set()
        kinds = set()
        if identity.PluginCapability.Service.TYPE_LIFECYCLE_SERVICE in services:
            answer = await self._lifecycle.GetCapabilities(
                lifecycle.OperatorLifecycleCapabilitiesRequest(), timeout=_DEADLINE
            )
            for each in answer.lifecycle_capabilities:
                verbs |= {(each.group, each.kind, operation.type) for operation in each.operation_types}
        if identity.PluginCapability.Service.TYPE_RECONCILER_HOOKS in services:
            hooks = await self._reconciler.GetCapabilities(
                reconciler.ReconcilerHooksCapabilitiesRequest(), timeout=_DEADLINE
            )
            kinds = {each.kind for each in hooks.reconciler_capabilities}
        self._verbs = verbs
        self._reconciles_clusters = reconciler.ReconcilerHooksCapability.KIND_CLUSTER in kinds
        self._introduced = True
