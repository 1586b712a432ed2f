"""Which Node is a VM's."""

from collections.abc import Iterable

from cnpg_nstance.kube.nodes import Node, provider_keys
from cnpg_nstance.nstance.ids import named_after


def node_keys(node: Node) -> set[str]:
    return provider_keys(node) | {named_after(node.meta.name)} - {""}


def nodes_of(nodes: Iterable[Node], instance_id: str, provider_id: str) -> list[Node]:
    """Proxmox hands out its ids again, so a Node that is named after an instance goes by that name."""
    named, others = [], []
    for node in nodes:
        if instance_id and (name := named_after(node.meta.name)):
            if name == instance_id:
                named.append(node)
        elif provider_id in provider_keys(node):
            others.append(node)
    return named or others
