"""All that the hooks and the controller know of each other."""

from enum import Enum, auto
from typing import Protocol


class Placement(Enum):
    """Where a new pod of an instance stands with its VM."""

    WAITING = auto()  # pin it, and gate it until the controller has checked its Node
    READY = auto()  # pin it: its Node is Ready, uncordoned and not under notice
    ELSEWHERE = auto()  # leave it unpinned: its volume is local to a Node that is not ours


class Placements(Protocol):
    """Called from the hook threads. Both methods answer from memory and never block."""

    def placement(self, namespace: str, cluster: str, cluster_uid: str, instance: str) -> Placement: ...

    def wake(self, namespace: str, cluster: str) -> None: ...
