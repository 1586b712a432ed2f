"""What a preview says. `plan -o json` prints these fields."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from cnpg_nstance.postgres.plan.model.reasons import PASSING, Wait


class Hold(Struct, frozen=True):
    reason: str
    message: str
    lasts: bool  # until a person acts or a window opens


def as_hold(wait: Wait) -> Hold:
    return Hold(str(wait.reason), wait.message, wait.reason not in PASSING)


class Change(Struct, frozen=True):
    old: str
    new: str


class Vm(Struct, frozen=True):
    shard: str
    zone: str
    template: str
    instance_type: str
    instance: str = ""  # empty if CloudNativePG has yet to name it
    name: str = ""  # of its record, if that exists


class PlannedMove(Struct, frozen=True):
    namespace: str
    cluster: str
    instance: str
    role: str
    cause: str
    why: str
    strategy: str
    changes: Mapping[str, Change]
    buys: Vm | None  # None if it has its new VM already, or can get none
    releases: Vm | None
    switchover: bool
    restart: bool  # of this instance. Under the other strategies a new replica takes its place
    stops_writes: bool  # for longer than a switchover takes
    holds: tuple[Hold, ...]
    held: bool  # one of those lasts


class When(StrEnum):
    """Of a restart that CloudNativePG is due to make."""

    NOW = "now"
    MOVE = "move"  # the instance's move makes it
    WINDOW = "window"
    APPROVAL = "approval"  # a person has to switch over, under primaryUpdateStrategy: supervised
    NEVER = "never"  # it is held, since an instance could not start


class Restart(Struct, frozen=True):
    instance: str
    causes: tuple[str, ...]  # fields of the spec, and PostgreSQL's settings
    when: When
    switchover: bool = False
    stops_writes: bool = False


class Writes(StrEnum):
    """The worst that clients see, once all that is listed has happened."""

    UNAFFECTED = "unaffected"
    SWITCHOVER = "switchover"
    DOWN = "down"


class ClusterPreview(Struct, frozen=True):
    namespace: str
    name: str
    new: bool = False
    problem: str = ""  # with its parameters
    moves: tuple[PlannedMove, ...] = ()  # in the order in which the instances leave their VMs
    # These three are apart from the moves, as for a change of `instances`.
    buys: tuple[Vm, ...] = ()
    releases: tuple[Vm, ...] = ()
    holds: tuple[Hold, ...] = ()
    notes: tuple[str, ...] = ()
    rollout: bool = False  # CloudNativePG itself restarts or upgrades the instances
    zones: tuple[str, ...] = ()  # that hold an instance or its volumes today
    restarts: tuple[Restart, ...] = ()
    downtime: tuple[str, ...] = ()  # each cause of it that is no move's and no restart's
    cannot_start: tuple[str, ...] = ()  # each names an instance, and says why
    writes: Writes = Writes.UNAFFECTED
    sizing: Mapping[str, str] | None = None  # under `sizing: auto`; empty while no such VM has been seen

    @property
    def fails(self) -> bool:
        return self.writes is Writes.DOWN or bool(self.cannot_start)

    @property
    def bought(self) -> list[Vm]:
        return [*self.buys, *(move.buys for move in self.moves if move.buys)]

    @property
    def released(self) -> list[Vm]:
        return [*self.releases, *(move.releases for move in self.moves if move.releases)]
