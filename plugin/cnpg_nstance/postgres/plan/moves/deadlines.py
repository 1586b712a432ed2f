"""How much time a notice leaves: when an instance has to be stopped, and when a shutdown is cut short."""

from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import Stop, StopPod
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves.move import Move
from cnpg_nstance.postgres.plan.observe import copies
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.notices import deadline_of, is_guess
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.text.values import parse_time

# For a fast shutdown, and for the volumes to detach.
MARGIN_SECONDS = 30
# For a replica that first receives the last WAL of a primary with the same deadline.
HEIR_MARGIN_SECONDS = 20
# For a fence to be seen.
LAST_MARGIN_SECONDS = 3
# What is left to a replica whose smart shutdown is in the way of a deadline.
HURRY_SECONDS = 5


def is_overdue(view: View, move: Move) -> bool:
    """The margin before its deadline has begun. It gets at least half of a short notice."""
    notice = move.source.spec.notice if move.source else None
    assert notice is not None
    # A deadline that is only guessed is not worth the commits that a local primary's replicas lack.
    if move.discards and is_guess(notice) and view.is_primary(move.instance):
        return False
    ends, began = deadline_of(notice), parse_time(notice.received) or 0
    return view.clock.reached(max(ends - _margin(view, move.instance), (began + ends) / 2))


def _margin(view: View, instance: Instance) -> float:
    primary = view.primary
    if instance is primary:
        # Stopping it would end a clone or a start that could save its data, and it has no volume to detach.
        coming = any(each.running and not each.ready for each in view.others(instance))
        is_awaited = instance.hosts and coming and not copies.takers(view)
        return LAST_MARGIN_SECONDS if is_awaited else MARGIN_SECONDS
    # A replica that outlives the primary's shutdown has its last WAL, and can take over on its next VM.
    ends, own_end = copies.deadline(primary) if primary and primary.ready else None, copies.deadline(instance)
    stop_together = ends and own_end and ends - own_end < MARGIN_SECONDS - HEIR_MARGIN_SECONDS
    return HEIR_MARGIN_SECONDS if stop_together else MARGIN_SECONDS


def has_time_for_a_smart_shutdown(view: View) -> bool:
    """Never beside a second notice, since that shutdown holds up every other instance's move."""
    deadlines = [deadline for each in view.instances if (deadline := copies.deadline(each))]
    if len(deadlines) != 1:
        return False
    return deadlines[0] - view.clock.now - MARGIN_SECONDS > view.cluster.smart_shutdown_seconds


def hurry_replicas(view: View) -> list[StopPod]:
    """Cuts short the smart shutdown of a replica that the plugin evicted before a notice or a loss came.

    It would outlast the replica's VM, or the primary's: CloudNativePG refuses a switchover beside a
    Terminating pod, and cannot fail over to one. A killed replica loses nothing: it replays its WAL.
    """
    primary = view.primary
    ends = copies.deadline(primary) if primary else None
    # For the primary's sake it has to be gone a whole smart shutdown earlier, to start and take over.
    lead = MARGIN_SECONDS + (view.cluster.smart_shutdown_seconds if ends else 0)
    hurried = []
    for instance in view.instances:
        pod, home = instance.pod, instance.home
        ours = home is not None and home.cordoned_by_us and instance.name not in view.cluster.fences.own
        if pod and pod.grace > HURRY_SECONDS and ours and not view.is_primary(instance):
            deadline = min(filter(None, (ends, copies.deadline(instance))), default=None)
            if _needs_a_failover(view) or (deadline and view.clock.reached(deadline - lead)):
                hurried.append(StopPod(pod, Stop.DELETE, HURRY_SECONDS))
    return hurried


def _needs_a_failover(view: View) -> bool:
    """The primary is down. But one whose VM has died returns with the commits that a replica would lose."""
    primary = view.primary
    if primary is None or primary.ready:
        return primary is None
    home = primary.home
    # Without a pod it is the first to get one, so no replica can overtake it.
    if primary.hosts or primary.pod is None or view.cluster.synchronous_replicas or not home or home.ready:
        return True
    # No new VM is coming while the cloud calls the old one running, or cannot be asked.
    sighting, silent_since = home.contact.sighting, view.clock.started(home, Timer.SILENT)
    return sighting.at >= silent_since and sighting.seen in (Seen.ALIVE, Seen.UNCLEAR, Seen.UNREACHABLE)
