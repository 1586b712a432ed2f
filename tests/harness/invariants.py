"""Watches a namespace from outside the plugin, and checks the product's promises over its whole history.

All kinds share etcd's revision counter, so replaying the events by resourceVersion gives their true order,
however late a watch delivered them.
"""

import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress

import urllib3

from cnpg_nstance import names
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.meta import holds, labels_of
from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, NODES, PODS, POSTGRES_MACHINES, VOLUMES
from cnpg_nstance.sandbox import objects
from cnpg_nstance.sandbox.objects import TABLESPACE_LABEL
from tests.harness.wait import wait_for

WATCHED = (CLUSTERS, PODS, CLAIMS, POSTGRES_MACHINES, NODES, VOLUMES)
INSTANCE = "cnpg.io/instanceName"


def version(obj):
    return int(obj["metadata"]["resourceVersion"])


def is_instance_pod(pod):
    return labels_of(pod).get("cnpg.io/podRole") == "instance"


def serves(pod):
    return holds(pod, "Ready") and "deletionTimestamp" not in pod["metadata"]


class Watcher:
    def __init__(self, sandbox, namespace):
        self.sandbox, self.namespace = sandbox, namespace
        # A test that does one of these on purpose says so here.
        self.allow_attached = False
        self.allow_claim_deletion = False
        self._earlier_vms = len(sandbox.ledger())
        self._events = []
        self._seen = Counter()
        self._stopping = threading.Event()
        self._failure = None
        for resource in WATCHED:
            listed = sandbox.kube.request("GET", resource.path(namespace))
            self._events += [(version(obj), resource, "ADDED", obj, 0) for obj in listed["items"]]
            self._seen[resource] = version(listed)
            threading.Thread(target=self._follow, args=(resource,), daemon=True).start()

    def stop(self):
        self._stopping.set()

    def ledger(self):
        """The VMs launched since the watch began."""
        return self.sandbox.ledger()[self._earlier_vms :]

    def mark(self):
        """A point in the history, for `since`."""
        self._catch_up()
        return max(self._seen.values())

    def since(self, mark, cluster="db"):
        """What happened to one Cluster after the mark."""
        self._catch_up()
        story = Story()
        for at, resource, kind, obj, before, state in self._replay():
            if at > mark and cluster in (obj["metadata"]["name"], labels_of(obj).get("cnpg.io/cluster")):
                story.add(resource, kind, obj, before, state, cluster)
        return story

    def history(self, resource):
        """(resourceVersion, event type, object), oldest first."""
        self._catch_up()
        return [(at, kind, obj) for at, each, kind, obj, _, _ in self._replay() if each is resource]

    def check(self):
        self._catch_up()
        ledger = self.ledger()
        problems = [*self._data_problems(ledger), *self._leak_problems(ledger)]
        assert not problems, "\n".join(problems)

    def _data_problems(self, ledger):
        for vm in ledger:
            if vm["ended_by"] == "terminated" and vm["node"]:
                yield from (f"VM {vm['node']} was deleted {why}" for why in self._held_at_its_end(vm))
        for _, resource, _, obj, before, state in self._replay():
            name = obj["metadata"]["name"]
            deleting = before and "deletionTimestamp" in obj["metadata"]
            if resource is CLAIMS and deleting and not self.allow_claim_deletion:
                cluster = state[CLUSTERS].get(labels_of(obj).get("cnpg.io/cluster"), {})
                status, owners = cluster.get("status", {}), obj["metadata"].get("ownerReferences", [])
                is_primary = labels_of(obj).get(INSTANCE) in map(
                    status.get, ("currentPrimary", "targetPrimary")
                )
                fresh = "deletionTimestamp" not in before["metadata"]
                if (
                    fresh
                    and cluster
                    and is_primary
                    and not is_scratch(obj, cluster)
                    and cluster["metadata"]["uid"] in [o["uid"] for o in owners]
                ):
                    yield f"claim {name} of the primary was deleted"
            if resource is PODS and (node := state[NODES].get(obj["spec"].get("nodeName"))):
                bound_now = not (before and before["spec"].get("nodeName"))
                pinned = names.NODE_INSTANCE_LABEL in obj["spec"].get("nodeSelector", {})
                if bound_now and pinned and not any(vm["node"] == node["metadata"]["name"] for vm in ledger):
                    yield f"pod {name} landed on a Node that is no VM of ours"

    def _held_at_its_end(self, vm):
        """Its Node shows the end only later, when the plugin may have cleared the evidence away."""
        node, state = None, defaultdict(dict)
        for _, resource, _, obj, _, state in self._replay(until=vm["ended_version"]):  # noqa: B007
            if resource is NODES and obj["metadata"]["name"] == vm["node"]:
                node = obj
        return self._held_by(node, state) if node else ()

    def _held_by(self, node, state):
        name = node["metadata"]["name"]
        for pod in state[PODS].values():
            running = pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
            if running and INSTANCE in labels_of(pod) and pod["spec"].get("nodeName") == name:
                yield f"under pod {pod['metadata']['name']}"
        if node["status"].get("volumesAttached") and not self.allow_attached:
            yield "with a volume attached"
        for volume in state[VOLUMES].values():
            kept = (
                volume["status"].get("phase") == "Bound"
                or volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
            )
            if kept and repr(name) in repr(volume["spec"].get("nodeAffinity")):
                yield f"with local volume {volume['metadata']['name']}"

    def _leak_problems(self, ledger):
        ours = [vm for vm in ledger if vm["on_demand"]]
        yield from (
            f"VM {id_} was made twice"
            for id_, n in Counter(vm["instance_id"] for vm in ours).items()
            if n > 1
        )
        recorded, live, forgotten = set(), defaultdict(set), {}
        for _, resource, kind, obj, seen_at in sorted(self._events, key=lambda event: event[0]):
            if resource is POSTGRES_MACHINES:
                id_ = obj["spec"]["instanceID"]
                recorded.add(id_)
                (live[id_].discard if kind == "DELETED" else live[id_].add)(obj["metadata"]["uid"])
                forgotten[id_] = None if live[id_] else seen_at
        groups = {obj["spec"].get("group") for _, r, _, obj, _ in self._events if r is POSTGRES_MACHINES}
        for vm in ours:
            id_ = vm["instance_id"]
            if id_ not in recorded and vm["group"] in groups:
                yield f"VM {id_} never had a record"
            elif forgotten.get(id_) and (vm["ended_at"] or time.time()) > forgotten[id_]:
                yield f"VM {id_} outlived its record"

    def _replay(self, until=None):
        state = defaultdict(dict)
        for at, resource, kind, obj, _ in sorted(self._events, key=lambda event: event[0]):
            if until and at > until:
                return
            name = obj["metadata"]["name"]
            before = state[resource].pop(name, None)
            if kind != "DELETED":
                state[resource][name] = obj
            yield at, resource, kind, obj, before, state

    def _catch_up(self):
        for resource in WATCHED:
            listed = self.sandbox.kube.list(resource, self.namespace)
            latest = max(map(version, listed), default=0)
            wait_for(lambda r=resource, v=latest: self._failure or self._seen[r] >= v, "the watches")
        assert not self._failure, f"the watcher missed events: {self._failure}"

    def _follow(self, resource):
        kube = self.sandbox.kube
        while not self._stopping.is_set():
            try:
                with suppress(urllib3.exceptions.HTTPError):
                    for kind, obj in kube.watch(
                        resource, self.namespace, version=self._seen[resource], seconds=20
                    ):
                        self._events.append((version(obj), resource, kind, obj, time.time()))
                        self._seen[resource] = version(obj)
            except KubeError as error:
                self._failure = error
                return
            self._stopping.wait(0.05)


