"""OperatorService in protobuf messages, for a caller whose tenant is already known."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.timestamp_pb2 import Timestamp

from cnpg_nstance.nstance.types import Group, GroupSettings
from cnpg_nstance.shardserver.core import ShardCore
from cnpg_nstance.shardserver.instances import InstanceRequest
from cnpg_nstance.shardserver.refusal import Refusal
from cnpg_nstance.wire import nstance_pb2 as pb

METHODS = pb.DESCRIPTOR.services_by_name["OperatorService"].methods_by_name

# (tenant, public key) to (certificate, its expiry).
Renew = Callable[[str, bytes], tuple[bytes, float]]

_YEAR_ONE = -62_135_596_800


def timestamp(seconds: float | None) -> Timestamp:
    """None is Go's zero time."""
    whole, fraction = divmod(_YEAR_ONE if seconds is None else seconds, 1)
    return Timestamp(seconds=int(whole), nanos=int(fraction * 1e9))


def _group_status(tenant: str, group: Group) -> pb.GroupStatus:
    return pb.GroupStatus(tenant=tenant, **vars(group))


class OperatorService:
    """Each RPC is the method of its name."""

    def __init__(self, core: ShardCore, renew: Renew | None = None) -> None:
        self._core = core
        self._renew = renew

    def serve(self, rpc: str, tenant: str, request: Any) -> Any:
        """An awaitable of the reply, or for a stream a generator of events."""
        self._core.log_call(rpc, tenant, getattr(request, "instance_id", "") or getattr(request, "key", ""))
        return getattr(self, rpc)(tenant, request)

    async def RenewCertificate(
        self, tenant: str, request: pb.RenewCertificateRequest
    ) -> pb.RenewCertificateResponse:
        if self._renew is None:
            raise Refusal("FAILED_PRECONDITION", "not the cluster leader")
        certificate, expiry = self._renew(tenant, request.public_key_pem)
        return pb.RenewCertificateResponse(client_certificate_pem=certificate, expires_at=timestamp(expiry))

    async def GetConfigStatus(self, tenant: str, request: Empty) -> pb.ConfigStatusResponse:
        status = self._core.config_status()
        modified = timestamp(status.last_modified)
        return pb.ConfigStatusResponse(etag=status.etag, size=status.size, last_modified=modified)

    async def RefreshConfig(self, tenant: str, request: Empty) -> pb.RefreshConfigResponse:
        done = self._core.refresh_config()
        return pb.RefreshConfigResponse(updated=done.updated, prev_etag=done.previous_etag, etag=done.etag)

    async def ListGroups(self, tenant: str, request: Empty) -> pb.ListGroupsResponse:
        return pb.ListGroupsResponse(
            groups=[_group_status(tenant, g) for g in self._core.list_groups(tenant)]
        )

    async def UpsertGroup(self, tenant: str, request: pb.UpsertGroupRequest) -> pb.GroupStatus:
        config = request.config
        change = GroupSettings(
            config.template, config.size, config.instance_type, config.subnet_pool, dict(config.vars)
        )
        group = self._core.upsert_group(tenant, request.key, change if request.HasField("config") else None)
        return _group_status(tenant, group)

    async def DeleteGroup(self, tenant: str, request: pb.DeleteGroupRequest) -> Empty:
        self._core.delete_group(tenant, request.key)
        return Empty()

    async def CreateInstance(
        self, tenant: str, request: pb.CreateInstanceRequest
    ) -> pb.CreateInstanceResponse:
        config = request.config
        wanted = InstanceRequest(
            group=config.group,
            instance_id=request.instance_id,
            template=config.template,
            instance_type=config.instance_type,
            subnet_pool=config.subnet_pool,
            vars=dict(config.vars),
        )
        made, status = await self._core.create_instance(
            tenant, wanted if request.HasField("config") else None
        )
        return pb.CreateInstanceResponse(instance_id=made, status=status)

    async def DeleteInstance(
        self, tenant: str, request: pb.DeleteInstanceRequest
    ) -> pb.DeleteInstanceResponse:
        return pb.DeleteInstanceResponse(status=await self._core.delete_instance(tenant, request.instance_id))

    async def GetInstanceStatus(
        self, tenant: str, request: pb.GetInstanceStatusRequest
    ) -> pb.InstanceStatusResponse:
        row, status = await self._core.instance_status(tenant, request.instance_id)
        return pb.InstanceStatusResponse(
            instance_id=row.id,
            status=status,
            created_at=timestamp(row.created_at),
            last_seen=timestamp(self._core.clock()),
            provider_instance_id=row.provider_id,
        )

    async def AcknowledgeDrained(self, tenant: str, request: pb.DrainAckRequest) -> Empty:
        self._core.acknowledge_drained(tenant, request.instance_id)
        return Empty()

    async def WatchGroups(self, tenant: str, request: Empty) -> AsyncGenerator[pb.GroupEvent, None]:
        upsert = 0 if self._core.old else 1
        async with aclosing(self._core.watch_groups(tenant)) as events:
            async for event in events:
                kind = pb.GroupEvent.Type.ValueType(upsert + event.deleted)
                yield pb.GroupEvent(type=kind, group=_group_status(event.tenant, event.group))

    async def WatchInstances(self, tenant: str, request: Empty) -> AsyncGenerator[pb.InstanceEvent, None]:
        async with aclosing(self._core.watch_instances(tenant)) as events:
            async for event in events:
                row = event.instance
                yield pb.InstanceEvent(
                    instance_id=row.id,
                    tenant=row.tenant,
                    provider_instance_id=row.provider_id,
                    group=row.group,
                    status="pending_deletion",
                    reason=event.reason,
                    unhealthy_at=timestamp(row.drain_started_at),
                    delete_at=timestamp(row.delete_at),
                )

    async def WatchErrors(self, tenant: str, request: Empty) -> AsyncGenerator[pb.ErrorEvent, None]:
        async with aclosing(self._core.watch_errors(tenant)) as events:
            async for event in events:
                yield pb.ErrorEvent(
                    group=event.group,
                    instance_id=event.instance_id,
                    error=event.error,
                    timestamp=timestamp(event.time),
                )
