"""What a plan can ask for. Each action says what it risks, and describes itself."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, ClassVar

from msgspec import Struct

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.fences import Fences
from cnpg_nstance.cnpg.objects import Claim, Job, Pod
from cnpg_nstance.cnpg.poolers import Pooler
from cnpg_nstance.cnpg.surge_record import Surge
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.scheduling import Taint
from cnpg_nstance.kube.volumes import Attachment
from cnpg_nstance.postgres.plan.model.reasons import Wait
from cnpg_nstance.postgres.plan.model.scene import Scene
from cnpg_nstance.postgres.record import Notes, Record, Spec, Status


class Why(Struct, frozen=True):
    """It becomes an Event on the Cluster."""

    reason: str
    message: str
    warning: bool = False


class Risk(Enum):
    """An action with any risk is planned again from a fresh read."""

    NONE = auto()
    CREATES = auto()
    DISTURBS = auto()
    DESTROYS = auto()


class Action(Struct, frozen=True, kw_only=True):
    why: Why | None = None

    # No later action relies on it, so the plan goes on if it is refused.
    _alone: ClassVar[bool] = False
    _risk: ClassVar[Risk] = Risk.DESTROYS

    @property
    def risk(self) -> Risk:
        return self._risk

    @property
    def stands_alone(self) -> bool:
        return self._alone

    @property
    def needs_fresh_read(self) -> bool:
        return self.risk is not Risk.NONE


class _Harmless(Action, frozen=True):
    _risk, _alone = Risk.NONE, True


class _Disturbing(Action, frozen=True):
    _risk, _alone = Risk.DISTURBS, True


class CreateVm(Action, frozen=True):
    """Store a record, and only then start its VM. The executor mints the id."""

    name: str
    spec: Spec
    counts: bool  # against the limits
    notes: Notes = Notes()
    _risk = Risk.CREATES
    _alone = True

    def __str__(self) -> str:
        return f"create {self.name} on shard {self.spec.shard}"


class Reissue(Action, frozen=True):
    """Store a second record of a VM whose first is stuck in deletion."""

    name: str
    spec: Spec
    notes: Notes = Notes()
    _risk = Risk.DISTURBS

    def __str__(self) -> str:
        return f"record VM {self.spec.instance_id} again, as {self.name}"


class Amend(Action, frozen=True):
    record: Record
    spec: Spec
    notes: Notes
    adopt: bool = False

    @property
    def risk(self) -> Risk:
        old = self.record.spec
        if (self.spec.gone, self.spec.failure) != (old.gone, old.failure):
            return Risk.DESTROYS
        notes = self.record.notes
        # A share depends on the Node's other pods, which only a fresh read shows.
        checked = (self.notes.halted, self.notes.share) != (notes.halted, notes.share)
        return Risk.DISTURBS if self.adopt or checked else Risk.NONE

    def __str__(self) -> str:
        return f"amend {self.record.meta.name}"


class Release(Action, frozen=True):
    """Delete the record. Our finalizer keeps it until the VM is gone."""

    record: Record

    def __str__(self) -> str:
        return f"release {self.record.meta.name}"


class Forget(Action, frozen=True):
    """Drop our finalizer."""

    record: Record

    def __str__(self) -> str:
        return f"forget {self.record.meta.name}"


class Report(_Harmless, frozen=True):
    record: Record
    status: Status
    ready: bool

    def __str__(self) -> str:
        return f"report {self.record.meta.name} as {self.status.phase} {self.status.reason}".rstrip()


class Call(Enum):
    LAUNCH = "start the VM"
    OBSERVE = "look up the VM"
    DESTROY = "delete the VM"
    ACKNOWLEDGE = "finish the drain"
    SHRINK_GROUP = "shrink the group"
    DROP_GROUP = "delete the group"


DELETING_CALLS = frozenset({Call.DESTROY, Call.ACKNOWLEDGE, Call.SHRINK_GROUP})


class AskShard(Action, frozen=True):
    record: Record
    call: Call

    @property
    def risk(self) -> Risk:
        return {Call.OBSERVE: Risk.NONE, Call.LAUNCH: Risk.CREATES}.get(self.call, Risk.DESTROYS)

    def __str__(self) -> str:
        return f"ask shard {self.record.spec.shard} to {self.call.value} of {self.record.meta.name}"


class EditNode(Action, frozen=True):
    """None removes a label or annotation, and leaves the taints or the cordon as they are."""

    node: Node
    labels: Mapping[str, str | None] = {}
    annotations: Mapping[str, str | None] = {}
    taints: tuple[Taint, ...] | None = None
    cordon: bool | None = None
    disturbs: bool = False

    @property
    def risk(self) -> Risk:
        return Risk.DISTURBS if self.disturbs else Risk.NONE

    @property
    def stands_alone(self) -> bool:
        """A pod is forced off a Node only once that is tainted."""
        return self.taints is None

    def __str__(self) -> str:
        verb = {True: "cordon", False: "uncordon", None: "label" if self.taints is None else "taint"}
        return f"{verb[self.cordon]} Node {self.node.meta.name}"


class EvictIntruders(_Harmless, frozen=True):
    """Evict the pods that came before our taint. The executor lists them afresh."""

    node: Node

    def __str__(self) -> str:
        return f"evict the pods that do not tolerate our taint from Node {self.node.meta.name}"


class EvictGuests(_Disturbing, frozen=True):
    """Evict every pod but databases and daemons, within their budgets. The executor lists them afresh."""

    node: Node

    def __str__(self) -> str:
        return f"drain Node {self.node.meta.name}"


class DeleteNode(Action, frozen=True):
    node: Node

    def __str__(self) -> str:
        return f"delete Node {self.node.meta.name}"


class DeleteAttachment(Action, frozen=True):
    attachment: Attachment
    _alone = True

    def __str__(self) -> str:
        return f"delete VolumeAttachment {self.attachment.meta.name}"


class LiftGate(Action, frozen=True):
    pod: Pod
    risky: bool = False
    host: str = ""  # the one Node that it may go to, where its volume does not tell the scheduler
    _alone = True

    @property
    def risk(self) -> Risk:
        return Risk.DISTURBS if self.risky else Risk.NONE

    def __str__(self) -> str:
        return f"lift the gate of pod {self.pod.meta.name}"


class AnnotatePod(_Harmless, frozen=True):
    pod: Pod
    key: str
    value: str | None

    def __str__(self) -> str:
        return f"set {self.key} on pod {self.pod.meta.name}"


class LabelReplica(_Harmless, frozen=True):
    pod: Pod

    def __str__(self) -> str:
        return f"label pod {self.pod.meta.name} as a replica"


class GrowClaim(_Disturbing, frozen=True):
    claim: Claim
    size: int  # in thousandths

    def __str__(self) -> str:
        return f"grow claim {self.claim.meta.name}"


class SetFences(_Disturbing, frozen=True):
    cluster: Cluster
    fences: Fences

    @property
    def added(self) -> list[str]:
        """The instances that it stops."""
        return [name for name, new in self.fences.own.items() if self.cluster.fences.own.get(name) != new]

    def __str__(self) -> str:
        return f"fence {', '.join(self.fences.own)}" if self.fences.own else "lift our fences"


class SetSurge(_Disturbing, frozen=True):
    """Record a surge on the Cluster, or with None that it is over."""

    cluster: Cluster
    surge: Surge | None

    def __str__(self) -> str:
        return "record a surge" if self.surge else "record the end of the surge"


class EndEvacuation(_Disturbing, frozen=True):
    cluster: Cluster

    def __str__(self) -> str:
        return "record the end of the evacuation"


class AllowFailover(_Disturbing, frozen=True):
    """End the phase in which CloudNativePG waits for the primary to return from its restart."""

    cluster: Cluster

    def __str__(self) -> str:
        return "end the wait for the primary's restart"


class Scale(Action, frozen=True):
    cluster: Cluster
    instances: int
    _alone = True

    @property
    def risk(self) -> Risk:
        return Risk.CREATES if self.instances > self.cluster.instances else Risk.DESTROYS

    def __str__(self) -> str:
        return f"scale the Cluster to {self.instances}"


class PausePooler(_Disturbing, frozen=True):
    pooler: Pooler
    since: float

    def __str__(self) -> str:
        return f"pause Pooler {self.pooler.meta.name}"


class ResumePooler(_Harmless, frozen=True):
    pooler: Pooler

    def __str__(self) -> str:
        return f"resume Pooler {self.pooler.meta.name}"


class EmptyLease(_Disturbing, frozen=True):
    """For a primary that can commit no more. Its successor would wait 15 s for the Cluster's Lease."""

    cluster: Cluster
    holder: str

    def __str__(self) -> str:
        return f"empty the Lease that {self.holder} holds"


