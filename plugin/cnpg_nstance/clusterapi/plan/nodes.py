"""Which Node is a VM's."""

from collections.abc import Iterable

from cnpg_nstance.kube.nodes import Node, provider_keys
from cnpg_nstance.nstance.ids import is_instance_id


def node_keys(node: Node) -> set[str]:
    return provider_keys(node) | {_named_after(node)} - {""}


def nodes_of(nodes: Iterable[Node], instance_id: str, provider_id: str) -> list[Node]:
    """Proxmox hands out its ids again, so a Node that is named after an instance goes by that name."""
    named, others = [], []
    for node in nodes:
        if instance_id and (name := _named_after(node)):
            if name == instance_id:
                named.append(node)
        elif provider_id in provider_keys(node):
            others.append(node)
    return named or others


def _named_after(node: Node) -> str:
    host = node.meta.name.partition(".")[0]
    return host if is_instance_id(host) else ""
