"""How long the simulated world takes over each step."""


class Timings:
    """Seconds. Realistic ones suit a virtual clock; short ones keep the order of events in real time."""

    def __init__(self, *, realistic: bool = False) -> None:
        def seconds(real: float, short: float) -> float:
            return real if realistic else short

        self.node_not_ready = seconds(50, 2)  # from a kubelet's last word
        self.node_deletion = seconds(5, 0.5)  # by a cloud controller, from NotReady
        self.pod_eviction = seconds(300, 300)  # from a Node that is NotReady
        self.pod_collection = seconds(20, 2)  # from a Node that is out of service
        self.orphan_collection = seconds(60, 2)  # from a Node that is deleted

        self.attach = seconds(3, 0)
        self.unmount = seconds(1, 0.1)
        self.detach = seconds(5, 0.2)  # the VolumeAttachment outlasts `volumesAttached` by this
        self.forced_detach = seconds(360, 60)  # of a volume that nobody can unmount
        self.attachment_check = seconds(15, 0.5)  # until a VolumeAttachment deleted by hand is missed

        self.pod_start = seconds(10, 0)
        self.readiness = seconds(2, 0.05)
        self.crash_backoff = seconds(10, 0.2)  # until a container's first restart; then it doubles
        self.pod_stop = seconds(1, 0.3)  # once its process has ended
        self.job = seconds(5, 0.05)
        self.clone = seconds(60, 0.2)

        self.replication_lag = seconds(0.1, 0.1)
        self.wal_receiver_timeout = seconds(5, 0)
        self.primary_lease = seconds(15, 0.3)  # unless the old primary gave it up
        self.promotion = seconds(3, 0.2)
