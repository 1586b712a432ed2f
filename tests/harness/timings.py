"""The simulated world's delays on the virtual clock, where they can be as long as real ones."""

from cnpg_nstance.sandbox.timings import Timings


def realistic_timings():
    return Timings(
        node_not_ready=50,
        node_deletion=5,
        pod_eviction=300,
        pod_collection=20,
        orphan_collection=60,
        attach=3,
        unmount=1,
        detach=5,
        forced_detach=360,
        attachment_check=15,
        pod_start=10,
        readiness=2,
        crash_backoff=10,
        pod_stop=1,
        job=5,
        clone=60,
        replication_lag=0.1,
        wal_receiver_timeout=5,
        primary_lease=15,
        promotion=3,
    )
