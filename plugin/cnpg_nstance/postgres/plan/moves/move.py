"""A move takes one instance from its VM to another. These are the types that every move is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from msgspec import Struct

from cnpg_nstance.postgres.plan.model.actions import Effect
from cnpg_nstance.postgres.plan.model.reasons import Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Phase


class Cause(Enum):
    # These share the policy in `causes/planned.py`.
    OUTDATED = auto()  # the Cluster's parameters changed
    PATCH = auto()  # its template's revision changed, or its VM has reached max_age
    DRAINED = auto()  # someone cordoned its Node, under onDrain: replace
    EVACUATED = auto()  # it is to leave its zone
    REQUESTED = auto()  # by `replace`, or by deleting the record
    ADOPTION = auto()  # it runs on a Node that is not ours
    UNSTARTABLE = auto()  # it has never started on its VM, and has none to roll back to
    REPLACED = auto()  # it has lost its VM, and a surge's replica has taken its place

    # Each of these has a file of its own in `causes/`.
    NOTICE = auto()  # its shard will delete the VM at a deadline
    LOST = auto()  # its local volumes went with its VM
    HUNG = (
        auto()
    )  # its Node is silent: it was the primary, a move was requested, or timeouts.node_hung has passed
    ROLLBACK = auto()  # it did not start on its new VM
    SOLD_OUT = auto()  # a replica has no VM, and none can be created in the zone of its volumes


class Strategy(Enum):
    REATTACH = auto()  # its volumes follow it
    REBUILD = auto()  # they are local, so they are discarded and CloudNativePG clones a new replica
    RELOCATE = auto()  # the same, for volumes of any kind that cannot leave a zone that it has to leave
    SURGE = auto()  # a new replica is cloned first, and then they are discarded


class Stage(IntEnum):
    """`stages.py` says what happens in each."""

    NEED_VM = auto()
    PREPARE = auto()
    CORDON = auto()
    SWITCHOVER = auto()
    STOP = auto()
    SHUTDOWN = auto()
    DISCARD = auto()
    START = auto()


def between(first: Stage, last: Stage) -> frozenset[Stage]:
    return frozenset(stage for stage in Stage if first <= stage <= last)


# A move that is past these stages is finished rather than held.
BEFORE_SHUTDOWN = between(Stage.NEED_VM, Stage.STOP)
# A stopped replica can start again until its volumes are deleted, so a rebuild can be held once more.
BEFORE_ANY_HARM = BEFORE_SHUTDOWN | {Stage.DISCARD}


class Keeps(IntEnum):
    """What a held move keeps. Each includes the ones before it."""

    NOTHING = auto()  # the hold lasts until a person acts or a window opens, so other replicas go ahead
    VM = auto()
    SLOT = auto()  # the hold passes soon
    CORDON = auto()  # the move's own switchover causes the hold


@dataclass(frozen=True)
class Hold:
    """A rule that keeps a move from going on at all. What the move does not keep is undone."""

    # It gets the move, and those whose turn comes before.
    check: Callable[[View, "Move", Sequence["Move"]], Wait | None]
    keeps: Keeps = Keeps.VM
    stages: frozenset[Stage] = BEFORE_SHUTDOWN
    even_if_down: bool = False
    phase: Phase | None = None  # that the old VM shows while a planned move is held for long
    scheduled: bool = False  # it ends at a known time
    of_turns: bool = False  # it only keeps the Cluster's moves in their order
    skipped: bool = False  # the Cluster's other moves go on as if this one were not due

    def applies_to(self, move: "Move") -> bool:
        return move.stage in self.stages and (self.even_if_down or not move.down)


class Held(Struct, frozen=True):
    by: Hold
    wait: Wait

    @property
    def lasts(self) -> bool:
        return self.by.keeps is Keeps.NOTHING


@dataclass(frozen=True)
class Check:
    """What has to be true before a stage acts. `unmet` returns the step that waits for it, or None."""

    unmet: Callable[[View, "Step"], "Step | None"]
    stages: frozenset[Stage]


def _as_it_is(view: View, step: "Step") -> "Step":
    return step


@dataclass(frozen=True)
class Policy:
    """All that differs from one cause of a move to another. Holds and checks are read from the top."""

    holds: tuple[Hold, ...] = ()
    # Sets what the move asks for in every stage, such as the cordon and the old VM's phase.
    begin: Callable[[View, "Step"], "Step"] = _as_it_is
    checks: tuple[Check, ...] = ()
    # Whether a primary is stopped though no replica has taken over.
    skips_switchover: Callable[[View, "Step"], bool] = lambda view, step: False
    stop: Callable[[View, "Step"], "Step"] = _as_it_is
    # It can wait. So it takes turns, needs a slot, and accepts only the wanted kind of VM.
    planned: bool = False
    # It waits neither for its new VM, nor for a cordon that Kubernetes refuses.
    hurried: bool = False


class Terms(Struct, frozen=True):
    """What a change of the Cluster's size means for one move. `surge/shaping.py` sets them."""

    goes_first: bool = False
    committed: bool = (
        False  # the Cluster has an extra instance, so its moves are finished rather than put off
    )
    outgoing: bool = False  # the extra instance takes this one's place
    covers_others: bool = False  # its extra instance keeps the quorum during the other moves too
    refusal: Wait | None = None  # until a person acts
    wait: Wait | None = None


class Move(Struct, frozen=True):
    instance: Instance
    cause: Cause
    policy: Policy
    why: str  # the cause in words, as the end of a sentence
    strategy: Strategy
    source: Machine | None = None
    # Whom the new VM is for: the instance, or a replica that is yet to be cloned. None if no VM is needed.
    newcomer: Instance | None = None
    target: Machine | None = None
    stage: Stage = Stage.NEED_VM
    deadline: float | None = None
    down: bool = False  # it does not serve and will not where it is, so moving it disturbs nothing
    evacuates_now: bool = False  # its instance is in a zone that `evacuate --now` has named
    terms: Terms = Terms()
    # `turns.py` sets these.
    held: Held | None = None
    switches_over: bool = False
    stops_writes: bool = False  # for longer than a switchover takes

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
        """By `replace --now` or `evacuate --now`, so that no pause or window holds it."""
        asked = self.source.record if self.source else self.instance.pod
        return self.evacuates_now or (asked is not None and asked.urged)

    @property
    def cordoned(self) -> bool:
        """By whomever. A Node that is not ours is never cordoned, and counts as such."""
        return self.source is None or self.source.node is None or self.source.node.cordoned


class Demand(Struct, frozen=True):
    """An instance needs a VM."""

    instance: Instance
    planned: bool = False  # only the wanted kind will do
    clone: Instance | None = None  # the VM is for this replica, which is to take the instance's place
    evacuates: bool = False  # so no VM in an evacuated zone will do


class Step(Struct, frozen=True):
    """What a move needs now. Whatever it no longer asks for, such as a cordon, is undone."""

    move: Move
    others_stopping: frozenset[str] = frozenset()  # the instances that earlier steps of this plan stop
    effects: tuple[Effect, ...] = ()

    demand: Demand | None = None
    no_vm: Wait | None = None  # why the new VM cannot take the instance yet
    keeps_target: bool = True
    opens_target: bool = False  # its Node carries the instance's label
    cordons_source: bool = False
    fences: bool = False
    stopping: bool = False  # its instance is being stopped, or is about to be
    stalled: bool = False  # it waits for something that may not come by itself, so it needs no slot
    uses_slot: bool = False

    # These three are only shown.
    wait: Wait | None = None
    risk: Wait | None = None  # to the data. It is shown in place of the wait
    phase: Phase | None = None  # of the source
