"""Reading what a shard says. Nearly every failure is INTERNAL, so only its text tells them apart."""

import re

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from cnpg_nstance.nstance import errors
from cnpg_nstance.nstance.clouds import made_nothing
from cnpg_nstance.nstance.types import Group, GroupChange, Notice, ShardFault
from cnpg_nstance.wire import nstance_pb2 as pb

_CREATE = "failed to create instance: "
_STATUS = "failed to get instance status: "

# Matched at the start only: whatever follows may be the cloud's text, which proves nothing.
_INTERNAL: tuple[tuple[str, type[errors.ShardRefused]], ...] = (
    (_STATUS + "instance not found in local DB: sql: no rows in result set", errors.InstanceNotFound),
    (_STATUS + "instance has no provider ID yet", errors.NoProviderId),
    (_STATUS + "failed to get instance status from provider: ", errors.ProviderFailed),
    (_CREATE + "tenant is required", errors.OnDemandUnsupported),
    (_CREATE + "group not found: ", errors.GroupNotFound),
    (_CREATE + "failed to pre-insert instance record: UNIQUE constraint failed", errors.IdInUse),
    (_CREATE + "failed to pre-insert instance record: constraint failed: UNIQUE", errors.IdInUse),
    (_CREATE + _CREATE, errors.ProviderFailed),
    ("failed to delete instance: ", errors.ProviderFailed),
    ("failed to ", errors.ShardRefused),
)
_NOT_IN_CLOUD = re.compile(r"from provider: (instance not found(: \S+)?$|.*InvalidInstanceID\.NotFound)")
_REFUSALS = frozenset(
    grpc.StatusCode[name]
    for name in (
        "INVALID_ARGUMENT",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "PERMISSION_DENIED",
        "FAILED_PRECONDITION",
        "UNAUTHENTICATED",
        "UNIMPLEMENTED",
    )
)


def error_of(shard: str, code: grpc.StatusCode, text: str) -> errors.ShardError:
    if code == grpc.StatusCode.NOT_FOUND and text.startswith("instance not found"):
        return errors.InstanceNotFound(shard, text)
    if code in _REFUSALS:
        return errors.ShardRefused(shard, text)
    if code == grpc.StatusCode.INTERNAL:
        for start, kind in _INTERNAL:
            if text.startswith(start):
                exact = _provider_error(text) if kind is errors.ProviderFailed else kind
                return exact(shard, text.replace(_CREATE + _CREATE, _CREATE, 1))
    # gRPC itself says INTERNAL for a broken stream, so a text that we do not know is no answer.
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        text = "no answer within the deadline"
    return errors.ShardUnavailable(shard, text or code.name)


def _provider_error(text: str) -> type[errors.ProviderFailed]:
    if text.startswith(_STATUS) and _NOT_IN_CLOUD.search(text):
        return errors.VmNotInCloud
    return errors.NothingMade if text.startswith(_CREATE) and made_nothing(text) else errors.ProviderFailed


def seconds_of(moment: Timestamp) -> float | None:
    """None for an unset time, and for Go's zero time."""
    return moment.seconds + moment.nanos / 1e9 if moment.seconds > 0 else None


def group_of(status: pb.GroupStatus) -> Group:
    return Group(
        key=status.key,
        template=status.template,
        size=status.size,
        instance_type=status.instance_type,
        subnet_pool=status.subnet_pool,
        vars=dict(status.vars),
        is_static=status.is_static,
        etag=status.etag,
        actual_size=status.actual_size,
        provider_ids=tuple(status.provider_ids),
    )


def change_of(shard: str, event: pb.GroupEvent) -> GroupChange:
    # 1 is a delete on old shards and an upsert on new ones. Only a delete has no etag.
    number = int(event.type)
    return GroupChange(shard, group_of(event.group), number == 2 or (number == 1 and not event.group.etag))


def notice_of(shard: str, event: pb.InstanceEvent) -> Notice:
    return Notice(
        shard=shard,
        instance_id=event.instance_id,
        provider_id=event.provider_instance_id,
        group=event.group,
        tenant=event.tenant,
        status=event.status,
        reason=event.reason,
        delete_at=seconds_of(event.delete_at),
        given_at=seconds_of(event.unhealthy_at),
    )


def fault_of(shard: str, event: pb.ErrorEvent) -> ShardFault:
    return ShardFault(shard, event.group, event.instance_id, event.error)
