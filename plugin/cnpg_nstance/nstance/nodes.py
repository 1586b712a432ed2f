"""Which Node is a VM's, as far as its ids can tell."""

from collections.abc import Iterable
from enum import Enum, auto

from cnpg_nstance.kube.nodes import Node, provider_keys
from cnpg_nstance.nstance.ids import named_after


class Match(Enum):
    NAME = auto()  # certain: no instance id is used twice
    PROVIDER_ID = auto()  # likely: clouds hand these out again
    NONE = auto()


def match_node(node: Node, instance_id: str, provider_id: str) -> Match:
    """A Node that is named after an instance goes by that name. Either id may be unknown, so empty."""
    if instance_id and (name := named_after(node.meta.name)):
        return Match.NAME if name == instance_id else Match.NONE
    return Match.PROVIDER_ID if provider_id in provider_keys(node) else Match.NONE


def nodes_of(nodes: Iterable[Node], instance_id: str, provider_id: str) -> list[Node]:
    """Those that match best."""
    found: dict[Match, list[Node]] = {match: [] for match in Match}
    for node in nodes:
        found[match_node(node, instance_id, provider_id)].append(node)
    return found[Match.NAME] or found[Match.PROVIDER_ID]


def node_keys(node: Node) -> set[str]:
    """Every id that can match this Node, for an index."""
    return provider_keys(node) | {named_after(node.meta.name)} - {""}
