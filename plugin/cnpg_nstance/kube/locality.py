"""Which Node has a volume's data, where its affinity does not give a host name.

A label's key proves nothing: topology.topolvm.io/node singles out one Node, and openebs.io/csi-node is on all
of them. So the Nodes that carry the label decide.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec.structs import replace

from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, REGION_LABEL, ZONE_LABEL, names_a_node
from cnpg_nstance.kube.volumes import Source, Volume

# How many Nodes are looked at to learn what a label's key is used for.
_SAMPLE = 50


class Nodes(Protocol):
    def carrying(self, key: str, value: str | None = None) -> list[Node]:
        """Those with the label. Without a value, with any value of it."""

    def count(self, key: str, value: str) -> int: ...

    def is_name(self, name: str) -> bool:
        """Whether a Node has, or is known to have had, this name."""


class NodeList:
    """`Nodes`, for a caller that has listed them all."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._nodes = list(nodes)

    def carrying(self, key: str, value: str | None = None) -> list[Node]:
        return [node for node in self._nodes if key in node.labels and value in (None, node.labels[key])]

    def count(self, key: str, value: str) -> int:
        return len(self.carrying(key, value))

    def is_name(self, name: str) -> bool:
        return any(node.meta.name == name for node in self._nodes)


def locate(
    volume: Volume,
    nodes: Nodes,
    used_on: Callable[[], frozenset[str]] = frozenset,
    peers: Callable[[], Iterable[Node]] = tuple,
    *,
    confined: bool = False,
) -> Volume:
    """The volume with `hosts` filled in, or with `maybe_on` where that cannot be told.

    `used_on` gives the names of the Nodes that have used it. `peers` gives Nodes that were created like those
    and in the same zone: if such a Node has another value of a label, no new one will have the same.
    `confined` says that such a Node has shown that before.
    """
    on_host = volume.source is Source.HOST
    if volume.hosts:
        if on_host and len(volume.hosts) > 1 and (used := used_on()):
            return replace(volume, hosts=used, inferred=True, unpinned=True)
        return volume
    labels = [label for label in volume.labels if nodes.count(*label) <= 1]
    if named := {value for key, value in labels if _is_a_name(key, value, nodes)}:
        return locate(replace(volume, hosts=frozenset(named)), nodes, used_on)
    labels = [(key, value) for key, value in labels if not _is_shared(key, nodes)]
    admitted = {node.meta.name for key, value in labels for node in nodes.carrying(key, value)}
    if on_host:
        hosts = used_on() or (admitted if len(admitted) == 1 else ())
        return replace(volume, hosts=frozenset(hosts), inferred=True, unpinned=admitted != hosts or not hosts)
    if volume.source is Source.NETWORK or not labels or len(admitted) > 1:
        return volume
    hosts = frozenset(admitted) or used_on() or frozenset(value for _, value in labels)
    # A new VM shows whether the volume follows. An instance on someone else's Node is not put to that test.
    foreign = any(not node.is_ours for key, value in labels for node in nodes.carrying(key, value))
    if confined or foreign or any(_differs(key, value, nodes, peers) for key, value in labels):
        return replace(volume, hosts=hosts, inferred=True)
    return replace(volume, maybe_on=hosts, inferred=True)


def _is_a_name(key: str, value: str, nodes: Nodes) -> bool:
    return nodes.is_name(value) or any(
        node.labels[key] in (node.meta.name, node.labels.get(HOSTNAME_LABEL))
        for node in nodes.carrying(key)[:_SAMPLE]
    )


def _is_shared(key: str, nodes: Nodes) -> bool:
    """Two Nodes have the same value of it, or it only repeats a zone or a region."""
    return any(
        node.labels[key] in (node.labels.get(ZONE_LABEL), node.labels.get(REGION_LABEL))
        or nodes.count(key, node.labels[key]) > 1
        for node in nodes.carrying(key)[:_SAMPLE]
    )


def _differs(key: str, value: str, nodes: Nodes, peers: Callable[[], Iterable[Node]]) -> bool:
    """Nodes in different zones may differ only by that, unless the key says that it is about a Node."""
    others = nodes.carrying(key) if names_a_node(key, value) else peers()
    return any(node.labels.get(key, value) != value for node in others)
