"""Who is primary: roles, failover, and the switchover away from a draining Node."""

from collections.abc import Callable
from datetime import datetime

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import (
    INSTANCE_LABEL,
    active,
    deleting,
    fenced,
    is_replica_cluster,
    key_of,
    label,
    node_of,
    ready,
    synchronous,
    taint_keys,
)
from cnpg_nstance.sandbox.simulated.postgres import Report
from cnpg_nstance.sandbox.standin.visit import Instance, Phase, Stop, Visit, of_instance

_DRAIN_TAINTS = {
    "node.kubernetes.io/unschedulable",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
}


def drain_marks(node: Json | None) -> set[str]:
    """Empty unless the Node is being drained."""
    if not node:
        return set()
    return taint_keys(node) & _DRAIN_TAINTS | ({"cordon"} if node["spec"].get("unschedulable") else set())


async def await_promotion(visit: Visit) -> None:
    if visit.current_primary not in ("", visit.target_primary):
        for pod in of_instance(visit.pods, visit.current_primary):
            await visit.set_role(visit.world.pods, pod, "unhealthy")
        raise Stop(1)


async def poll(visit: Visit, ask: Callable[[Json], Report | None]) -> None:
    instances = [Instance(pod, ask(pod)) for pod in visit.pods if active(pod)]
    visit.instances = sorted(instances, key=_rank)
    await visit.set_status(
        instancesReportedState={
            each.name: {
                "isPrimary": bool(each.report and each.report.is_primary),
                "ip": each.pod["status"]["podIP"],
            }
            for each in instances
        }
    )
    if visit.current_primary:
        claims = [each for each in visit.claims if not deleting(each)]
        for cache, objects in (
            (visit.world.claims, claims),
            (visit.world.pods, [each.pod for each in instances]),
        ):
            for obj in objects:
                leads = label(obj, INSTANCE_LABEL) == visit.current_primary
                await visit.set_role(cache, obj, "primary" if leads else "replica")
    if not instances:
        return
    # The kubelet has the last word on whether an instance is up.
    best = visit.instances[0]
    silent = [each.name for each in instances if ready(each.pod) and not each.report]
    if (best.report and not ready(best.pod)) or visit.current_primary in silent:
        raise Stop


def _rank(instance: Instance) -> tuple[bool, bool, int, str]:
    """The primary first, then the most advanced replica. Those that gave no answer come last."""
    report = instance.report
    return not report, not (report and report.is_primary), -report.lsn if report else 0, instance.name


async def elect(visit: Visit) -> None:
    if not visit.instances or fenced(visit.cluster, visit.current_primary):
        return
    if (
        visit.status.get("phase") == Phase.IN_PLACE_RESTART
        and visit.instances[0].name == visit.current_primary
    ):
        return
    if visit.status.get("phase") == Phase.PRIMARY_RESTART:
        if visit.count("readyInstances") == visit.spec["instances"]:
            await visit.set_phase(Phase.HEALTHY)
        return
    best = visit.instances[0]
    if best.name == visit.current_primary and best.report and _draining(visit, best):
        await _switch_away(visit, best)
    elif is_replica_cluster(visit.cluster):
        # A designated primary is replaced only once its pod no longer runs.
        if all(each.name != visit.target_primary for each in visit.instances):
            await _fail_over(visit, best)
    elif best.name != visit.target_primary and best.report:
        await _fail_over(visit, best)
    await visit.set_status(currentPrimaryFailingSinceTimestamp=None)


def _draining(visit: Visit, instance: Instance) -> bool:
    return bool(drain_marks(visit.world.nodes.get("", node_of(instance.pod))))


async def _switch_away(visit: Visit, primary: Instance) -> None:
    """Sets no timer when it finds no candidate: the next try needs an event."""
    others = [each for each in visit.instances if node_of(each.pod) != node_of(primary.pod)]
    wanted = visit.spec["instances"]
    # A Terminating pod counts as neither Ready nor failed, so it holds the switchover up until it is gone.
    complete = visit.count("readyInstances") == wanted and len(others) >= wanted - 1
    if not complete and "failed" not in visit.status.get("instancesStatus", {}):
        return
    for each in others:
        if ready(each.pod) and each.streaming and not _draining(visit, each):
            reason = f"Switching over to {each.name}: Node {node_of(primary.pod)} is being drained"
            await visit.choose_primary(each.name, Phase.SWITCHOVER, reason)
            raise Stop(1)


async def _fail_over(visit: Visit, best: Instance) -> None:
    if delay := visit.spec.get("failoverDelay"):
        since = visit.status.get("currentPrimaryFailingSinceTimestamp") or visit.world.timestamp()
        await visit.set_status(currentPrimaryFailingSinceTimestamp=since)
        if visit.world.clock() < datetime.fromisoformat(since).timestamp() + delay:
            raise Stop(1)
    if not is_replica_cluster(visit.cluster) and not _has_quorum(visit):
        return
    reason = f"Failing over from {visit.current_primary}"
    if any(each.streaming for each in visit.instances if each.name != visit.current_primary):
        # CloudNativePG also sets the target to "pending" and back on every pass, for as long as this lasts.
        await visit.set_phase(Phase.FAILOVER, reason)
        raise Stop(1)
    if visit.target_primary == visit.current_primary and not is_replica_cluster(visit.cluster):
        await visit.choose_primary("pending", Phase.FAILOVER, reason)
    await visit.choose_primary(best.name, Phase.FAILOVER, f"{reason} to {best.name}")
    raise Stop(1)


def _has_quorum(visit: Visit) -> bool:
    """With `failoverQuorum`, whether one of the Ready replicas is sure to have every acknowledged commit."""
    if not synchronous(visit.cluster).get("failoverQuorum"):
        return True
    status = (visit.world.quorums.get(*key_of(visit.cluster)) or {}).get("status", {})
    standbys = set(status.get("standbyNames", ()))
    unheard = standbys - {each.name for each in visit.instances if each.report and ready(each.pod)}
    return bool(standbys) and len(unheard) < status.get("standbyNumber", 0)
