"""Which Node is a record's: the match by ids, settled by what only a record knows."""

from cnpg_nstance import names
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.nstance.clouds import Cloud
from cnpg_nstance.nstance.nodes import Match, match_node
from cnpg_nstance.postgres.record import Record

CLOCK_SKEW_SECONDS = 60


def is_node_of(node: Node, record: Record, zone: str) -> bool:
    """Clouds reuse both provider ids and host names, so neither is enough alone."""
    spec = record.spec
    # In groups mode the shard mints the id, and may start the VM before we store its record.
    on_demand = spec.mode == "instances"
    match = match_node(node, spec.instance_id if on_demand else "", spec.provider_id)
    if not spec.provider_id or match is Match.NONE:
        return False
    if stamp := node.annotations.get(names.NODE_RECORD_ANNOTATION):
        return f'"{spec.instance_id}"' in stamp
    if spec.node_name:
        return node.meta.name == spec.node_name and not spec.gone
    if match is Match.NAME:
        return True
    recent = node.meta.created >= record.meta.created - CLOCK_SKEW_SECONDS
    # A Proxmox VMID is a small number, which another shard hands out too.
    if spec.cloud is Cloud.PROXMOX and (node.zone not in ("", zone) or (on_demand and not recent)):
        return False
    return recent or (node.ready and not spec.gone)
