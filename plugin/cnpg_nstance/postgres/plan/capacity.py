"""Meeting the demand for VMs: from the spares first, then by buying. Spares are bought ahead of need."""

from collections import Counter

from msgspec import structs

from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.postgres.plan import assign, shards
from cnpg_nstance.postgres.plan.actions import Buy, Why
from cnpg_nstance.postgres.plan.draft import Demand, Draft
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason, Wait
from cnpg_nstance.postgres.record import Settings, Spec, group_key

# VMs that may fail to join, for each one wanted, before we stop buying.
JOIN_ATTEMPTS = 3


def provide(draft: Draft, cluster: Cluster) -> None:
    demanding = {demand.instance.name for demand in draft.demands}
    placed = [each for each in draft.instances if each.current or each.successor or each.elsewhere]
    crowd = Counter(_zone_of(draft, each) for each in placed if each.name not in demanding)
    served = demanding | {each.name for each in placed} | {i.name for i in draft.instances if i.stranded_on}
    awake = draft.stanza is Stanza.ENABLED and not cluster.hibernated
    spares_wanted = max(cluster.instances - len(served), 0) if awake else 0

    # Those tied to a zone choose first.
    demands = sorted(draft.demands, key=lambda demand: -sum(map(bool, demand.instance.network_terms)))
    to_buy: list[Demand | None] = [d for d in demands if not _take_spare(draft, cluster, d.instance, crowd)]
    _keep_spares(draft, spares_wanted, crowd)
    to_buy += [None] * (spares_wanted - len(draft.spares))

    draft.unmet = len(to_buy)
    for demand in to_buy:
        wait = _buy(draft, cluster, demand, crowd)
        if wait and demand:
            draft.wait(demand.instance, wait.reason, wait.message)
            draft.moving &= not demand.planned  # a move that cannot start must not hold up other Clusters
        elif wait and wait not in draft.cluster_waits:
            draft.cluster_waits.append(wait)


def _zone_of(draft: Draft, instance: Instance) -> str:
    return draft.zone(instance.successor) if instance.successor else shards.former_zone(draft, instance)


def _take_spare(draft: Draft, cluster: Cluster, instance: Instance, crowd: Counter[str]) -> bool:
    fitting = [machine for machine in draft.spares if assign.in_reach(draft, instance, machine)]
    if fitting and not instance.bound_to_zone:
        # The constraints, or the other instances' places, may have changed since the spare was bought.
        allowed = shards.ranked(draft, cluster, instance, crowd)
        fitting = [m for m in fitting if not isinstance(allowed, Wait) and m.spec.shard in allowed]
    if not fitting:
        return False
    spare = min(
        fitting, key=lambda m: (not m.ready or bool(m.node and m.node.cordoned), crowd[draft.zone(m)])
    )
    draft.spares.remove(spare)
    crowd[draft.zone(spare)] += 1
    if instance.current or instance.elsewhere or instance.stranded_on:
        instance.successor = spare
        draft.amend(spare, instance=instance.name)
    else:
        assign.take(draft, instance, spare)
    return True


def _keep_spares(draft: Draft, wanted: int, crowd: Counter[str]) -> None:
    offered, draft.spares = draft.spares, []
    while offered and len(draft.spares) < wanted:
        best = min(offered, key=lambda machine: (crowd[draft.zone(machine)], not machine.ready))
        offered.remove(best)
        draft.spares.append(best)
        crowd[draft.zone(best)] += 1
        if best.spec.instance:
            draft.amend(best, instance="")


def _buy(draft: Draft, cluster: Cluster, demand: Demand | None, crowd: Counter[str]) -> Wait | None:
    instance, wanted = demand.instance if demand else None, draft.wanted
    if wanted.settings is None:
        return Wait(Reason.BAD_PARAMETERS, wanted.problem or "Nothing says what the VM should be made from")
    had = [m for m in draft.machines if instance and m.spec.instance == instance.name and not m.spec.failure]
    room = draft.snapshot.room
    if not had and room is not None and room <= sum(isinstance(a, Buy) and a.counts for a in draft.actions):
        draft.look_again(5)
        return Wait(
            Reason.LIMIT_REACHED, "limits.machines or limits.machines_per_namespace allows no more VMs"
        )

    spec = _heir(draft, instance) if instance else None
    if spec is None:
        choices = shards.ranked(draft, cluster, instance, crowd)
        if isinstance(choices, Wait):
            return choices
        found = _first_willing(draft, choices, wanted.settings, wanted.requested)
        if isinstance(found, Wait) and demand and not demand.planned:
            found = _proven_kind(draft, choices) or found
        if isinstance(found, Wait):
            return found
        spec = found

    name, purpose = draft.new_name(), instance.name if instance else ""
    crowd[draft.config.shards[spec.shard].zone] += 1
    why = Why(
        "VMRequested", f"Asking shard {spec.shard} for {name}" + (f", for {purpose}" if purpose else "")
    )
    draft.do(Buy(name, structs.replace(spec, instance=purpose), counts=not had, why=why))
    return None


def _first_willing(draft: Draft, choices: list[str], settings: Settings, requested: Settings) -> Spec | Wait:
    never_joined = [
        machine
        for machine in shards.failures(draft, settings)
        if machine.spec.failure and machine.spec.failure.reason == Reason.NEVER_JOINED
    ]
    if len(never_joined) >= JOIN_ATTEMPTS * draft.unmet:
        return Wait(
            Reason.GAVE_UP,
            f"{len(never_joined)} VMs never became a Node. Fix the template, then delete the Failed "
            "PostgresMachines or change `revision`",
        )
    troubles = []
    for shard in choices:
        if trouble := shards.trouble(draft, shard, settings):
            troubles.append(trouble)
            continue
        mode = draft.config.shards[shard].mode
        snapshot = draft.snapshot
        return Spec(
            shard,
            instance_id="",
            # In groups mode the key follows from the id, once that is minted.
            group=""
            if mode == "groups"
            else group_key(snapshot.installation, snapshot.namespace, snapshot.name),
            mode=mode,
            settings=settings,
            requested=requested,
            attempt=max((m.spec.attempt + 1 for m in shards.failures(draft, settings, shard)), default=0),
        )
    return troubles[0]


def _proven_kind(draft: Draft, choices: list[str]) -> Spec | None:
    """An instance that is down, or about to be, takes the old kind of VM over none."""
    for machine in draft.machines:
        if machine.joined and draft.wanted.outdates(machine.spec):
            found = _first_willing(draft, choices, machine.spec.settings, machine.spec.requested)
            return found if isinstance(found, Spec) else None
    return None


def _heir(draft: Draft, instance: Instance) -> Spec | None:
    """In groups mode the shard has already started a replacement in the old VM's group: take that."""
    for machine in draft.machines:
        old = draft.spec(machine)
        replaced = (old.notice is not None and not old.gone) or (old.gone and not machine.deleting)
        if old.mode != "groups" or old.instance != instance.name or old.failure or not replaced:
            continue
        heirs = [m for m in draft.machines if m.spec.group == old.group and m is not machine]
        if old.shard in draft.config.shards and all(m.spec.gone and not m.spec.failure for m in heirs):
            return Spec(
                old.shard, "", group=old.group, mode="groups", settings=old.settings, requested=old.requested
            )
    return None
