"""Prometheus metrics. Their names are public: docs/monitoring.md lists them."""

from collections import Counter as Tally
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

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
WITHOUT_PRIMARY = Histogram(
    "cnpg_nstance_seconds_without_primary",
    "Time that a move or a loss left a Cluster without a primary",
    ["cause"],
    buckets=(1, 2, 3, 5, 7.5, 10, 15, 20, 30, 45, 60, 90, 120, 300, 600),
)
MOVING = Gauge("cnpg_nstance_moving_clusters", "Clusters in a planned move")
PROBES = Gauge("cnpg_nstance_probes", "Primaries' VMs that we want a connection to")
PROBES_HELD = Gauge("cnpg_nstance_probes_held", "Of those, the ones that we have it to")
STATUS_PORTS_BLOCKED = Gauge(
    "cnpg_nstance_status_ports_blocked", "Primaries whose status port we cannot reach"
)
INSTANCE_QUERIES = Counter(
    "cnpg_nstance_instance_queries", "Status requests to Ready instances: answered or unreachable", ["result"]
)
for _result in ("answered", "unreachable"):
    INSTANCE_QUERIES.labels(_result)
SHARD_ERRORS = Counter("cnpg_nstance_shard_errors", "Shard calls that failed", ["shard", "rpc"])
SERVES_HOOKS = Gauge("cnpg_nstance_serves_hooks", "1 while every hook listener of this process is up")
CONFIG_REFUSED = Gauge(
    "cnpg_nstance_config_refused", "1 while an earlier config is in force, as the file is bad"
)
LEADER = Gauge("cnpg_nstance_leader", "1 while this process runs the PostgresMachine controller")


class MachineInfo(NamedTuple):
    """The labels of cnpg_nstance_machine_info."""

    namespace: str
    cluster: str
    pg_instance: str = ""  # Prometheus keeps `instance` for the scraped process
    machine: str = ""
    vm: str = ""
    type: str = ""
    zone: str = ""
    revision: str = ""
    phase: str = ""
    reason: str = ""
    billed: str = "false"
    outdated: str = "false"
    fallback: str = "false"


class Source(Protocol):
    def machines(self) -> Iterable[tuple[str, str]]: ...
    def inventory(self) -> Iterable[MachineInfo]: ...
    def unwritable(self) -> Iterable[tuple[str, str, str]]: ...
    def unclaimed_nodes(self) -> Iterable[tuple[str, str]]: ...
    def watch_ages(self) -> Mapping[str, float]: ...
    def blocked(self) -> Mapping[str, bool]: ...
    def shards_up(self) -> Mapping[str, bool]: ...
    def expiries(self) -> Mapping[str, float]: ...


class State(Collector):
    """Figures that are read when they are scraped, so that no series outlives its subject."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def collect(self) -> Iterable[Metric]:
        source = self._source
        yield _gauge(
            "cnpg_nstance_machines",
            "PostgresMachines by phase and wait reason",
            ("phase", "reason"),
            Tally(source.machines()).items(),
        )
        yield _gauge(
            "cnpg_nstance_machine_info",
            "1 for each VM, and for each instance or Cluster that waits without one",
            MachineInfo._fields,
            ((labels, 1) for labels in source.inventory()),
        )
        yield _gauge(
            "cnpg_nstance_cluster_unwritable",
            "1 for each Cluster that should take writes, and cannot",
            ("namespace", "cluster", "cause"),
            ((labels, 1) for labels in source.unwritable()),
        )
        yield _gauge(
            "cnpg_nstance_unclaimed_node",
            "1 for each Node of a database template that no PostgresMachine accounts for",
            ("node", "vm"),
            ((labels, 1) for labels in source.unclaimed_nodes()),
        )
        for name, meaning, label, values in (
            (
                "watch_age_seconds",
                "Time since the API server last fed a cache",
                "resource",
                source.watch_ages(),
            ),
            ("blocked", "1 while that keeps this process from managing VMs", "cause", source.blocked()),
            ("shard_up", "1 if the shard answered last", "shard", source.shards_up()),
            (
                "certificate_expiry_timestamp_seconds",
                "When a certificate ends",
                "certificate",
                source.expiries(),
            ),
        ):
            yield _gauge(f"cnpg_nstance_{name}", meaning, (label,), (((k,), v) for k, v in values.items()))


def _gauge(
    name: str, meaning: str, labels: Sequence[str], samples: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for values, number in samples:
        family.add_metric(values, number)
    return family
