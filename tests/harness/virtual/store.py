"""Kubernetes objects in memory, with the API server's rules for versions, status, deletion and eviction.

Stored objects are never changed in place. Kinds go by `Resource`, of which only the path matters.
"""

import itertools
import re
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.merge_patch import merged
from cnpg_nstance.kube.ownership import OUR_MANAGER
from cnpg_nstance.kube.resources import CLAIMS, DISRUPTION_BUDGETS, NODES, PODS, STORAGE_CLASSES, VOLUMES
from cnpg_nstance.sandbox.objects import (
    annotation,
    deleting,
    finished,
    key_of,
    name_of,
    node_of,
    phase,
    ready,
)
from cnpg_nstance.text.values import format_time

CLAIM_PROTECTION = "kubernetes.io/pvc-protection"
_FINALIZER_FOR = {"Foreground": ["foregroundDeletion"], "Orphan": ["orphan"]}
_SET_BY_SERVER = ("uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds", "generation")


def kind_of(resource):
    return resource.api_version, resource.plural


@dataclass(frozen=True)
class Write:
    """What admission is shown. `old` is None for a create, and `new` for a delete."""

    verb: str  # create, update or delete
    plural: str
    subresource: str
    old: dict | None
    new: dict | None
    by_plugin: bool
    dry_run: bool

    @property
    def object(self):
        return self.new or self.old


