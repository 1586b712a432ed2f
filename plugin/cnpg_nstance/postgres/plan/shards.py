"""Where the next VM may go: the volume's zone, the user's constraints, the spread, and recent failures."""

from collections import Counter
from zlib import crc32

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.kube.scheduling import admits_zone
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.snapshot import Machine
from cnpg_nstance.postgres.record import Settings
from cnpg_nstance.values import parse_time
from cnpg_nstance.wording import listed

FIRST_BACKOFF = 10
LONGEST_BACKOFF = 300


def ranked(
    draft: Draft, cluster: Cluster, instance: Instance | None, crowd: Counter[str]
) -> list[str] | Wait:
    """The shards that the constraints allow, best first. `crowd` counts the other instances by zone."""
    zones = {name: shard.zone for name, shard in draft.config.shards.items()}
    allowed = [name for name in zones if admits_zone(cluster.node_terms, zones[name])]
    spread = [name for name in allowed if name in draft.wanted.shards]
    reachable = [name for name in allowed if instance is None or instance.can_live_in(zones[name])]
    # A bound volume outranks both the `shards` parameter and the spread.
    bound = instance is not None and instance.bound_to_zone and len(reachable) < len(allowed)
    choices = [name for name in reachable if name in spread] or (reachable if bound else [])
    if not choices:
        subject = f"The volumes and affinity of {instance.name} allow" if instance else "The affinity allows"
        known = listed(sorted({zones[name] for name in draft.wanted.shards}))
        return Wait(Reason.NO_SHARD, f"{subject} none of the zones {known}. Check shards.<id>.zone")

    skew = cluster.max_zone_skew
    least = min((crowd[zones[name]] for name in spread), default=0)
    most = 0 if cluster.one_per_zone else least + skew - 1 if skew else None
    if most is not None and not bound:
        choices = [name for name in choices if crowd[zones[name]] <= most]
    if not choices:
        return Wait(Reason.NO_SHARD, "The required anti-affinity or spread leaves no zone for another VM")

    stay = former_zone(draft, instance) if instance else ""
    # The hash spreads Clusters with fewer instances than shards.
    seed = f"{cluster.meta.namespace}/{cluster.meta.name}/"
    return sorted(
        choices, key=lambda name: (zones[name] != stay, crowd[zones[name]], crc32((seed + name).encode()))
    )


def former_zone(draft: Draft, instance: Instance) -> str:
    if machine := instance.current or instance.stranded_on:
        return draft.zone(machine)
    node = draft.snapshot.nodes.get(instance.running[0].node) if instance.running else None
    return node.zone if node else ""


def failures(draft: Draft, settings: Settings, shard: str | None = None) -> list[Machine]:
    return [
        machine
        for machine in draft.machines
        if machine.spec.failure
        and machine.spec.settings == settings
        and shard in (None, machine.spec.shard)
        and not (machine.deleting and machine.spec.gone)
    ]


def trouble(draft: Draft, shard: str, settings: Settings) -> Wait | None:
    """Why this shard is not worth asking for such a VM right now."""
    if shard in draft.snapshot.shards_down:
        draft.look_again(2)
        return Wait(
            Reason.SHARD_UNAVAILABLE, f"Shard {shard} is unavailable: {draft.snapshot.shards_down[shard]}"
        )
    for machine in failures(draft, settings, shard):
        failure = machine.spec.failure
        assert failure is not None
        backoff = min(FIRST_BACKOFF * 2 ** min(machine.spec.attempt, 10), LONGEST_BACKOFF)
        # A VM that never joined costs money until it is gone, so no other is bought before that.
        lingers = failure.reason == Reason.NEVER_JOINED and not machine.spec.gone
        if lingers or not draft.reached((parse_time(failure.at) or 0) + backoff):
            return Wait(Reason(failure.reason), failure.message)
    return None
