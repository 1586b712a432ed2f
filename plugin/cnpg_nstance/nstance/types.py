"""What shards take and tell, as plain values. Times are seconds since the epoch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Generation = Literal["old", "new"]

# A shard's default, which is all we can assume of a cordon or of a notice without a deadline.
DEFAULT_NOTICE_SECONDS = 300
SPOT_REASON = "spot-terminating"


@dataclass(frozen=True)
class GroupSettings:
    """Empty text keeps what the shard has stored, but `size` is always written."""

    template: str = ""
    size: int = 0
    instance_type: str = ""
    subnet_pool: str = ""
    vars: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Group:
    """`actual_size` and `provider_ids` cover managed VMs, never on-demand ones."""

    key: str
    template: str = ""
    size: int = 0
    instance_type: str = ""
    subnet_pool: str = ""
    vars: Mapping[str, str] = field(default_factory=dict)
    is_static: bool = False
    etag: str = ""
    actual_size: int = 0
    provider_ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class InstanceStatus:
    status: str
    provider_id: str


@dataclass(frozen=True)
class Notice:
    """The shard will delete a VM. It repeats on each subscription, then with reason "unhealthy"."""

    shard: str
    instance_id: str
    provider_id: str
    group: str
    tenant: str
    status: str
    reason: str
    delete_at: float | None
    # When the shard gave it. Both times are by the shard's clock.
    given_at: float | None = None
    # It came as we subscribed, so it may be a repeat, whose first reason is lost.
    replayed: bool = False


@dataclass(frozen=True)
class GroupChange:
    shard: str
    group: Group
    deleted: bool


@dataclass(frozen=True)
class ShardFault:
    """A failure in the shard's own work on a group."""

    shard: str
    group: str
    instance_id: str
    error: str


@dataclass(frozen=True)
class ConfigStatus:
    etag: str
    size: int
    last_modified: float | None


@dataclass(frozen=True)
class ConfigRefresh:
    updated: bool
    previous_etag: str
    etag: str
