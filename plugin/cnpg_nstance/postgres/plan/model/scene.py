"""What a plan has seen of a Cluster's moves and its primary, for the history. No decision reads it."""

from msgspec import Struct


class Place(Struct, frozen=True, gc=False):
    """Where one instance is."""

    instance: str
    vm: str  # a VM's id, or a Node that is not ours. Empty if it is on neither
    ready: bool
    born: float  # when its first claim was made


class Departure(Struct, frozen=True, gc=False):
    """An instance is leaving its VM, or has lost it."""

    instance: str
    cause: str
    source: str
    target: str = ""
    since: float = 0  # zero if the facts do not tell
    begun: bool = True  # more has happened than that a new VM was prepared


class Scene(Struct, frozen=True):
    """Times are by the wall clock."""

    now: float
    primary: str = ""
    serves: bool = True  # the primary takes writes
    silent_since: float = 0  # the last sign of life of the primary's VM, if it has gone silent
    serving_since: float = 0  # by the objects' own timestamps
    promotion_seconds: float = 0  # from CloudNativePG's choice of this primary until its promotion
    in_use: bool = True  # the Cluster uses the plugin, and is awake
    is_whole: bool = True  # it has all of its instances Ready, and no extra one
    surging: bool = False
    places: tuple[Place, ...] = ()
    departures: tuple[Departure, ...] = ()
    failed: frozenset[str] = frozenset()  # the VMs on which an instance did not start
