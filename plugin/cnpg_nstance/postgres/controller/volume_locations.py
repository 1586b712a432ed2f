"""Which VM has a volume's data: what the Nodes, pods, claims and records in memory tell of it."""

from collections.abc import Iterator

from cnpg_nstance.cnpg.objects import Claim, Pod
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.locality import locate
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.volumes import Source, Volume
from cnpg_nstance.postgres.record import Record

# In place of a Node's name, for a volume on a host that was filled where we have no VM.
UNKNOWN_HOST = "(unknown)"


class Locations:
    """May be called from the hook threads."""

    def __init__(
        self, nodes: Cache[Node], records: Cache[Record], claims: Cache[Claim], pods: Cache[Pod]
    ) -> None:
        self._nodes, self._records, self._claims, self._pods = nodes, records, claims, pods

    def locate(self, volume: Volume) -> Volume:
        confined = any(volume.name in each.notes.confined for each in self._records.by("volume", volume.name))
        return locate(
            volume, self, lambda: self._used_on(volume), lambda: self._peers(volume), confined=confined
        )

    def carrying(self, key: str, value: str | None = None) -> list[Node]:
        return self._nodes.by("label", key if value is None else (key, value))

    def count(self, key: str, value: str) -> int:
        return self._nodes.count("label", (key, value))

    def is_name(self, name: str) -> bool:
        remembered = any(record.spec.node_name == name for record in self._records.by("host", name))
        return remembered or self._nodes.get("", name) is not None

    def _used_on(self, volume: Volume) -> frozenset[str]:
        hosts = {record.spec.node_name for record in self._records.by("volume", volume.name)}
        if volume.source is Source.HOST:
            for claim in self._claims.by("volume", volume.name):
                pods = self._pods.by("cluster", (claim.meta.namespace, claim.cluster))
                users = [pod for pod in pods if claim.meta.name in pod.claims]
                hosts |= {pod.node for pod in users if pod.node}
                filled = claim.initialised and not any(pod.restoring for pod in users)
                hosts = hosts or {self._last_host(claim) if filled else claim.selected_node}
        return frozenset(hosts - {""})

    def _last_host(self, claim: Claim) -> str:
        """For a claim whose pod went before a record could note it. A move's new VM never had it."""
        own = [
            record
            for record in self._records.by("cluster", (claim.meta.namespace, claim.cluster))
            if record.genuine and record.spec.instance == claim.instance and record.spec.node_name
            if not (record.notes.untried and record.notes.planned)
        ]
        own.sort(key=lambda r: (r.spec.node_name != claim.selected_node, r.notes.untried, r.meta.created))
        return own[0].spec.node_name if own else claim.selected_node or UNKNOWN_HOST

    def _peers(self, volume: Volume) -> Iterator[Node]:
        for shard in {record.spec.shard for record in self._records.by("volume", volume.name)}:
            names = (record.spec.node_name for record in self._records.by("shard", shard))
            yield from filter(None, (self._nodes.get("", name) for name in names))
