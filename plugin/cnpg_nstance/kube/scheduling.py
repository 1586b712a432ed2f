"""The scheduler's own rules, as far as we need them to know that a pod can land on a Node."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.values import parse_quantity

HOSTNAME_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"
NAME_FIELD = "metadata.name"
# Local storage drivers name the Node under keys of their own, such as topology.topolvm.io/node.
_NODE_KEY_ENDINGS = ("hostname", "node", "nodename", "nodeid", "node-id", "node-name", NAME_FIELD)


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
    return not terms or any(
        all(need.admits(name if need.key == NAME_FIELD else labels.get(need.key)) for need in term)
        for term in terms
    )


def is_zone_key(key: str) -> bool:
    """CSI drivers bring their own keys, such as topology.ebs.csi.aws.com/zone."""
    return key.endswith("/zone")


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


def names_a_node(key: str, value: str) -> bool:
    """Whether a label, or a requirement of one, singles out a Node. A flag such as db-node=true does not."""
    return key.lower().endswith(_NODE_KEY_ENDINGS) and value not in ("", "true", "false")
