"""Where the next VM may go: the volume's zone, the user's constraints, and the spread."""

from collections import Counter
from zlib import crc32

from cnpg_nstance.kube.pod_rules import Kind
from cnpg_nstance.kube.scheduling import ZONE_LABEL, admits_zone
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.observe import fit
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.text.wording import listed


def ranked_shards(
    view: View, instance: Instance | None, crowd: Counter[str], *, evacuates: bool = False
) -> list[str] | Wait:
    """Those that the constraints allow, best first. `crowd` counts the other instances by zone."""
    cluster = view.cluster
    zones = {name: shard.zone for name, shard in view.config.shards.items()}
    allowed = [name for name in zones if admits_zone(cluster.node_terms, zones[name])]
    if evacuates:
        allowed = [name for name in allowed if zones[name] not in view.wanted.evacuated]
    reachable = [name for name in allowed if instance is None or instance.can_live_in(zones[name])]
    # A bound volume outranks both the `shards` parameter and the spread.
    bound = instance is not None and instance.bound_to_zone and len(reachable) < len(allowed)
    choices = [name for name in reachable if name in view.wanted.shards] or (reachable if bound else [])
    if not choices:
        subject = f"The volumes and affinity of {instance.name} allow" if instance else "The affinity allows"
        known = listed(sorted({zones[name] for name in view.wanted.shards}))
        return Wait(Reason.NO_SHARD, f"{subject} none of the zones {known}. Check shards.<id>.zone")

    if not bound:
        broken = {name: _broken_rules(view, zones[name], crowd) for name in choices}
        choices = [name for name in choices if not broken[name]]
        if not choices:
            view.clock.look_again(10)  # nothing tells us when other pods come or go
            rules = " and the ".join(sorted({rule for each in broken.values() for rule in each}))
            return Wait(Reason.NO_SHARD, f"No zone is left for another VM by the {rules}")

    stay = present_zone(view, instance) if instance else ""
    # The hash spreads Clusters with fewer instances than shards.
    seed = f"{cluster.meta.namespace}/{cluster.meta.name}/"
    return sorted(
        choices,
        key=lambda name: (
            is_shunned(view, name),
            zones[name] != stay,
            crowd[zones[name]],
            crc32((seed + name).encode()),
        ),
    )


def is_shunned(view: View, shard: str) -> tuple[bool, bool]:
    """As a sort key. Such a shard is still asked if no other will do, since a repair outranks both."""
    return view.config.zone_of(shard) in view.wanted.evacuated, view.config.shards[shard].cordoned


def present_zone(view: View, instance: Instance) -> str:
    if machine := instance.vm or instance.stranded_on:
        return view.zone(machine)
    node = view.snapshot.nodes.get(instance.running[0].node) if instance.running else None
    return node.zone if node else ""


def _broken_rules(view: View, zone: str, crowd: Counter[str]) -> list[str]:
    broken = list(map(str, fit.rules_against_zone(view, zone, list(crowd.elements()))))
    if view.cluster.one_per_zone and crowd[zone] and not broken:
        return [f"{Kind.ANTI_AFFINITY} on {ZONE_LABEL}"]
    # Where the other pods have not been read, a spread is taken to count the instances alone.
    skew = view.cluster.max_zone_skew
    if skew and not any(rule.kind is Kind.SPREAD for rule in fit.zone_rules(view)):
        least = min(crowd[each] for each in fit.open_zones(view))
        broken += [f"{Kind.SPREAD} on {ZONE_LABEL}"] * (crowd[zone] >= least + skew)
    return broken
