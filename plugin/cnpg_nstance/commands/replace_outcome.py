"""What `replace` tells its user: whether the move will be held, and what a cancellation came too late for."""

import asyncio
from collections.abc import Callable, Iterator

from cnpg_nstance.commands.cluster_objects import read_listing
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.postgres.plan.model.reasons import UNDER_WAY, Reason, Wait
from cnpg_nstance.postgres.plan.moves import holds, maintenance
from cnpg_nstance.postgres.record import Phase
from cnpg_nstance.postgres.standing.listing import Listing
from cnpg_nstance.postgres.standing.outdated import parameters_of, why_outdated
from cnpg_nstance.postgres.standing.rows import rows_of

# The plugin alone knows every hold, such as a window from its config. It gets this long to answer.
ANSWER_SECONDS = 5
LOOK_SECONDS = 0.2
# Left from before the request, which answers them.
_ANSWERED = ("", Reason.NEEDS_APPROVAL, Reason.NODE_CORDONED, Reason.NODE_NOT_READY)


async def after_request(
    api: KubeApi, before: Listing, instance: str, now: float, *, plugin_may_answer: bool
) -> list[str]:
    """A line for each hold, or one that there is none."""
    asleep = before.cluster is not None and before.cluster.hibernated
    listing = await _read_until(
        api, before, lambda each: asleep or not plugin_may_answer or bool(_reported(each, instance))
    )
    reported = _reported(listing, instance) if plugin_may_answer else {}
    held = {each.reason: each.message for each in _evident_holds(listing, instance, now) if each}
    held |= {reason: message for reason, message in reported.items() if reason not in UNDER_WAY}
    if held:
        return [f"The move is held ({reason}). {message.rstrip('.')}." for reason, message in held.items()]
    if reported:
        return [f"{instance} will move, and nothing holds it now."]
    return ["The plugin has not answered. The request stands, and is taken up once it does."]


async def after_cancellation(
    api: KubeApi, before: Listing, instance: str, *, plugin_may_answer: bool
) -> list[str]:
    """Raises UserError if the instance is being stopped all the same."""

    def has_answered(listing: Listing) -> bool:
        old, new = before.home_of(instance), listing.home_of(instance)
        return not (old and new and plugin_may_answer) or new.status.outdated != old.status.outdated

    # Read after the write, since the plugin may have gone on in between.
    listing = await _read_until(api, before, has_answered)
    cluster, old, home = listing.cluster, before.home_of(instance), listing.home_of(instance)
    if _was_stopped(before, listing, instance):
        raise UserError(
            f"Too late: {instance} has been stopped for the move. The request is taken back, so it may "
            f"start on either VM. See: cnpg-nstance status {listing.name} -n {listing.namespace}"
        )
    lines = []
    if (cluster and cluster.switching) or (old and old.status.reason == Reason.SWITCHOVER):
        lines.append("It is too late for the switchover, which has begun and is not undone.")
    if home is None:
        lines.append(f"{instance} is on no VM of its own, so it still moves unless that needs approval.")
    elif plugin_may_answer and (why := why_outdated(listing, home)):
        lines.append(f"{instance} is still due to move: {why}.")
    return lines


def _was_stopped(before: Listing, after: Listing, instance: str) -> bool:
    if not any(r.spec.instance == instance and r.status.phase == Phase.MOVING for r in before.own_records):
        return False
    old, new = before.pod_of(instance), after.pod_of(instance)
    fenced = any(each.cluster and instance in each.cluster.fences.own for each in (before, after))
    return not (old and new and new.node) or new.meta.deleting or new.meta.uid != old.meta.uid or fenced


async def _read_until(api: KubeApi, before: Listing, is_final: Callable[[Listing], bool]) -> Listing:
    elapsed = asyncio.get_running_loop().time
    deadline = elapsed() + ANSWER_SECONDS
    while True:
        listing = await read_listing(api, before.namespace, before.name)
        if is_final(listing) or elapsed() >= deadline:
            return listing
        await asyncio.sleep(LOOK_SECONDS)


def _is_urged(listing: Listing, instance: str) -> bool:
    asked = listing.home_of(instance) or listing.pod_of(instance)
    return asked is not None and asked.urged


def _reported(listing: Listing, instance: str) -> dict[str, str]:
    """By reason, what the plugin says of the move. Empty until it has seen the request."""
    home = listing.home_of(instance)
    if home and not home.status.outdated:
        return {}
    passed = (Reason.PAUSED, Reason.OUTSIDE_WINDOW) if _is_urged(listing, instance) else ()
    return {
        row.reason: row.message
        for row in rows_of(listing, {})
        if row.instance == instance and row.reason not in (*_ANSWERED, *passed)
        if row.phase not in (Phase.RELEASING, Phase.RETAINED, Phase.FOREIGN)
    }


def _evident_holds(listing: Listing, instance: str, now: float) -> Iterator[Wait | None]:
    """Those that the Cluster itself shows. The plugin may be down, and reports only the first hold."""
    if (cluster := listing.cluster) is None:
        return
    yield from (holds.hibernation(cluster), holds.not_reconciled(cluster))
    if not _is_urged(listing, instance):
        yield holds.pause(cluster)
        asked = parameters_of(listing)
        if asked and (window := asked.maintenance_window) and (opens := window.span(now)[0]) > now:
            yield maintenance.closed_until(window, opens, instance, listing.namespace)
