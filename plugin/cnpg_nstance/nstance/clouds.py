"""What differs between the clouds behind a shard. No RPC names the cloud, but its ids and errors do."""

import re
from enum import Enum, auto

from cnpg_nstance.nstance.ids import is_instance_id


class Cloud(Enum):
    AWS = auto()
    GCP = auto()
    PROXMOX = auto()
    OTHER = auto()


# What a spot notice leaves once it reaches us. AWS gives 120 s and GCP 30 s, less the wait for the
# agent's next report, which comes once a minute.
SPOT_SECONDS = {Cloud.AWS: 60.0, Cloud.GCP: 15.0}

# A cloud that says one of these to a create has made nothing, and may say yes later.
_NOTHING_MADE = re.compile(
    r"failed to create EC2 instance|EC2: RunInstances|Insufficient\w*Capacity"  # AWS: a single call
    r"|InvalidParameter|Invalid value for field"  # AWS and GCP: a request that they never began on
    r"|RESOURCE_POOL_EXHAUSTED|does not have enough resources|QUOTA_EXCEEDED|Quota .* exceeded"  # GCP
    r"|rateLimitExceeded|failed to get subnet|failed to create (Google Cloud|GCP) instance"
    r"|invalid template args|failed to (select node|allocate VMID|resolve template|get template)"  # Proxmox
)


def cloud_of(provider_id: str) -> Cloud:
    if provider_id.isdigit():
        return Cloud.PROXMOX
    if provider_id.startswith("i-"):
        return Cloud.AWS
    return Cloud.GCP if is_instance_id(provider_id) else Cloud.OTHER


def made_nothing(error: str) -> bool:
    return _NOTHING_MADE.search(error) is not None
