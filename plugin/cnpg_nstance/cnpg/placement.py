"""All that the hooks and the controller know of each other."""

from enum import Enum, auto
from typing import Protocol

from msgspec import Struct

from cnpg_nstance.cnpg.sizing import Share
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.resources import Json

# A process that has not filled its caches by then answers CloudNativePG without them.
LOADING_SECONDS = 20


class Placement(Enum):
    """Where a new pod of an instance stands with its VM."""

    WAITING = auto()  # pin it, and gate it until the controller has checked its Node
    READY = auto()  # pin it: its Node is Ready, uncordoned and not under notice
    ELSEWHERE = auto()  # leave it unpinned: its volume is local to a Node that is not ours


class RestartHold(Struct, frozen=True):
    why: str
    seconds: int  # until CloudNativePG is to ask again


class Placements(Protocol):
    """Called from the hook threads. Each method answers from memory and never blocks."""

    def placement(self, namespace: str, cluster: str, cluster_uid: str, instance: str) -> Placement: ...

    def wake(self, namespace: str, cluster: str) -> None: ...

    def share(self, namespace: str, cluster: str, instance: str) -> Share | None:
        """Of the VM that the instance's new pod goes to. None if that is not known yet."""

    def hold_pass(self, config: Config, cluster: Json) -> int:
        """The seconds until CloudNativePG's next pass, or zero if this one goes on."""

    def hold_restart(self, config: Config, cluster: Json, pod: Json) -> RestartHold | None:
        """`pod` is an instance's, as CloudNativePG would now build it."""
