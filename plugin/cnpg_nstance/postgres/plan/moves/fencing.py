"""Our fences: setting those that the steps ask for, and lifting them.

CloudNativePG promotes no replica while the primary is fenced. So a primary that we have stopped stays fenced
until it is back, or until a replica is known to have its last WAL. No time limit gives its commits up: only
a person may.
"""

from cnpg_nstance.cnpg.fences import FENCED_INSTANCES, OwnFence
from cnpg_nstance.postgres.plan.model.actions import SetFences, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves import stop
from cnpg_nstance.postgres.plan.moves.move import Step
from cnpg_nstance.postgres.plan.observe import copies, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# The longest that a fence stands on a pod that cannot be deleted. A primary is usually back by then, too.
STUCK_SECONDS = 40


def settle(view: View, steps: list[Step]) -> list[SetFences]:
    """Sets the fences that the steps ask for, and lifts every other one of ours that has done its work."""
    fences = view.cluster.fences
    asked = {step.move.instance.name for step in steps if step.fences}
    own, why = {}, None
    for instance in view.instances:
        name, pod = instance.name, instance.pod
        fence = fences.standing(name)
        if name in asked and pod and not stop.own_fence(view, instance):
            own[name] = _new_fence(view, instance, pod.meta.uid)
        elif fence and (name in asked or _is_needed(view, instance, fence)):
            if lifted := _why_lift(view, instance, fence):
                why = lifted
            else:
                own[name] = fence
    if own == fences.own and all(name in fences.instances for name in own):
        return []
    return [SetFences(view.cluster, fences.with_own(own), why=why)]


def _new_fence(view: View, instance: Instance, pod: str) -> OwnFence:
    now, others = round(view.clock.now, 3), view.others(instance)
    if instance is not view.primary or not others:
        return OwnFence(pod, now)
    said = wal.answer(view, instance)
    lsn = said.lsn if said else 0

    def could_take_over(replica: Instance) -> bool:
        if lsn:
            return wal.has_caught_up(view, replica)
        # No replica gets WAL from a primary that has hung, so then that says nothing against it.
        heard = wal.answer(view, replica)
        has_hung = wal.is_out_of_reach(instance) or not copies.answers(view, instance)
        return bool(heard and heard.lsn and (heard.receiving or has_hung))

    standbys = (each.pod.meta.uid for each in others if each.pod and each.ready and could_take_over(each))
    return OwnFence(pod, now, tuple(standbys), lsn)


def _is_needed(view: View, instance: Instance, fence: OwnFence) -> bool:
    pod = instance.pod
    if pod and pod.meta.uid == fence.pod:
        return pod.meta.deleting  # if not, the stop was called off
    found = pod is not None and bool(pod.ip) and copies.answers(view, instance)
    return _guards_commits(view, instance) and not found


def _guards_commits(view: View, instance: Instance) -> bool:
    """It is the primary, it can return with its volumes, and a replica could be promoted in its place."""
    cluster = view.cluster
    returns = instance.name == cluster.current_primary and instance.complete and not instance.hosts
    return returns and bool(view.others(instance)) and not (cluster.switching or cluster.hibernated)


def _why_lift(view: View, instance: Instance, fence: OwnFence) -> Why | None:
    """For a fence that is still of use, but must not stand any longer."""
    name, pod, home = instance.name, instance.pod, instance.home
    old_pod = pod if pod and pod.meta.uid == fence.pod else None
    late = Why(
        "FenceLifted", f"{name} has not moved in time, so it is up to CloudNativePG again", warning=True
    )
    # Without its fence a pod that cannot be deleted serves again, unless its VM goes by then.
    ends = copies.deadline(instance)
    outlives = home is not None and (ends is None or ends > fence.since + STUCK_SECONDS)
    if old_pod and not old_pod.meta.deleting and (outlives or instance.elsewhere):
        return late if view.clock.elapsed(STUCK_SECONDS, fence.since) else None
    is_stopped = name == view.cluster.current_primary and (not old_pod or old_pod.meta.deleting)
    if is_stopped and (heir := _heir(view, instance, fence)):
        return Why("FenceLifted", f"{heir.name} has the last WAL of {name}, so CloudNativePG may promote it")
    # Its VM died under it. That is a failover like any other, which our fence must not hold up.
    standing_by = any(r.ready and r.pod and r.pod.meta.uid in fence.standbys for r in view.others(instance))
    if old_pod and home and not home.ready and standing_by:
        return Why("FenceLifted", f"The VM of {name} went silent, so CloudNativePG fails over", warning=True)
    if _guards_commits(view, instance) and not view.cluster.is_replica:
        return None
    # A replica cluster has no commits of its own to lose.
    limit = STUCK_SECONDS if _guards_commits(view, instance) else view.config.timeouts.instance_start
    return late if view.clock.elapsed(limit, fence.since) else None


def _heir(view: View, primary: Instance, fence: OwnFence) -> Instance | None:
    """A replica that has every commit, and time to serve. CloudNativePG promotes the most advanced one."""
    hurried = not view.clock.elapsed(STUCK_SECONDS, fence.since)
    for replica in view.others(primary):
        ends = copies.deadline(replica)
        lasts = ends is None or ends - view.clock.now >= copies.OUTLAST_SECONDS
        if replica.ready and lasts and not stop.is_stopping(view, replica):
            wal.survey(view, wal.HURRIED_SECONDS if hurried else wal.POLL_SECONDS)
            if wal.has_last_wal(view, replica, fence):
                return replica
    return None


def commits_at_risk(view: View, instance: Instance) -> Wait | None:
    """For a primary that is not back in time, while a replica that may lack its commits could serve."""
    fence, meta = view.cluster.fences.standing(instance.name), view.cluster.meta
    ready = [each for each in view.others(instance) if each.ready]
    if not (fence and ready and _guards_commits(view, instance)):
        return None
    if not view.clock.elapsed(STUCK_SECONDS, fence.since):
        return None
    best = max((said.lsn for each in ready if (said := wal.answer(view, each))), default=0)
    lost = f"at least {fence.lsn - best} bytes of WAL" if 0 < best < fence.lsn else "what the replicas lack"
    return Wait(
        Reason.COMMITS_AT_RISK,
        f"The primary, {instance.name}, is stopped, and no replica is known to have its last commits. It "
        f"stays fenced until it runs again{_why_not_back(view, instance)}. To give up {lost} and have a "
        f"replica promoted, run `kubectl annotate clusters.postgresql.cnpg.io {meta.name} "
        f"-n {meta.namespace} {FENCED_INSTANCES}-`",
    )


def _why_not_back(view: View, instance: Instance) -> str:
    if instance.pod and instance.pod.restarts and instance.vm and instance.vm.notes.untried:
        return " (it keeps crashing on its new VM: see its pod's Events and log)"
    failures = [m.spec.failure for m in view.machines if m.spec.failure and m.spec.instance == instance.name]
    return f" (its last VM failed: {max(failures, key=lambda each: each.at).message})" if failures else ""
