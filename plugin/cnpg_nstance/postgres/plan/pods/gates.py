"""Pods that wait: letting them go to their Node, and removing those that keep CloudNativePG from its work.

CloudNativePG makes no pod while another is Pending or Terminating, or a Job is unfinished. So whatever waits
for us can keep a whole Cluster from being repaired.
"""

from collections.abc import Iterator, Mapping

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.objects import Job, Pod
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL
from cnpg_nstance.postgres.plan.model.actions import (
    Action,
    DeleteClaim,
    DeleteJob,
    DisownPod,
    Edit,
    Effect,
    LiftGate,
    Stop,
    StopPod,
    Why,
)
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe import copies, fit
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.pods import parking, scratch, shares

# For the scheduler to see what we saw of the Node, where one failed attempt would cost the volumes.
SCHEDULER_LAG_SECONDS = 1
# CloudNativePG has begun a failover by then, if it is going to.
ELECTION_SECONDS = 30
# `kubectl drain` tries a refused eviction again every five seconds.
DRAIN_RETRY_SECONDS = 8
_STALE = "it does not fit its VM, and the Cluster may have been corrected since it was created"
_REPLICA_JOBS = ("join", "snapshot-recovery")


def attend(
    view: View, instance: Instance, open_vms: Mapping[str, Machine], placeholder: str
) -> Iterator[Effect | Wait]:
    """`open_vms` has, by instance, the VM for its next pod. The pod of `placeholder` has to stay."""
    machine = open_vms.get(instance.name)
    obstacle = fit.obstacle(view, instance, machine) if machine and instance.pending else None
    has_a_place = machine is not None and obstacle is None
    place = machine if machine and has_a_place and machine.joined and machine.ready else None
    yield from parking.settle(view, instance, has_a_place=place is not None)
    yield from _pass_over_if_stuck(view, instance)
    yield from scratch.renew(view, instance, place)
    yield from shares.drop_if_not_admitted(view, instance, place)
    if instance.pod and instance.pod.restoring:
        yield from _await_restore(view, instance, place)
        if machine and obstacle and obstacle.lack is fit.Lack.MISFIT:
            yield fit.wait_for(view, machine, obstacle)
        yield _restoring(instance)
        return
    yield from _note_misfit(view, instance, machine, obstacle)
    stale = _stale_misfit(view, instance)
    if cause := _why_abandon_join(view, instance, has_a_place, stale):
        why = Why("Unblocking", f"Abandoning the join of {instance.name}: {cause}", warning=True)
        # The Job goes last, so that a plan after a crash still finds the join. Its pod follows the claims.
        yield from (DeleteClaim(claim, why=why if instance.joining else None) for claim in instance.claims)
        yield from (DeleteJob(job, why=why) for job in _open_jobs(view, instance))
        return
    if stale:
        why = Why("Unblocking", f"Deleting {stale.meta.name}, which never started: {_STALE}")
        yield DeleteJob(stale, why=why) if isinstance(stale, Job) else StopPod(stale, Stop.DELETE, why=why)
        return
    # To CloudNativePG a pod that is still joining is Pending too, though it has a Node.
    own = instance.pod
    abandoned = [own] if own and own.initialising and instance.departing and not own.meta.deleting else []
    if own and (cause := _why_it_outstays_its_claims(view, instance, own)):
        message = f"Stopping {instance.name}: its claims are deleted, and {cause}"
        yield StopPod(own, Stop.DELETE, why=Why("Unblocking", message))
    if own and place and _is_away_from_its_data(view, instance, own, place):
        message = f"Deleting pod {own.meta.name}: its data is on Node {place.node_name}, not on {own.node}"
        yield StopPod(own, Stop.DELETE, why=Why("Unblocking", message))
    awaits_drain = _awaits_drain(view, instance, machine)
    for pod in (*instance.pending, *abandoned):
        stays = pod.of_job or (instance.departing and instance.name == placeholder)
        if not stays and (cause := _why_remove(view, instance, pod, has_a_place)):
            yield StopPod(
                pod, Stop.DELETE, why=Why("Unblocking", f"Deleting waiting pod {pod.meta.name}: {cause}")
            )
        elif machine and obstacle and machine.ready:
            yield fit.wait_for(view, machine, obstacle)
        elif (
            machine
            and has_a_place
            and pod.pinned_to == view.cluster.meta.uid
            and _is_open(view, machine, instance, pod)
            and not awaits_drain
        ):
            resizing = None if stays else shares.resize(view, instance, pod, machine)
            yield from _admit(view, machine, instance, pod) if resizing is None else resizing


