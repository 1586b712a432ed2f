"""NstanceMachine: one on-demand VM. Its id is stored before the shard hears of it, and outlives it."""

import asyncio
from dataclasses import dataclass, field

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.context import RESYNC, RETRY, Context, loop_time, on_intent
from cnpg_nstance.clusterapi.drain import POLL, Drain
from cnpg_nstance.clusterapi.kinds import MACHINE_FINALIZER, MACHINES, NSTANCE_MACHINES
from cnpg_nstance.clusterapi.objects import (
    Condition,
    as_reason,
    finalizers_of,
    infrastructure_name,
    is_deleting,
    not_ready,
    owner_of,
    status_of,
    title_of,
    uid_of,
)
from cnpg_nstance.clusterapi.plan.machines import (
    choose_shard,
    claim_of,
    has_valid_claim,
    shards_in,
    why_not_its_vm,
)
from cnpg_nstance.kube.cache import Key
from cnpg_nstance.kube.meta import annotations_of, holds, key_of
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import NODES, Json
from cnpg_nstance.nstance.ids import new_instance_id
from cnpg_nstance.nstance.sighting import MISSING, Seen, Sighting
from cnpg_nstance.nstance.types import Notice
from cnpg_nstance.nstance.vms import OnDemandVms, Vm

ID_PREFIX = "nsm"
WORKERS = 16
LAUNCH_BACKOFF = Backoff(1, 120)

_WAIT_REASONS = {
    Seen.STARTING: "Launching",
    Seen.ABSENT: "InstanceNotFound",
    Seen.UNREACHABLE: "ShardUnreachable",
}


@dataclass
class _Memory:
    """Losing any of this only makes us wait longer."""

    uid: str
    sighting: Sighting = field(default_factory=Sighting)
    launch: asyncio.Task[Sighting] | None = None
    asked: bool = False  # for the VM, by this process
    refusals: int = 0
    launch_after: float = 0
    drain: Drain | None = None
    notice_reason: str = ""

    def saw(self, latest: Sighting) -> Sighting:
        self.sighting = self.sighting.then(latest, loop_time())
        return self.sighting


