"""The one place that says which copies of the data are safe, and which could take over from the primary.

A copy is safe when it is complete, on a VM that is alive, and under no notice.
"""

from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.notices import deadline_of
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.wording import listed

# A replica under notice is worth switching over to if its VM outlasts the primary's by this much.
OUTLAST_SECONDS = 90
# How old a shard's word may be that a VM is running.
PROOF_OF_LIFE_SECONDS = 10


def deadline(instance: Instance) -> float | None:
    notice = instance.home.spec.notice if instance.home else None
    return deadline_of(notice) if notice else None


def has_data(instance: Instance) -> bool:
    return instance.complete and not (instance.stranded_on and instance.data_is_local)


def is_safe(instance: Instance) -> bool:
    """As far as Kubernetes knows. A dead VM's Node stays Ready for a while: see `is_seen_running`."""
    return instance.complete and instance.ready and deadline(instance) is None


def intact_others(view: View, instance: Instance) -> list[Instance]:
    """The other copies that could start as they are."""
    return [other for other in view.others(instance) if other.complete and not other.stranded_on]


def healthy_primary(view: View, besides: Instance) -> Instance | None:
    primary = view.primary
    return primary if primary and primary.ready and primary.name != besides.name else None


def has_no_one_to_follow(view: View, instance: Instance) -> bool:
    """Then a former primary never starts: it waits to be rewound from the new one."""
    if view.cluster.switching or not has_data(instance) or any(each.ready for each in view.instances):
        return False
    if view.primary is None:
        return bool(view.cluster.current_primary)
    return bool(view.primary.stranded_on) and view.primary.data_is_local


def answers(view: View, primary: Instance) -> bool:
    """As CloudNativePG last found. It misses a hung primary long before Kubernetes does."""
    return primary.pod is not None and primary.pod.ip == view.cluster.primary_ip


def why_keep(view: View, instance: Instance) -> Wait | None:
    """Why this copy must not be discarded. Only the primary's is sure to have every commit."""
    primary = healthy_primary(view, instance)
    if primary is None or not answers(view, primary):
        return Wait(
            Reason.NO_HEALTHY_PRIMARY, f"{instance.name} is rebuilt once another is a healthy primary"
        )
    if not is_safe(primary):
        return Wait(
            Reason.NO_HEALTHY_PRIMARY,
            f"{instance.name} keeps its data while the VM of the primary, {primary.name}, is under notice",
        )
    return unreplicated(instance)


def unreplicated(instance: Instance) -> Wait | None:
    """For a former primary whose PGDATA may be all that holds its last commits."""
    vm = instance.stranded_on or instance.home
    # One that is Ready has been rewound to follow the new primary.
    if vm is None or not vm.notes.unreplicated or instance.ready or not instance.complete:
        return None
    return Wait(
        Reason.VOLUME_LOST,
        f"{instance.name} was stopped as the primary while no replica was Ready, and cannot start without "
        f"{listed(instance.local_claims)}. {_intact(instance)} It may have commits that the new primary "
        "lacks. Copy what you need, then delete the instance's claims to have it rebuilt",
    )


def is_seen_running(view: View, machine: Machine, since: float) -> bool:
    """Whether the cloud has said so, lately and after that time."""
    sighting = machine.contact.sighting
    recent = sighting.at >= max(since, view.clock.now - PROOF_OF_LIFE_SECONDS)
    # A group's listing has no states.
    return recent and sighting.seen is Seen.ALIVE and sighting.detail in ("running", "")


def takers(view: View) -> list[Instance]:
    """The replicas that a primary under notice should hand over to, so they stay up and uncordoned."""

    def could(replica: Instance) -> bool:
        node = view.snapshot.nodes.get(replica.pod.node) if replica.pod else None
        return replica.ready and node is not None and (node.cordoned_by_us or not node.cordoned)

    primary = next((each for each in view.instances if each.name == view.cluster.current_primary), None)
    ends = deadline(primary) if primary else None
    if primary is None or ends is None:
        return []
    able = list(filter(could, view.others(primary)))
    later = [each for each in able if (deadline(each) or 0) >= ends + OUTLAST_SECONDS]
    return list(filter(is_safe, able)) or sorted(later, key=lambda each: deadline(each) or 0)[-1:]


def only_copy(view: View, instance: Instance) -> Wait | None:
    """For an instance that has to leave its local volumes, when no copy would be left to rebuild it from."""
    others = intact_others(view, instance)
    if any(not other.hosts or deadline(other) is None for other in others):
        return None
    volumes = f"node-local volume ({listed(instance.local_claims)})"
    if not instance.data_is_local:
        return Wait(
            Reason.LOCAL_VOLUME,
            f"{instance.name} cannot take its {volumes} along, and has no other instance to be rebuilt from. "
            f"{_intact(instance)} Add an instance",
        )
    copy = (
        "is, like every other copy, on a VM under notice"
        if others
        else "is the only complete copy of the data"
    )
    return Wait(Reason.ONLY_COPY, f"{instance.name} cannot move: its {volumes} {copy}. Add an instance")


def total_loss(view: View, instance: Instance) -> Wait | None:
    """For a stranded instance, when no other can start either."""
    if intact_others(view, instance):
        return None
    survivor = next(filter(has_data, (instance, *view.others(instance))), None)
    if survivor:
        return tablespace_lost(survivor)
    return Wait(
        Reason.DATA_LOST,
        f"The node-local volume of {instance.name} ({listed(instance.local_claims)}) went with its VM, and "
        "no instance has a complete copy. Its claims are untouched. Restore the Cluster from a backup",
    )


def tablespace_lost(instance: Instance) -> Wait:
    return Wait(
        Reason.VOLUME_LOST,
        f"The temporary tablespace of {instance.name} ({listed(instance.local_claims)}) went with its "
        f"VM. {_intact(instance)} Delete the lost claim, and create it again, empty",
    )


def _intact(instance: Instance) -> str:
    return f"PGDATA (claim {instance.name}) is on a network volume, and intact."
