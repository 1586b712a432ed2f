"""What a plan can ask for. `why` becomes an Event on the Cluster, unless it is empty."""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from cnpg_nstance.cnpg.objects import Claim, Job, Pod
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.scheduling import Taint
from cnpg_nstance.postgres.plan.reasons import Wait
from cnpg_nstance.postgres.record import Record, Spec, Status


class Why(Struct, frozen=True):
    reason: str
    message: str
    warning: bool = False


class _Action(Struct, frozen=True, kw_only=True):
    why: Why | None = None

    @property
    def needs_fresh_read(self) -> bool:
        """True for whatever costs money, disturbs a database or cannot be undone."""
        return True

    @property
    def stands_alone(self) -> bool:
        """No later action relies on it, so the plan goes on if it is refused."""
        return False


class _Harmless(_Action, frozen=True):
    @property
    def needs_fresh_read(self) -> bool:
        return False

    @property
    def stands_alone(self) -> bool:
        return True


class Buy(_Action, frozen=True):
    """Store a record, and only then start its VM. The executor mints the id."""

    name: str
    spec: Spec
    counts: bool  # against the limits

    @property
    def stands_alone(self) -> bool:
        return True


class Reissue(_Action, frozen=True):
    """Store a second record of a VM whose first is stuck in deletion."""

    name: str
    spec: Spec


class Amend(_Action, frozen=True):
    record: Record
    spec: Spec
    adopt: bool = False

    @property
    def needs_fresh_read(self) -> bool:
        return self.adopt or (self.spec.gone, self.spec.failure) != (
            self.record.spec.gone,
            self.record.spec.failure,
        )


class Release(_Action, frozen=True):
    """Delete the record. Our finalizer keeps it until the VM is gone."""

    record: Record


class Forget(_Action, frozen=True):
    """Drop our finalizer."""

    record: Record


class Report(_Harmless, frozen=True):
    record: Record
    status: Status
    ready: bool


class Call(Enum):
    LAUNCH = auto()
    OBSERVE = auto()
    DESTROY = auto()
    ACKNOWLEDGE = auto()
    DROP_GROUP = auto()


class AskShard(_Action, frozen=True):
    record: Record
    call: Call

    @property
    def needs_fresh_read(self) -> bool:
        return self.call is not Call.OBSERVE


class EditNode(_Action, frozen=True):
    """None removes a label or annotation, and leaves the taints or the cordon as they are."""

    node: Node
    labels: Mapping[str, str | None] = {}
    annotations: Mapping[str, str | None] = {}
    taints: tuple[Taint, ...] | None = None
    cordon: bool | None = None
    disturbs: bool = False

    @property
    def needs_fresh_read(self) -> bool:
        return self.disturbs


class SweepNode(_Harmless, frozen=True):
    """Evict the pods that came before our taint. The executor lists them afresh."""

    node: Node


class DeleteNode(_Action, frozen=True):
    node: Node


class LiftGate(_Action, frozen=True):
    pod: Pod
    risky: bool = False

    @property
    def needs_fresh_read(self) -> bool:
        return self.risky

    @property
    def stands_alone(self) -> bool:
        return True


class AnnotatePod(_Harmless, frozen=True):
    pod: Pod
    key: str
    value: str | None


class Stop(Enum):
    EVICT = auto()
    DELETE = auto()  # past the disruption budget, with the pod's own grace period
    FORCE = auto()  # its VM is gone, so no kubelet will ever confirm


class StopPod(_Action, frozen=True):
    pod: Pod
    how: Stop

    @property
    def stands_alone(self) -> bool:
        return self.how is Stop.EVICT


class DeleteJob(_Action, frozen=True):
    job: Job


class DeleteClaim(_Action, frozen=True):
    claim: Claim


Action = (
    Buy
    | Reissue
    | Amend
    | Release
    | Forget
    | Report
    | AskShard
    | EditNode
    | SweepNode
    | DeleteNode
    | LiftGate
    | AnnotatePod
    | StopPod
    | DeleteJob
    | DeleteClaim
)


class Plan(Struct, frozen=True):
    """Actions run in order, and a failure ends the plan: the next one starts from the facts."""

    actions: tuple[Action, ...] = ()
    waits: tuple[Wait, ...] = ()  # of the Cluster as a whole
    recheck: float | None = None  # seconds until time alone could change the plan
    moving: bool = False  # it uses one of limits.concurrent_moves
    urgent: bool = False  # a deadline runs, or a VM is lost
    doubts_room: bool = False  # only a fresh read shows what other pods take up on a Node

    @property
    def needs_fresh_read(self) -> bool:
        return self.doubts_room or any(action.needs_fresh_read for action in self.actions)
