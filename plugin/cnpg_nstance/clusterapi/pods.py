"""On-demand Pods: each gets a Machine and an NstanceMachine, runs on that VM, and gives it back."""

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.bootstrap import ensure_cluster
from cnpg_nstance.clusterapi.context import RETRY, Context, Known, on_any
from cnpg_nstance.clusterapi.drain import evict_all
from cnpg_nstance.clusterapi.kinds import MACHINES, NSTANCE_MACHINES, POD_FINALIZER
from cnpg_nstance.clusterapi.objects import finalizers_of, is_deleting, status_of, title_of, uid_of
from cnpg_nstance.clusterapi.plan import pods as plan
from cnpg_nstance.clusterapi.plan.machines import choose_shard, has_valid_claim
from cnpg_nstance.kube.cache import Cache, Key
from cnpg_nstance.kube.eviction import pods_to_drain
from cnpg_nstance.kube.meta import Meta, annotations_of, condition, holds, key_of, labels_of, read_meta
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import CLAIMS, NODES, PODS, VOLUMES, Json
from cnpg_nstance.kube.scheduling import Terms, admits, admits_zone, read_terms

WORKERS = 4


class _Waiting(Exception):
    """Its arguments are the reason and the message of a Warning on the Pod."""


def _on_demand(pod: Json) -> Meta | None:
    ours = plan.group_of(pod) or POD_FINALIZER in finalizers_of(pod) or plan.is_gated(pod)
    return read_meta(pod) if ours else None


