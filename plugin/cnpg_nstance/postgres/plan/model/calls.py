"""Pacing the calls to a shard about one VM."""

from cnpg_nstance.postgres.plan.model.actions import AskShard, Call, Why
from cnpg_nstance.postgres.plan.model.clock import Clock
from cnpg_nstance.postgres.plan.model.snapshot import Machine

# Asking about a VM costs the shard a call to its cloud, so an unchanging answer is asked for less often.
SHORTEST_POLL = 3.5
LONGEST_POLL = 30


def ask(
    clock: Clock, machine: Machine, call: Call, *, at_once: bool = False, why: Why | None = None
) -> tuple[AskShard, ...]:
    """The call, unless one is under way or the last was too recent. The end of a call brings a new plan."""
    if machine.contact.busy:
        return ()
    last = machine.contact.sighting
    pause = min(max((last.at - last.since) / 4, SHORTEST_POLL), LONGEST_POLL)
    return (AskShard(machine.record, call, why=why),) if at_once or clock.reached(last.at + pause) else ()