class Stop(Enum):
    EVICT = "evict"
    DELETE = "delete"  # past the disruption budget
    FORCE = "force-delete"  # its VM is gone, so no kubelet will ever confirm


class StopPod(Action, frozen=True):
    pod: Pod
    how: Stop
    grace: int | None = None  # seconds, in place of the pod's own
    _risk = Risk.DISTURBS

    @property
    def stands_alone(self) -> bool:
        return self.how is Stop.EVICT

    def __str__(self) -> str:
        return f"{self.how.value} pod {self.pod.meta.name}"


class DisownPod(_Disturbing, frozen=True):
    """Remove a deleted pod's owner, so that CloudNativePG no longer waits for it to go."""

    pod: Pod

    def __str__(self) -> str:
        return f"disown pod {self.pod.meta.name}"


class DeleteJob(Action, frozen=True):
    job: Job

    def __str__(self) -> str:
        return f"delete Job {self.job.meta.name}"


class DeleteClaim(Action, frozen=True):
    claim: Claim

    def __str__(self) -> str:
        return f"delete claim {self.claim.meta.name}"


class ParkClaim(_Disturbing, frozen=True):
    """Have CloudNativePG pass over the claim when it creates pods, or with `parked` false, end that."""

    claim: Claim
    parked: bool

    @property
    def risk(self) -> Risk:
        return Risk.DISTURBS if self.parked else Risk.NONE

    def __str__(self) -> str:
        return f"{'park' if self.parked else 'unpark'} claim {self.claim.meta.name}"


