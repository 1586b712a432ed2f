"""Whether the scheduler would put an instance's pod on a VM's Node. It only spares a vain attempt."""

import re
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.pod_rules import Kind, PodRule, is_met
from cnpg_nstance.kube.scheduling import (
    HOSTNAME_LABEL,
    Requirement,
    Taint,
    Terms,
    admits_zone,
    is_extended,
    is_zone_key,
    unmet,
)
from cnpg_nstance.nstance.clouds import Cloud
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# Our own taint is tolerated by the patch, and the cordon's has a check of its own.
_CHECKED_ELSEWHERE = (names.TAINT, "node.kubernetes.io/unschedulable")
# Kubernetes, cloud controllers and the agents of networks and storage lift these once the Node is fully up.
_STARTUP_TAINT = re.compile(r"^node\.(cloudprovider\.)?kubernetes\.io/|(not-?|un)ready|uninitiali|startup")
# Any other taint may be such a one too, for this long.
UNKNOWN_TAINT_SECONDS = 45
# For the DaemonSets that waited for a start-up taint to take their room.
SETTLE_SECONDS = 3
RECHECK_SECONDS = 10


class Lack(Enum):
    STARTING = auto()  # the VM, or something on it, has yet to come up
    NOT_READY = auto()
    CORDONED = auto()  # by someone else
    MISFIT = auto()  # the pod and the Node do not match, until a person changes one


_REASONS = {
    Lack.STARTING: Reason.NEW_VM,
    Lack.NOT_READY: Reason.NODE_NOT_READY,
    Lack.CORDONED: Reason.NODE_CORDONED,
    Lack.MISFIT: Reason.DOES_NOT_FIT,
}


class Obstacle(Struct, frozen=True):
    lack: Lack
    message: str

    @property
    def wait(self) -> Wait:
        return Wait(_REASONS[self.lack], self.message)


def wait_for(view: View, machine: Machine, found: Obstacle) -> Wait:
    """Keeps watching an obstacle that something waits for. No event tells when other pods leave a Node."""
    view.clock.look_again(RECHECK_SECONDS)
    if found.lack is Lack.MISFIT:
        view.clock.started(machine, Timer.MISFIT)
    return found.wait


def obstacle(view: View, instance: Instance, machine: Machine) -> Obstacle | None:
    """What keeps the instance's next pod off the Node, apart from our own labels and cordon."""
    node = machine.node
    if node is None or not node.ready or not machine.joined:
        if machine.joined:
            return Obstacle(Lack.NOT_READY, f"Node {machine.spec.node_name} is not Ready")
        return Obstacle(Lack.STARTING, f"Waiting for {machine.name} to join")
    name = node.meta.name
    if machine.cordoned_by_others:
        return cordoned(view, instance, machine)
    labels = {**node.labels, **view.config.node_labels}  # as they are about to be
    if lacking := [need for terms in instance.network_terms for need in unmet(terms, name, labels)]:
        message = f"The volumes of {instance.name} need the label {lacking[0]}, which Node {name} lacks"
        # A storage driver puts its own labels on once it runs there.
        if lacking[0].key not in labels and (coming := _awaited_driver(view, instance, machine)):
            return coming
        return Obstacle(Lack.MISFIT, f"{message}. Check shards.<id>.zone, and the template's labels")
    if broken := broken_rule(view, instance, machine):
        return broken
    pod = next_pod(instance)
    if pod is None:
        return None
    if too_small := _lack_of_room(view, instance, machine, node, pod):
        return too_small
    if lacking := unmet(_without_our_pin(instance, pod), name, labels):
        return Obstacle(
            Lack.MISFIT,
            f"The selector or affinity of {instance.name} needs the label {lacking[0]}, which excludes Node "
            f"{name}. Drop that rule, or have the template or node_labels in the plugin's config meet it",
        )
    if taint := untolerated_taint(instance, machine):
        return _awaited_taint(view, machine, taint) or Obstacle(
            Lack.MISFIT,
            f"{instance.name} does not tolerate the taint {taint.key} of Node {name}. Add it to the "
            "Cluster's affinity.tolerations, or fix what sets it or should lift it",
        )
    return None


def _without_our_pin(instance: Instance, pod: Pod) -> Terms:
    """We pin a pod to the host of a volume that names none. The pod of its next volume has no such pin."""

    def is_pin(need: Requirement) -> bool:
        return need.key == HOSTNAME_LABEL and need.operator == "In" and set(need.values) <= instance.hosts

    return tuple(tuple(need for need in term if not is_pin(need)) for term in pod.needs.terms)


