"""What the surge tells the rest of the plan."""

from msgspec import Struct

from cnpg_nstance.postgres.plan.model.actions import Effect
from cnpg_nstance.postgres.plan.model.reasons import Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine


class Sizing(Struct, frozen=True):
    size: int  # how many instances are to have a VM
    effects: tuple[Effect, ...] = ()
    leaving: frozenset[str] = frozenset()  # instances that are about to be removed, and so get no VM
    wait: Wait | None = None  # why the extra replica has not been removed yet
    spares: tuple[Machine, ...] = ()  # VMs to keep for the extra replica, though a pod is still on them
    # The removed instance whose Pending pod has to stay. It keeps CloudNativePG from adding another.
    placeholder: str = ""