def _pass_over_if_stuck(view: View, instance: Instance) -> Iterator[DisownPod]:
    """A replica's pod that is Terminating on a silent VM keeps the primary from getting one.

    That VM may have to stay until the primary is back. The pod is not force-deleted: if the VM returned, the
    next pod would start a second PostgreSQL on the same volume.
    """
    pod, vm = instance.pod, instance.home
    if not (pod and pod.meta.deleting and pod.meta.owner_uid and vm and vm.silent) or vm.notes.halted:
        return
    if view.cluster.stanza is Stanza.ENABLED and not view.is_primary(instance) and _primary_is_shut_out(view):
        message = (
            f"Passing over pod {pod.meta.name}: its VM is silent, and it keeps the primary from returning"
        )
        yield DisownPod(pod, why=Why("Unblocking", message))


def _why_it_outstays_its_claims(view: View, instance: Instance, pod: Pod) -> str:
    """CloudNativePG neither removes such a pod nor replaces the instance."""
    primary = copies.healthy_primary(view, instance)
    if not (instance.departing and primary and copies.is_safe(primary)) or pod.meta.deleting:
        return ""
    if instance.ready:
        return "its VM is under notice" if instance.home and instance.home.spec.notice else ""
    # Without our pin, it can be scheduled just as we delete them.
    return "it keeps crashing" if instance.elsewhere and pod.restarts else ""


def _is_away_from_its_data(view: View, instance: Instance, pod: Pod, place: Machine) -> bool:
    """Without our pin, a pod whose `hostPath` volume names no Node can land anywhere, and finds it empty."""
    astray = bool(instance.hosts) and place is instance.home and pod.node not in ("", place.node_name)
    crashes = pod.restarts > 0 and not (pod.ready or pod.meta.deleting)
    return astray and crashes and not pod.pinned_to and view.cluster.stanza is Stanza.ENABLED


def _await_restore(view: View, instance: Instance, place: Machine | None) -> Iterator[Effect | Wait]:
    """The pod is never deleted: CloudNativePG would stop waiting for it, and adopt its volumes empty."""
    for pod in instance.pending:
        if place and _is_open(view, place, instance, pod):
            yield from _admit(view, place, instance, pod)


def _restoring(instance: Instance) -> Wait:
    return Wait(
        Reason.RESTORING,
        f"A restore fills the volumes of {instance.name} through its pod. CloudNativePG adopts them once the "
        "pod's init containers have finished",
    )


def _note_misfit(
    view: View, instance: Instance, machine: Machine | None, obstacle: fit.Obstacle | None
) -> Iterator[Edit]:
    """Marks a waiting pod or Job that does not fit for deletion, once for each change of the Cluster's spec.

    CloudNativePG updates neither a Job nor a gated pod, so corrected requests would never reach them.
    """
    generation, waiting = view.cluster.generation, _never_started(instance)
    if machine is None or waiting is None or obstacle is None or obstacle.lack is not fit.Lack.MISFIT:
        return
    if view.cluster.reconciliation_disabled or view.cluster.upgrading or not view.wants_vms:
        return
    if generation > (machine.notes.misfit[0] if machine.notes.misfit else 1):
        yield Edit(machine.name, notes={"misfit": (generation, waiting.meta.uid)})


def _stale_misfit(view: View, instance: Instance) -> Job | Pod | None:
    waiting, marked = _never_started(instance), {m.notes.misfit[1] for m in view.machines if m.notes.misfit}
    return waiting if waiting and waiting.meta.uid in marked else None


def _never_started(instance: Instance) -> Job | Pod | None:
    if instance.running or not instance.pending:
        return None
    return next(iter(instance.unfinished_jobs), instance.pod)


def _awaits_drain(view: View, instance: Instance, machine: Machine | None) -> bool:
    """`kubectl drain` evicts by name. If it found a single instance running again, it would never end."""
    if view.others(instance) or any(not pod.meta.deleting for pod in instance.running):
        return False
    old = next((m for m in view.usable if m.spec.instance == instance.name and m.cordoned_by_others), None)
    if old is None or (old is machine and len(view.assigned(instance)) < 2):
        return False
    return not view.clock.waited(old, Timer.DRAIN_RETRY, DRAIN_RETRY_SECONDS)


