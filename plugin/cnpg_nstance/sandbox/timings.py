"""How long the simulated world takes over each step."""

from dataclasses import dataclass


@dataclass
class Timings:
    """Seconds. They are short, but keep the order of events in real time."""

    node_not_ready: float = 2  # from a kubelet's last word
    node_deletion: float = 0.5  # by a cloud controller, from NotReady
    pod_eviction: float = 300  # from a Node that is NotReady
    pod_collection: float = 2  # from a Node that is out of service
    orphan_collection: float = 2  # from a Node that is deleted

    attach: float = 0
    unmount: float = 0.1
    detach: float = 0.2  # the VolumeAttachment outlasts `volumesAttached` by this
    forced_detach: float = 60  # of a volume that nobody can unmount
    attachment_check: float = 0.5  # until a VolumeAttachment deleted by hand is missed

    pod_start: float = 0
    readiness: float = 0.05
    crash_backoff: float = 0.2  # until a container's first restart; then it doubles
    pod_stop: float = 0.3  # once its process has ended
    job: float = 0.05
    clone: float = 0.2

    replication_lag: float = 0.1
    wal_receiver_timeout: float = 0
    primary_lease: float = 0.3  # unless the old primary gave it up
    promotion: float = 0.2
