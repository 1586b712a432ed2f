"""Fencing: CloudNativePG's way to stop an instance with a fast shutdown, and to fail nothing over from it."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from cnpg_nstance import names

FENCED_INSTANCES = "cnpg.io/fencedInstances"
EVERY_INSTANCE = "*"

T = TypeVar("T")


class OwnFence(Struct, frozen=True, gc=False):
    pod: str  # the UID of the pod that it is to stop
    since: float
    # The UIDs of the replica pods that had caught up then, or that answered while the primary did not.
    standbys: tuple[str, ...] = ()
    lsn: int = 0  # how far the primary had written, if it told


class Fences(Struct, frozen=True, gc=False):
    instances: tuple[str, ...] = ()
    own: Mapping[str, OwnFence] = {}  # by instance; a person may have lifted one since

    @property
    def by_others(self) -> bool:
        return any(name not in self.own for name in self.instances)

    def cover(self, instance: str) -> bool:
        return instance in self.instances or EVERY_INSTANCE in self.instances

    def standing(self, instance: str) -> OwnFence | None:
        """Our fence on this instance, unless someone has lifted it."""
        return self.own.get(instance) if instance in self.instances else None

    def with_own(self, own: Mapping[str, OwnFence]) -> "Fences":
        """These in place of ours. Everyone else's stay."""
        theirs = [name for name in self.instances if name not in self.own]
        return Fences((*theirs, *(name for name in own if name not in theirs)), own)

    def annotations(self) -> dict[str, str | None]:
        """As a merge patch takes them."""
        values = {FENCED_INSTANCES: self.instances, names.FENCE_ANNOTATION: self.own}
        return {key: msgspec.json.encode(value).decode() if value else None for key, value in values.items()}


_NONE = Fences()


def read_fences(annotations: Mapping[str, str]) -> Fences:
    listed, own = annotations.get(FENCED_INSTANCES), annotations.get(names.FENCE_ANNOTATION)
    if not listed and not own:
        return _NONE
    # CloudNativePG, too, takes a list that it cannot read for no fence.
    return Fences(_decode(listed or "[]", tuple[str, ...], ()), _decode(own or "{}", dict[str, OwnFence], {}))


def _decode(text: str, kind: type[T], otherwise: T) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return otherwise
