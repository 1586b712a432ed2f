"""The view: one Cluster as every decision reads it."""

from dataclasses import dataclass

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.config.model import Config
from cnpg_nstance.postgres.plan.model.actions import Effect
from cnpg_nstance.postgres.plan.model.clock import Clock
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe import age
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.wanted import Wanted
from cnpg_nstance.postgres.record import Failed

# How long a cordon must stand on a VM that has itself replaced a cordoned one.
REPEATED_DRAIN = Backoff(600, 24 * 3600)


@dataclass(frozen=True)
class View:
    snapshot: Snapshot
    clock: Clock
    # For a Cluster that is gone or going, an empty one without our stanza, so that nothing is wanted.
    cluster: Cluster
    exists: bool
    wanted: Wanted
    machines: tuple[Machine, ...]  # those that we may act on, as amended
    usable: tuple[Machine, ...] = ()  # of those, the ones that are this Cluster's and may yet work
    instances: tuple[Instance, ...] = ()
    free: tuple[Machine, ...] = ()  # usable, and no instance's
    effects: tuple[Effect, ...] = ()  # what it takes to store what was observed

    @property
    def config(self) -> Config:
        return self.snapshot.config

    @property
    def wants_vms(self) -> bool:
        return self.cluster.stanza is Stanza.ENABLED and not self.cluster.hibernated

    @property
    def primary(self) -> Instance | None:
        """None while that is changing."""
        name = "" if self.cluster.switching else self.cluster.current_primary
        return next((each for each in self.instances if each.name == name and not each.departing), None)

    @property
    def members(self) -> list[Instance]:
        """The instances, without those of which only a pod is left."""
        return [instance for instance in self.instances if not instance.departing]

    @property
    def spare_for_a_clone(self) -> Machine | None:
        """The VM that a move has created for a new replica, until CloudNativePG has added that replica."""
        spares = (machine for machine in self.free if machine.notes.planned and not machine.spec.instance)
        return min(spares, key=lambda each: (self.in_evacuated_zone(each), not each.ready), default=None)

    def is_primary(self, instance: Instance) -> bool:
        """During a switchover, both the old and the new one are."""
        return self.cluster.is_primary(instance.name)

    def others(self, instance: Instance) -> list[Instance]:
        return [other for other in self.instances if other.name != instance.name and not other.departing]

    def zone(self, machine: Machine) -> str:
        return self.config.zone_of(machine.spec.shard)

    def why_leave(self, machine: Machine) -> str:
        """Why no instance should stay on this VM. Empty if it may."""
        evacuated = f"zone {self.zone(machine)} is being evacuated" if self.is_evacuated(machine) else ""
        return self.why_replace(machine) or evacuated

    def why_replace(self, machine: Machine) -> str:
        """Of those reasons, one that a new VM in the same zone would end."""
        spec = machine.spec
        if spec.notice:
            return f"its VM will be deleted at {spec.notice.deadline} ({spec.notice.reason})"
        if spec.failure:
            return "it did not become Ready on its new VM"
        if machine.deleting:
            return "its PostgresMachine was deleted"
        if spec.replace or spec.assume_lost:
            return "a fresh VM was asked for"
        if Timer.UNSTARTABLE in machine.notes.timers:
            return "it does not start on its VM"
        if not self.wanted.accepts(spec):
            return "its VM's parameters changed"
        return "someone cordoned its Node" if self.is_drained(machine) else self.why_renew(machine)

    def why_renew(self, machine: Machine) -> str:
        template, primary = machine.spec.settings.template, self.primary
        if self.wanted.is_unpatched(machine.spec):
            return f"templates.{template}.revision changed"
        too_old = age.is_too_old(self.wanted, self.clock, machine, primary.home if primary else None)
        return f"its VM has reached templates.{template}.max_age" if too_old else ""

    # Neither of these two holds of a VM before it has served: each new one might be replaced at once.
    def is_drained(self, machine: Machine) -> bool:
        """A tool that visits every Node would come to each new one too, so a repeat has to outlast it."""
        if not (self.wanted.replace_on_drain and machine.cordoned_by_others) or machine.notes.untried:
            return False
        repeats = self.recent_drains(machine)
        return not repeats or self.clock.waited(machine, Timer.CORDONED, REPEATED_DRAIN.delay(repeats - 1))

    def recent_drains(self, machine: Machine) -> int:
        is_young = self.clock.now - machine.record.meta.created < REPEATED_DRAIN.longest
        return machine.notes.drains if is_young else 0

    def is_evacuated(self, machine: Machine) -> bool:
        return self.in_evacuated_zone(machine) and not machine.notes.untried

    def in_evacuated_zone(self, machine: Machine) -> bool:
        return self.zone(machine) in self.wanted.evacuated

    def assigned(self, instance: Instance) -> list[Machine]:
        """The VMs that are the instance's and could still receive it, oldest first."""
        own = [
            machine
            for machine in self.usable
            if machine.spec.instance == instance.name
            and not (machine.deleting or machine.spec.notice)
            and self.in_reach(instance, machine)
        ]
        return sorted(own, key=lambda machine: (machine.record.meta.created, machine.name))

    def in_reach(self, instance: Instance, machine: Machine) -> bool:
        """Of the instance's network volumes."""
        # Either zone will do. A VM whose Node disagrees with the config would otherwise be replaced for ever.
        node_zone = machine.node.zone if machine.node else ""
        return instance.can_live_in(self.zone(machine)) or (
            bool(node_zone) and instance.can_live_in(node_zone)
        )

    def failures(self, how: Failed) -> list[Machine]:
        """VMs of the wanted settings that failed in this way, and that no person has dismissed."""
        return [
            machine
            for machine in self.machines
            if machine.spec.failed == how and self.wanted.would_create_again(machine) and not machine.deleting
        ]
