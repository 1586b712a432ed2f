"""One Cluster with its records and instance pods."""

from dataclasses import dataclass, field

from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.postgres.record import Phase, Record


@dataclass
class Listing:
    """The records can outlive the Cluster."""

    namespace: str
    name: str
    cluster: Cluster | None = None
    records: list[Record] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)  # those of Jobs too

    @property
    def enabled(self) -> bool:
        return self.cluster is not None and self.cluster.stanza is Stanza.ENABLED

    @property
    def own_records(self) -> list[Record]:
        return [record for record in self.records if record.status.phase != Phase.FOREIGN]

    @property
    def instance_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.meta.name == pod.instance and not pod.finished]

    def pod_of(self, instance: str) -> Pod | None:
        return next((pod for pod in self.instance_pods if pod.instance == instance), None)

    def record_on(self, node: str) -> Record | None:
        """A live one first: a cloud may give a new VM the host name of a lost one."""
        found = [r for r in self.own_records if node and node in (r.spec.node_name, r.status.node_name)]
        return min(found, key=lambda record: (record.spec.gone, record.meta.deleting), default=None)

    def home_of(self, instance: str) -> Record | None:
        """The VM that the instance runs on. While it runs nowhere, the oldest of its own."""
        if (pod := self.pod_of(instance)) and pod.node:
            return self.record_on(pod.node)
        own = [r for r in self.own_records if instance and r.spec.instance == instance]
        usable = [record for record in own if not (record.spec.gone or record.spec.failure)]
        return min(usable, key=lambda record: (record.meta.deleting, record.meta.created), default=None)
