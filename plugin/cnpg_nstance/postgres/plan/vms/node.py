"""Bringing each VM's Node to what the plan wants of it."""

from collections.abc import Iterator

from msgspec import Struct

from cnpg_nstance import names
from cnpg_nstance.kube.nodes import DEDICATED, HALTED
from cnpg_nstance.postgres.plan.model.actions import Action, EditNode, EvictIntruders, Stop, StopPod, Why
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.vms.roles import IN_USE, Role
from cnpg_nstance.postgres.record import Spec, stamp

EVICT_AGAIN_SECONDS = 5


class Shape(Struct, frozen=True):
    role: Role
    spec: Spec  # with all of this plan's amendments
    open_to: str | None  # the instance whose pods it takes
    cordoned: bool


def shape(view: View, machine: Machine, wanted: Shape) -> Iterator[Action]:
    node = machine.node
    if node is None or machine.lost:
        return
    yield from _evict_copies(machine)
    labels: dict[str, str | None] = {}
    if machine in view.usable:
        labels |= {**view.config.node_labels, names.NODE_CLUSTER_LABEL: _selected_uid(view, wanted)}
        labels[names.NODE_NAMESPACE_LABEL] = view.snapshot.namespace
        labels[names.NODE_CLUSTER_NAME_LABEL] = view.snapshot.name
    if wanted.open_to or not machine.pods:
        labels[names.NODE_INSTANCE_LABEL] = wanted.open_to
    # Where a cordon is refused, only the lack of the label keeps the instance's next pod away.
    refused = wanted.cordoned and not node.cordoned and not view.snapshot.can_cordon
    if refused:
        labels[names.NODE_INSTANCE_LABEL] = None
    annotations: dict[str, str | None] = {names.NODE_RECORD_ANNOTATION: stamp(machine.record, wanted.spec)}

    taints = None
    if node.has_taint(DEDICATED) == _must_admit_unpinned(view, machine):
        kept = tuple(
            taint for taint in node.taints if (taint.key, taint.effect) != (names.TAINT, "NoSchedule")
        )
        taints = kept if node.has_taint(DEDICATED) else (*kept, DEDICATED)
        annotations[names.NODE_UNSWEPT_ANNOTATION] = "true"
    if HALTED in node.taints and not machine.notes.halted:
        taints = tuple(taint for taint in (node.taints if taints is None else taints) if taint != HALTED)

    cordon, why = None, None
    if wanted.cordoned and not node.cordoned and not refused:
        cause = view.why_leave(machine) or "its VM is being released"
        cordon, why = True, Why("Cordoned", f"Cordoned Node {node.meta.name}: {cause}")
    elif node.cordoned_by_us and not wanted.cordoned and wanted.role in IN_USE:
        cordon = False
    elif not node.cordoned:
        # Someone lifted ours. A later cordon of theirs must not pass for it.
        annotations[names.NODE_CORDON_ANNOTATION] = None

    labels = {key: value for key, value in labels.items() if node.labels.get(key) != value}
    annotations = {key: value for key, value in annotations.items() if node.annotations.get(key) != value}
    if labels or annotations or taints is not None or cordon is not None:
        # Under a notice the cordon is right whatever else has changed, and there is no time to read again.
        disturbs = bool(cordon) and not machine.spec.notice
        # The label says that the pod fits there, which can depend on other pods.
        checked = wanted.role is Role.TARGET or bool(view.cluster.pod_rules)
        disturbs |= checked and bool(labels.get(names.NODE_INSTANCE_LABEL))
        yield EditNode(node, labels, annotations, taints, cordon, disturbs, why=why)
    elif names.NODE_UNSWEPT_ANNOTATION in node.annotations and node.has_taint(DEDICATED):
        view.clock.look_again(EVICT_AGAIN_SECONDS)
        yield EvictIntruders(node)


def _selected_uid(view: View, wanted: Shape) -> str:
    """A restored pod selects the UID of the Cluster that was backed up, and a selector cannot be changed."""
    waiting = (pod for each in view.instances if each.name == wanted.open_to for pod in each.pending)
    return next((pod.pinned_to for pod in waiting if pod.restoring and pod.pinned_to), view.cluster.meta.uid)


def _evict_copies(machine: Machine) -> Iterator[StopPod]:
    """One that is still being restored stays until that is done, or its volumes would be adopted empty."""
    for pod in machine.copied_pods:
        if not (pod.restoring or pod.meta.deleting):
            name = f"{pod.meta.namespace}/{pod.meta.name}"
            message = f"Deleting pod {name} from Node {pod.node}: it is a copy of one of this Cluster's pods"
            yield StopPod(pod, Stop.DELETE, why=Why("CopiedPod", message, warning=True))


def _must_admit_unpinned(view: View, machine: Machine) -> bool:
    """Without our patch a pod lacks the toleration, and our taint would keep it from its local volume."""
    return any(
        instance.home is machine and instance.hosts and any(not pod.pinned_to for pod in instance.pending)
        for instance in view.instances
    )