class Store:
    def __init__(self, clock):
        self.clock = clock
        self.version = 1
        self.objects = defaultdict(dict)
        # By kind: (version, old, new).
        self.history = defaultdict(list)
        self.listeners = []
        # The UID of each pod that anyone has tried to evict.
        self.asked_to_leave = set()
        # As an admission policy would.
        self.refuses_scaling = False
        # Each is called with a Write, and refuses it by returning a status and a message.
        self.admission = []
        self._request = None
        self._serial = itertools.count(1)

    @contextmanager
    def request(self, *, by_plugin=False, dry_run=False):
        """Writes in here pass admission, and a dry run stores nothing. A test's own writes skip both."""
        self._request = by_plugin, dry_run
        try:
            yield
        finally:
            self._request = None

    def all(self, resource):
        return list(self.objects[kind_of(resource)].values())

    def get(self, resource, namespace, name):
        return self.objects[kind_of(resource)].get((namespace, name))

    def need(self, resource, namespace, name):
        if (obj := self.get(resource, namespace, name)) is None:
            raise KubeError(f'{resource.plural} "{name}" not found', 404)
        return obj

    def create(self, resource, body):
        serial = next(self._serial)
        obj = merged({"apiVersion": resource.api_version, "kind": resource.kind}, body)
        metadata = obj["metadata"]
        metadata.setdefault("name", f"{metadata.get('generateName')}{serial:05}")
        metadata.update(uid=f"00000000-0000-4000-8000-{serial:012}", generation=1)
        metadata["creationTimestamp"] = format_time(self.clock())
        dry_run = self._admit("create", resource, None, obj)
        if self.get(resource, *key_of(obj)):
            raise KubeError(f'{resource.plural} "{name_of(obj)}" already exists', 409)
        if dry_run:
            return obj
        if kind_of(resource) != kind_of(NODES):
            obj.pop("status", None)
        return self._commit(resource, None, self._with_defaults(resource, obj))

    def patch(self, resource, namespace, name, changes, subresource=""):
        return self.replace(resource, merged(self.need(resource, namespace, name), changes), subresource)

    def scale(self, resource, namespace, name, changes):
        """A Cluster's subresource."""
        if self.refuses_scaling:
            raise KubeError("denied by a policy", 403)
        replicas = changes["spec"]["replicas"]
        metadata = {"resourceVersion": changes.get("metadata", {}).get("resourceVersion")}
        changed = {"metadata": metadata, "spec": {"instances": replicas}}
        scaled = self.patch(resource, namespace, name, changed, "scale")
        metadata = {key: scaled["metadata"][key] for key in ("namespace", "name", "uid", "resourceVersion")}
        return {
            "apiVersion": "autoscaling/v1",
            "kind": "Scale",
            "metadata": metadata,
            "spec": changes["spec"],
        }

    def replace(self, resource, body, subresource=""):
        old = self.need(resource, *key_of(body))
        _require(old, body["metadata"])
        if subresource == "status":
            new = {**old, "status": body.get("status") or {}}
            return (
                new
                if self._admit("update", resource, old, new, "status")
                else self._commit(resource, old, new)
            )
        kept = {key: old["metadata"].get(key) for key in (*_SET_BY_SERVER, "resourceVersion")}
        new = merged({**body, "status": old.get("status")}, {"metadata": kept})
        if new["status"] is None:
            del new["status"]
        if deleting(old) and not set(finalizers(new)) <= set(finalizers(old)):
            raise KubeError("no new finalizers can be added if the object is being deleted", 422)
        if _tidy(new).get("spec") != old.get("spec"):
            new["metadata"]["generation"] += 1
            if new.get("spec", {}).get("instances") != old.get("spec", {}).get("instances"):
                new["metadata"]["managedFields"] = [_owner_of_instances(subresource)]
        return new if self._admit("update", resource, old, new) else self._commit(resource, old, new)

    def delete(self, resource, namespace, name, options=None):
        old, options = self.need(resource, namespace, name), options or {}
        _require(old, options.get("preconditions") or {})
        if self._admit("delete", resource, old, None) or options.get("dryRun"):
            return old
        grace = 0
        if kind_of(resource) == kind_of(PODS) and node_of(old) and not finished(old):
            grace = options.get("gracePeriodSeconds", old["spec"].get("terminationGracePeriodSeconds", 30))
        if deleting(old) and grace >= old["metadata"]["deletionGracePeriodSeconds"]:
            return old
        metadata = {
            "deletionTimestamp": format_time(self.clock() + grace),
            "deletionGracePeriodSeconds": grace,
            "generation": old["metadata"]["generation"] + (not deleting(old)),
            "finalizers": finalizers(old) + _FINALIZER_FOR.get(options.get("propagationPolicy"), []),
        }
        return self._commit(resource, old, merged(old, {"metadata": metadata}))

    def evict(self, namespace, name, options):
        pod = self.need(PODS, namespace, name)
        self.asked_to_leave.add(pod["metadata"]["uid"])
        if phase(pod) == "Running" and not deleting(pod):
            for budget in self.all(DISRUPTION_BUDGETS):
                wanted = budget["spec"]["selector"]["matchLabels"].items()
                covered = [
                    each
                    for each in self.all(PODS)
                    if key_of(each)[0] == key_of(budget)[0] and wanted <= labels(each).items()
                ]
                left = sum(ready(each) and not deleting(each) for each in covered if each is not pod)
                if pod in covered and left < budget["spec"]["minAvailable"]:
                    raise KubeError("Cannot evict pod as it would violate the pod's disruption budget.", 429)
        return self.delete(PODS, namespace, name, options)

    def _admit(self, verb, resource, old, new, subresource=""):
        """Raises the first refusal. Returns whether the write is a dry run."""
        # Taken, so that what a listener writes in turn is no part of this request.
        request, self._request = self._request, None
        if not request:
            return False
        for check in list(self.admission):
            if refusal := check(Write(verb, resource.plural, subresource, old, new, *request)):
                raise KubeError(refusal[1], refusal[0])
        return request[1]

    def _with_defaults(self, resource, obj):
        kind = kind_of(resource)
        if kind in map(kind_of, (PODS, CLAIMS, VOLUMES)):
            obj["status"] = {"phase": "Pending"}
        if kind == kind_of(PODS) and obj["spec"].get("schedulingGates"):
            gated = {"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}
            obj["status"]["conditions"] = [gated]
        if kind == kind_of(CLAIMS):
            obj["metadata"]["finalizers"] = [*finalizers(obj), CLAIM_PROTECTION]
            for each in self.all(STORAGE_CLASSES):
                if annotation(each, "storageclass.kubernetes.io/is-default-class"):
                    obj["spec"].setdefault("storageClassName", name_of(each))
        return obj

    def _commit(self, resource, old, new):
        if (new := _tidy(new)) == old:
            return old
        kind = kind_of(resource)
        self.version += 1
        new["metadata"]["resourceVersion"] = str(self.version)
        gone = deleting(new) and not finalizers(new) and not new["metadata"]["deletionGracePeriodSeconds"]
        if gone:
            del self.objects[kind][key_of(new)]
        else:
            self.objects[kind][key_of(new)] = new
        self.history[kind].append((self.version, old, None if gone else new))
        for listener in self.listeners:
            listener(kind, old, None if gone else new)
        return new


def finalizers(obj):
    return obj["metadata"].get("finalizers") or []


def labels(obj):
    return obj["metadata"].get("labels") or {}


@cache
def selector(label_selector, field_selector):
    """A predicate on objects."""
    tests = []
    for term in re.findall(r"(?:[^,(]|\([^)]*\))+", label_selector):
        if match := re.fullmatch(r"(!?)([\w./-]+)", term):
            tests.append(lambda obj, m=match: (m[2] in labels(obj)) != bool(m[1]))
        elif match := re.fullmatch(r"([\w./-]+) (in|notin) \((.*)\)", term):
            values = match[3].replace(" ", "").split(",")
            tests.append(lambda obj, m=match, v=values: (labels(obj).get(m[1]) in v) == (m[2] == "in"))
        else:
            key, operator, value = re.fullmatch(r"([\w./-]+)(!?=)=?(.*)", term).groups()
            tests.append(lambda obj, k=key, o=operator, v=value: (labels(obj).get(k) == v) == (o == "="))
    for term in filter(None, field_selector.split(",")):
        section, key, operator, value = re.fullmatch(r"(\w+)\.(\w+)(!?=)=?(.*)", term).groups()
        tests.append(
            lambda obj, s=section, k=key, o=operator, v=value: (obj.get(s, {}).get(k, "") == v) == (o == "=")
        )

    def matches(obj):
        if obj is None:
            return False
        for test in tests:  # noqa: SIM110 - twice as fast as all(), and every list and watch calls this
            if not test(obj):
                return False
        return True

    return matches


def _require(obj, wanted):
    for key in ("uid", "resourceVersion"):
        if wanted.get(key) and wanted[key] != obj["metadata"][key]:
            raise KubeError(f"{name_of(obj)} has been modified: its {key} is not {wanted[key]}", 409)


def _tidy(obj):
    """A copy without the empty lists and maps that Go leaves out. Custom resources keep their own."""
    group = obj["apiVersion"].rpartition("/")[0]
    sections = ("metadata",) if "." in group else ("metadata", "spec", "status")
    return obj | {
        section: {key: value for key, value in obj[section].items() if value not in (None, [], {})}
        for section in sections
        if section in obj
    }


def _owner_of_instances(subresource):
    """Whoever changes a field owns it. Only this one is tracked, and only the plugin uses the subresource."""
    return {
        "manager": OUR_MANAGER if subresource else "kubectl-edit",
        "operation": "Update",
        "subresource": subresource,
        "fieldsV1": {"f:spec": {"f:instances": {}}},
    }
