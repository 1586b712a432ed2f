"""The steps that planned moves, drains and rebuilds have in common."""

from cnpg_nstance import names
from cnpg_nstance.postgres.plan import assign, fit, guards
from cnpg_nstance.postgres.plan.actions import AnnotatePod, DeleteClaim, DeleteJob, Stop, StopPod, Why
from cnpg_nstance.postgres.plan.draft import Demand, Draft
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.snapshot import Machine
from cnpg_nstance.values import format_time

NUDGE_SECONDS = 5
EVICTION_RETRY_SECONDS = 2


def find_successor(draft: Draft, instance: Instance, *, planned: bool) -> Machine | None:
    """With time to spare, only an up-to-date VM will do."""
    own = [machine for machine in assign.candidates(draft, instance) if machine is not instance.current]
    fresh = [machine for machine in own if not draft.why_leave(machine)]
    return next(iter(fresh if planned else fresh or own), None)


def prepare(draft: Draft, instance: Instance, *, planned: bool) -> Wait | None:
    """Get the instance a new VM. None once its Node is Ready, large enough and labelled."""
    instance.successor = find_successor(draft, instance, planned=planned)
    if instance.successor is None:
        draft.demands.append(Demand(instance, planned))
        return Wait(Reason.NEW_VM, "Waiting for a new VM")
    if obstacle := fit.obstacle(instance, instance.successor, fit.next_pod(instance)):
        draft.look_again(10)  # nothing tells us when other pods leave that Node
        return obstacle
    draft.open_to[instance.successor.name] = instance.name
    if not fit.is_labelled(instance.successor, instance):
        return Wait(Reason.NEW_VM, f"Waiting for {instance.successor.name} to join")
    return None


def cordon(draft: Draft, machine: Machine, *, deadline: bool = False) -> bool:
    """True once the Node is cordoned, by whomever."""
    draft.cordons[machine.name] = deadline
    return machine.node is None or machine.node.cordoned


def await_switchover(draft: Draft, instance: Instance) -> Wait:
    """CloudNativePG does not retry a refused switchover, but any change to a pod makes it look again."""
    switching = draft.cluster is not None and draft.cluster.switching
    possible = any(guards.can_take_over(draft, other) for other in draft.others(instance))
    if not possible and not switching:
        return Wait(
            Reason.SWITCHOVER, f"No Ready replica on an uncordoned Node can take over from {instance.name}"
        )
    if instance.pod and not switching and draft.reached(instance.pod.nudged_at + NUDGE_SECONDS):
        draft.do(AnnotatePod(instance.pod, names.NUDGE_ANNOTATION, format_time(draft.now)))
    return Wait(Reason.SWITCHOVER, f"Waiting for CloudNativePG to switch over from {instance.name}")


def stop(draft: Draft, instance: Instance, cause: str) -> Wait:
    if instance.pod and not instance.pod.meta.deleting:
        # The disruption budget of a single instance refuses every eviction.
        how = Stop.EVICT if draft.others(instance) else Stop.DELETE
        draft.do(StopPod(instance.pod, how, why=Why("Moving", f"Stopping {instance.name}: {cause}")))
        draft.look_again(EVICTION_RETRY_SECONDS)
    return Wait(Reason.STOPPING, f"Waiting for pod {instance.name} to be evicted and to shut down")


def rebuild(draft: Draft, instance: Instance, cause: str) -> Wait | None:
    """Discard a replica that has no running pod, so that CloudNativePG clones a new one.

    The pod stops first because a running replica could be promoted with its claims half deleted. Its last
    pod goes afterwards, by the rule for pods without claims.
    """
    if instance.running:
        return Wait(Reason.STOPPING, f"Waiting for the pods of {instance.name} to go")
    if not draft.has_healthy_primary_besides(instance):
        return Wait(
            Reason.NO_HEALTHY_PRIMARY, f"{instance.name} is rebuilt once another is a healthy primary"
        )
    why = Why("Rebuilding", f"Discarding the volumes of replica {instance.name}: {cause}", warning=True)
    # The local claims go last: they are what brings us back here after a crash.
    volumes = draft.snapshot.volumes
    claims = sorted(instance.claims, key=lambda c: c.volume in volumes and bool(volumes[c.volume].hosts))
    draft.do(*map(DeleteJob, instance.jobs), *(DeleteClaim(claim, why=why) for claim in claims))
    return None