def _admit(view: View, machine: Machine, instance: Instance, pod: Pod) -> Iterator[Action | Wait]:
    if pod.gated:
        volumes = filter(None, (view.snapshot.volumes.get(claim.volume) for claim in instance.claims))
        # A move's target has the instance's label too, and such a volume would be empty there.
        pins = bool(instance.hosts) and any(volume.unpinned for volume in volumes)
        host = machine.node.labels.get(HOSTNAME_LABEL, "") if pins and machine.node else ""
        discards = view.cluster.discards_unschedulable
        if not discards or view.clock.waited(machine, Timer.SCHEDULER, SCHEDULER_LAG_SECONDS):
            yield LiftGate(pod, risky=discards or bool(view.cluster.pod_rules), host=host)
    # It may only have tried before the Node was open.
    elif pod.unschedulable and view.clock.waited(machine, Timer.REFUSED, SCHEDULER_LAG_SECONDS * 3):
        yield Wait(Reason.UNSCHEDULABLE, f"The scheduler refuses pod {pod.meta.name}: {pod.scheduler_says}")


def _is_open(view: View, machine: Machine, instance: Instance, pod: Pod) -> bool:
    node = machine.node
    labels = {**view.config.node_labels, names.NODE_CLUSTER_LABEL: pod.pinned_to}
    if node is None or not labels.items() <= node.labels.items():
        return False
    return (
        not node.cordoned and fit.is_labelled(machine, instance) and scratch.is_ready(view, instance, machine)
    )


def _why_remove(view: View, instance: Instance, pod: Pod, has_a_place: bool) -> str:
    """A selector cannot be added or taken back, but CloudNativePG makes a deleted pod again."""
    enabled = view.cluster.stanza is Stanza.ENABLED
    if instance.departing and (pod.pinned_to or enabled):
        return "its claims are gone"
    if not pod.pinned_to:
        unpinned = enabled and has_a_place and pod.unschedulable and not instance.hosts
        return "it was made without the plugin, and no Node takes it" if unpinned else ""
    if pod.pinned_to != view.cluster.meta.uid:
        return "it is pinned to an earlier Cluster of this name"
    if not enabled and (pod.unschedulable or not has_a_place):
        return "it is pinned, but the Cluster no longer uses the plugin"
    if instance.elsewhere and not view.assigned(instance):
        return f"it belongs on Node {instance.elsewhere}, which is not ours"
    if not has_a_place and _primary_is_shut_out(view) and not view.is_primary(instance):
        return "CloudNativePG makes no pod for the primary while another is Pending"
    first = None if has_a_place else parking.shut_out(view, instance)
    if first and not parking.is_in_the_way(instance, first):
        return f"it has no VM, and keeps {first.name} from getting a pod"
    return ""


def _primary_is_shut_out(view: View) -> bool:
    """The primary has no pod, no replica can take over, and its pod would be made first."""
    primary, cluster = view.primary, view.cluster
    if primary is None or cluster.hibernating or cluster.upgrading or cluster.reconciliation_disabled:
        return False
    returns_first = any(claim.of_primary and claim.initialised for claim in primary.claims)
    if not (primary.lacks_a_pod and returns_first) or primary.stranded_on:
        return False
    # Our fence keeps even a Ready replica from taking over, and so can `failoverQuorum`.
    if primary.name in cluster.fences.own or not any(instance.ready for instance in view.instances):
        return True
    vm = next(iter(view.assigned(primary)), None)
    return (
        vm is not None and not cluster.switching and view.clock.waited(vm, Timer.ELECTION, ELECTION_SECONDS)
    )


def _why_abandon_join(view: View, instance: Instance, has_a_place: bool, stale: Job | Pod | None) -> str:
    """Its claims are empty, and CloudNativePG starts the join again when it has nothing better to do."""
    joining = instance.joining or any(job.role in _REPLICA_JOBS for job in _open_jobs(view, instance))
    if not joining or view.is_primary(instance) or any(claim.initialised for claim in instance.claims):
        return ""
    if _primary_is_shut_out(view):
        return "it keeps the primary from returning"  # and cannot finish without it
    others = view.others(instance)
    if view.cluster.reconciliation_disabled:
        return ""
    if stale:
        return _STALE
    if view.primary and view.primary.stranded_on and not any(other.ready for other in others):
        heirs = [other.name for other in copies.intact_others(view, instance) if other.lacks_a_pod]
        if heirs:
            return f"the primary is lost, and it keeps {heirs[0]} from taking over"
    lacking = [other.name for other in others if other.lacks_a_pod]
    if lacking and instance.extra:
        return f"it is only the extra replica, and keeps {lacking[0]} from getting a pod"
    if instance.running or has_a_place or not instance.pending:
        return ""
    if len(others) >= view.cluster.instances:
        return "it has no VM, and is no longer wanted"
    return f"it has no VM, and keeps {lacking[0]} from getting a pod" if lacking else ""


def _open_jobs(view: View, instance: Instance) -> list[Job]:
    """A failed Job stops CloudNativePG too, and the extra replica's is ours to remove."""
    failed = [job for job in instance.jobs if job.failed and instance.extra]
    return [*instance.unfinished_jobs, *failed]
