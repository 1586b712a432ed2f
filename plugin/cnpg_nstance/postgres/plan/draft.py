"""The plan while it is being made: what each step has decided, for the later ones to build on."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from msgspec import structs

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.postgres.plan.actions import Action, Amend, AskShard, Call, Why
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.settings import wanted_by
from cnpg_nstance.postgres.plan.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.record import Phase, Spec, StoredNotice, sealed

# Asking about a VM costs the shard a call to its cloud, so an unchanging answer is asked for less often.
SHORTEST_POLL = 3.5
LONGEST_POLL = 30


@dataclass(frozen=True)
class Demand:
    """An instance needs a VM."""

    instance: Instance
    planned: bool = False  # it is running, and can wait


class Draft:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.now = snapshot.now
        self.config = snapshot.config
        cluster = snapshot.cluster
        self.cluster = cluster if cluster and not cluster.meta.deleting else None
        self.stanza = self.cluster.stanza if self.cluster else Stanza.ABSENT
        self.wanted = wanted_by(snapshot)

        self.machines: list[Machine] = []  # those that we may act on
        self.usable: list[Machine] = []  # of those, the ones that are this Cluster's and may yet work
        self.instances: list[Instance] = []
        self.spares: list[Machine] = []
        self.demands: list[Demand] = []
        self.unmet = 0  # VMs that are wanted and have no record yet

        # By machine name.
        self.amendments: dict[str, Amend] = {}
        self.asked: set[str] = set()
        self.open_to: dict[str, str] = {}  # the instance whose pods its Node takes
        self.cordons: dict[str, bool] = {}  # True if the cordon has a deadline behind it
        self.phases: dict[str, Phase] = {}
        self.waits: dict[str, Wait] = {}

        self.instance_waits: dict[str, Wait] = {}
        self.cluster_waits: list[Wait] = []
        self.actions: list[Action] = []
        self.recheck: float | None = None
        self.moving = False
        self._names = {machine.name for machine in snapshot.machines}

    def do(self, *actions: Action) -> None:
        self.actions.extend(actions)

    def look_again(self, seconds: float) -> None:
        seconds = max(seconds, 0.05)
        self.recheck = seconds if self.recheck is None else min(self.recheck, seconds)

    def reached(self, moment: float) -> bool:
        """Whether the time has come. If not, we plan again when it does."""
        if self.now < moment:
            self.look_again(moment - self.now)
        return self.now >= moment

    def spec(self, machine: Machine) -> Spec:
        """With this plan's amendments."""
        amendment = self.amendments.get(machine.name)
        return amendment.spec if amendment else machine.spec

    def notice(self, machine: Machine) -> StoredNotice | None:
        return self.spec(machine).notice

    def amend(self, machine: Machine, why: Why | None = None, *, adopt: bool = False, **changes: Any) -> None:
        earlier = self.amendments.get(machine.name) or Amend(machine.record, machine.spec)
        spec = self.sealed(machine.name, structs.replace(earlier.spec, **changes))
        self.amendments[machine.name] = Amend(
            machine.record, spec, adopt or earlier.adopt, why=why or earlier.why
        )

    def sealed(self, name: str, spec: Spec) -> Spec:
        return sealed(self.snapshot.installation, self.snapshot.namespace, self.snapshot.name, name, spec)

    def new_name(self) -> str:
        """The lowest free one, so that repeating a plan collides with its own record and buys nothing."""
        name = next(n for serial in count(1) if (n := f"{self.snapshot.name}-vm{serial}") not in self._names)
        self._names.add(name)
        return name

    def ask(self, machine: Machine, call: Call, *, at_once: bool = False, why: Why | None = None) -> None:
        """One call per VM at a time, and not too often. The end of a call brings a new plan."""
        if machine.contact.busy or machine.name in self.asked:
            return
        self.asked.add(machine.name)
        last = machine.contact.sighting
        pause = min(max((last.at - last.since) / 4, SHORTEST_POLL), LONGEST_POLL)
        if at_once or self.reached(last.at + pause):
            self.do(AskShard(machine.record, call, why=why))

    def wait(self, subject: Machine | Instance, reason: Reason, message: str) -> None:
        """The first reason given stands."""
        waits = self.waits if isinstance(subject, Machine) else self.instance_waits
        waits.setdefault(subject.name, Wait(reason, message))

    def has_waited(self, machine: Machine, reason: Reason, seconds: float) -> bool:
        """Counted from the record's status, so that a restart does not start the wait again."""
        if machine.record.status.reason != reason:
            return False
        # The stored time is rounded down.
        return self.reached(machine.record.waiting_since + 1 + seconds)

    def zone(self, machine: Machine) -> str:
        return self.config.zone_of(machine.spec.shard)

    def why_leave(self, machine: Machine) -> str:
        """Why no instance should stay on this VM. Empty if it may."""
        if notice := self.notice(machine):
            return f"its VM will be deleted at {notice.deadline} ({notice.reason})"
        if machine.deleting:
            return "its PostgresMachine was deleted"
        if machine.spec.replace or machine.spec.assume_lost:
            return "a fresh VM was asked for"
        return "its VM's parameters changed" if self.wanted.outdates(machine.spec) else ""

    def others(self, instance: Instance) -> list[Instance]:
        return [other for other in self.instances if other is not instance and not other.departing]

    def is_primary(self, instance: Instance) -> bool:
        return self.cluster is not None and self.cluster.is_primary(instance.name)

    def has_healthy_primary_besides(self, instance: Instance) -> bool:
        if self.cluster is None or self.cluster.switching or self.is_primary(instance):
            return False
        return any(other.ready and self.is_primary(other) for other in self.others(instance))
