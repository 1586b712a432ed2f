"""A surge: an extra instance that we have added to a Cluster for the length of a move."""

from collections.abc import Mapping
from enum import StrEnum

import msgspec
from msgspec import Struct

from cnpg_nstance import names
from cnpg_nstance.kube.ownership import Owner


class Progress(StrEnum):
    """Each change of `instances` is announced first, so that any other is known to be someone else's."""

    RAISING = "raising"
    RAISED = "raised"
    LOWERING = "lowering"
    RESET = "reset"  # by someone else


class Surge(Struct, frozen=True, gc=False):
    instances: int  # the Cluster's own number
    leaving: str = ""  # the instance whose place the extra one takes
    staying: tuple[str, ...] = ()
    progress: Progress = Progress.RAISING
    generation: int = 0  # of the Cluster, before it was raised
    uid: str = ""  # of the Cluster, since a copy of its manifest has the annotation too
    owners: tuple[Owner, ...] = ()  # of `instances`, who get it back at the end


def read_surge(annotations: Mapping[str, str], uid: str) -> Surge | None:
    text = annotations.get(names.SURGE_ANNOTATION)
    try:
        surge = msgspec.json.decode(text, type=Surge) if text else None
    except msgspec.DecodeError:
        return None
    return surge if surge and surge.uid == uid else None


def surge_annotation(surge: Surge | None) -> dict[str, str | None]:
    """As a merge patch takes it."""
    return {names.SURGE_ANNOTATION: msgspec.json.encode(surge).decode() if surge else None}
