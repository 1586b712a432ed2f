"""Reading the pods that a Cluster's rules about other pods select."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from cnpg_nstance.cnpg.cluster import CLUSTER_LABEL, Cluster, instance_labels
from cnpg_nstance.cnpg.objects import INSTANCE_LABEL
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.meta import labels_of
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.pod_rules import Kind, Neighbours, PodRule, query_of, selects
from cnpg_nstance.kube.resources import NAMESPACES, PODS, Json
from cnpg_nstance.kube.scheduling import admits


async def read_neighbours(api: KubeApi, cluster: Cluster, nodes: Iterable[Node]) -> dict[PodRule, Neighbours]:
    by_name, found = {node.meta.name: node for node in nodes}, {}
    for rule in cluster.pod_rules:
        with suppress(Refused):  # an invalid selector, which the scheduler will name
            found[rule] = await _read(api, cluster, rule, by_name)
    return found


async def _read(api: KubeApi, cluster: Cluster, rule: PodRule, nodes: dict[str, Node]) -> Neighbours:
    meta, counts = cluster.meta, Counter[str]()
    itself = selects(rule.pods, instance_labels(meta.name)) and await _covers(api, rule, meta.namespace)
    for pod in await _selected(api, rule):
        labels, node = labels_of(pod), nodes.get(pod["spec"].get("nodeName", ""))
        ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
        # As in the scheduler, a pod that is being deleted counts for an affinity, but not for a spread.
        ended |= rule.kind is Kind.SPREAD and "deletionTimestamp" in pod["metadata"]
        if INSTANCE_LABEL in labels and (pod["metadata"]["namespace"], labels.get(CLUSTER_LABEL)) == (
            meta.namespace,
            meta.name,
        ):
            itself = True  # by a label that the Cluster hands down
        elif node and rule.key in node.labels and not ended:
            counts[node.labels[rule.key]] += 1
    eligible = (
        n
        for n in nodes.values()
        if rule.key in n.labels and admits(cluster.node_terms, n.meta.name, n.labels)
    )
    return Neighbours(counts, frozenset(node.labels[rule.key] for node in eligible), itself)


async def _selected(api: KubeApi, rule: PodRule) -> list[Json]:
    if rule.pods is None:
        return []
    scopes = rule.namespaces if rule.namespace_selector is None else ("",)
    pods = [pod for scope in scopes for pod in await api.list(PODS, scope, labels=query_of(rule.pods))]
    covered = {
        each for each in {pod["metadata"]["namespace"] for pod in pods} if await _covers(api, rule, each)
    }
    return [pod for pod in pods if pod["metadata"]["namespace"] in covered]


async def _covers(api: KubeApi, rule: PodRule, namespace: str) -> bool:
    if namespace in rule.namespaces or not rule.namespace_selector:
        return namespace in rule.namespaces or rule.namespace_selector is not None
    found = await api.get(NAMESPACES, "", namespace)
    return found is not None and selects(rule.namespace_selector, labels_of(found))
