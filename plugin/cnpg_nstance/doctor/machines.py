"""Checks that Nodes and records account for each other, and that our Nodes get their DaemonSets."""

from collections.abc import Iterator

import msgspec

from cnpg_nstance import names
from cnpg_nstance.doctor.facts import Facts
from cnpg_nstance.doctor.findings import Finding, failure, ok, warning
from cnpg_nstance.kube.nodes import DEDICATED, Node, read_node
from cnpg_nstance.kube.scheduling import Toleration
from cnpg_nstance.nstance.nodes import node_keys
from cnpg_nstance.postgres.record import Record, manifest, read_record


def our_nodes(facts: Facts) -> list[Node]:
    nodes = map(read_node, facts.nodes or ())
    return [
        node
        for node in nodes
        if names.NODE_RECORD_ANNOTATION in node.annotations or node.has_taint(DEDICATED)
    ]


def check_machines(facts: Facts) -> Iterator[Finding]:
    if facts.records is None or facts.nodes is None or facts.installation is None:
        return
    records = [read_record(obj, facts.installation) for obj in facts.records]
    problems = [
        failure(
            f"PostgresMachine {record.meta.namespace}/{record.meta.name} is Foreign: it was copied or "
            f"edited, so VM {record.spec.instance_id} is left alone.",
            f"Delete it; no VM is touched: kubectl -n {record.meta.namespace} delete pgm {record.meta.name}",
        )
        for record in records
        if not record.genuine
    ]
    problems += check_nodes(facts)
    yield from problems or [ok(f"Each of our {len(our_nodes(facts))} Nodes has its record.")]


def check_nodes(facts: Facts) -> Iterator[Finding]:
    """Finds the Nodes of ours that no record accounts for."""
    if facts.records is None or facts.installation is None:
        return
    records = [read_record(obj, facts.installation) for obj in facts.records]
    specs = [record.spec for record in records if record.genuine]
    hosts, providers = {spec.node_name for spec in specs}, {each for spec in specs for each in spec.ids}
    ids, joining = {spec.instance_id for spec in specs}, any(not (s.node_name or s.gone) for s in specs)
    for node in our_nodes(facts):
        stamped = _stamped(node, facts.installation)
        if (
            node.meta.name in hosts
            or node_keys(node) & providers
            or (stamped and stamped.spec.instance_id in ids)
        ):
            continue
        if stamped:
            yield _lost_record(node, stamped)
            continue
        has_stamp = names.NODE_RECORD_ANNOTATION in node.annotations
        what = "a record that is damaged or another cluster's" if has_stamp else "our taint but no stamp"
        message = f"Node {node.meta.name} has {what}, and no PostgresMachine accounts for it."
        if joining and not has_stamp:
            yield warning(message, "It may be a VM that is just joining: run doctor again in a minute.")
        else:
            yield failure(
                message,
                f"The plugin will never release its VM ({node.provider_id or 'no id'}). If it stays, "
                "check that it holds no data, delete the VM through its shard or cloud, then the Node.",
            )


def _stamped(node: Node, installation: str) -> Record | None:
    """A kubelet can annotate its own Node, so only a well-formed record of this very Node counts."""
    try:
        record = read_record(
            msgspec.json.decode(node.annotations[names.NODE_RECORD_ANNOTATION]), installation
        )
    except (ValueError, LookupError, TypeError, AttributeError, msgspec.MsgspecError):
        return None
    here = record.spec.node_name == node.meta.name or bool(record.spec.ids & node_keys(node))
    return record if record.genuine and here else None


def _lost_record(node: Node, record: Record) -> Finding:
    namespace = record.meta.namespace
    return failure(
        f"Node {node.meta.name} has lost its PostgresMachine {namespace}/{record.meta.name}, "
        f"so VM {record.spec.instance_id} would run for ever.",
        f"Apply the record again, in namespace {namespace}, once any Foreign one of that name is deleted. "
        f"The plugin then keeps the VM if Cluster {record.cluster} needs it, and releases it if not:",
        manifest(namespace, record.cluster, record.meta.name, record.spec),
    )


def check_daemon_sets(facts: Facts) -> Iterator[Finding]:
    if facts.daemon_sets is None:
        return
    kept_off = [
        f"{each['metadata']['namespace']}/{each['metadata']['name']}"
        for each in facts.daemon_sets
        if not any(
            msgspec.convert(toleration, Toleration).tolerates(DEDICATED)
            for toleration in each["spec"]["template"]["spec"].get("tolerations") or ()
        )
    ]
    for name in kept_off:
        yield warning(
            f"DaemonSet {name} does not tolerate our taint, so it does not run on database VMs.",
            "If they need it (network, storage, logs), give it the toleration "
            f"{{key: {names.TAINT}, operator: Exists, effect: NoSchedule}}.",
        )
    if not kept_off:
        yield ok(f"All {len(facts.daemon_sets)} tolerate our taint.")