class PodController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._queue = WorkQueue[Key]()
        pods = Cache(context.api, PODS, _on_demand)
        context.caches.append(pods)
        on_any(pods, lambda pod: self._queue.add((pod.namespace, pod.name)))
        on_any(context.nstance_machines, self._machine_changed)

    async def run(self) -> None:
        await self._queue.run(self._reconcile, WORKERS)

    def _machine_changed(self, known: Known) -> None:
        if known.target:
            self._queue.add((known.meta.namespace, known.target))

    async def _reconcile(self, key: Key) -> float | None:
        context, name = self._context, await self._machine_name(key)
        # Read before the Pod: what is then found to be for another Pod is for an earlier one.
        found = {kind: await context.api.get(kind, key[0], name) for kind in (MACHINES, NSTANCE_MACHINES)}
        pod = await context.api.get(PODS, *key)
        wanted = pod is not None and plan.needs_vm(pod) and not _runs_elsewhere(pod, found[NSTANCE_MACHINES])
        holder = (key[1], uid_of(pod)) if pod and wanted else None
        in_the_way = {kind: obj for kind, obj in found.items() if obj and plan.pod_of(obj) != holder}
        for kind, obj in in_the_way.items():
            if plan.pod_of(obj)[0] == key[1]:
                await context.delete(kind, obj)
        if pod is None:
            return None
        if not wanted:
            await self._dismiss(pod)
            return None
        try:
            if in_the_way or any(obj and is_deleting(obj) for obj in found.values()):
                if plan.node_of(pod):
                    return None
                raise _Waiting("NameInUse", f"Waiting for the earlier machine {name} to go.")
            if machine := found[NSTANCE_MACHINES]:
                return await self._seat(pod, machine)
            await self._order(pod, found[MACHINES])
        except _Waiting as waiting:
            context.tell(PODS, pod, *waiting.args, warning=True)
            return RETRY
        return None

    async def _machine_name(self, pod: Key) -> str:
        ours, stock = plan.machine_name(pod[1]), plan.stock_machine_name(pod[1])
        taken_over = ours != stock and await self._context.api.get(NSTANCE_MACHINES, pod[0], stock)
        return stock if taken_over else ours

    async def _dismiss(self, pod: Json) -> None:
        """Whatever VM it had is in the care of the NstanceMachine's finalizer by now."""
        if plan.group_of(pod) and not (plan.has_ended(pod) or plan.is_pinned(pod)):
            message = (
                f"It was scheduled to Node {plan.node_of(pod)}, so it gets no VM. "
                f"Create it with the scheduling gate {kinds.ON_DEMAND}."
            )
            self._context.tell(PODS, pod, "ScheduledElsewhere", message, warning=True)
        if plan.is_gated(pod) and not plan.has_ended(pod):
            pod = await self._context.patch(PODS, pod, {"spec": plan.ungating(pod)})
        await self._context.let_go(PODS, pod, POD_FINALIZER)

    async def _order(self, pod: Json, machine: Json | None) -> None:
        context, group, instance_type = self._context, plan.group_of(pod), plan.instance_type_of(pod)
        if not group:
            raise _Waiting("Invalid", "It has lost its VM, and no longer names a group for a new one.")
        if kinds.is_database_group(group):
            raise _Waiting("Invalid", kinds.RESERVED)
        allowed = context.config.allow.instance_types
        if instance_type and allowed is not None and instance_type not in allowed:
            raise _Waiting("Invalid", f"Instance type {instance_type} is not in allow.instance_types.")
        shard = "" if machine else await self._shard_for(pod)
        await context.hold(PODS, pod, POD_FINALIZER)
        if machine is None:
            await ensure_cluster(context, key_of(pod)[0])
            machine = await context.api.create(MACHINES, plan.machine_for(pod, context.cluster, shard))
        await context.api.create(NSTANCE_MACHINES, plan.nstance_machine_for(pod, context.cluster, machine))

    async def _shard_for(self, pod: Json) -> str:
        """Empty if any will do."""
        context, group, demands = self._context, plan.group_of(pod), await self._demands(pod)
        shards = context.config.shards
        fitting = [name for name in shards if all(admits_zone(terms, shards[name].zone) for terms in demands)]
        if len(fitting) == len(shards):
            return ""
        if able := [name for name in fitting if context.inventory.group(name, group)]:
            return choose_shard(able, title_of(pod))
        raise _Waiting("NoShard", f"No shard has group {group} in a zone that suits the Pod and its volumes.")

    async def _demands(self, pod: Json) -> list[Terms]:
        """What the Pod and each of its volumes ask of a Node."""
        api, demands = self._context.api, [plan.terms_of(pod)]
        for name in plan.claims_of(pod):
            claim = await api.get(CLAIMS, key_of(pod)[0], name)
            bound = claim["spec"].get("volumeName") if claim else None
            if volume := await api.get(VOLUMES, "", bound) if bound else None:
                demands.append(read_terms(volume["spec"].get("nodeAffinity", {}).get("required")))
            elif claim is None:
                raise _Waiting("WaitingForVolume", f"Claim {name} does not exist.")
            elif not (plan.is_gated(pod) or plan.is_pinned(pod)):
                advice = f"A claim that binds late needs the scheduling gate {kinds.ON_DEMAND} on the Pod."
                raise _Waiting("WaitingForVolume", f"Claim {name} has no volume. {advice}")
        return demands

    async def _seat(self, pod: Json, machine: Json) -> float | None:
        context, name = self._context, status_of(machine).get("nodeName")
        if not is_deleting(pod):
            pod = await context.hold(PODS, pod, POD_FINALIZER)
        if kinds.POD_ANNOTATION not in annotations_of(machine) and plan.node_of(pod):
            return None  # the stock operator's, whose Node other pods may share
        node = await context.api.get(NODES, "", name) if name and has_valid_claim(machine) else None
        if node and (changes := plan.reservation(node, pod)):
            node = await context.patch(NODES, node, changes)
        if plan.node_of(pod) or (plan.is_pinned(pod) and not plan.is_gated(pod)):
            return None
        if not (node and holds(machine, "Ready")):
            ready = condition(machine, "Ready")
            if ready.get("reason") in ("NoShard", "LaunchFailed", "Invalid"):
                context.tell(PODS, pod, ready["reason"], ready["message"], warning=True)
            return None
        if not all(admits(terms, key_of(node)[1], labels_of(node)) for terms in await self._demands(pod)):
            raise _Waiting("NodeUnsuitable", f"Its selectors or volumes rule out its VM's Node, {name}.")
        # Others may have slipped on before the taint.
        others = await pods_to_drain(context.api, key_of(node)[1])
        await evict_all(context, [other for other in others if uid_of(other) != uid_of(pod)])
        if plan.is_gated(pod):
            await context.patch(PODS, pod, {"spec": plan.pinning(pod)})
        elif pod["spec"].get("schedulingGates") or node.get("spec", {}).get("unschedulable"):
            return RETRY
        else:
            binding = {
                "apiVersion": "v1",
                "kind": "Binding",
                "metadata": {"name": key_of(pod)[1], "uid": uid_of(pod)},
                "target": {"kind": "Node", "name": name},
            }
            await context.api.post(PODS, *key_of(pod), "binding", binding)
        return None


def _runs_elsewhere(pod: Json, machine: Json | None) -> bool:
    """A Pod that is on a Node cannot move, so no other VM is of use to it, even if its own is lost."""
    if not (node := plan.node_of(pod)):
        return False
    if machine is None or plan.pod_of(machine)[1] != uid_of(pod):
        return True
    # The stock operator never pinned a Pod, and taking over must not delete its VMs.
    return (
        kinds.POD_ANNOTATION in annotations_of(machine) and status_of(machine).get("nodeName", node) != node
    )
