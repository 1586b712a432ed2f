"""The scheduler's own rules, as far as we need them to know that a pod can land on a Node."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from msgspec import Struct

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.text.values import parse_quantity

HOSTNAME_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"
REGION_LABEL = "topology.kubernetes.io/region"
# AWS's other name for a zone, such as use1-az1.
ZONE_ID_LABEL = "topology.k8s.aws/zone-id"
NAME_FIELD = "metadata.name"
# Local storage drivers name the Node under keys of their own, such as topology.topolvm.io/node.
_NODE_KEY_ENDINGS = ("hostname", "node", "nodename", "nodeid", "node-id", "node-name", NAME_FIELD)
# Labels that stand for a place or a kind of machine, or that the plugin sets. New Nodes get them too.
_GROUP_KEY = re.compile(
    r"(zone|zone-id|region|location|datacenter)$|^(beta\.|node\.|node-role\.)?kubernetes\.io/(?!hostname$)"
    r"|^node-restriction\.kubernetes\.io/cnpg-|^cnpg\.nstance\.dev/",
    re.IGNORECASE,
)


class Requirement(Struct, frozen=True, gc=False):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def admits(self, value: str | None) -> bool:
        match self.operator:
            case "In" | "NotIn":
                return (value in self.values) == (self.operator == "In")
            case "Exists" | "DoesNotExist":
                return (value is not None) == (self.operator == "Exists")
        try:
            difference = int(value or "") - int(self.values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if self.operator == "Gt" else difference < 0

    def __str__(self) -> str:
        if self.operator == "In" and len(self.values) == 1:
            return f"{self.key}={self.values[0]}"
        return f"{self.key} {self.operator} {', '.join(self.values)}".rstrip()


# A Node must meet every requirement of one term. No terms admit any Node.
Terms = tuple[tuple[Requirement, ...], ...]


class Taint(Struct, frozen=True, gc=False, omit_defaults=True, rename="camel"):
    key: str
    effect: str
    value: str = ""
    time_added: str | None = None


class Toleration(Struct, frozen=True, gc=False):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.effect in ("", taint.effect)
            and (self.operator == "Exists" or self.value == taint.value)
        )


def read_terms(node_selector: Json | None, labels: Mapping[str, str] | None = None) -> Terms:
    """A required node affinity, and the labels that a Node must carry besides."""
    common = tuple(Requirement(key, "In", (value,)) for key, value in (labels or {}).items())
    terms = tuple(
        common
        + tuple(
            Requirement(each["key"], each["operator"], tuple(each.get("values") or ()))
            for each in (*term.get("matchExpressions", ()), *term.get("matchFields", ()))
        )
        for term in (node_selector or {}).get("nodeSelectorTerms", ())
    )
    return terms or ((common,) if common else ())


def admits(terms: Terms, name: str, labels: Mapping[str, str]) -> bool:
    return not unmet(terms, name, labels)


def unmet(terms: Terms, name: str, labels: Mapping[str, str]) -> list[Requirement]:
    """What the Node lacks for the term that it comes nearest to."""
    lacking = (
        [need for need in term if not need.admits(name if need.key == NAME_FIELD else labels.get(need.key))]
        for term in terms
    )
    return min(lacking, key=len, default=[])


def is_zone_key(key: str) -> bool:
    """CSI drivers bring their own keys, such as topology.ebs.csi.aws.com/zone."""
    return key.endswith("/zone")


def topology_key(term: Json) -> str:
    """Of a rule about other pods. Zones and their ids divide the Nodes alike."""
    key: str = term.get("topologyKey") or ""
    return ZONE_LABEL if key == ZONE_ID_LABEL else key


def with_zone_names(terms: Terms, zone_ids: Mapping[str, str]) -> Terms:
    """Adds what each requirement on a zone's id means for its name. An id that is not known is empty."""

    def by_name(need: Requirement) -> Requirement:
        # A zone whose id we do not know may be one of those that are asked for and not found.
        all_found = need.operator == "In" and set(need.values) <= set(zone_ids.values())
        excluded = (zone for zone, id_ in zone_ids.items() if (not need.admits(id_) if id_ else all_found))
        return Requirement(ZONE_LABEL, "NotIn", tuple(excluded))

    return tuple((*term, *(by_name(n) for n in term if n.key == ZONE_ID_LABEL)) for term in terms)


def is_extended(resource: str) -> bool:
    """Such a resource is listed by a device plugin, or by nobody if a scheduler extender manages it."""
    return "/" in resource and "kubernetes.io/" not in resource


def admits_zone(terms: Terms, zone: str) -> bool:
    return not terms or any(all(n.admits(zone) for n in term if is_zone_key(n.key)) for term in terms)


def read_requests(pod_spec: Json) -> dict[str, int]:
    """What the scheduler reserves for a pod, by resource, in thousandths."""
    sidecars: dict[str, int] = {}
    peak: dict[str, int] = {}
    for container in pod_spec.get("initContainers", ()):
        running = add_requests([sidecars, _own_requests(container)])
        if container.get("restartPolicy") == "Always":
            sidecars = running
        peak = _larger(peak, running)
    steady = add_requests([sidecars, *map(_own_requests, pod_spec.get("containers", ()))])
    overhead = read_quantities(pod_spec.get("overhead", {}))
    return add_requests([_larger(peak, steady) | _own_requests(pod_spec), overhead])


def read_quantities(amounts: Json) -> dict[str, int]:
    return {name: parse_quantity(amount) for name, amount in amounts.items()}


def add_requests(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, 0) + amount
    return total


def _own_requests(holder: Json) -> dict[str, int]:
    return read_quantities(holder.get("resources", {}).get("requests", {}))


def _larger(one: Mapping[str, int], other: Mapping[str, int]) -> dict[str, int]:
    return {name: max(one.get(name, 0), other.get(name, 0)) for name in {*one, *other}}


def may_name_a_node(key: str, value: str) -> bool:
    """Whether a label could single out a Node. A flag such as db-node=true cannot."""
    return value not in ("", "true", "false") and not _is_group_key(key)


@lru_cache(maxsize=1024)
def _is_group_key(key: str) -> bool:
    return _GROUP_KEY.search(key) is not None


def names_a_node(key: str, value: str) -> bool:
    """Whether it is also spelt as if it did. That is only a hint: see `locality.py`."""
    return key.lower().endswith(_NODE_KEY_ENDINGS) and value not in ("", "true", "false")
