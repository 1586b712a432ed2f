"""What each VM is for. Every one gets a role, and only a surplus one is released."""

from enum import Enum, auto

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.postgres.plan.agenda import Agenda
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves.move import Stage
from cnpg_nstance.postgres.plan.observe.build import needs_a_vm
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.vms import failures
from cnpg_nstance.postgres.plan.vms.supply import Supply


class Role(Enum):
    SERVING = auto()  # an instance runs on it, or is about to
    TARGET = auto()  # of a move
    SPARE = auto()  # for an instance that CloudNativePG has yet to make
    FALLBACK = auto()  # kept for a rollback, until its instance is Ready on the new VM
    PLACEHOLDER = auto()  # it is lost, and its record keeps the instance's place and settings
    BACKOFF = auto()  # it failed, and its record keeps that in mind
    FROZEN = auto()  # the stanza has enabled: false
    OCCUPIED = auto()  # a database pod is still on it
    KEEPS_DATA = auto()  # it holds, or may hold, a volume that someone may want
    SURPLUS = auto()


IN_USE = frozenset({Role.SERVING, Role.TARGET, Role.SPARE, Role.FALLBACK})


def assign_roles(view: View, agenda: Agenda, supply: Supply) -> dict[str, Role]:
    """By machine name."""
    roles = dict.fromkeys((machine.name for machine in supply.spares), Role.SPARE)
    if view.wanted.problem and view.wants_vms and (created := view.spare_for_a_clone):
        roles[created.name] = Role.SPARE  # parameters that cannot be read cancel nothing
    for step in agenda.steps:
        move = step.move
        if move.target and step.keeps_target:
            roles[move.target.name] = Role.TARGET
        if move.source and move.stage is Stage.START:
            roles[move.source.name] = Role.FALLBACK
    for instance in view.instances:
        if spare := supply.given.get(instance.name):
            roles[spare.name] = Role.SERVING if needs_a_vm(view, instance) else Role.TARGET
        # A silent Node never confirms the end of a removed instance's pod.
        if instance.vm and not (instance.departing and instance.vm.silent):
            roles[instance.vm.name] = Role.SERVING
    # A held move counts, or a hold between two tries would wipe the failures out.
    outstanding = bool(supply.unmet or agenda.steps)
    return {
        m.name: roles.get(m.name) or _when_unused(view, m, outstanding=outstanding) for m in view.machines
    }


def _when_unused(view: View, machine: Machine, *, outstanding: bool) -> Role:
    spec = machine.spec
    if _is_missed(view, machine):
        return Role.PLACEHOLDER
    if (
        spec.failure
        and not machine.deleting
        and failures.still_counts(view, machine, outstanding=outstanding)
    ):
        return Role.BACKOFF
    if spec.gone:
        return Role.SURPLUS
    if view.cluster.stanza is Stanza.DISABLED:
        return Role.FROZEN
    if machine.pods:
        return Role.OCCUPIED
    return Role.KEEPS_DATA if machine.holds_data else Role.SURPLUS


def _is_missed(view: View, machine: Machine) -> bool:
    """The record is also how we know what became of a local volume."""
    if any(instance.stranded_on is machine for instance in view.instances):
        return True
    if not machine.spec.gone or machine.deleting or machine.spec.failure or not view.wants_vms:
        return False
    return any(
        instance.name == machine.spec.instance
        and not (instance.departing or instance.elsewhere or (instance.vm and instance.vm.joined))
        for instance in view.instances
    )
