"""Whether the plugin can ask the instances where their WAL is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from cnpg_nstance.cnpg.cluster import Stanza, read_cluster
from cnpg_nstance.cnpg.objects import read_pod
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, Level, failure, ok
from cnpg_nstance.commands.doctor.install import DEFAULT_NAME
from cnpg_nstance.kube.meta import labels_of
from cnpg_nstance.kube.pod_rules import read_selector, selects
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.pod_notes import wait_of
from cnpg_nstance.postgres.record import read_record
from cnpg_nstance.text.wording import listed

PORT, PORT_NAME = 8000, "status"
_NAME_LABEL = "app.kubernetes.io/name"
_NAMESPACE_LABEL = "kubernetes.io/metadata.name"


@dataclass(frozen=True)
class _End:
    """A pod at one end of the connection."""

    namespace: str
    labels: Mapping[str, str]
    namespace_labels: Mapping[str, str]
    ip: str = ""


def check_instances(facts: Facts) -> Iterator[Finding]:
    problems = [*_unanswered(facts), *_blocked(facts)]
    yield from problems
    if not problems and None not in (facts.network_policies, facts.namespaces, facts.pods, facts.clusters):
        yield ok(f"No NetworkPolicy keeps the plugin from their port {PORT}.")


def _unanswered(facts: Facts) -> Iterator[Finding]:
    records = (read_record(obj, None) for obj in facts.records or ())
    waits = {(r.meta.namespace, r.cluster, r.status.reason) for r in records}
    waits |= {(p.meta.namespace, p.cluster, wait_of(p)[1]) for p in map(read_pod, facts.pods or ())}
    for namespace, cluster, reason in sorted(waits):
        if reason == Reason.WAL_UNKNOWN:
            yield failure(
                f"An instance of Cluster {namespace}/{cluster} does not tell the plugin where its WAL is.",
                f"Let the plugin's pods reach TCP port {PORT} of the instance pods, through NetworkPolicies, "
                f"security groups and any mesh. See: cnpg-nstance status {cluster} -n {namespace}",
            )


def _blocked(facts: Facts) -> Iterator[Finding]:
    if not facts.network_policies or facts.namespaces is None:
        return
    namespaces = {each["metadata"]["name"]: labels_of(each) for each in facts.namespaces}

    def end(namespace: str, labels: Mapping[str, str], ip: str = "") -> _End:
        return _End(namespace, labels, {**namespaces.get(namespace, {}), _NAMESPACE_LABEL: namespace}, ip)

    clusters = map(read_cluster, facts.clusters or ())
    ours = {(each.meta.namespace, each.meta.name) for each in clusters if each.stanza is not Stanza.ABSENT}
    plugin = end(facts.namespace, facts.install.pod_labels if facts.install else {_NAME_LABEL: DEFAULT_NAME})
    by_namespace: dict[str, list[Json]] = {}
    for policy in facts.network_policies:
        by_namespace.setdefault(policy["metadata"]["namespace"], []).append(policy)
    found: dict[tuple[str, str, str], tuple[Json, set[str]]] = {}
    for obj in facts.pods or ():
        pod = read_pod(obj)
        if pod.meta.name != pod.instance or (pod.meta.namespace, pod.cluster) not in ours:
            continue
        instance = end(pod.meta.namespace, labels_of(obj), pod.ip)
        for direction, own, peer in (("ingress", instance, plugin), ("egress", plugin, instance)):
            if blocker := _blocker(by_namespace.get(own.namespace, []), direction, own, peer):
                key = (own.namespace, blocker["metadata"]["name"], direction)
                found.setdefault(key, (blocker, set()))[1].add(f"{pod.meta.namespace}/{pod.cluster}")
    for (namespace, name, direction), (policy, cut_off) in sorted(found.items()):
        # A warning, since not every network enforces its policies.
        yield Finding(
            Level.WARNING,
            f"NetworkPolicy {namespace}/{name} keeps the plugin from port {PORT} of the instances of "
            f"{listed(sorted(cut_off))}. Their moves will be held, and a stopped primary stays fenced.",
            "Allow it:",
            _opening(policy, direction, plugin),
        )


def _blocker(policies: list[Json], direction: str, own: _End, peer: _End) -> Json | None:
    """Policies add up: a pod that any of them selects has only the connections that one of those allows."""
    selecting = [
        each
        for each in policies
        if direction.capitalize() in each["spec"]["policyTypes"]
        and selects(read_selector(each["spec"].get("podSelector") or {}), own.labels)
    ]
    for rule in (rule for each in selecting for rule in each["spec"].get(direction) or ()):
        peers, ports = rule.get("from" if direction == "ingress" else "to"), rule.get("ports")
        admitted = not peers or any(_is_peer(each, own.namespace, peer) for each in peers)
        if admitted and (not ports or any(map(_is_status_port, ports))):
            return None
    return next(iter(selecting), None)


def _is_peer(rule: Json, namespace: str, peer: _End) -> bool:
    if block := rule.get("ipBlock"):
        # The plugin's address changes with each of its pods, so any block may be meant for it.
        return not peer.ip or (
            _is_within(peer.ip, block["cidr"])
            and not any(_is_within(peer.ip, e) for e in block.get("except", ()))
        )
    namespaces = read_selector(rule.get("namespaceSelector"))
    is_there = (
        peer.namespace == namespace if namespaces is None else selects(namespaces, peer.namespace_labels)
    )
    return is_there and selects(read_selector(rule.get("podSelector") or {}), peer.labels)


def _is_within(ip: str, cidr: str) -> bool:
    return ip_address(ip) in ip_network(cidr, strict=False)


def _is_status_port(rule: Json) -> bool:
    port: int | str = rule.get("port") or PORT
    covers = port == PORT_NAME if isinstance(port, str) else port <= PORT <= (rule.get("endPort") or port)
    return bool(covers) and rule.get("protocol", "TCP") == "TCP"


def _opening(policy: Json, direction: str, plugin: _End) -> Json:
    """It selects the same pods as that policy, so it shuts nothing that was open."""
    if direction == "ingress":
        name = {_NAME_LABEL: plugin.labels[_NAME_LABEL]} if _NAME_LABEL in plugin.labels else plugin.labels
        side, namespaces, pods = "from", {_NAMESPACE_LABEL: plugin.namespace}, dict(name)
    else:
        side, namespaces, pods = "to", {}, {"cnpg.io/podRole": "instance"}
    peer = {"namespaceSelector": {"matchLabels": namespaces}, "podSelector": {"matchLabels": pods}}
    metadata = policy["metadata"]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {
            "name": f"{metadata['name']}-cnpg-nstance-{direction}",
            "namespace": metadata["namespace"],
        },
        "spec": {
            "podSelector": policy["spec"].get("podSelector") or {},
            "policyTypes": [direction.capitalize()],
            direction: [{side: [peer], "ports": [{"port": PORT}]}],
        },
    }
