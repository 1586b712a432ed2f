"""What `wait` does: look at one Cluster, or at all, until their VMs are as wanted."""

import asyncio
import time
from collections.abc import Callable, Iterator

from cnpg_nstance import names
from cnpg_nstance.cnpg.parameters import parse_parameters
from cnpg_nstance.commands.cluster_objects import no_such_cluster, read_listing, read_listings, rest_after
from cnpg_nstance.commands.plugin_state import NOT_LEADING, Leader, read_leader
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Throttled, Unavailable
from cnpg_nstance.nstance.errors import is_unknown_name
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.standing.listing import Listing
from cnpg_nstance.postgres.standing.outdated import depends_on_defaults, parameters_of
from cnpg_nstance.postgres.standing.rows import rows_of
from cnpg_nstance.postgres.standing.settled import HOPELESS, STEADY_SECONDS
from cnpg_nstance.postgres.standing.shortfalls import holds_up, shortfalls
from cnpg_nstance.text.wording import printable

# How long all must stay well where only the plugin can tell, and a new leader's time for its first plans.
REACTION_SECONDS = 5
# A leader renews its Lease well within this time.
PROOF_SECONDS = 8
# A hopeless reason has to stand for this long: it may be from before the edit that removes its cause.
HOPELESS_SECONDS = 30
# The same for a config that the plugin has not read: a kubelet takes up to two minutes to deliver one.
UNREAD_SECONDS = 180


async def wait_until_as_wanted(
    api: KubeApi,
    namespace: str,
    name: str,
    timeout: float,
    tell: Callable[[str], None],
    clock: Callable[[], float] = time.time,
) -> None:
    """Raises UserError if the time runs out, or waiting cannot help. `tell` gets each new shortfall.

    An empty name means every Cluster that uses the plugin, and an empty namespace all namespaces.
    """
    elapsed = asyncio.get_running_loop().time
    started, well_since, told = elapsed(), None, set[str]()
    verdict = f"the VMs of {name or 'some Clusters'} are not as wanted."
    hopeless_since: dict[str, float] = {}
    first_leader = await read_leader(api, clock())
    while True:
        began, took, remarks = elapsed(), 0.0, list[str]()
        try:
            listings, leader = await _awaited(api, namespace, name), await read_leader(api, clock())
            unmet, hopeless, took = list[str](), dict[str, float](), elapsed() - began
            for listing in listings:
                whose = "" if name else f"{listing.namespace}/{listing.name}: "
                unmet += (own := [whose + each.line for each in shortfalls(listing)])
                if own and (leader is None or leader.leads):
                    hopeless |= {whose + line: HOPELESS_SECONDS for line in _hopeless(listing)}
            if leader:
                templates = {record.spec.settings.template for each in listings for record in each.records}
                # The fleet is not as its config wants it. One Cluster goes by the config that is in force.
                remarks = [leader.refusal] if leader.refusal else []
                doubts = [*leader.doubts(templates), *([] if name else remarks)]
                unmet += [*doubts, *([leader.trouble] if leader.report.problem else [])]
                hopeless |= dict.fromkeys(doubts, UNREAD_SECONDS)
            hopeless_since = {line: hopeless_since.get(line, elapsed()) for line in hopeless}
            if lasting := [
                line for line, since in hopeless_since.items() if elapsed() - since >= hopeless[line]
            ]:
                raise UserError(f"Waiting cannot help: {verdict}{_indented(lasting)}")
        except (Unavailable, Throttled) as error:
            well_since, unmet = None, [str(error)]
        else:
            well_since = None if unmet else elapsed() if well_since is None else well_since
            at_work = _is_at_work(first_leader, leader)
            steady = max(map(_steady_seconds, listings))
            if at_work and well_since is not None and elapsed() - well_since >= steady:
                for line in remarks:
                    tell(printable(line))
                return
            if leader and not at_work and elapsed() - started >= (PROOF_SECONDS if leader.leads else 0):
                unmet += [] if _has_just_begun(leader) or leader.report.problem else [NOT_LEADING]
        for line in unmet:
            if line not in told:
                tell(printable(line))
        told = set(unmet)
        # A Cluster that looks well gets the few seconds that it takes to be sure.
        if elapsed() - started >= timeout + (0 if unmet else PROOF_SECONDS):
            lines = _indented(unmet or [NOT_LEADING])
            raise UserError(f"Timed out after {timeout:g} s: {verdict}{lines}")
        await asyncio.sleep(rest_after(took))


def _indented(lines: list[str]) -> str:
    return "".join(f"\n  {printable(line)}" for line in lines)


def _hopeless(listing: Listing) -> Iterator[str]:
    """The shortfalls that only a person can end."""
    rows = rows_of(listing, {})
    # With fallback types, another type is tried next.
    has_others = bool((asked := parameters_of(listing)) and asked.fallback_types) or any(
        r.fallback for r in rows
    )
    for row in rows:
        misnamed = row.reason == Reason.CREATE_FAILED and not has_others and is_unknown_name(row.message)
        if (row.reason in HOPELESS or misnamed) and holds_up(listing, row):
            yield f"{row.instance or row.machine or row.cluster}: {row.reason}: {row.message}"


def _is_at_work(first: Leader | None, latest: Leader | None) -> bool:
    """Only a renewal that we saw proves it: a killed leader's Lease looks held for a while."""
    if first is None or latest is None:
        return True  # this user may not know
    return latest.renewed not in (0, first.renewed) and not _has_just_begun(latest)


def _has_just_begun(leader: Leader) -> bool:
    return leader.leads and leader.renewed - leader.since < REACTION_SECONDS


def _steady_seconds(listing: Listing) -> float:
    asked = parameters_of(listing)
    unsure = asked and any(depends_on_defaults(asked, record.spec) for record in listing.own_records)
    return REACTION_SECONDS if unsure else STEADY_SECONDS


async def _awaited(api: KubeApi, namespace: str, name: str) -> list[Listing]:
    """At least one. Raises UserError for what no waiting can mend."""
    if name:
        await _check_usable(api, listing := await read_listing(api, namespace, name))
        return [listing]
    listings = [
        each
        for each in await read_listings(api, namespace)
        if each.enabled and each.cluster and not each.cluster.meta.deleting
    ]
    if not listings:
        raise UserError("No Cluster uses the plugin" + (f" in namespace {namespace}." if namespace else "."))
    for listing in listings:
        try:
            await _check_usable(api, listing)
        except UserError as error:
            raise UserError(f"Cluster {listing.namespace}/{listing.name}: {error}") from None
    return listings


async def _check_usable(api: KubeApi, listing: Listing) -> None:
    cluster = listing.cluster
    if cluster is None:
        raise await no_such_cluster(api, listing.namespace, listing.name)
    if cluster.meta.deleting:
        raise UserError(f"Cluster {listing.name} is being deleted.")
    if not listing.enabled:
        raise UserError(
            f"Cluster {listing.name} does not use {names.PLUGIN}: add or enable its stanza first."
        )
    parse_parameters(cluster.parameters, None)
