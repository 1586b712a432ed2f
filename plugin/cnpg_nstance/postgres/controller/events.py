"""The Events and log lines about a Cluster. They name VMs by instance id, since record names are reused."""

import logging
import re
from collections.abc import Sequence

from cnpg_nstance.cnpg.objects import Member, Pod
from cnpg_nstance.kube.events import Events
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.nstance.types import ShardFault
from cnpg_nstance.postgres.controller.caches import Caches
from cnpg_nstance.postgres.plan.model import actions as do
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.telemetry.logs import about_cluster, about_vm

log = logging.getLogger(__name__)

_NAME = re.compile(r"[a-z0-9]+(?:[-.]+[a-z0-9]+)*")


class Announcer:
    def __init__(self, events: Events, caches: Caches) -> None:
        self._events, self._caches = events, caches

    def done(self, snapshot: Snapshot, action: do.Action) -> None:
        vms = subject_vms(snapshot, action)
        # The executor has minted the id just now.
        if isinstance(action, do.CreateVm) and (
            new := self._caches.records.get(snapshot.namespace, action.name)
        ):
            vms = [new.spec.instance_id]
        with about_vm(*vms):
            log.debug("done: %s", action)
        self.tell(snapshot, action.why, vms, _occasion(action))

    def tell(
        self, snapshot: Snapshot, why: do.Why | None, vms: Sequence[str] = (), occasion: str = ""
    ) -> None:
        """Beside `vms`, it is about those that its message names."""
        if why is not None:
            cluster = snapshot.cluster.meta if snapshot.cluster else None
            self._emit(cluster, why, _with_named(snapshot.machines, why.message, vms), occasion)

    def shard_fault(self, cluster: Meta, fault: ShardFault) -> None:
        why = do.Why("ShardError", f"Shard {fault.shard} reports: {fault.error}", warning=True)
        with about_cluster(cluster.namespace, cluster.name):
            self._emit(cluster, why, [fault.instance_id] if fault.instance_id else [], "")

    def _emit(self, cluster: Meta | None, why: do.Why, vms: Sequence[str], occasion: str) -> None:
        level, ending = logging.WARNING if why.warning else logging.INFO, _ending(why, vms)
        with about_vm(*vms):
            log.log(level, "%s: %s%s", why.reason, why.message, ending)
        if cluster:
            self._events.emit(
                CLUSTERS,
                cluster,
                why.reason,
                why.message,
                warning=why.warning,
                ending=ending,
                occasion=occasion,
            )


def subject_vms(snapshot: Snapshot, action: do.Action) -> list[str]:
    """The instance ids of the VMs that an action is done to, or done on."""
    match action:
        case do.Amend() | do.Release() | do.Forget() | do.Report() | do.AskShard():
            return [action.record.spec.instance_id]
        case do.Reissue():
            return [action.spec.instance_id]
        case do.EditNode() | do.EvictIntruders() | do.EvictGuests() | do.DeleteNode():
            return _on_node(snapshot, action.node.meta.name)
        case do.DeleteAttachment():
            return _on_node(snapshot, action.attachment.node)
        case do.LiftGate() | do.AnnotatePod() | do.StopPod() | do.DisownPod():
            return _of_member(snapshot, action.pod)
        case do.DeleteJob():
            return _of_member(snapshot, action.job)
        case do.DeleteClaim():
            return _of_member(snapshot, action.claim)
    return []


def _on_node(snapshot: Snapshot, node: str) -> list[str]:
    return [m.spec.instance_id for m in snapshot.machines if node and m.node_name == node]


def _of_member(snapshot: Snapshot, member: Member) -> list[str]:
    if isinstance(member, Pod) and member.node:
        return _on_node(snapshot, member.node)
    return [m.spec.instance_id for m in snapshot.machines if m.spec.instance == member.instance]


def _with_named(machines: Sequence[Machine], message: str, vms: Sequence[str]) -> list[str]:
    """A message that is about no VM otherwise is about those of the instances that it names."""
    words = set(_NAME.findall(message))
    named = [m.spec.instance_id for m in machines if words & {m.name, m.node_name, m.spec.instance_id}]
    of_instances = [m.spec.instance_id for m in machines if m.spec.instance in words]
    return list(dict.fromkeys([*vms, *named])) or of_instances


def _ending(why: do.Why, vms: Sequence[str]) -> str:
    unsaid = [f"VM {vm}" for vm in vms if vm not in why.message]
    return f" ({', '.join(unsaid)})" if unsaid else ""


def _occasion(action: do.Action) -> str:
    """What tells a step that is taken again from a retry, or from a wait that comes and goes."""
    match action:
        case do.Amend():
            return action.record.meta.version
        case do.EditNode():
            return action.node.meta.version
        case do.StopPod():
            return action.pod.meta.uid
        case do.PausePooler() | do.ResumePooler():
            return action.pooler.meta.version
        case do.SetFences() | do.SetSurge() | do.Scale() | do.EndEvacuation():
            return action.cluster.meta.version
    return ""
