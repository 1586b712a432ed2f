"""One Cluster on the real stack: what its user does, and what the world does to it."""

import base64
from contextlib import suppress

import psycopg

from cnpg_nstance import names
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.resources import CLUSTERS, SECRETS, SERVICES
from cnpg_nstance.sandbox.objects import (
    active,
    condition,
    is_instance,
    name_of,
    node_of,
    phase,
    primaries,
    ready,
)
from tests.e2e import clients, referee
from tests.e2e.application import EVERY_CLIENT, Application

NAMESPACE, NAME = "default", "db"
NOTICE_SECONDS = 120

# The operator keeps its connection to an instance for 20 s, and would wait 30 s for an answer on a dead one.
_REST_SECONDS = 22
_HEALTHY = "Cluster in healthy state"
_HIBERNATION = "cnpg.io/hibernation"


class Database:
    def __init__(self, stack, instances=3, storage="zonal", with_plugin=True, parameters=None, **spec):
        """Returns once it is healthy and has the clients' table."""
        self.stack = stack
        self.application = Application(stack)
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
        self.step(f"create {instances} on {storage} volumes")
        body = {"metadata": {"namespace": NAMESPACE, "name": NAME}, "spec": spec}
        stack.wait(lambda: self._is_admitted(body), "CloudNativePG's webhooks")
        stack.kube.create(CLUSTERS, body)
        self.await_settled()
        with self._connect(self.primary) as connection:
            connection.execute(clients.TABLE)

    # What is there.

    @property
    def cluster(self):
        return self.stack.watches.clusters.get(NAMESPACE, NAME) or {}

    @property
    def pods(self):
        """Those of the instances, by name."""
        return {name_of(pod): pod for pod in self.stack.watches.pods.values() if is_instance(pod)}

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
        return healthy and self.has_moved() and not self.leftovers(self.instances if self._with_plugin else 0)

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

        def versions():
            return [each["metadata"]["resourceVersion"] for each in (self.cluster, *self.pods.values())]

        while True:
            self.await_settled()
            before = versions()
            changed = self.stack.happens_within(_REST_SECONDS, lambda known=before: versions() != known)
            if not changed and self.is_settled():
                return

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

    def hibernate(self):
        self.step("hibernate")
        self._patch({"metadata": {"annotations": {_HIBERNATION: "on"}}})
        self.stack.wait(lambda: condition(self.cluster, _HIBERNATION).get("status") == "True", "hibernation")

    def wake(self):
        self.step("wake")
        self._patch({"metadata": {"annotations": {_HIBERNATION: "off"}}})

    def delete(self):
        self.step("delete")
        self.stack.kube.delete(CLUSTERS, NAMESPACE, NAME)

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
        self.stack.kube.patch(CLUSTERS, NAMESPACE, NAME, changes)

    def _is_admitted(self, body):
        try:
            return self.stack.kube.create(CLUSTERS, body, dry_run=True)
        except KubeError as error:
            if "failed calling webhook" not in str(error):
                raise
            return False

    def _service(self, suffix):
        return self._address(
            self.stack.kube.get(SERVICES, NAMESPACE, f"{NAME}-{suffix}")["spec"]["clusterIP"]
        )

    def _address(self, host):
        password = base64.b64decode(
            self.stack.kube.get(SECRETS, NAMESPACE, f"{NAME}-app")["data"]["password"]
        )
        return f"host={host} dbname=app user=app password={password.decode()} sslmode=require"

    def _connect(self, instance):
        address = self._address(self.pods[instance]["status"]["podIP"])
        return psycopg.connect(address, autocommit=True, **clients.TIMEOUTS)

    def _rows(self, instance):
        with suppress(KeyError, psycopg.Error), self._connect(instance) as connection:
            return set(connection.execute("SELECT client, serial FROM commits"))
        return None
