"""One Cluster in a sandbox, as its user sees and changes it."""

import json
import os
from contextlib import contextmanager

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import HEALTHY
from cnpg_nstance.kube.meta import condition, holds, labels_of
from cnpg_nstance.kube.resources import (
    BACKUPS,
    CLAIMS,
    CLUSTERS,
    EVENTS,
    JOBS,
    NODES,
    PODS,
    POSTGRES_MACHINES,
    VOLUMES,
)
from tests.harness.invariants import Watcher, is_instance_pod, serves
from tests.harness.wait import wait_for

# The real operator pauses up to ten seconds between steps, and a busy machine stretches the rest.
PATIENCE = int(os.environ.get("SCENARIO_PATIENCE", 240))
LOCAL = {"size": "1Gi", "storageClass": "local"}


def stanza(**parameters):
    return {"name": names.PLUGIN, "parameters": parameters}


class Database:
    def __init__(self, sandbox, namespace, watcher=None, name="db"):
        self.sandbox, self.kube = sandbox, sandbox.kube
        self.namespace, self.name, self.watcher = namespace, name, watcher

    def sibling(self, name):
        return Database(self.sandbox, self.namespace, self.watcher, name)

    # Changing

    def create(self, instances=3, parameters=None, **spec):
        defaults = {
            "instances": instances,
            "storage": {"size": "1Gi"},
            "plugins": [stanza(**parameters or {})],
        }
        metadata = {"namespace": self.namespace, "name": self.name}
        self.kube.create(CLUSTERS, {"metadata": metadata, "spec": defaults | spec})
        return self

    def change(self, **spec):
        self.kube.patch(CLUSTERS, self.namespace, self.name, {"spec": spec})

    def ask_for(self, **parameters):
        self.change(plugins=[stanza(**parameters)])

    def annotate(self, key, value):
        self.kube.patch(CLUSTERS, self.namespace, self.name, {"metadata": {"annotations": {key: value}}})

    def delete(self, propagation="Background"):
        self.kube.delete(CLUSTERS, self.namespace, self.name, propagation=propagation)
        self.wait(lambda: not self.cluster(), "the Cluster to go")

    def hibernate(self):
        self.annotate("cnpg.io/hibernation", "on")
        self.wait(lambda: holds(self.cluster(), "cnpg.io/hibernation"), "hibernation")

    def wake(self):
        self.annotate("cnpg.io/hibernation", "off")

    def replace(self, instance, *flags):
        result = self.sandbox.run("replace", instance, "-n", self.namespace, *flags)
        assert result.returncode == 0, result.stderr

    def promote(self, instance):
        """As `kubectl cnpg promote` does."""
        status = {"targetPrimary": instance, "phase": "Switchover in progress"}
        self.kube.patch(CLUSTERS, self.namespace, self.name, {"status": status}, subresource="status")

    def cordon(self, node, cordoned=True):
        self.kube.patch(NODES, "", node, {"spec": {"unschedulable": cordoned or None}})

    # Reading

    def cluster(self):
        return self.kube.get(CLUSTERS, self.namespace, self.name)

    def primary(self):
        return self.cluster().get("status", {}).get("currentPrimary")

    def replicas(self):
        """Before CloudNativePG 1.30, a replica that is rebuilt gets a new name."""
        return sorted(self.pods().keys() - {self.primary()})

    def all(self, resource):
        listed = self.kube.list(resource, self.namespace, labels=f"cnpg.io/cluster={self.name}")
        return {obj["metadata"]["name"]: obj for obj in listed}

    def pods(self):
        return {name: pod for name, pod in self.all(PODS).items() if is_instance_pod(pod)}

    def uids(self, resource=PODS):
        found = self.pods() if resource is PODS else self.all(resource)
        return {name: obj["metadata"]["uid"] for name, obj in found.items()}

    def nodes(self):
        """By instance."""
        return {name: pod["spec"].get("nodeName") for name, pod in self.pods().items()}

    def node(self, name):
        return self.kube.get(NODES, "", name)

    def is_cordoned(self, node):
        return self.node(node)["spec"].get("unschedulable", False)

    def zones(self):
        return {
            name: labels_of(self.node(node))["topology.kubernetes.io/zone"]
            for name, node in self.nodes().items()
        }

    def records(self):
        return list(self.all(POSTGRES_MACHINES).values())

    def record_on(self, node):
        return next((record for record in self.records() if record["spec"].get("nodeName") == node), None)

    def phases(self):
        return sorted(record.get("status", {}).get("phase", "") for record in self.records())

    def vms(self):
        """All live VMs launched since the test began, whoever they are for."""
        return [vm for vm in self.watcher.ledger() if not vm["ended_by"]]

    def is_alive(self, node):
        return any(vm["node"] == node for vm in self.vms())

    def waits(self):
        """{reason: message}, as `status` would show them."""
        waiting = [condition(record, "Waiting") for record in self.records()]
        notes = [
            pod["metadata"].get("annotations", {}).get(names.WAIT_ANNOTATION)
            for pod in self.all(PODS).values()
        ]
        return {w["reason"]: w["message"] for w in waiting if w} | dict(n.split(": ", 1) for n in notes if n)

    def events(self):
        listed = self.kube.list(
            EVENTS, self.namespace, fields=f"source=cnpg-nstance,involvedObject.name={self.name}"
        )
        return [(event["reason"], event["message"]) for event in listed]

    def status(self):
        result = self.sandbox.run("status", "-n", self.namespace, "-o", "json")
        assert result.returncode == 0, result.stderr
        return [row for row in json.loads(result.stdout) if row["cluster"] == self.name]

    # Waiting

    def wait(self, condition, what):
        return wait_for(condition, lambda: f"{what}\n{self.describe()}", PATIENCE)

    def waits_for(self, reason):
        """Until the reason shows in the records and in an Event. Returns its message."""
        message = self.wait(lambda: self.waits().get(reason), f"the wait {reason}")
        self.wait(lambda: reason in dict(self.events()), f"the Event {reason}")
        return message

    def is_healthy(self):
        cluster, pods = self.cluster(), self.pods()
        status = cluster.get("status", {})
        return (
            status.get("phase") == HEALTHY
            and status.get("currentPrimary") == status.get("targetPrimary")
            and len(pods) == cluster["spec"]["instances"] == status.get("readyInstances")
            and all(map(serves, pods.values()))
        )

    def healthy(self):
        self.wait(self.is_healthy, "a healthy Cluster")
        return self

    def settled(self, also=lambda: True, *, other_vms=0):
        """Until it is healthy, each instance has its own VM, there is no other, and nothing waits."""

        def at_rest():
            if not (also() and self.is_healthy()):
                return False
            records, nodes = self.records(), self.nodes()
            placed = {(r["spec"]["instance"], r.get("status", {}).get("nodeName")) for r in records}
            return (
                placed == set(nodes.items())
                and self.phases() == ["Ready"] * len(nodes)
                and not any(condition(r, "Waiting") or "deletionTimestamp" in r["metadata"] for r in records)
                and (other_vms is None or len(self.vms()) == len(nodes) + other_vms)
                and also()
            )

        self.wait(at_rest, "one VM for each instance")
        return self

    def moved_from(self, nodes, **options):
        nodes = set(nodes)
        return self.settled(lambda: nodes.isdisjoint(self.nodes().values()), **options)

    def describe(self):
        status = (self.cluster() or {}).get("status", {})
        lines = [
            repr(
                {key: status.get(key) for key in ("phase", "phaseReason", "currentPrimary", "targetPrimary")}
            )
        ]
        for name, pod in self.all(PODS).items():
            spec = pod["spec"]
            lines.append(
                f"pod {name} {spec.get('nodeName')} serves={serves(pod)} {spec.get('schedulingGates')}"
            )
        lines.append(f"jobs {list(self.all(JOBS))} claims {list(self.all(CLAIMS))}")
        for record in self.records():
            spec, status = record["spec"], record.get("status", {})
            facts = {
                key: spec[key] for key in ("instance", "shard", "nodeName", "gone", "notice") if key in spec
            }
            lines.append(
                f"{record['metadata']['name']} {facts} {status.get('phase')} {condition(record, 'Waiting')}"
            )
        lines += (
            [f"vm {vm['instance_id']} {vm['node']} {vm['group']}" for vm in self.vms()]
            if self.watcher
            else []
        )
        lines += [f"event {reason}: {message}" for reason, message in self.events()]
        return "\n".join(lines)


@contextmanager
def watched_database(sandbox):
    """A Database in a new namespace. At the end all is deleted, and no promise may have been broken."""
    namespace = sandbox.kube.new_namespace()
    watcher = Watcher(sandbox, namespace)
    groups = {(group["shard"], group["key"]) for group in sandbox.groups()}
    database = Database(sandbox, namespace, watcher)
    try:
        yield database
        _clear(database)
        database.wait(lambda: not sandbox.kube.list(POSTGRES_MACHINES, namespace), "every record to go")
        database.wait(lambda: not database.vms(), "every VM to go")
        assert {(group["shard"], group["key"]) for group in sandbox.groups()} <= groups
        watcher.check()
    finally:
        watcher.stop()


def _clear(database):
    kube, namespace = database.kube, database.namespace
    for resource in (CLUSTERS, BACKUPS, PODS, CLAIMS):
        for obj in kube.list(resource, namespace):
            kube.delete(resource, namespace, obj["metadata"]["name"])
    for volume in kube.list(VOLUMES):
        retained = volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
        if retained and volume["spec"].get("claimRef", {}).get("namespace") == namespace:
            kube.delete(VOLUMES, "", volume["metadata"]["name"])
