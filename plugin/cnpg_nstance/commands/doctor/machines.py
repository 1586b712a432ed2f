"""Checks that Nodes and records account for each other, and that our Nodes get their DaemonSets."""

from collections.abc import Iterator

import msgspec

from cnpg_nstance import names
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, failure, ok, warning
from cnpg_nstance.kube.nodes import DEDICATED, Node, read_node
from cnpg_nstance.kube.scheduling import Toleration
from cnpg_nstance.nstance.ids import named_after
from cnpg_nstance.nstance.nodes import node_keys
from cnpg_nstance.postgres.controller.execute import ID_PREFIX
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
    # The record of a failed create names a VM that its shard does not know, and so cannot release it.
    specs = [r.spec for r in records if r.genuine and (r.spec.provider_id or not r.spec.failure)]
    hosts, providers = {spec.node_name for spec in specs}, {each for spec in specs for each in spec.ids}
    ids = {spec.instance_id for spec in specs}
    joining = any(not (spec.node_name or spec.gone or spec.failure) for spec in specs)
    for node in our_nodes(facts):
        stamped = _stamped(node, facts.installation)
        if (
            node.meta.name in hosts
            or node_keys(node) & providers
            or (stamped and stamped.spec.instance_id in ids)
        ):
            continue
        yield _lost_record(node, stamped) if stamped else _without_record(facts, node, joining=joining)


def _without_record(facts: Facts, node: Node, *, joining: bool) -> Finding:
    name, is_bare = node.meta.name, names.NODE_RECORD_ANNOTATION not in node.annotations
    if is_bare and _is_a_replacement(facts, node):
        return warning(
            f"Node {name} is of a VM that its shard started by itself, in place of one that it found dead.",
            "Nothing, if the plugin runs: it deletes that VM and its Node. Otherwise start the plugin.",
        )
    what = "our taint but no stamp" if is_bare else "a record that is damaged or another cluster's"
    message = f"Node {name} has {what}, and no PostgresMachine accounts for it."
    if is_bare and joining:
        return warning(message, "It may be a VM that is just joining: run doctor again in a minute.")
    vm = node.provider_id or named_after(name) or "no id"
    if is_bare and node.unready_since:
        return warning(
            message,
            f"It is not Ready, so a running plugin soon deletes the Node. If its VM ({vm}) is only powered "
            "off, delete that in the cloud.",
        )
    return failure(
        message,
        f"The plugin does not release such a VM ({vm}), which a create that was cut off can leave. "
        f"Check that it holds no data, delete it in the cloud, and run: kubectl delete node {name}",
    )


def _is_a_replacement(facts: Facts, node: Node) -> bool:
    shards = facts.nstance.shards.values() if facts.nstance else ()
    started = {each for shard in shards for each in shard.replacements}
    if node.provider_id:
        return not started.isdisjoint(node_keys(node))
    # On Proxmox a Node has only its name, which begins as ours do if we asked for its VM.
    return bool(started) and named_after(node.meta.name)[:3] not in ("", ID_PREFIX)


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
