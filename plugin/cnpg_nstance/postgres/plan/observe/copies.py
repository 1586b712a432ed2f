"""The one place that says which copies of the data are safe, and which could take over from the primary.

A copy is safe when it is complete, on a VM that is alive, and under no notice.
"""

from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe import wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.notices import deadline_of
from cnpg_nstance.postgres.plan.observe.records import why_keep_claims
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.text.wording import listed

# A replica under notice is worth switching over to if its VM outlasts the primary's by this much.
OUTLAST_SECONDS = 90
# How old a shard's answer may be that a VM is running.
PROOF_OF_LIFE_SECONDS = 10


def deadline(instance: Instance) -> float | None:
    notice = instance.home.spec.notice if instance.home else None
    return deadline_of(notice) if notice else None


def has_data(instance: Instance) -> bool:
    return instance.complete and not instance.stranded_on


def is_safe(instance: Instance) -> bool:
    """As far as Kubernetes knows. A dead VM's Node stays Ready for a while: see `is_seen_running`."""
    return instance.complete and instance.ready and not instance.doomed and deadline(instance) is None


def intact_others(view: View, instance: Instance) -> list[Instance]:
    """The other copies that could start as they are."""
    whole = (other for other in view.others(instance) if other.complete and not other.stranded_on)
    return [other for other in whole if not (other.doomed or other.name in view.cluster.diverged)]


def ends_with_its_vm(instance: Instance) -> bool:
    """Its data is on a VM under notice."""
    vm = instance.home or instance.stranded_on
    return bool(instance.hosts and vm and vm.spec.notice)


def healthy_primary(view: View, besides: Instance) -> Instance | None:
    primary = view.primary
    return primary if primary and primary.ready and primary.name != besides.name else None


def has_no_one_to_follow(view: View, instance: Instance) -> bool:
    """Then a former primary never starts: it waits to be rewound from the new one."""
    if view.cluster.switching or not has_data(instance) or any(each.ready for each in view.instances):
        return False
    if view.primary is None:
        return bool(view.cluster.current_primary)
    return bool(view.primary.stranded_on)


def answers(view: View, primary: Instance) -> bool:
    """As CloudNativePG last found. It misses a hung primary long before Kubernetes does."""
    return primary.pod is not None and primary.pod.ip == view.cluster.primary_ip


def why_keep(view: View, instance: Instance) -> Wait | None:
    """Why this copy must not be discarded. Only the primary's is sure to have every commit."""
    if unreadable := why_keep_claims(view.snapshot, instance.name):
        return unreadable
    primary = healthy_primary(view, instance)
    if primary is None or not answers(view, primary):
        return Wait(
            Reason.NO_HEALTHY_PRIMARY, f"{instance.name} is rebuilt once another is a healthy primary"
        )
    if is_safe(primary):
        return None
    peril = "has a claim that is being deleted" if primary.doomed else "is on a VM under notice"
    return Wait(
        Reason.NO_HEALTHY_PRIMARY,
        f"{instance.name} keeps its data while the primary, {primary.name}, {peril}",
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
        is_open = node is not None and (node.cordoned_by_us or not node.cordoned)
        return replica.ready and is_open and not wal.gets_no_wal(view, replica)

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
    copy = (
        "is, like every other copy, on a VM under notice"
        if others
        else "is the only complete copy of the data"
    )
    remedy = "Add an instance, or set moveStrategy: surge"
    if ends_with_its_vm(instance):
        remedy = "It is saved if a new replica can be cloned before the deadline. Take a backup now"
    return Wait(Reason.ONLY_COPY, f"{instance.name} cannot move: its {volumes} {copy}. {remedy}")


def total_loss(view: View, instance: Instance) -> Wait | None:
    """For a stranded instance, when no other can start either."""
    if intact_others(view, instance):
        return None
    return Wait(
        Reason.DATA_LOST,
        f"The node-local volume of {instance.name} ({listed(instance.local_claims)}) went with its VM, and "
        "no instance has a complete copy. Its claims are untouched. Restore the Cluster from a backup",
    )
