"""What a user of the Cluster API mode does and sees."""

import asyncio
import base64
from collections import Counter

import yaml

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.kinds import MACHINE_POOLS, MACHINES, NSTANCE_MACHINES, POOLS
from cnpg_nstance.kube.meta import condition
from cnpg_nstance.kube.resources import CONFIG_MAPS, DISRUPTION_BUDGETS, EVENTS, PODS, SECRETS
from cnpg_nstance.nstance.keys import Identity
from cnpg_nstance.nstance.link import Link
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.types import GroupSettings
from tests.harness.wait import wait_for

HOME = "cnpg-system"
CLUSTER = "sandbox--default"
ZONES = A, B, C = ["zone-a", "zone-b", "zone-c"]


def drop_the_plugins_role(plane):
    """So that the tests show this mode's own role to be enough."""
    plane.run_kubectl("delete", "clusterrolebinding,rolebinding", "cnpg-nstance", f"--namespace={HOME}")


class User:
    def __init__(self, kube, namespace=None, group=None):
        self.kube = kube
        self.namespace = namespace or kube.new_namespace()
        self.group = group or self.namespace

    def create(self, kind, name, spec, **metadata):
        metadata = {"namespace": self.namespace, "name": name, **metadata}
        return self.kube.create(kind, {"metadata": metadata, "spec": spec})

    def get(self, kind, name):
        return self.kube.get(kind, self.namespace, name)

    def status(self, kind, name):
        return (self.get(kind, name) or {}).get("status", {})

    def edit(self, kind, name, **spec):
        return self.kube.patch(kind, self.namespace, name, {"spec": spec})

    def set_status(self, kind, name, **status):
        return self.kube.patch(kind, self.namespace, name, {"status": status}, subresource="status")

    def annotate(self, kind, name, annotations):
        self.kube.patch(kind, self.namespace, name, {"metadata": {"annotations": annotations}})

    def delete(self, kind, name):
        self.kube.delete(kind, self.namespace, name)

    def gone(self, kind, name):
        wait_for(lambda: not self.get(kind, name), lambda: f"this to go: {self.get(kind, name)}")

    def reaches(self, kind, name, reason, of="Ready"):
        def reached():
            obj = self.get(kind, name)
            return obj and condition(obj, of).get("reason") == reason and obj

        return wait_for(reached, lambda: f"{name} to be {reason}: {self.status(kind, name)}")

    def event(self, reason):
        found = wait_for(lambda: self.kube.list(EVENTS, self.namespace, fields=f"reason={reason}"), reason)
        return found[0]["message"]

    def pool(self, replicas, shards, name="pool", **spec):
        machine_pool = kinds.machine_pool(CLUSTER, self.namespace, name, replicas, {})
        self.kube.create(MACHINE_POOLS, machine_pool)
        self.create(POOLS, name, {"group": self.group, "shards": shards, "template": "postgres", **spec})

    def machine(self, name="vm", failure_domain=None, **spec):
        if failure_domain:
            machine = kinds.machine_spec(CLUSTER, NSTANCE_MACHINES, name)
            self.create(MACHINES, name, machine | {"failureDomain": failure_domain})
        self.create(NSTANCE_MACHINES, name, {"group": self.group, **spec})

    def pod(self, name, annotations=None, **spec):
        spec = {"containers": [{"name": "main", "image": "main"}], **spec}
        return self.create(PODS, name, spec, annotations=annotations, labels={"app": name})

    def running(self, name):
        wait_for(
            lambda: self.status(PODS, name).get("phase") == "Running",
            lambda: f"{name} to run: {self.status(NSTANCE_MACHINES, f'on-demand-{name}')}",
        )
        return self.get(PODS, name)["spec"]["nodeName"]

    def protected_pod(self, name, node):
        self.create(DISRUPTION_BUDGETS, name, {"minAvailable": 1, "selector": {"matchLabels": {"app": name}}})
        self.pod(name, nodeName=node)
        self.running(name)


class SandboxUser(User):
    def __init__(self, sandbox):
        super().__init__(sandbox.kube)
        self.sandbox = sandbox
        self.home = User(self.kube, HOME, self.group)

    def start_mode(self):
        """As its Deployment does: without hooks, and so without the database controller."""
        sandbox, whole = self.sandbox, self.sandbox.plugin_command
        files = [f"--config={sandbox.folder.config}", f"--kubeconfig={sandbox.plugin_kubeconfig}"]
        sandbox.plugin_command = [*whole[: whole.index("serve") + 1], *files]
        try:
            sandbox.start_plugin("--cluster-api", wait=False)
        finally:
            sandbox.plugin_command = whole

    def has_secret(self, name):
        return self.kube.get(SECRETS, HOME, name)

    def on_shard(self, zone, call):
        """Behind the plugin's back, with its certificate."""
        ca = self.kube.get(CONFIG_MAPS, HOME, "nstance-cluster-ca")["data"]["ca.crt"]
        data = self.has_secret("nstance-operator-cert")["data"]
        identity = Identity.parse(ca, *(base64.b64decode(data[key]) for key in ("tls.crt", "tls.key")))
        address = yaml.safe_load(self.sandbox.folder.config.read_text())["shards"][zone]["operator_addr"]

        async def run():
            link = Link(address, identity.context())
            try:
                return await call(Shard(zone, link))
            finally:
                await link.close()

        return asyncio.run(run())

    def upsert(self, zone, size, group=None, **settings):
        settings = GroupSettings("postgres", size, **settings)
        self.on_shard(zone, lambda shard: shard.upsert_group(group or self.group, settings))

    def empty_group(self, shards=ZONES):
        self.pool(0, shards)
        self.reaches(POOLS, "pool", "Reconciled")

    def ledger(self, group=None):
        return [vm for vm in self.sandbox.ledger() if vm["group"] == (group or self.group)]

    def vms(self):
        return [vm for vm in self.ledger() if not vm["ended_by"]]

    def has_vms(self, sizes):
        def counts():
            return dict(Counter(vm["shard"] for vm in self.vms() if vm["node"]))

        wait_for(lambda: counts() == sizes, lambda: f"{sizes}, not {counts()}")

    def calls(self, rpc, subject):
        return [c for c in self.sandbox.shard_calls() if (c["rpc"], c["subject"]) == (rpc, subject)]
