"""Moves under a shard's deadline. They wait for nothing but the database's own safety."""

from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.postgres.plan import guards, steps
from cnpg_nstance.postgres.plan.actions import Stop, StopPod, Why
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.records import deadline_of
from cnpg_nstance.postgres.plan.snapshot import Machine
from cnpg_nstance.postgres.record import Phase, StoredNotice
from cnpg_nstance.values import parse_time

# For PostgreSQL's fast shutdown, which follows the smart one.
MARGIN_SECONDS = 30


def plan_drains(draft: Draft, cluster: Cluster) -> None:
    for instance in draft.instances:
        home = instance.home
        notice = draft.notice(home) if home else None
        if home is None or notice is None or instance.departing:
            continue
        block = guards.volume_block(draft, instance, deadline=True)
        draft.phases[home.name] = Phase.BLOCKED if block else Phase.DRAINING
        overdue = draft.reached(_time_to_stop(draft, cluster, instance, notice))
        if overdue:
            steps.cordon(draft, home, deadline=True)
        wait = block or _drain(draft, cluster, instance, home, overdue)
        if wait:
            draft.wait(instance, wait.reason, wait.message)
        if overdue and (home.node is None or home.node.cordoned):
            why = Why("Deadline", f"Stopping {instance.name}: {draft.why_leave(home)}", warning=True)
            draft.do(*(StopPod(p, Stop.DELETE, why=why) for p in instance.running if not p.meta.deleting))


def _drain(draft: Draft, cluster: Cluster, instance: Instance, home: Machine, overdue: bool) -> Wait | None:
    # At once: it starts the primary's switchover, and keeps a replica from being chosen for one.
    cordoned = steps.cordon(draft, home, deadline=True)
    needs_vm = draft.stanza is Stanza.ENABLED and not cluster.hibernated
    no_vm = steps.prepare(draft, instance, planned=False) if needs_vm else None
    others = draft.others(instance)
    if not cordoned:
        return None
    if instance.hosts and not instance.running:
        return steps.rebuild(draft, instance, draft.why_leave(home))
    if draft.is_primary(instance) and others:
        return steps.await_switchover(draft, instance)
    if no_vm or overdue:
        return no_vm if instance.successor else None
    if instance.unfinished_jobs:
        return Wait(Reason.JOB_RUNNING, f"Job {instance.unfinished_jobs[0].meta.name} is not finished")
    if others and not draft.has_healthy_primary_besides(instance):
        return Wait(Reason.NO_HEALTHY_PRIMARY, f"{instance.name} stops once another is a healthy primary")
    if instance.hosts and not instance.ready:
        return Wait(Reason.CLUSTER_UNHEALTHY, f"{instance.name} may hold WAL that it has yet to archive")
    if instance.ready and _switchover_is_due(draft):
        return Wait(Reason.NOT_ITS_TURN, f"{instance.name} stops after the switchover")
    stopping = {action.pod.instance for action in draft.actions if isinstance(action, StopPod)}
    if instance.ready and (down := [each.name for each in others if not each.ready or each.name in stopping]):
        return Wait(Reason.NOT_ITS_TURN, f"{instance.name} stops once {down[0]} is Ready")
    return steps.stop(draft, instance, draft.why_leave(home))


def _switchover_is_due(draft: Draft) -> bool:
    """It takes the old primary down for a moment, and CloudNativePG refuses it while a replica is down."""
    noticed = any(
        draft.is_primary(each) and each.home and draft.notice(each.home) for each in draft.instances
    )
    return noticed and any(guards.can_take_over(draft, each) for each in draft.instances)


def _time_to_stop(draft: Draft, cluster: Cluster, instance: Instance, notice: StoredNotice) -> float:
    """When the pod is deleted whatever else holds, so that it shuts down before its VM does."""
    deadline = deadline_of(notice)
    last_moment = max(deadline - MARGIN_SECONDS, ((parse_time(notice.received) or 0) + deadline) / 2)
    primary = draft.is_primary(instance)
    can_switch = cluster.switching or any(guards.can_take_over(draft, o) for o in draft.others(instance))
    # A local volume dies with the VM, so its data gets every moment to reach another place.
    irreplaceable = bool(instance.hosts) and (primary or not instance.ready)
    if (primary and can_switch) or irreplaceable:
        return last_moment
    return deadline - cluster.smart_shutdown_seconds - MARGIN_SECONDS
