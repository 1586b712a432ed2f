"""A pod's hard rules about other pods: required affinity, required anti-affinity, and spread."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import Requirement, topology_key

# Every requirement must hold, so an empty one selects all.
Selector = tuple[Requirement, ...]


class Kind(StrEnum):
    AFFINITY = "required pod affinity"
    ANTI_AFFINITY = "required pod anti-affinity"
    SPREAD = "topology spread constraint"


class PodRule(Struct, frozen=True, gc=False):
    kind: Kind
    key: str  # the Node label whose values are the domains
    pods: Selector | None  # None selects no pod
    namespaces: tuple[str, ...]
    namespace_selector: Selector | None = None  # further namespaces
    max_skew: int = 1
    min_domains: int = 1

    def __str__(self) -> str:
        return f"{self.kind} on {self.key}" + (f" for the pods {query_of(self.pods)}" if self.pods else "")


class Neighbours(Struct, frozen=True):
    """The pods that a rule selects, apart from the instances that we place ourselves."""

    counts: Mapping[str, int] = {}  # by domain
    domains: frozenset[str] = frozenset()  # all that some Node offers the pod
    selects_itself: bool = False


def read_rule(kind: Kind, term: Json, namespace: str, pod_labels: Mapping[str, str]) -> PodRule:
    pods, further = read_selector(term.get("labelSelector")), read_selector(term.get("namespaceSelector"))
    if pods is not None:
        for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")):
            keys = [key for key in term.get(field) or () if key in pod_labels]
            pods += tuple(Requirement(key, operator, (pod_labels[key],)) for key in keys)
    return PodRule(
        kind,
        topology_key(term),
        pods,
        tuple(term.get("namespaces") or ([namespace] if further is None else ())),
        further,
        term.get("maxSkew", 1),
        term.get("minDomains", 1),
    )


def selects(selector: Selector | None, labels: Mapping[str, str]) -> bool:
    return selector is not None and all(each.admits(labels.get(each.key)) for each in selector)


def query_of(selector: Selector) -> str:
    """In the form that the API server and kubectl take."""

    def text(each: Requirement) -> str:
        if each.operator in ("Exists", "DoesNotExist"):
            return each.key if each.operator == "Exists" else f"!{each.key}"
        if len(each.values) == 1:
            return f"{each.key}{'=' if each.operator == 'In' else '!='}{each.values[0]}"
        return f"{each.key} {each.operator.lower()} ({','.join(each.values)})"

    return ",".join(map(text, selector))


def is_met(rule: PodRule, neighbours: Neighbours, siblings: list[str], domain: str | None) -> bool:
    """`siblings` are the domains of the other instances. `domain` is None for a Node without the label."""
    counts = Counter(neighbours.counts) + Counter(siblings if neighbours.selects_itself else ())
    if domain is None:
        return rule.kind is Kind.ANTI_AFFINITY
    match rule.kind:
        case Kind.AFFINITY:
            # The first pod of a group that wants to be together may go anywhere.
            return counts[domain] > 0 or (neighbours.selects_itself and not counts)
        case Kind.ANTI_AFFINITY:
            return counts[domain] == 0
        case Kind.SPREAD:
            domains = neighbours.domains | {domain}
            least = min(counts[each] for each in domains) if len(domains) >= rule.min_domains else 0
            return counts[domain] + neighbours.selects_itself - least <= rule.max_skew


def read_selector(selector: Json | None) -> Selector | None:
    if selector is None:
        return None
    return (
        *(Requirement(key, "In", (value,)) for key, value in (selector.get("matchLabels") or {}).items()),
        *(
            Requirement(each["key"], each["operator"], tuple(each.get("values") or ()))
            for each in selector.get("matchExpressions") or ()
        ),
    )
