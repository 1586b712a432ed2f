"""Bringing each VM's Node to what the plan wants of it."""

from cnpg_nstance import names
from cnpg_nstance.kube.nodes import DEDICATED
from cnpg_nstance.postgres.plan.actions import EditNode, SweepNode, Why
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.snapshot import Machine
from cnpg_nstance.postgres.record import stamp

SWEEP_RETRY_SECONDS = 5


def shape(draft: Draft, machine: Machine) -> None:
    node = machine.node
    if node is None or machine.lost:
        return
    labels: dict[str, str | None] = {}
    if draft.cluster and machine in draft.usable:
        labels[names.NODE_CLUSTER_LABEL] = draft.cluster.meta.uid
    if machine.name in draft.open_to or not machine.pods:
        labels[names.NODE_INSTANCE_LABEL] = draft.open_to.get(machine.name)
    annotations: dict[str, str | None] = {
        names.NODE_RECORD_ANNOTATION: stamp(machine.record, draft.spec(machine))
    }

    taints = None
    if node.has_taint(DEDICATED) == _must_admit_unpinned(draft, machine):
        kept = tuple(
            taint for taint in node.taints if (taint.key, taint.effect) != (names.TAINT, "NoSchedule")
        )
        taints = kept if node.has_taint(DEDICATED) else (*kept, DEDICATED)
        annotations[names.NODE_UNSWEPT_ANNOTATION] = "true"

    cordon, why = None, None
    if machine.name in draft.cordons and not node.cordoned:
        cordon, why = True, Why("Cordoned", f"Cordoned Node {node.meta.name}: {draft.why_leave(machine)}")
    elif node.cordoned_by_us and machine.name not in draft.cordons and _is_wanted(draft, machine):
        cordon = False
    elif not node.cordoned:
        # Someone lifted ours. A later cordon of theirs must not pass for it.
        annotations[names.NODE_CORDON_ANNOTATION] = None

    labels = {key: value for key, value in labels.items() if node.labels.get(key) != value}
    annotations = {key: value for key, value in annotations.items() if node.annotations.get(key) != value}
    if labels or annotations or taints is not None or cordon is not None:
        # A deadline is its own proof, and leaves no time to read again.
        disturbs = bool(cordon) and not draft.cordons[machine.name]
        # A successor's label says that the pod fits there, so it too waits for a fresh read.
        disturbs |= bool(labels.get(names.NODE_INSTANCE_LABEL)) and _is_successor(draft, machine)
        draft.do(EditNode(node, labels, annotations, taints, cordon, disturbs, why=why))
    elif names.NODE_UNSWEPT_ANNOTATION in node.annotations and node.has_taint(DEDICATED):
        draft.do(SweepNode(node))
        draft.look_again(SWEEP_RETRY_SECONDS)


def _is_successor(draft: Draft, machine: Machine) -> bool:
    return any(instance.successor is machine for instance in draft.instances)


def _is_wanted(draft: Draft, machine: Machine) -> bool:
    return machine.name in draft.open_to or machine in draft.spares


def _must_admit_unpinned(draft: Draft, machine: Machine) -> bool:
    """Without our patch a pod lacks the toleration, and our taint would keep it from its local volume."""
    return any(
        instance.home is machine and instance.hosts and any(not pod.pinned_to for pod in instance.pending)
        for instance in draft.instances
    )