class MachineController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._queue = WorkQueue[Key]()
        self._memories: dict[Key, _Memory] = {}
        self._launches: set[asyncio.Task[Sighting]] = set()
        on_intent(context.nstance_machines, lambda known: self._queue.add(known.key))
        on_intent(context.machines, lambda known: self._wake((known.meta.namespace, known.target)))
        context.on_node_of(context.nstance_machines, lambda known, _: self._queue.add(known.key))
        context.inventory.on_change(self._shard_changed)

    def heard(self, notice: Notice) -> None:
        for known in self._context.nstance_machines.by("vm", notice.instance_id):
            if memory := self._memories.get(known.key):
                memory.notice_reason = memory.notice_reason or notice.reason
            self._queue.add(known.key)

    async def run(self) -> None:
        try:
            await self._queue.run(self._reconcile, WORKERS)
        finally:
            for launch in self._launches:
                launch.cancel()

    def _wake(self, key: Key) -> None:
        if self._context.nstance_machines.get(*key):
            self._queue.add(key)

    def _shard_changed(self, shard: str, groups: set[str] | None) -> None:
        for known in self._context.nstance_machines.values():
            if not known.vm_ids and (groups is None or known.group in groups):
                self._queue.add(known.key)

    async def _reconcile(self, key: Key) -> float | None:
        context = self._context
        obj = await context.api.get(NSTANCE_MACHINES, *key)
        if obj is None or (is_deleting(obj) and MACHINE_FINALIZER not in finalizers_of(obj)):
            self._memories.pop(key, None)
            return None
        if key not in self._memories or self._memories[key].uid != uid_of(obj):
            self._memories[key] = _Memory(uid_of(obj))
        memory = self._memories[key]
        if context.is_paused(obj):
            return RETRY
        if not status_of(obj).get("instanceID"):
            return await self._release(obj) if is_deleting(obj) else await self._place(obj, memory)
        if not has_valid_claim(obj):
            return await self._adopt(obj)
        obj = await context.hold(NSTANCE_MACHINES, obj, MACHINE_FINALIZER)
        if holds(obj, "ServerDeleted"):
            return await self._clear_away(obj)
        if (shard := status_of(obj).get("shard", "")) not in context.shards:
            return await self._wait(obj, "ShardUnreachable", context.unconfigured(shard), RESYNC)
        return await self._tend(obj, memory, OnDemandVms(context.shards[shard]))

    async def _wait(self, obj: Json, reason: str, message: str, seconds: float = RETRY) -> float:
        await self._context.set_status(NSTANCE_MACHINES, obj, not_ready(reason, message))
        return seconds

    async def _release(self, obj: Json) -> float | None:
        await self._context.let_go(NSTANCE_MACHINES, obj, MACHINE_FINALIZER)
        return None

    async def _place(self, obj: Json, memory: _Memory) -> float:
        context, group = self._context, obj["spec"]["group"]
        if (pause := memory.launch_after - loop_time()) > 0:
            return pause
        if kinds.is_database_group(group):
            return await self._wait(obj, "Invalid", kinds.RESERVED, RESYNC)
        if obj["spec"].get("providerID"):
            advice = "It names a VM that it did not make. Remove spec.providerID to give it one of its own."
            return await self._wait(obj, "Copied", advice, RESYNC)
        # Cluster API adds the owner reference only later, so the Machine is found by what it refers to.
        machine = _machine_of(obj, await context.api.list(MACHINES, key_of(obj)[0]))
        if machine is None and (owner_of(obj, MACHINES) or kinds.CLONED_ANNOTATION in annotations_of(obj)):
            return await self._wait(obj, "WaitingForMachine", "Its Machine does not exist yet.")
        domain = machine["spec"].get("failureDomain", "") if machine else ""
        if not (allowed := shards_in(context.config, domain)):
            return await self._wait(obj, "Invalid", context.unconfigured(domain), RESYNC)
        inventory = context.inventory
        if not all(shard in inventory.groups or shard in inventory.errors for shard in allowed):
            return POLL
        if not (able := [s for s in allowed if inventory.answers(s) and inventory.group(s, group)]):
            message = f"No shard that answers has group {group}. Asked: {', '.join(sorted(allowed))}."
            return await self._wait(obj, "NoShard", message, RESYNC)
        instance_id = new_instance_id(ID_PREFIX, context.clock())
        memory.sighting = Sighting()
        await context.set_status(
            NSTANCE_MACHINES,
            await context.hold(NSTANCE_MACHINES, obj, MACHINE_FINALIZER),
            not_ready("Launching", ""),
            instanceID=instance_id,
            shard=choose_shard(able, title_of(obj), memory.refusals),
            claim=claim_of(obj, instance_id),
        )
        return 0

    async def _adopt(self, obj: Json) -> float | None:
        context = self._context
        everyone = [] if status_of(obj).get("claim") else await context.api.list(NSTANCE_MACHINES)
        if why := why_not_its_vm(obj, everyone):
            if is_deleting(obj):
                return await self._release(obj)
            await context.set_status(NSTANCE_MACHINES, obj, not_ready("Copied", why), ready=False)
            return RETRY
        # The stock operator stored an id only once the VM had been made.
        claim = claim_of(obj, status_of(obj)["instanceID"])
        await context.set_status(NSTANCE_MACHINES, obj, claim=claim, launched=True)
        return 0

    async def _tend(self, obj: Json, memory: _Memory, vms: OnDemandVms) -> float | None:
        spec, status = obj["spec"], status_of(obj)
        vm = Vm(
            status["instanceID"],
            spec["group"],
            instance_type=spec.get("instanceType", ""),
            vars=spec.get("vars", {}),
        )

        def is_gone(sighting: Sighting) -> bool:
            unseen = not (status.get("launched") or memory.asked)
            return sighting.proves_gone and not (unseen and sighting.may_yet_start)

        if launch := memory.launch:
            if not launch.done():
                return None
            memory.launch = None
            sighting = memory.saw(launch.result())
        elif is_gone(memory.sighting):
            sighting = memory.sighting  # storing what follows from it failed last time
        else:
            latest = await vms.observe(vm)
            if latest.seen is Seen.ABSENT and not (status.get("launched") or is_deleting(obj)):
                self._launch(key_of(obj), memory, vms, vm)
                return None
            sighting = memory.saw(latest)

        if is_gone(sighting):
            return await self._gone(obj, memory)
        if sighting.seen not in (Seen.ALIVE, Seen.OFF):
            reason = _WAIT_REASONS.get(sighting.seen, "ProviderError")
            message = sighting.detail or "The shard does not know the VM."
            return await self._wait(obj, reason, message, POLL if sighting.count == 1 else RETRY)
        # On GCP any failed call reads like this. If it is true, the cloud's controller deletes the Node.
        if sighting.detail == MISSING and not (is_deleting(obj) and await self._has_no_node(obj)):
            advice = "The cloud cannot find the VM. If it is gone, delete its Node and this machine."
            return await self._wait(obj, "ProviderError", advice)
        if is_deleting(obj):
            return await self._tear_down(obj, memory, vms, vm)
        return await self._publish(obj, sighting)

    async def _has_no_node(self, obj: Json) -> bool:
        status = status_of(obj)
        return not await self._context.fresh_nodes(status["instanceID"], status.get("providerID", ""))

    def _launch(self, key: Key, memory: _Memory, vms: OnDemandVms, vm: Vm) -> None:
        """In the background: a create can take minutes, and must not use up the workers."""

        def ended(task: asyncio.Task[Sighting]) -> None:
            self._launches.discard(task)
            self._queue.add(key)

        memory.launch, memory.asked = asyncio.create_task(vms.launch(vm)), True
        self._launches.add(memory.launch)
        memory.launch.add_done_callback(ended)

    async def _publish(self, obj: Json, sighting: Sighting) -> float:
        context, status = self._context, status_of(obj)
        provider_id = next(iter(sighting.provider_ids), status.get("providerID", ""))
        nodes = context.cached_nodes(status["instanceID"], provider_id)
        node = nodes[0] if len(nodes) == 1 else None
        running = sighting.detail == "running"
        if not running:
            ready = not_ready("NotRunning", f"The VM is {sighting.detail}.")
        elif node and node.ready:
            ready = Condition("Ready", True, "Running")
        else:
            ready = not_ready("WaitingForNode", "The VM runs, but has no Node that is Ready.")
        fields: Json = {"launched": True, "providerID": provider_id, "ready": running}
        if node:
            fields["nodeName"] = node.meta.name
        if node and node.provider_id:
            if obj["spec"].get("providerID") != node.provider_id:
                # First, so that a crash here cannot lead to a second VM behind the same providerID.
                obj = await context.set_status(NSTANCE_MACHINES, obj, launched=True)
                obj = await context.patch(NSTANCE_MACHINES, obj, {"spec": {"providerID": node.provider_id}})
            fields["initialization"] = {"provisioned": True}
        await context.set_status(NSTANCE_MACHINES, obj, ready, **fields)
        if node and (machine := await self._machine(obj)) and not status_of(machine).get("nodeRef"):
            await context.set_status(MACHINES, machine, nodeRef={"name": node.meta.name})
        return RESYNC if ready.holds else RETRY

    async def _tear_down(self, obj: Json, memory: _Memory, vms: OnDemandVms, vm: Vm) -> float | None:
        provider_id = next(iter(memory.sighting.provider_ids), status_of(obj).get("providerID", ""))
        obj = await self._context.set_status(NSTANCE_MACHINES, obj, launched=True, providerID=provider_id)
        memory.drain = memory.drain or Drain(self._context, vm.instance_id, provider_id)
        if wait := await memory.drain.step():
            return await self._wait(obj, "Draining", wait, POLL)
        sighting = memory.saw(await vms.destroy(vm))
        if sighting.proves_gone:
            return await self._gone(obj, memory)
        return await self._wait(obj, "Deleting", sighting.detail)

    async def _gone(self, obj: Json, memory: _Memory) -> float | None:
        context = self._context
        if status_of(obj).get("launched"):
            deleted = Condition("ServerDeleted", True, as_reason(memory.notice_reason, "ServerDeleted"))
            gone = not_ready("ServerDeleted", "The VM is gone.")
            return await self._clear_away(
                await context.set_status(NSTANCE_MACHINES, obj, deleted, gone, ready=False)
            )
        if is_deleting(obj):
            return await self._release(obj)
        # The id has no VM and may be spent. The next try takes a new one, on the next shard.
        why = memory.sighting.detail or "The shard did not start the VM."
        pause = LAUNCH_BACKOFF.delay(memory.refusals)
        memory.refusals, memory.launch_after = memory.refusals + 1, loop_time() + pause
        context.tell(NSTANCE_MACHINES, obj, "LaunchFailed", why, warning=True)
        failed = not_ready("LaunchFailed", why)
        await context.set_status(NSTANCE_MACHINES, obj, failed, instanceID=None, shard=None, claim=None)
        return pause

    async def _clear_away(self, obj: Json) -> float | None:
        """The VM is gone, so its Node and its Machine go too."""
        context, status = self._context, status_of(obj)
        for node in await context.fresh_nodes(status["instanceID"], status.get("providerID", "")):
            # The provider's id may be another VM's by now.
            if node.meta.name == status.get("nodeName", node.meta.name):
                await context.api.delete(NODES, "", node.meta.name, uid=node.meta.uid)
        if is_deleting(obj):
            return await self._release(obj)
        if machine := await self._machine(obj):
            await context.delete(MACHINES, machine)
        await context.delete(NSTANCE_MACHINES, obj)
        return 0

    async def _machine(self, obj: Json) -> Json | None:
        known = self._context.machines.by("target", key_of(obj))
        if owner := owner_of(obj, MACHINES):
            machine = await self._context.api.get(MACHINES, key_of(obj)[0], owner["name"])
            return machine if machine and uid_of(machine) == owner["uid"] else None
        return _machine_of(obj, await self._context.read(MACHINES, known))


def _machine_of(obj: Json, machines: list[Json]) -> Json | None:
    owner, name = owner_of(obj, MACHINES).get("uid"), key_of(obj)[1]
    return next(
        (m for m in machines if uid_of(m) == owner or infrastructure_name(m, NSTANCE_MACHINES) == name), None
    )
