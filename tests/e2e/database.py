"""One Cluster on the real stack: what its user does, and what the world does to it."""

import base64
import time
from contextlib import suppress

import psycopg

from cnpg_nstance import names
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.resources import CLUSTERS, POSTGRES_HISTORIES, SECRETS, SERVICES
from cnpg_nstance.postgres.history.stored import entries_of
from cnpg_nstance.sandbox.objects import (
    CLUSTER_LABEL,
    active,
    condition,
    is_instance,
    label,
    name_of,
    node_of,
    phase,
    primaries,
    ready,
)
from tests.e2e import clients, referee
from tests.e2e.application import EVERY_CLIENT, Application
from tests.e2e.stack.cloud import ZONES

NAMESPACE, NAME = "default", "db"
# A Cluster without the stanza, beside one that has it. It gets ordinary Nodes of its own.
BASELINE = "base"
NOTICE_SECONDS = 120

# The operator keeps its connection to an instance for 20 s, and would wait 30 s for an answer on a dead one.
_REST_SECONDS = 22
_NODES_OF = "nodes-of"
_HEALTHY = "Cluster in healthy state"
_HIBERNATION = "cnpg.io/hibernation"


class Database:
    def __init__(
        self, stack, instances=3, storage="zonal", with_plugin=True, parameters=None, name=NAME, **spec
    ):
        """Returns once it is healthy and has the clients' table."""
        self.stack, self.name = stack, name
        self.application = Application(stack, f"clients-of-{name}")
        self.instances = instances
        self._with_plugin = with_plugin
        self._type = "small"
        self._parameters = parameters or {}
        self._noticed = []
        spec |= {"instances": instances, "imageName": stack.assets.postgres_image}
        spec |= {
            "storage": {"size": "1Gi", "storageClass": storage},
            **(self._stanza() if with_plugin else {}),
        }
        if name == BASELINE:
            spec["affinity"] = {"nodeSelector": {_NODES_OF: name}}
            for zone in ZONES[:instances]:
                self.add_node(zone)
        self.step(f"create {instances} on {storage} volumes")
        body = {"metadata": {"namespace": NAMESPACE, "name": name}, "spec": spec}
        stack.wait(lambda: self._is_admitted(body), "CloudNativePG's webhooks")
        stack.kube.create(CLUSTERS, body)
        self.await_settled()
        with self._connect(self.primary) as connection:
            connection.execute(clients.TABLE)

    # What is there.

    @property
    def cluster(self):
        return self.stack.watches.clusters.get(NAMESPACE, self.name) or {}

    @property
    def pods(self):
        """Those of the instances, by name."""
        own = (pod for pod in self.stack.watches.pods.values() if label(pod, CLUSTER_LABEL) == self.name)
        return {name_of(pod): pod for pod in own if is_instance(pod)}

    @property
    def primary(self):
        return primaries(self.cluster)[0]

    @property
    def replicas(self):
        return [name for name in self.cluster["status"]["instanceNames"] if name != self.primary]

    def reasons(self):
        """Why its PostgresMachines wait."""
        return {condition(each, "Waiting").get("reason") for each in self.stack.watches.records.values()} - {
            None
        }

    @property
    def size(self):
        return self._type

    def history(self):
        return entries_of(self.stack.kube.get(POSTGRES_HISTORIES, NAMESPACE, self.name))

    def vm_of(self, instance):
        return self.stack.cloud.vms[node_of(self.pods[instance])]

    def has_moved(self):
        """Every instance runs where it may stay, whether or not it works there, and no noticed VM is left."""
        vms = [self.stack.cloud.vms[node_of(pod)] for pod in self.pods.values() if active(pod)]
        fit = [
            vm for vm in vms if not vm.ended_by and (vm.instance_type == self._type or not self._with_plugin)
        ]
        return len(fit) == self.instances and all(vm.ended_by for vm in self._noticed)

    def is_settled(self):
        current, target = primaries(self.cluster)
        healthy = (
            phase(self.cluster) == _HEALTHY and current == target and all(map(ready, self.pods.values()))
        )
        return healthy and self.has_moved() and not (self._with_plugin and self.leftovers(self.instances))

    def leftovers(self, wanted=0):
        """Each kind of which there are not just so many: VMs, their records, and their Nodes."""
        stack = self.stack
        workers = {vm.name for vm in stack.workers}
        found = {
            "VMs": [vm.name for vm in stack.cloud.live()],
            "records": [name_of(record) for record in stack.watches.records.values()],
            "Nodes": [name for name in map(name_of, stack.watches.nodes.values()) if name not in workers],
        }
        return {kind: each for kind, each in found.items() if len(each) != wanted}

    def await_settled(self):
        self.stack.wait(self.is_settled, "the Cluster to be healthy, with one VM for each instance")

    def await_rest(self):
        """Until it is settled, and CloudNativePG has had no cause to poll its instances for a while."""
        changed_at = self.stack.watches.changed_at
        self.stack.wait(
            lambda: self.is_settled() and time.monotonic() - changed_at[self.name] > _REST_SECONDS, "its rest"
        )

    # What is done to it.

    def step(self, text):
        self.stack.timeline.note("TEST", text)

    def resize(self, **spec):
        """With the rest of the edit."""
        self.step(f"resize {spec or ''}".strip())
        self._type = "large" if self._type == "small" else "small"
        self._patch({"spec": self._stanza() | spec})

    def give_notice(self, vm, seconds=NOTICE_SECONDS):
        self._noticed.append(vm)
        self.stack.call(self.stack.cloud.give_notice(vm, seconds))

    def add_node(self, zone):
        """An ordinary one."""
        stack = self.stack
        vm = stack.add_worker(zone)
        stack.wait(lambda: stack.watches.nodes.get("", vm.name), "an ordinary Node")
        stack.kubectl("label", "node", vm.name, f"{_NODES_OF}={self.name}")

    def change(self, **spec):
        self.step(f"change {spec}")
        self._patch({"spec": spec})

    def hibernate(self):
        self.step("hibernate")
        self._patch({"metadata": {"annotations": {_HIBERNATION: "on"}}})
        self.stack.wait(lambda: condition(self.cluster, _HIBERNATION).get("status") == "True", "hibernation")

    def wake(self):
        self.step("wake")
        self._patch({"metadata": {"annotations": {_HIBERNATION: "off"}}})

    def delete(self):
        self.step("delete")
        self.stack.kube.delete(CLUSTERS, NAMESPACE, self.name)

    def psql(self, instance, statement):
        """As the superuser."""
        command = ("psql", "--dbname=app", "--no-align", "--tuples-only", f"--command={statement}")
        return self.stack.kubectl("exec", instance, "--container=postgres", "--", *command)

    # Its clients, and the verdict.

    def clients(self, names=EVERY_CLIENT, instance=None):
        """A block in which they run: through the Services, or straight to one instance."""
        if instance:
            writes = reads = self._address(self.pods[instance]["status"]["podIP"])
        else:
            # A single instance has no replica to read from.
            writes, reads = (self._service(each) for each in ("rw", "ro" if self.instances > 1 else "r"))
        return self.application.running(names, writes=writes, reads=reads)

    def client_beside_the_primary(self):
        """A block in which one commits from the primary's own VM, so that no partition parts the two."""
        address = self._address(self.pods[self.primary]["status"]["podIP"])
        return self.application.running(
            ["beside"], writes=address, reads=address, vm=self.vm_of(self.primary)
        )

    def verdict(self, patience=60):
        """Once the clients have stopped. The replicas get this long to catch up."""
        primary = self.stack.wait(lambda: self._rows(self.primary), "the primary's rows")

        def judge():
            return referee.judge(self.application.tries, primary, {r: self._rows(r) for r in self.replicas})

        self.stack.happens_within(patience, lambda: not judge().diverged)
        verdict = judge()
        self.step(
            "verdict: " + ("; ".join(verdict.problems) or f"all {verdict.acknowledged} commits are there")
        )
        return verdict

    def _stanza(self):
        parameters = {"instanceType": self._type, **self._parameters}
        return {"plugins": [{"name": names.PLUGIN, "parameters": parameters}]}

    def _patch(self, changes):
        self.stack.kube.patch(CLUSTERS, NAMESPACE, self.name, changes)

    def _is_admitted(self, body):
        try:
            return self.stack.kube.create(CLUSTERS, body, dry_run=True)
        except KubeError as error:
            if "failed calling webhook" not in str(error):
                raise
            return False

    def _service(self, suffix):
        return self._address(
            self.stack.kube.get(SERVICES, NAMESPACE, f"{self.name}-{suffix}")["spec"]["clusterIP"]
        )

    def _address(self, host):
        return f"host={host} dbname=app user=app password={self._owners_password()} sslmode=require"

    def _owners_password(self):
        secret = self.stack.kube.get(SECRETS, NAMESPACE, f"{self.name}-app")
        return base64.b64decode(secret["data"]["password"]).decode()

    def _connect(self, instance):
        address = self._address(self.pods[instance]["status"]["podIP"])
        return psycopg.connect(address, autocommit=True, **clients.TIMEOUTS)

    def _rows(self, instance):
        with suppress(KeyError, psycopg.Error), self._connect(instance) as connection:
            return set(connection.execute("SELECT client, serial FROM commits"))
        return None
