"""One shard's RPCs, with deadlines, typed errors and a backoff of its own."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

import grpc
from google.protobuf.empty_pb2 import Empty

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.nstance import replies
from cnpg_nstance.nstance.errors import InstanceNotFound, ShardError, ShardRefused, ShardUnavailable
from cnpg_nstance.nstance.ids import new_instance_id
from cnpg_nstance.nstance.link import Broken, Link, NoIdentity, NotConnected
from cnpg_nstance.nstance.types import (
    ConfigRefresh,
    ConfigStatus,
    Generation,
    Group,
    GroupSettings,
    InstanceStatus,
)
from cnpg_nstance.wire import nstance_pb2 as pb
from cnpg_nstance.wire.nstance_pb2_grpc import RegistrationServiceStub

OnError = Callable[[str, str, ShardError], None]
StreamRpc = Literal["WatchGroups", "WatchInstances", "WatchErrors"]

BACKOFF = Backoff(0.25, 5)
_WRITES = frozenset(
    {"CreateInstance", "DeleteInstance", "AcknowledgeDrained", "UpsertGroup", "DeleteGroup", "RefreshConfig"}
)
# These wait for the cloud. One that runs out of time may have met a dead hypervisor, not a dead shard.
_ABOUT_ONE_VM = frozenset({"GetInstanceStatus", "DeleteInstance"})


@dataclass(frozen=True)
class Deadlines:
    """In seconds."""

    call: float = 10
    # Some clouds answer only once the VM is gone.
    delete: float = 180
    # Running out can leak the VM. Creates queue on a shard, and a Proxmox clone takes up to 5 minutes.
    create: float = 3600


class Shard:
    """Every method raises ShardError and retries nothing.

    `stub` is a Link, or anything shaped like an asyncio OperatorService stub. `on_error` hears of each
    attempt that failed, but not of calls that were held back, nor of InstanceNotFound.
    """

    def __init__(
        self,
        name: str,
        stub: Any,
        *,
        may_write: Callable[[], bool] = lambda: True,
        on_error: OnError = lambda shard, rpc, error: None,
        deadlines: Deadlines | None = None,
    ) -> None:
        self.name = name
        # Whether the latest call got an answer.
        self.reachable = True
        self._stub = stub
        self._may_write = may_write
        self._on_error = on_error
        self._deadlines = deadlines or Deadlines()
        self._retries = 0
        self._retry_at: float | None = None  # set while the shard is down
        self.last_failure = ""
        self._creates: set[asyncio.Task[Any]] = set()

    async def create_instance(
        self,
        instance_id: str,
        group: str,
        template: str = "",
        instance_type: str = "",
        subnet_pool: str = "",
        vars: Mapping[str, str] = MappingProxyType({}),
    ) -> str:
        """Return the VM's status. The call outlives a cancelled caller: cutting it would leak the VM."""
        config = pb.InstanceConfig(
            group=group,
            template=template,
            instance_type=instance_type,
            subnet_pool=subnet_pool,
            vars=dict(vars),
        )
        request = pb.CreateInstanceRequest(instance_id=instance_id, config=config)
        task = asyncio.create_task(self._call("CreateInstance", request, self._deadlines.create))
        self._creates.add(task)
        task.add_done_callback(self._create_ended)
        return str((await asyncio.shield(task)).status)

    async def drain_calls(self) -> None:
        """Wait for the creates in flight."""
        while self._creates:
            await asyncio.wait(self._creates)

    async def instance_status(self, instance_id: str) -> InstanceStatus:
        """Costs the shard a call to its cloud."""
        reply = await self._call("GetInstanceStatus", pb.GetInstanceStatusRequest(instance_id=instance_id))
        return InstanceStatus(reply.status, reply.provider_instance_id)

    async def delete_instance(self, instance_id: str) -> str:
        """Return the status. "unknown" means that nothing was deleted, and not that nothing is there."""
        request = pb.DeleteInstanceRequest(instance_id=instance_id)
        return str((await self._call("DeleteInstance", request, self._deadlines.delete)).status)

    async def acknowledge_drained(self, instance_id: str) -> None:
        """This deletes the VM, notice or no notice. Only new shards raise InstanceNotFound."""
        await self._call("AcknowledgeDrained", pb.DrainAckRequest(instance_id=instance_id))

    async def upsert_group(self, key: str, settings: GroupSettings) -> Group:
        """On old shards the reply's `is_static` is wrong."""
        config = pb.GroupConfig(
            template=settings.template,
            size=settings.size,
            instance_type=settings.instance_type,
            subnet_pool=settings.subnet_pool,
            vars=dict(settings.vars),
        )
        return replies.group_of(
            await self._call("UpsertGroup", pb.UpsertGroupRequest(key=key, config=config))
        )

    async def delete_group(self, key: str) -> None:
        await self._call("DeleteGroup", pb.DeleteGroupRequest(key=key))

    async def list_groups(self) -> list[Group]:
        reply = await self._call("ListGroups", Empty())
        return sorted(map(replies.group_of, reply.groups), key=lambda group: group.key)

    async def generation(self) -> Generation:
        """Asks each time, since shards get upgraded. They differ in how they miss an unknown id."""
        try:
            await self.instance_status(new_instance_id("gen", 0))
        except InstanceNotFound as error:
            return "new" if error.message.startswith("instance not found") else "old"
        raise ShardRefused(self.name, "it claims to have an instance that was never made")

    async def config_status(self) -> ConfigStatus:
        reply = await self._call("GetConfigStatus", Empty())
        return ConfigStatus(reply.etag, reply.size, replies.seconds_of(reply.last_modified))

    async def refresh_config(self) -> ConfigRefresh:
        reply = await self._call("RefreshConfig", Empty())
        return ConfigRefresh(reply.updated, reply.prev_etag, reply.etag)

    async def renew_certificate(self, public_key: bytes) -> bytes:
        reply = await self._call("RenewCertificate", pb.RenewCertificateRequest(public_key_pem=public_key))
        return bytes(reply.client_certificate_pem)

    async def watch(self, rpc: StreamRpc) -> AsyncGenerator[Any, None]:
        """Raw events. This silences the stream's previous subscriber: controllers use Streams."""
        async with self._attempt(rpc) as stub:
            call = getattr(stub, rpc)(Empty())
            try:
                async for event in call:
                    yield event
            finally:
                if isinstance(call, AsyncGenerator):
                    await call.aclose()
                else:
                    call.cancel()

    def _create_ended(self, task: asyncio.Task[Any]) -> None:
        self._creates.discard(task)
        if not task.cancelled():
            # A caller that has gone learns the outcome from the instance's status.
            task.exception()

    async def _call(self, rpc: str, request: Any, deadline: float | None = None) -> Any:
        async with self._attempt(rpc) as stub:
            # After connecting, which can take seconds.
            if rpc in _WRITES and not self._may_write():
                raise ShardUnavailable(self.name, "this process does not hold its Lease", sent=False)
            reply = await getattr(stub, rpc)(request, timeout=deadline or self._deadlines.call)
        self._answered()
        return reply

    @contextlib.asynccontextmanager
    async def _attempt(self, rpc: str) -> AsyncIterator[Any]:
        self._admit()
        lender = self._stub.borrow() if isinstance(self._stub, Link) else contextlib.nullcontext(self._stub)
        try:
            async with lender as stub:
                yield stub
        except NoIdentity as reason:
            self.reachable, self.last_failure = False, str(reason)
            raise ShardUnavailable(self.name, str(reason), sent=False) from None
        except (NotConnected, Broken) as cause:
            error = ShardUnavailable(self.name, str(cause), sent=isinstance(cause, Broken))
            raise self._failed(rpc, error) from None
        except grpc.aio.AioRpcError as status:
            failure = replies.error_of(self.name, status.code(), status.details() or "")
            if rpc in _ABOUT_ONE_VM and status.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._on_error(self.name, rpc, failure)
                raise failure from None
            raise self._failed(rpc, failure) from None

    def _admit(self) -> None:
        """While the shard is down, let one call through per backoff period and fail the others at once."""
        if self._retry_at is not None:
            now = asyncio.get_running_loop().time()
            if now < self._retry_at:
                raise ShardUnavailable(self.name, self.last_failure, sent=False)
            self._retries += 1
            self._retry_at = now + BACKOFF.delay(self._retries)

    def _answered(self) -> None:
        self.reachable, self._retries, self._retry_at = True, 0, None

    def _failed(self, rpc: str, error: ShardError) -> ShardError:
        if isinstance(error, ShardUnavailable):
            self.reachable, self.last_failure = False, error.message
            self._retry_at = asyncio.get_running_loop().time() + BACKOFF.delay(self._retries)
        else:
            self._answered()
        if not isinstance(error, InstanceNotFound):
            self._on_error(self.name, rpc, error)
        return error


async def register(shard: str, address: str, trust: ssl.SSLContext, nonce: str, public_key: bytes) -> bytes:
    """Trade a nonce for a certificate. Only the shard that is also cluster leader agrees."""
    link = Link(address, trust, RegistrationServiceStub)
    request = pb.RegisterClientRequest(registration_nonce_jwt=nonce, public_key_pem=public_key)
    try:
        # Generous, since an old shard spends the nonce even if its reply is lost.
        reply = await Shard(shard, link)._call("RegisterOperator", request, deadline=30)
    finally:
        await link.close()
    return bytes(reply.client_certificate_pem)
