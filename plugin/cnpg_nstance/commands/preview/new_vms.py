"""The VMs that the planner's supply would order, each with the earlier orders taken as filled."""

from dataclasses import replace
from itertools import count

from msgspec import structs

from cnpg_nstance.cnpg.objects import Claim
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.postgres.plan.agenda import Agenda, make_agenda
from cnpg_nstance.postgres.plan.model.actions import CreateVm
from cnpg_nstance.postgres.plan.model.reasons import Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves.move import Move
from cnpg_nstance.postgres.plan.moves.target import demand_of
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.surge.sizing import Sizing
from cnpg_nstance.postgres.plan.vms.supply import Supply, provide
from cnpg_nstance.postgres.record import Record


class NewVms:
    def __init__(self, view: View) -> None:
        self.view = view  # with every instance on the VM that it has got so far
        self.bought: list[Machine] = []
        self.counted = 0  # against the limits
        self._targets: set[Machine] = set()

    def for_instances(self) -> list[Wait]:
        """Houses those that have no VM, and adds those that CloudNativePG has yet to make."""
        supply = provide(self.view, make_agenda(self.view, []))
        spares = list(supply.spares)
        for machine in self._create(supply):
            if machine.spec.instance:
                self.settle(machine.spec.instance, machine)
            else:
                spares.append(machine)
        for name, machine in supply.given.items():
            self.settle(name, machine)
        if not self.view.cluster.surge:
            for machine in spares[: max(self.view.cluster.instances - len(self.view.members), 0)]:
                self._add_replica(machine)
        return [*supply.waits.values(), *supply.cluster_waits]

    def for_move(self, move: Move) -> Machine | Wait | None:
        """Its new VM, or why it gets none. None if it needs none."""
        # Every move that waits for a spare has the same one as its target, and only the first gets it.
        if move.target and move.target not in self._targets:
            self._targets.add(move.target)
            return move.target
        if move.newcomer is None:
            return next((each.vm for each in self.view.instances if each.extra and move.terms.outgoing), None)
        supply, name = provide(self.view, Agenda(Sizing(0), demands=(demand_of(move),))), move.instance.name
        return supply.given.get(name) or supply.waits.get(name) or self._create(supply)[0]

    def settle(self, name: str, machine: Machine) -> None:
        view = self.view
        instances = tuple(structs.replace(i, vm=machine) if i.name == name else i for i in view.instances)
        self.view = replace(view, instances=instances, free=tuple(m for m in view.free if m is not machine))

    def _add_replica(self, machine: Machine) -> None:
        """Ready, since planned moves wait for that."""
        cluster, taken = self.view.snapshot.name, {each.name for each in self.view.instances}
        name = next(name for serial in count(1) if (name := f"{cluster}-{serial}") not in taken)
        replica = Instance(name, claims=(Claim(Meta(name), cluster, name),), ready=True)
        self.view = replace(self.view, instances=(*self.view.instances, replica))
        self.settle(name, machine)

    def _create(self, supply: Supply) -> list[Machine]:
        snapshot, orders = self.view.snapshot, [each for each in supply.effects if isinstance(each, CreateVm)]
        counted = sum(order.counts for order in orders)
        if snapshot.room is not None:
            self.view = replace(self.view, snapshot=structs.replace(snapshot, room=snapshot.room - counted))
        meta = Meta("", snapshot.namespace, created=snapshot.now)
        machines = [Machine(Record(meta, snapshot.name, each.spec, notes=each.notes)) for each in orders]
        self.bought += machines
        self.counted += counted
        return machines
