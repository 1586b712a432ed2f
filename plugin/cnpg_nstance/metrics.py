"""Prometheus metrics. Their names are public: docs/monitoring.md lists them."""

from collections import Counter as Tally
from collections.abc import Callable, Iterable, Mapping

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

HOOK_SECONDS = Histogram(
    "cnpg_nstance_hook_seconds",
    "Time spent answering a CNPG-I call",
    ["rpc"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 1),
)
TIME_TO_READY = Histogram(
    "cnpg_nstance_time_to_ready_seconds",
    "Time from a VM's record to its Ready Node",
    buckets=(5, 15, 30, 45, 60, 90, 120, 180, 300, 600),
)
MOVES = Counter("cnpg_nstance_moves", "Instances taken off a VM: moving, deadline or lost", ["cause"])
for _cause in ("moving", "deadline", "lost"):
    MOVES.labels(_cause)  # or Prometheus misses the first of each
MOVING = Gauge("cnpg_nstance_moving_clusters", "Clusters in a planned move")
PROBES = Gauge("cnpg_nstance_probes", "Primaries' VMs that we want a connection to")
PROBES_HELD = Gauge("cnpg_nstance_probes_held", "Of those, the ones that we have it to")
SHARD_ERRORS = Counter("cnpg_nstance_shard_errors", "Shard calls that failed", ["shard", "rpc"])
LEADER = Gauge("cnpg_nstance_leader", "1 while this process runs the PostgresMachine controller")


class State(Collector):
    """Figures that are read when they are scraped."""

    def __init__(
        self,
        machines: Callable[[], Iterable[tuple[str, str]]],
        shards_up: Callable[[], Mapping[str, bool]],
        expiries: Callable[[], Mapping[str, float]],
    ) -> None:
        self._machines, self._shards_up, self._expiries = machines, shards_up, expiries

    def collect(self) -> Iterable[Metric]:
        machines = GaugeMetricFamily(
            "cnpg_nstance_machines", "PostgresMachines by phase and wait reason", labels=["phase", "reason"]
        )
        for labels, count in Tally(self._machines()).items():
            machines.add_metric(labels, count)
        shards = GaugeMetricFamily("cnpg_nstance_shard_up", "1 if the shard answered last", labels=["shard"])
        for shard, up in self._shards_up().items():
            shards.add_metric([shard], up)
        expiries = GaugeMetricFamily(
            "cnpg_nstance_certificate_expiry_timestamp_seconds",
            "When a certificate ends",
            labels=["certificate"],
        )
        for name, expiry in self._expiries().items():
            expiries.add_metric([name], expiry)
        return machines, shards, expiries
