"""Strays: the managed VM that a shard starts by itself to replace an on-demand one of ours, and its Node."""

from collections.abc import Iterable

from cnpg_nstance import names
from cnpg_nstance.kube.nodes import DEDICATED, Node
from cnpg_nstance.nstance.nodes import node_keys
from cnpg_nstance.nstance.types import Group
from cnpg_nstance.postgres.record import Record

# A Node that looks like a stray's, but that we never saw in a group of ours, is given this long to return.
UNKNOWN_NODE_SECONDS = 300


def has_strays(group: Group, records: Iterable[Record]) -> bool:
    """Only while a VM of ours is in it: removing them could bring back a group that we are dropping."""
    ours = any(each.genuine and each.spec.mode == "instances" and not each.spec.gone for each in records)
    return ours and group.actual_size > 0 and group.size == 0


def looks_stray(node: Node) -> bool:
    """It was started from our template, and we have never marked it as a record's."""
    marked = names.NODE_RECORD_ANNOTATION in node.annotations or names.NODE_CLUSTER_LABEL in node.labels
    return node.has_taint(DEDICATED) and not marked


def is_unclaimed(node: Node, records: Iterable[Record]) -> bool:
    """Whether it looks like a stray's, and none of these records will ever use or release its VM.

    A create that was cut off leaves such a Node, and for a while a failed record that has the VM's name.
    """
    specs = (record.spec for record in records if record.genuine and record.spec.ids & node_keys(node))
    return looks_stray(node) and not any(spec.provider_id or not spec.failure for spec in specs)


def is_dead(node: Node, *, was_stray: bool, silent_seconds: float) -> bool:
    """For a Node that looks like a stray's, and whose VM neither a record nor a shard's group has."""
    return was_stray or (not node.ready and silent_seconds >= UNKNOWN_NODE_SECONDS)