def cordoned(view: View, instance: Instance, machine: Machine) -> Obstacle:
    """For a Node that someone else has cordoned."""
    node, namespace = machine.node_name, view.snapshot.namespace
    if machine is not instance.vm:
        remedy = f"delete PostgresMachine {machine.name} to get another"
        return Obstacle(Lack.CORDONED, f"Someone cordoned the new Node {node}. Uncordon it, or {remedy}")
    stuck = "waits for it"
    if instance.running:
        stuck = "stays there" if view.others(instance) else "cannot be evicted, so a drain does not finish"
    hint = "" if view.wanted.replace_on_drain else ", as onDrain: replace would do"
    return Obstacle(
        Lack.CORDONED,
        f"Someone cordoned Node {node}, and {instance.name} {stuck}. Run `kubectl uncordon {node}`, or move "
        f"it to a new VM with `cnpg-nstance replace {instance.name} -n {namespace}`{hint}",
    )


def still_starting(view: View, instance: Instance, machine: Machine) -> Obstacle | None:
    """Why a Node that would take the pod is not yet worth stopping a running instance for."""
    if not instance.ready or machine.node is None:
        return None
    # Even one that the pod tolerates: it says that the network or the storage is not up.
    taint = next((each for each in machine.node.taints if _is_startup_taint(each)), None)
    if found := (taint and _awaited_taint(view, machine, taint)) or _awaited_driver(view, instance, machine):
        return found
    settling = not taint and {Timer.TAINT, Timer.SETTLING} & machine.notes.timers.keys()
    if settling and not view.clock.waited(machine, Timer.SETTLING, SETTLE_SECONDS):
        return Obstacle(Lack.STARTING, f"Waiting for the DaemonSets of Node {machine.node_name}")
    return None


def _is_startup_taint(taint: Taint) -> bool:
    return taint.key not in _CHECKED_ELSEWHERE and _STARTUP_TAINT.search(taint.key) is not None


def _awaited_taint(view: View, machine: Machine, taint: Taint) -> Obstacle | None:
    """None once it has had its time."""
    limit = view.config.timeouts.node_join if _is_startup_taint(taint) else UNKNOWN_TAINT_SECONDS
    if view.clock.waited(machine, Timer.TAINT, limit):
        return None
    return Obstacle(
        Lack.STARTING, f"Waiting for the taint {taint.key} of Node {machine.node_name} to be lifted"
    )


def _awaited_driver(view: View, instance: Instance, machine: Machine) -> Obstacle | None:
    if machine.drivers is None or not (missing := instance.drivers - machine.drivers):
        return None
    what = f"storage driver {min(missing)} on Node {machine.node_name}"
    if not view.clock.waited(machine, Timer.DRIVER, view.config.timeouts.node_join):
        return Obstacle(Lack.STARTING, f"Waiting for the {what}")
    return Obstacle(
        Lack.MISFIT,
        f"{instance.name} needs the {what}, where it does not run. "
        f"Its DaemonSet has to tolerate the taint {names.TAINT}",
    )


def is_too_small(instance: Instance, machine: Machine) -> bool:
    """In cores or memory, which only another type can fix."""
    pod, node = next_pod(instance), machine.node
    if pod is None or node is None:
        return False
    return any(
        amount > node.allocatable.get(resource, amount) - machine.reserved.get(resource, 0)
        for resource, amount in _requests(instance, pod).items()
        if resource in ("cpu", "memory")
    )


def misfits(view: View, instance: Instance, machine: Machine) -> bool:
    """In a way that does not pass by itself."""
    found = obstacle(view, instance, machine)
    return found is not None and found.lack in (Lack.MISFIT, Lack.CORDONED)


def untolerated_taint(instance: Instance, machine: Machine) -> Taint | None:
    pod = next_pod(instance)
    for taint in machine.node.taints if machine.node and pod else ():
        binding = taint.effect != "PreferNoSchedule" and taint.key not in _CHECKED_ELSEWHERE
        if pod and binding and not any(toleration.tolerates(taint) for toleration in pod.needs.tolerations):
            return taint
    return None


def broken_rule(view: View, instance: Instance, machine: Machine) -> Obstacle | None:
    """One of the user's rules about other pods. On a cached read none is known, and so none is broken."""
    node = machine.node
    if node is None:
        return None
    for rule in view.snapshot.neighbours:
        # Our selector leaves the scheduler one Node, which voids a spread. So we check it, once per VM.
        if rule.kind is Kind.SPREAD and is_labelled(machine, instance):
            continue
        domain = node.labels.get(rule.key)
        if not _is_met(view, rule, _sibling_domains(view, instance, rule), domain):
            where = "has no such label" if domain is None else f"is in {domain}"
            return Obstacle(
                Lack.MISFIT,
                f"{instance.name} cannot meet its {rule} on Node {node.meta.name}, which {where}. "
                "Loosen the rule, or have the template start its VMs elsewhere and use `replace`",
            )
    return None


