"""Tests that tell one story on the virtual clock, with every delay at its real size."""

import asyncio
import functools
import inspect

import pytest

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import HEALTHY
from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, NODES, PODS, VOLUME_ATTACHMENTS
from cnpg_nstance.sandbox.objects import active, is_instance, name_of, node_of, primaries, ready
from cnpg_nstance.sandbox.world import cluster_keys
from tests.harness.virtual.run import QUIET_SECONDS, virtual_loop
from tests.harness.virtual.stage import NAMESPACE, Stage

PATIENCE_SECONDS = 1800
_POLL_SECONDS = 0.25
ANY_ONE = {"synchronous": {"method": "any", "number": 1}}
QUORUM = {"synchronous": {"method": "any", "number": 1, "failoverQuorum": True}}

# For a Cluster's `tablespaces`.
LOCAL_SCRATCH = [{"name": "scratch", "temporary": True, "storage": {"size": "1Gi", "storageClass": "local"}}]


class OffScript(Exception):
    """The story did not get as far as its result. Not an AssertionError, which `known_fault` would excuse."""


def known_fault(reason):
    """For a test of the right result, which the plugin does not give yet."""
    return pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)


def on_virtual_clock(**stage_options):
    """Runs an async test, whose first argument is a Stage with the plugin running.

    A parameter named `cloud` goes to the Stage too.
    """

    def decorate(test):
        async def play(arguments):
            cloud = {"cloud": arguments["cloud"]} if "cloud" in arguments else {}
            stage = Stage(**stage_options, **cloud)
            await stage.start()
            stage.start_plugin()
            await test(stage, **arguments)

        @functools.wraps(test)
        def run(**arguments):
            errors = []
            try:
                with virtual_loop(errors) as loop:
                    loop.run_until_complete(play(arguments))
            finally:
                if errors:
                    raise OffScript("\n".join(errors))

        signature = inspect.signature(test)
        run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return run

    return decorate


async def within(seconds, condition):
    """The virtual seconds until the condition held, or None if it did not in that time."""
    loop = asyncio.get_running_loop()
    started = loop.time()
    while not condition():
        if loop.time() - started > seconds:
            return None
        await asyncio.sleep(_POLL_SECONDS)
    return loop.time() - started


async def until(condition, what):
    """Returns the virtual seconds that it took."""
    if (seconds := await within(PATIENCE_SECONDS, condition)) is None:
        raise OffScript(f"Waited {PATIENCE_SECONDS} s in vain for {what}")
    return seconds


async def holds_for(seconds, condition):
    return await within(seconds, lambda: not condition()) is None


class Database:
    """One Cluster on a Stage, as its user sees and changes it."""

    def __init__(self, stage, name="db", namespace=NAMESPACE):
        self.stage, self.store, self.key = stage, stage.store, (namespace, name)

    def create(self, instances, *, plugin=True, storage="zonal", **spec):
        """Without the plugin, its pods run on the three ordinary Nodes."""
        spec |= {"instances": instances, "storage": {"size": "1Gi", "storageClass": storage}}
        spec |= {"plugins": [{"name": names.PLUGIN}]} if plugin else {}
        self.store.create(
            CLUSTERS, {"metadata": {"namespace": self.key[0], "name": self.key[1]}, "spec": spec}
        )
        return self

    async def start(self, instances, clients=None, **options):
        """Returns once it is settled, and the clients have written for a while."""
        await self.create(instances, **options).settled()
        if clients:
            self.connect(clients)
            await until(
                lambda: self.tally().acknowledged > 100 or not clients.held + clients.fresh, "commits"
            )
        return self

    def change(self, **spec):
        self.store.patch(CLUSTERS, *self.key, {"spec": spec})

    def annotate(self, name, value):
        self.store.patch(CLUSTERS, *self.key, {"metadata": {"annotations": {name: value}}})

    def resize(self, instance_type="large"):
        self.change(plugins=[{"name": names.PLUGIN, "parameters": {"instanceType": instance_type}}])

    def delete_pod(self, instance, grace=None):
        self.store.delete(PODS, self.key[0], instance, {} if grace is None else {"gracePeriodSeconds": grace})

    def cordon(self, instance):
        self.store.patch(NODES, "", self.node(instance), {"spec": {"unschedulable": True}})

    def connect(self, clients):
        self.stage.postgres.connect(self.key, clients)

    def set_lag(self, instance, seconds):
        self.stage.postgres.set_lag(self.key, instance, seconds)

    def slow_start(self, seconds, instance=""):
        """PostgreSQL needs that long in each container that starts from now on. 0 ends it."""
        self.stage.kubelet.start_seconds[self.key[0], instance or self.key[1]] = seconds

    def slow_clone(self, seconds, instance=""):
        """A clone needs that much longer. 0 ends it."""
        self.stage.kubelet.clone_seconds[self.key[0], instance or self.key[1]] = seconds

    def fault(self, fault, instance, on=True):
        self.stage.faults.switch(fault, f"{self.key[0]}/{instance}", on)

    def tally(self):
        return self.stage.postgres.tally(self.key)

    def primary(self):
        return primaries(self.store.need(CLUSTERS, *self.key))[0]

    def target(self):
        return primaries(self.store.need(CLUSTERS, *self.key))[1]

    def pods(self):
        return {name_of(pod): pod for pod in self._own(PODS) if is_instance(pod)}

    def pod(self, instance):
        return self.store.get(PODS, self.key[0], instance)

    def claims(self):
        return {name_of(claim): claim["metadata"]["uid"] for claim in self._own(CLAIMS)}

    def serves(self, instance):
        return bool((pod := self.pod(instance)) and active(pod) and ready(pod))

    def node(self, instance):
        return node_of(pod) if (pod := self.pod(instance)) else ""

    def vm(self, instance):
        return self.stage.cloud.behind(self.node(instance))

    def attachments(self, instance):
        volume = self.store.need(CLAIMS, self.key[0], instance)["spec"]["volumeName"]
        everyones = self.store.all(VOLUME_ATTACHMENTS)
        return [each for each in everyones if each["spec"]["source"]["persistentVolumeName"] == volume]

    def is_healthy(self):
        cluster, pods = self.store.need(CLUSTERS, *self.key), self.pods()
        return (
            cluster.get("status", {}).get("phase") == HEALTHY
            and len(pods) == cluster["spec"]["instances"]
            and all(self.serves(name) and self.vm(name) for name in pods)
        )

    async def gone(self, instance):
        """The seconds until the instance's present pod no longer exists."""
        uid = self.pod(instance)["metadata"]["uid"]
        return await until(lambda: uid not in [p["metadata"]["uid"] for p in self.pods().values()], "its end")

    async def settled(self):
        """Until it is healthy, and nothing has been written for a while."""

        def at_rest():
            quiet = asyncio.get_running_loop().time() - self.stage.active_at
            return quiet > QUIET_SECONDS and self.is_healthy()

        await until(at_rest, "a healthy Cluster")

    def _own(self, resource):
        return [each for each in self.store.all(resource) if self.key in cluster_keys(each)]