class Story:
    def __init__(self):
        self.stopped = []  # instances, each time that a running pod was deleted
        self.primaries = []  # each new currentPrimary
        self.most_down = 0  # instances that were not serving at one time
        self.most_machines = 0
        self.phases = set()

    def add(self, resource, kind, obj, before, state, cluster):
        def own(resource):
            return [
                each for each in state[resource].values() if labels_of(each).get("cnpg.io/cluster") == cluster
            ]

        if resource is CLUSTERS and before:
            primary = obj.get("status", {}).get("currentPrimary")
            self.phases.add(obj.get("status", {}).get("phase"))
            if primary != before.get("status", {}).get("currentPrimary"):
                self.primaries.append(primary)
        if resource is PODS and is_instance_pod(obj) and cluster in state[CLUSTERS]:
            was_running = (
                before and before["spec"].get("nodeName") and "deletionTimestamp" not in before["metadata"]
            )
            if was_running and (kind == "DELETED" or "deletionTimestamp" in obj["metadata"]):
                self.stopped.append(obj["metadata"]["name"])
            serving = sum(is_instance_pod(pod) and serves(pod) for pod in own(PODS))
            self.most_down = max(self.most_down, state[CLUSTERS][cluster]["spec"]["instances"] - serving)
        if resource is POSTGRES_MACHINES:
            self.most_machines = max(
                self.most_machines, sum(not each["spec"].get("gone") for each in own(resource))
            )


def is_scratch(claim, cluster):
    """Whether the claim is that of a temporary tablespace, which holds nothing that must be kept."""
    temporary = [each["name"] for each in cluster["spec"].get("tablespaces", ()) if each.get("temporary")]
    return objects.label(claim, TABLESPACE_LABEL) in temporary