class CreateScratchClaim(_Disturbing, frozen=True):
    """An empty claim for a temporary tablespace, beside the instance's PGDATA claim."""

    name: str
    pgdata: Claim

    def __str__(self) -> str:
        return f"create claim {self.name}"


def lets_clients_in(action: Action) -> bool:
    return isinstance(action, ResumePooler) or (isinstance(action, SetFences) and not action.added)


class Edit(Struct, frozen=True):
    """A change to some fields of a record. All those of one plan become a single `Amend`."""

    machine: str
    spec: Mapping[str, Any] = {}
    notes: Mapping[str, Any] = {}
    adopt: bool = False
    why: Why | None = None


# What a decision gives back.
Effect = Action | Edit


class Probe(Struct, frozen=True, gc=False):
    """A primary's VM, whose death we want to learn of before Kubernetes does."""

    instance_id: str
    node: str
    kubelet: tuple[str, int]
    pod: str
    pod_ip: str
    renewal_seconds: float  # of the Cluster's Lease
    # A change of it starts a new probe, since a primary that is out of reach cannot have applied that change.
    synchronous: bool = False


class Questions(Struct, frozen=True):
    """The pods that a survey is to ask."""

    current_primary: str
    primary: Pod | None
    replicas: tuple[Pod, ...]
    next_pods: tuple[Pod, ...]  # would Kubernetes admit these again?
    cluster: Cluster | None = None  # with its image and resources


class Plan(Struct, frozen=True):
    """Actions run in order, and a failure ends the plan: the next one starts from the facts."""

    actions: tuple[Action, ...] = ()
    waits: tuple[Wait, ...] = ()  # of the Cluster as a whole
    probes: tuple[Probe, ...] = ()
    questions: Questions | None = None
    recheck: float | None = None  # seconds until time alone could change the plan
    moving: bool = False  # it uses one of limits.concurrent_moves
    awaits_slot: bool = False  # so it is planned again when its turn comes
    urgent: bool = False  # a deadline runs, or a VM is lost
    # It depends on what only a fresh read shows: other people's pods, or a pod that our watch has missed.
    distrusts_caches: bool = False
    scene: Scene | None = None

    @property
    def needs_fresh_read(self) -> bool:
        return self.distrusts_caches or any(action.needs_fresh_read for action in self.actions)
