"""Everything that is known of one Cluster at one moment."""

from collections.abc import Mapping

from msgspec import Struct

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.objects import Claim, Job, Pod
from cnpg_nstance.config import Config
from cnpg_nstance.kube.nodes import OUT_OF_SERVICE, Node
from cnpg_nstance.kube.volumes import StorageClass, Volume
from cnpg_nstance.nstance.sighting import Sighting
from cnpg_nstance.postgres.record import Record, Spec, StoredNotice


class Contact(Struct, frozen=True):
    """This process's dealings with the shard about one VM. Forgetting them only costs time."""

    sighting: Sighting = Sighting()
    busy: bool = False
    launched: bool = False  # we have asked for the VM ourselves
    disposal_began: float = 0  # our latest delete or acknowledgement
    group_dropped: bool = False
    notice: StoredNotice | None = None  # heard, and maybe not stored yet


class Machine(Struct, frozen=True, eq=False):
    record: Record
    contact: Contact = Contact()
    node: Node | None = None
    node_name: str = ""  # also of a Node that was deleted, unless another has taken the name
    hosts: frozenset[str] = frozenset()  # the names by which a local volume refers to the Node
    pods: tuple[str, ...] = ()  # unfinished database pods on the Node, of any Cluster
    local_volumes: tuple[str, ...] = ()  # those that are bound, or have the policy Retain
    reserved: Mapping[str, int] = {}  # requests of other pods on the Node; only on a fresh read
    keeps_released: bool = False  # one of its local volumes has outlived its claim

    @property
    def name(self) -> str:
        return self.record.meta.name

    @property
    def spec(self) -> Spec:
        return self.record.spec

    @property
    def deleting(self) -> bool:
        return self.record.meta.deleting

    @property
    def joined(self) -> bool:
        return bool(self.spec.node_name)

    @property
    def ready(self) -> bool:
        return self.node is not None and self.node.ready

    @property
    def lost(self) -> bool:
        """Gone, or vouched for as such by a person and not contradicted by its Node."""
        if self.spec.gone:
            return True
        alive = self.node is not None and self.node.ready and not self.node.has_taint(OUT_OF_SERVICE)
        return self.spec.assume_lost and not alive


class Snapshot(Struct, frozen=True):
    now: float
    config: Config
    installation: str
    namespace: str
    name: str
    cluster: Cluster | None
    machines: tuple[Machine, ...] = ()
    pods: tuple[Pod, ...] = ()
    jobs: tuple[Job, ...] = ()
    claims: tuple[Claim, ...] = ()
    volumes: Mapping[str, Volume] = {}
    storage_classes: Mapping[str, StorageClass] = {}
    nodes: Mapping[str, Node] = {}  # those that the pods are on
    backups: tuple[str, ...] = ()  # running

    shards_down: Mapping[str, str] = {}  # and why
    room: int | None = None  # VMs that the limits still allow
    holds_move_slot: bool = False
    move_slot_free: bool = True
    cordon_is_notice: bool = False  # the stock operator has the shards' streams
    being_removed: bool = False  # the namespace or our CRD; only on a fresh read
