"""Everything that is known of one Cluster at one moment."""

from collections.abc import Mapping

from msgspec import Struct

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.objects import Claim, Job, Pod
from cnpg_nstance.cnpg.poolers import Pooler
from cnpg_nstance.cnpg.status import Survey
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.errors import Permission
from cnpg_nstance.kube.nodes import OUT_OF_SERVICE, Node
from cnpg_nstance.kube.pod_rules import Neighbours, PodRule
from cnpg_nstance.kube.volumes import Attachment, StorageClass, Volume
from cnpg_nstance.nstance.sighting import Sighting
from cnpg_nstance.postgres.record import Notes, Record, Settings, Spec, StoredNotice


class Contact(Struct, frozen=True):
    """This process's dealings with the shard about one VM. Forgetting them only costs time."""

    sighting: Sighting = Sighting()
    busy: bool = False
    launched: bool = False  # we have asked for the VM ourselves
    disposal_began: float = 0  # our latest delete or acknowledgement
    group_dropped: bool = False
    notice: StoredNotice | None = None  # heard, and maybe not stored yet
    replaced_at: float = 0  # when the shard last tried to replace a VM of this one's group with no notice
    denied: bool = False  # the shard has said not-found of the started VM, and has not found it since
    recanted_at: float = 0  # when it last found the VM after all
    suspected_at: float = 0  # since when its kubelet has been out of reach, and its Leases late
    probed_since: float = 0  # a suspect has been the primary's VM, with the same kind of replication
    late_since: float = 0  # a suspect has renewed neither Lease since
    stepped_down: bool = False  # a suspect's primary has given its Lease up


class Machine(Struct, frozen=True, eq=False):
    """A record, with all that is known of its VM."""

    record: Record
    contact: Contact = Contact()
    node: Node | None = None
    node_name: str = ""  # also of a Node that was deleted, unless another has taken the name
    hosts: frozenset[str] = frozenset()  # the names by which a local volume refers to the Node
    pods: tuple[str, ...] = ()  # unfinished database pods on the Node, of any Cluster
    local_volumes: tuple[str, ...] = ()  # those that are bound, or have the policy Retain
    inferred_volumes: tuple[str, ...] = ()  # of those, the ones that do not name the Node
    unsure_volumes: tuple[str, ...] = ()  # of those, the ones that may turn out to be network volumes
    keeps_released: bool = False  # one of its local volumes has outlived its claim
    drivers: frozenset[str] | None = None  # the storage drivers on the Node; None if they cannot be read
    storage_systems: tuple[str, ...] = ()  # drivers that may keep volumes' data on this VM's own disks
    stores: tuple[str, ...] = ()  # the replicas or pools on it, where such a driver tells
    # The Node stops listing a volume when its detach begins, and this goes when it ends.
    # None if they cannot be read.
    attachments: tuple[Attachment, ...] | None = ()
    copied_pods: tuple[Pod, ...] = ()  # restored into another namespace with this Cluster's node selector
    # These two are known only on a fresh read.
    reserved: Mapping[str, int] = {}  # requests of other pods on the Node
    guests: tuple[str, ...] = ()  # pods that are no database's, and that a drain would evict

    @property
    def name(self) -> str:
        return self.record.meta.name

    @property
    def spec(self) -> Spec:
        return self.record.spec

    @property
    def notes(self) -> Notes:
        return self.record.notes

    @property
    def deleting(self) -> bool:
        return self.record.meta.deleting

    @property
    def joined(self) -> bool:
        return bool(self.spec.node_name)

    @property
    def ready(self) -> bool:
        return self.node is not None and self.node.ready and not self.notes.halted

    @property
    def cordoned(self) -> bool:
        return self.node is not None and self.node.cordoned

    @property
    def cordoned_by_us(self) -> bool:
        return self.node is not None and self.node.cordoned_by_us

    @property
    def cordoned_by_others(self) -> bool:
        return self.node is not None and self.node.cordoned and not self.node.cordoned_by_us

    @property
    def silent(self) -> bool:
        """It was a Ready Node once and is not now, and nothing proves that it is gone."""
        return self.joined and not self.ready and not self.spec.gone

    @property
    def holds_data(self) -> bool:
        """Or may. What unreadable notes said of it is unknown."""
        return bool(self.local_volumes or self.storage_systems or self.notes.damaged)

    @property
    def drain_id(self) -> str:
        """What to acknowledge. It deletes any VM, so never the stored notice's id, which is not sealed."""
        if self.spec.notice is None or not self.spec.notice.instance_id:
            return ""
        if self.spec.mode == "instances":
            return self.spec.instance_id
        return self.contact.notice.instance_id if self.contact.notice else ""

    @property
    def lost(self) -> bool:
        """Gone; stopped with no data on it; or called lost by a person, and not contradicted by its Node."""
        if self.spec.gone or (self.notes.halted and not self.holds_data):
            return True
        alive = self.node is not None and self.ready and not self.node.has_taint(OUT_OF_SERVICE)
        return self.spec.assume_lost and not alive


class Witness(Struct, frozen=True):
    """What tells whether a shard's not-found can be believed, from all of its VMs."""

    canary: Machine | None = None  # its oldest VM with a Ready Node, which it should know
    denied: str = ""  # a VM with a Ready Node that it says it does not have
    denied_since: float = 0
    recanted_at: float = 0  # when it last found a VM after a not-found. Earlier ones then count no more
    denies_a_suspect: bool = False  # a VM that is out of reach, while its Node is still Ready


class Brake(Struct, frozen=True):
    """Moves to these settings have failed so often that no more may start."""

    settings: Settings
    clusters: tuple[str, ...]
    # A patch has failed, so only the template and the template's revision count.
    of_template: bool = False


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
    poolers: tuple[Pooler, ...] = ()
    queueing_poolers: frozenset[str] = frozenset()  # those whose pause is known to have taken effect
    survey: Survey | None = None  # what its instances last said; None in a preview, which asks none
    # These two are known only on a fresh read.
    neighbours: Mapping[PodRule, Neighbours] = {}
    being_removed: bool = False  # the namespace or our CRD

    # Of the whole fleet.
    zone_ids: Mapping[str, str] = {}  # by zone, as the Nodes have them
    resources: frozenset[str] = frozenset()  # the extended ones that some Node lists
    shards_down: Mapping[str, str] = {}  # and why
    witnesses: Mapping[str, Witness] = {}  # by shard, where a VM is silent or not found
    silences: tuple[float, ...] = ()  # when each Node went silent that we did not expect to
    suspects: int = 0
    brakes: tuple[Brake, ...] = ()
    room: int | None = None  # VMs that the limits still allow
    holds_move_slot: bool = False
    move_slot_free: bool = True
    # The limit behind each of those, and its value.
    room_rule: str = ""
    slot_rule: str = ""
    wall_offset: float = 0  # how far the wall clock has jumped ahead of `now`, which is steady
    cordon_is_notice: bool = False  # the stock operator has the shards' streams
    missing_permissions: tuple[Permission, ...] = ()  # of those that a planned move needs
    can_fence: bool = True  # false for a while after a fence was refused, or kept being lifted
    can_cordon: bool = True  # false for a while after a cordon under a notice was refused
