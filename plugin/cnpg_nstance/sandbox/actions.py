"""What the `sandbox` and `demo` commands can ask of a running sandbox."""

from contextlib import suppress
from dataclasses import asdict

from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import NAMESPACES, Json
from cnpg_nstance.sandbox.faults import EVERYTHING, Fault
from cnpg_nstance.sandbox.objects import name_of
from cnpg_nstance.sandbox.scopes import Existing, check_scope
from cnpg_nstance.sandbox.shards import Shards
from cnpg_nstance.sandbox.simulated.cloud import Vm
from cnpg_nstance.sandbox.simulation import Simulation
from cnpg_nstance.text.wording import quoted

VM_FIELDS = ("shard", "instance_id", "group", "instance_type", "node")


class Actions:
    def __init__(self, simulation: Simulation, shards: Shards) -> None:
        self._cloud = simulation.cloud
        self._api = simulation.world.api
        self._faults = simulation.world.faults
        self._shards = shards.by_name

    async def vms(self) -> list[Json]:
        return [{field: getattr(vm, field) for field in VM_FIELDS} for vm in self._cloud.live()]

    async def drain(self, nodes: list[str], deadline: float) -> None:
        vms = [self._vm(node) for node in dict.fromkeys(nodes)]
        for vm in vms:
            if not vm.instance_id:
                raise UserError(f"{vm.node} is an ordinary Node, which no shard gives notice for.")
            if not self._shards[vm.shard].running:
                raise UserError(f"The shard of {vm.node}, {vm.shard}, is down.")
        for vm in vms:
            self._cloud.reclaim_in(vm, deadline)
            with suppress(KeyError):  # the shard has deleted it since
                await self._shards[vm.shard].core.spot_notice(vm.instance_id, deadline)

    async def kill(self, node: str) -> None:
        self._cloud.kill(self._vm(node))

    async def checked_fault(self, name: str, scope: str | None, on: bool) -> list[str]:
        """Without a scope, on is for everything and off is for every scope. Returns the scopes still on."""
        fault = Fault(name)
        active = self._faults.scopes(fault)
        if scope is not None and scope not in active:
            check_scope(fault, scope, await self._existing())
        for each in [scope] if scope else [EVERYTHING] if on else active:
            self._faults.switch(fault, each, on)
        return self._faults.scopes(fault)

    async def ledger(self) -> list[Json]:
        """Every VM that was ever launched."""
        return [{**asdict(vm), "node": vm.node} for vm in self._cloud.ledger()]

    async def groups(self) -> list[Json]:
        return [
            {"shard": name, **asdict(group)}
            for name, shard in self._shards.items()
            for group in shard.core.all_groups()
        ]

    async def _existing(self) -> Existing:
        groups = {group.key for shard in self._shards.values() for group in shard.core.all_groups()}
        return Existing(
            namespaces=[name_of(each) for each in await self._api.list(NAMESPACES)],
            nodes=self._cloud.nodes(),
            vms=groups.union(*(vm.scopes for vm in self._cloud.ledger())),
        )

    def _vm(self, node: str) -> Vm:
        if not (vm := self._cloud.behind(node)):
            raise UserError(f"No live VM has the Node {quoted(node)}. `cnpg-nstance sandbox vms` lists them.")
        return vm
