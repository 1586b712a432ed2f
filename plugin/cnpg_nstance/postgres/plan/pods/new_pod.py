"""The hook's decisions on a new pod of an instance: where it stands with its VM, and what it may request."""

from collections.abc import Callable, Sequence

from cnpg_nstance import names
from cnpg_nstance.cnpg.placement import Placement
from cnpg_nstance.cnpg.sizing import Share
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.volumes import Volume
from cnpg_nstance.postgres.record import Failed, Record


def place(
    cluster_uid: str,
    instance: str,
    records: Sequence[Record],
    volumes: Sequence[Volume],
    scratch: Sequence[Volume],
    node_named: Callable[[str], Node | None],
) -> Placement:
    """`records` are the Cluster's genuine ones, and `scratch` the volumes of temporary tablespaces."""
    hosts = {host for volume in volumes for host in volume.hosts}
    own = [record for record in records if record.spec.instance == instance]
    assigned = [r for r in own if not (r.meta.deleting or r.spec.gone or r.spec.failure or r.spec.notice)]
    holders = [record for record in records if record.spec.hosts & hosts]
    sent_back = any(r.notes.fallback_node and r.spec.failed == Failed.NEVER_READY for r in own)
    # With a VM assigned, the replica is being rebuilt there, and must not come back to its old volume.
    if (hosts or sent_back) and not assigned and not holders:
        return Placement.ELSEWHERE
    if any(record.spec.gone or record.spec.assume_lost for record in holders):
        return Placement.WAITING  # a new VM with the same host name does not have the data
    if any(volume.unpinned and volume.hosts for volume in volumes):
        return Placement.WAITING  # it is pinned to the Node with its data as the gate is lifted
    nodes = filter(None, (node_named(record.spec.node_name) for record in own))
    if any(node.cordoned and not node.cordoned_by_us for node in nodes):
        return Placement.WAITING  # a drain may be under way: see `gates.py`
    for record in assigned:
        node = node_named(record.spec.node_name)
        if (
            node
            and node.ready
            and not (node.cordoned or record.notes.halted)
            and node.labels.get(names.NODE_CLUSTER_LABEL) == cluster_uid
            and node.labels.get(names.NODE_INSTANCE_LABEL) == instance
            and (not hosts or record in holders)
            and all(record.spec.hosts & volume.hosts for volume in scratch if volume.hosts)
        ):
            return Placement.READY
    return Placement.WAITING


def share(instance: str, records: Sequence[Record], node_named: Callable[[str], Node | None]) -> Share | None:
    """Of the VM that is open to the instance. If a move has opened a second one, the pod has to fit both."""
    found = [
        record.notes.share
        for record in records
        if record.spec.instance == instance and not record.spec.gone
        if (node := node_named(record.spec.node_name)) and node.ready and not node.cordoned
        if node.labels.get(names.NODE_INSTANCE_LABEL) == instance
    ]
    shares = [each for each in found if each is not None]
    if not shares or len(shares) < len(found):
        return None
    return Share(min(each.millicores for each in shares), min(each.mebibytes for each in shares))