def zone_rules(view: View) -> list[PodRule]:
    return [rule for rule in view.snapshot.neighbours if is_zone_key(rule.key)]


def rules_against_zone(view: View, zone: str, siblings: list[str]) -> list[PodRule]:
    """`siblings` are the zones of the other instances."""
    return [rule for rule in zone_rules(view) if not _is_met(view, rule, siblings, zone)]


def open_zones(view: View) -> set[str]:
    """Those that both the `shards` parameter and the node affinity allow, less those being evacuated."""
    zones = (shard.zone for name, shard in view.config.shards.items() if name in view.wanted.shards)
    allowed = {zone for zone in zones if admits_zone(view.cluster.node_terms, zone)}
    return allowed - view.wanted.evacuated or allowed


def next_pod(instance: Instance) -> Pod | None:
    """The best guide to what the instance's next pod will ask for."""
    return next(iter(instance.pending or instance.pods), None)


def _requests(instance: Instance, pod: Pod) -> Mapping[str, int]:
    return dict(pod.needs.requests) if instance.new_requests is None else instance.new_requests


def is_labelled(machine: Machine, instance: Instance) -> bool:
    return machine.node is not None and machine.node.labels.get(names.NODE_INSTANCE_LABEL) == instance.name


def _is_met(view: View, rule: PodRule, siblings: list[str], domain: str | None) -> bool:
    neighbours = view.snapshot.neighbours[rule]
    if is_zone_key(rule.key):  # a zone counts if a VM can be had there, whatever Nodes it has now
        neighbours = replace(neighbours, domains=frozenset(open_zones(view)))
    return is_met(rule, neighbours, siblings, domain)


def _sibling_domains(view: View, instance: Instance, rule: PodRule) -> list[str]:
    """Of the instances that have their place, and of those that choose first: the primary, then by name."""

    def rank(each: Instance) -> tuple[bool, int, str]:
        return not view.is_primary(each), len(each.name), each.name

    nodes = []
    for other in view.others(instance):
        if other.running:
            nodes.append(view.snapshot.nodes.get(other.running[0].node))
        elif own := view.assigned(other):
            nodes.append(
                own[-1].node if is_labelled(own[-1], other) or rank(other) < rank(instance) else None
            )
    return [node.labels[rule.key] for node in nodes if node and rule.key in node.labels]


def _lack_of_room(view: View, instance: Instance, machine: Machine, node: Node, pod: Pod) -> Obstacle | None:
    # If we are wrong to leave a request to the scheduler, such a Cluster would lose the instance's volumes.
    at_stake = view.cluster.discards_unschedulable and instance.complete and not instance.running
    for resource, amount in _requests(instance, pod).items():
        if is_extended(resource) and resource not in view.snapshot.resources and not at_stake:
            continue  # no Node lists it, so a scheduler extender may manage it
        free = node.allocatable.get(resource, 0) - machine.reserved.get(resource, 0)
        if amount > free:
            settings = machine.spec.settings
            typed = settings.instance_type and machine.spec.cloud is not Cloud.PROXMOX
            kind = f"instance type {settings.instance_type}" if typed else f"template {settings.template}"
            return Obstacle(
                Lack.MISFIT,
                f"{instance.name} requests {in_words(resource, amount)} of {resource}, but Node "
                f"{node.meta.name} ({kind}) offers {in_words(resource, free)}. {remedy(resource, machine)}",
            )
    return None


def remedy(resource: str, machine: Machine) -> str:
    if resource.startswith("hugepages-"):
        return "The template has to reserve the huge pages"
    if resource == "ephemeral-storage":
        return "Choose a template with a larger disk"
    if is_extended(resource):
        return "It needs a VM that has it, and a device plugin that tolerates our taint"
    return "Choose a larger " + ("template" if machine.spec.cloud is Cloud.PROXMOX else "instanceType")


def in_words(resource: str, thousandths: int) -> str:
    in_bytes = thousandths and resource.startswith(("memory", "hugepages-", "ephemeral-storage"))
    return f"{thousandths // (1000 * 2**20)}Mi" if in_bytes else f"{thousandths / 1000:g}"
