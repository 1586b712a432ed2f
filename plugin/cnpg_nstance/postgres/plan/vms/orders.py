"""Which kind of VM to ask which shard for."""

from collections import Counter

from msgspec import Struct

from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves import holds, maintenance
from cnpg_nstance.postgres.plan.moves.move import Demand
from cnpg_nstance.postgres.plan.observe import restarts
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.observe.wanted import Candidate
from cnpg_nstance.postgres.plan.vms import failures, zones
from cnpg_nstance.postgres.record import Spec, group_key


class Order(Struct, frozen=True):
    spec: Spec
    # As in the record's notes.
    instead_of: str | None = None
    renewal: bool = False


def choose(view: View, demand: Demand | None, crowd: Counter[str], wanted: int, created: int) -> Order | Wait:
    """The first kind that some shard is willing to start, or else why none will start the best."""
    if view.wanted.best is None:
        return Wait(
            Reason.BAD_PARAMETERS, view.wanted.problem or "Nothing says what the VM should be made from"
        )
    if demand and not demand.clone and (replacement := _shard_replacement(view, demand.instance)):
        return replacement
    instance = (demand.clone or demand.instance) if demand else None
    shards = zones.ranked_shards(view, instance, crowd, evacuates=bool(demand and demand.evacuates))
    if isinstance(shards, Wait):
        return shards
    troubles = []
    for candidate in _candidates(view, demand, view.wanted.best):
        for shard, kind in _offers(view, demand, candidate, shards, crowd):
            paced = failures.gave_up(
                view, candidate, wanted, created, planned=bool(demand and demand.planned)
            )
            trouble = paced or failures.trouble(view, shard, kind.settings)
            if trouble is None:
                return _order(view, shard, kind)
            troubles.append(trouble)
    return troubles[0]


def _candidates(view: View, demand: Demand | None, best: Candidate) -> list[Candidate]:
    """An instance that is down, or about to be, takes the earlier kind over none, or under a hold."""
    if demand is None:
        return [best]
    instance, wanted = demand.instance, view.wanted
    if demand.planned:
        return [(instance.vm and view.why_renew(instance.vm) and wanted.renewal(instance.vm)) or best]
    if (earlier := wanted.earlier(view.machines, instance.name)) is None:
        return [best]
    if holds.stopped_rollout(view):
        return [earlier]
    if _is_outgrown(view, earlier):
        return [best]
    if demand.clone:
        return [earlier, best]  # a rescue has no time to try new settings
    held = holds.admin_hold(view) or holds.lacks_a_slot(view) or holds.approval(view, instance)
    return [earlier, best] if (held or maintenance.is_closed(view)) and instance.complete else [best, earlier]


def _is_outgrown(view: View, kind: Candidate) -> bool:
    """The Cluster's next pod could not start on such a VM."""
    requests = view.cluster.resources.reserved
    alike = (m for m in view.machines if m.spec.settings == kind.settings)
    return any(restarts.why_too_small(view.cluster, machine, requests) for machine in alike)


def _offers(
    view: View, demand: Demand | None, candidate: Candidate, shards: list[str], crowd: Counter[str]
) -> list[tuple[str, Candidate]]:
    """The kind in each shard, and its fallback types where it has just been refused; best first.

    A fallback type in the emptier zone beats the wanted one in a fuller: the next move fixes the type, but
    a volume stays in its zone. What was not refused yet goes before any second try.
    """
    offers = [(shard, candidate) for shard in shards]
    refusing = [shard for shard in shards if failures.was_refused(view, shard, candidate.settings)]
    fallbacks = [kind for kind in view.wanted.fallbacks(candidate) if _is_of_use(view, demand, kind)]
    if not (refusing and fallbacks):
        return offers
    offers += [(shard, kind) for kind in fallbacks for shard in refusing]
    return sorted(
        offers,
        key=lambda offer: (
            failures.was_refused(view, offer[0], offer[1].settings),
            zones.is_shunned(view, offer[0]),
            crowd[view.config.zone_of(offer[0])],
        ),
    )


def _is_of_use(view: View, demand: Demand | None, fallback: Candidate) -> bool:
    settings = fallback.settings
    if failures.was_too_small(view, settings) or any(b.settings == settings for b in view.snapshot.brakes):
        return False
    vm = demand.instance.vm if demand and demand.planned and not demand.evacuates else None
    if vm is None or vm.spec.replace or vm.deleting or vm.cordoned_by_others:
        return True
    if fallback.renewal:
        return settings.instance_type == vm.spec.settings.instance_type  # a patch can wait for its size
    return settings != vm.spec.settings  # or a resize would only bring the instance to what it has


def _order(view: View, shard: str, candidate: Candidate) -> Order:
    snapshot, mode, settings = view.snapshot, view.config.shards[shard].mode, candidate.settings
    # A VM inherits from its group whatever it leaves open, and the files of the group's template.
    kind = (settings.template, settings.subnet_pool, "typed" if settings.instance_type else "")
    group = group_key(snapshot.installation, snapshot.namespace, snapshot.name, *kind)
    spec = Spec(
        shard,
        instance_id="",
        # In groups mode the key follows from the id, once that is minted.
        group="" if mode == "groups" else group,
        mode=mode,
        settings=candidate.settings,
        requested=candidate.requested,
        attempt=failures.next_attempt(view, shard, candidate.settings),
    )
    return Order(spec, candidate.instead_of, candidate.renewal)


def _shard_replacement(view: View, instance: Instance) -> Order | None:
    """In groups mode the shard has already started a replacement in the old VM's group: take that."""
    for machine in view.machines:
        old = machine.spec
        # A group that we deleted ourselves starts nothing.
        ended_by_us = machine.deleting or machine.contact.disposal_began or machine.contact.group_dropped
        replaced = (old.notice is not None and not old.gone) or (old.gone and not ended_by_us)
        if old.mode != "groups" or old.instance != instance.name or old.failure or not replaced:
            continue
        mates = [m for m in view.machines if m.spec.group == old.group and m is not machine]
        if old.shard in view.config.shards and all(m.spec.gone and not m.spec.failure for m in mates):
            spec = Spec(
                old.shard, "", group=old.group, mode="groups", settings=old.settings, requested=old.requested
            )
            return Order(spec, machine.notes.instead_of)
    return None
