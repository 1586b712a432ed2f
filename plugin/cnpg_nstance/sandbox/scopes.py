"""Whether a scope that a person typed can mean anything to its fault. A typo would silently do nothing."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from cnpg_nstance.errors import UserError
from cnpg_nstance.sandbox.faults import EVERYTHING, Fault
from cnpg_nstance.sandbox.simulated.cloud import INSTANCE_TYPES, ZONES
from cnpg_nstance.text.wording import listed, nearest, quoted

_OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")
_VM_FAULTS = (
    Fault.SOLD_OUT,
    Fault.STATUS_ERROR,
    Fault.NEVER_JOIN,
    Fault.BAD_IMAGE,
    Fault.HOLD_BOOT,
    Fault.HOLD_DRIVER,
)


@dataclass(frozen=True)
class Existing:
    namespaces: Collection[str]
    nodes: Collection[str]
    """Of live VMs."""
    vms: Collection[str]
    """Groups, and every scope of each VM so far."""


def check_scope(fault: Fault, scope: str, existing: Existing) -> None:
    """Raises UserError. A pod or a claim need not exist yet, but its namespace must."""
    name = scope.partition("/")[2]
    if fault in _VM_FAULTS:
        pairs = [f"{zone}/{kind}" for zone in ZONES for kind in INSTANCE_TYPES]
        valid = [*ZONES, *INSTANCE_TYPES, *pairs, *filter(None, existing.vms)]
        forms = (
            f"a shard ({listed(ZONES)}), an instance type ({listed(INSTANCE_TYPES)}), SHARD/TYPE, "
            "a group or an instance id from `cnpg-nstance sandbox vms`"
        )
    elif fault is Fault.SHARD_AMNESIA:
        valid, forms = list(ZONES), f"a shard ({listed(ZONES)})"
    elif fault is Fault.HANG:
        valid, forms = list(existing.nodes), "the Node of a live VM, from `cnpg-nstance sandbox vms`"
    else:
        valid, forms = list(existing.namespaces), "a NAMESPACE that exists, NAMESPACE/NAME"
        if _OBJECT_NAME.fullmatch(name):
            valid += [f"{each}/{name}" for each in existing.namespaces]
        if fault is Fault.HOLD_DETACH:
            valid, forms = [*valid, *existing.nodes], f"{forms} of a claim, a Node"
        else:
            forms += " of a pod, an instance or a Cluster"
    if scope != EVERYTHING and scope not in valid:
        hint = f" Did you mean {meant}?" if (meant := nearest(scope, valid, cutoff=0.8)) else ""
        raise UserError(f"{quoted(scope)} is not a scope of {fault}.{hint} Give {forms}, or '*' for all.")
