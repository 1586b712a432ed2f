"""Poolers: PgBouncers in front of a Cluster, which can queue their clients while it has no primary."""

from collections.abc import Iterable

from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from cnpg_nstance import names
from cnpg_nstance.kube.meta import Meta, annotations_of, read_meta
from cnpg_nstance.kube.resources import Json

POOLER_LABEL = "cnpg.io/poolerName"
METRICS_PORT = 9127
_LOAD = ("cnpg_pgbouncer_lists_used_servers", "cnpg_pgbouncer_pools_cl_waiting")


class Pooler(Struct, frozen=True, gc=False):
    meta: Meta
    cluster: str
    paused: bool = False
    our_pause: float | None = None  # when it began; a person may have ended it since
    # It leads to the primary, in transaction mode. In session mode a pause might never take effect.
    pausable: bool = True


class Load(Struct, frozen=True):
    """Of one PgBouncer."""

    servers: float  # its connections to PostgreSQL
    waiting: float  # clients

    @property
    def only_queues(self) -> bool:
        """Unless it is paused, it opens a connection for a client that waits."""
        return self.waiting > 0 and not self.servers


def read_load(metrics: bytes) -> Load:
    """Raises ValueError if these are not a PgBouncer's."""
    families = {each.name: each.samples for each in text_string_to_metric_families(metrics.decode())}
    if not families.keys() >= set(_LOAD):
        raise ValueError("they say nothing of its connections")
    return Load(*(sum(sample.value for sample in families[name]) for name in _LOAD))


def any_paused_by_us(poolers: Iterable[Pooler]) -> bool:
    return any(pooler.our_pause is not None for pooler in poolers)


def read_pooler(obj: Json) -> Pooler | None:
    """None for one that we have nothing to do with."""
    spec, since = obj.get("spec", {}), annotations_of(obj).get(names.POOLER_ANNOTATION)
    pgbouncer = spec.get("pgbouncer") or {}
    pausable = spec.get("type", "rw") == "rw" and pgbouncer.get("poolMode") == "transaction"
    if not pausable and since is None:
        return None
    return Pooler(
        read_meta(obj),
        spec.get("cluster", {}).get("name", ""),
        bool(pgbouncer.get("paused")),
        None if since is None else _moment(since),
        pausable,
    )


def pause_patch(since: float | None) -> Json:
    """Pauses it and marks the pause as ours, or with None takes both back."""
    return {
        "metadata": {"annotations": {names.POOLER_ANNOTATION: None if since is None else f"{since:.3f}"}},
        "spec": {"pgbouncer": {"paused": since is not None}},
    }


def _moment(text: str) -> float:
    """A time that cannot be read is long past, so the pause ends."""
    return float(text) if text.replace(".", "", 1).isdecimal() else 0
