"""A move takes one instance from its VM to another. These are its causes, strategies and stages."""

from enum import Enum, IntEnum, auto

from msgspec import Struct

from cnpg_nstance.postgres.plan.model.actions import Effect
from cnpg_nstance.postgres.plan.model.reasons import Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.record import Phase


class Cause(Enum):
    OUTDATED = auto()  # the Cluster's parameters changed
    PATCH = auto()  # its template's revision changed, or its VM has reached max_age
    DRAINED = auto()  # someone cordoned its Node, under onDrain: replace
    EVACUATED = auto()  # it is to leave its zone
    REQUESTED = auto()  # by `replace`, or by deleting the record
    ADOPTION = auto()  # it runs on a Node that is not ours
    UNSTARTABLE = auto()  # it has never started on its VM, and has none to go back to
    HUNG = auto()  # its Node is silent, and a move was requested or timeouts.node_hung has passed
    ROLLBACK = auto()  # it did not start on its new VM
    NOTICE = auto()
    SOLD_OUT = auto()  # a replica has no VM, and none can be had in the zone of its volumes
    LOST = auto()  # its local volumes went with its VM


# These can wait, so they take turns.
PLANNED = frozenset(
    {
        Cause.OUTDATED,
        Cause.PATCH,
        Cause.DRAINED,
        Cause.EVACUATED,
        Cause.REQUESTED,
        Cause.ADOPTION,
        Cause.UNSTARTABLE,
    }
)


class Strategy(Enum):
    REATTACH = auto()  # its volumes follow it
    REBUILD = auto()  # they are local, so they are discarded and CloudNativePG clones a new replica
    RELOCATE = auto()  # the same, for volumes of any kind that cannot leave a zone that it has to leave
    SURGE = auto()  # a new replica is cloned first, and then they are discarded


class Stage(IntEnum):
    """Derived from the facts in every plan, so a move can also fall back to an earlier one."""

    NEED_VM = auto()
    PREPARE = auto()  # the new VM boots, is checked, and gets the instance's label or the extra replica
    CORDON = auto()
    SWITCHOVER = auto()
    STOP = auto()
    SHUTDOWN = auto()  # the instance is fenced, or its pod is Terminating
    DISCARD = auto()  # unless its volumes follow it
    START = auto()  # until it is Ready on the new VM


class Held(Struct, frozen=True):
    wait: Wait
    keeps_slot: bool = False
    lasts: bool = False


class Move(Struct, frozen=True):
    instance: Instance
    cause: Cause
    strategy: Strategy
    stage: Stage
    why: str  # the cause in words, as the end of a sentence
    source: Machine | None = None
    target: Machine | None = None
    deadline: float | None = None
    down: bool = False  # it does not serve and will not where it is, so moving it disturbs nothing
    held: Held | None = None

    @property
    def discards(self) -> bool:
        return self.strategy is not Strategy.REATTACH

    @property
    def repairs(self) -> bool:
        """A drain has evicted it, or it does not start. Like a lost instance, it takes any VM at once."""
        evicted = self.cause is Cause.DRAINED and not self.discards
        return self.down and (evicted or self.cause is Cause.UNSTARTABLE)

    @property
    def urged(self) -> bool:
        """By `replace --now`."""
        pod = self.instance.pod
        return self.source.record.urged if self.source else pod is not None and pod.urged


class Demand(Struct, frozen=True):
    """An instance needs a VM."""

    instance: Instance
    planned: bool = False  # only the wanted kind will do
    extra: Instance | None = None  # the VM is for this replica, which is to take the instance's place
    evacuates: bool = False  # so no VM in an evacuated zone will do


class Step(Struct, frozen=True):
    """What a move needs now. Whatever it no longer asks for, such as a cordon, is undone."""

    move: Move
    wait: Wait | None = None
    effects: tuple[Effect, ...] = ()
    demand: Demand | None = None
    keeps_target: bool = True
    opens_target: bool = False  # its Node carries the instance's label
    cordons_source: bool = False
    fences: bool = False
    surges: bool = False  # the extra replica's VM is ready
    uses_slot: bool = False
    phase: Phase | None = None  # of the source
