"""When a VM has outlived its template's `max_age`."""

from cnpg_nstance.postgres.plan.model.clock import Clock
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe.wanted import Wanted

# The part of its life after which a replica's VM is renewed along with the primary's.
NEARLY = 0.9
# A replica that was renewed in this round waits this much longer, so that the primary gets its turn.
TURN_SECONDS = 900


def is_too_old(wanted: Wanted, clock: Clock, machine: Machine, of_primary: Machine | None) -> bool:
    """When the primary's VM reaches `max_age`, nearly expired replicas are replaced first.

    Otherwise the new primary expires next, and forces a second switchover.
    """
    if (ends := _end_of_life(wanted, machine)) is None:
        return False
    leader_ends = _end_of_life(wanted, of_primary) if of_primary and of_primary is not machine else None
    if leader_ends is None or not clock.reached(leader_ends):
        return clock.reached(ends)
    born = machine.record.meta.created
    return clock.reached(born + NEARLY * (ends - born) if born < leader_ends else ends + TURN_SECONDS)


def _end_of_life(wanted: Wanted, machine: Machine) -> float | None:
    limit = wanted.template_of(machine.spec.settings).max_age
    return None if limit is None or machine.notes.untried else machine.record.meta.created + limit
