"""A VM's signs of life on the virtual clock: its kubelet's port, its Node's Lease, and its primary's.

A Lease is brought up to date only when it is read, so that a world at rest writes nothing.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from math import inf

from cnpg_nstance.cnpg.status import STATUS_PORT
from cnpg_nstance.kube.keepalive import CONNECT_SECONDS
from cnpg_nstance.kube.nodes import LEASE_NAMESPACE
from cnpg_nstance.kube.resources import CLUSTERS, LEASES, NAMESPACES, NODES, PODS
from cnpg_nstance.sandbox.objects import key_of, node_of
from cnpg_nstance.text.values import format_time
from tests.harness.virtual.store import kind_of

KEEPALIVE_SECONDS = 2
_NODE_RENEWAL_SECONDS, _PRIMARY_RENEWAL_SECONDS = 10, 2


class Heartbeats:
    def __init__(self, stage, *, reachable):
        # If not, the plugin learns of a death only from Kubernetes.
        self.reachable = reachable
        # CloudNativePG has one since 1.30.
        self.has_primary_lease = True
        # While the API server is slow, no renewal gets through.
        self.stalled_at = None
        self._stage, self._store = stage, stage.store
        self._blocked = set()
        self._nodes = {}
        self._silent_since = {}
        # By Node: since when its kubelet has renewed no Lease, and since when nothing on it has.
        self._kubelet_gone_at, self._api_lost_at = {}, {}
        self._changed = defaultdict(asyncio.Event)
        stage.cloud.endpoints = self._endpoints
        stage.world.on_node(self._note_state)
        stage.store.listeners.append(self._note_emptying)
        stage.store.create(NAMESPACES, {"metadata": {"name": LEASE_NAMESPACE}})

    def block(self, node, on=True):
        """Only between the plugin and that kubelet, as a firewall does."""
        (self._blocked.add if on else self._blocked.discard)(node)
        self._note_state(node)

    def lose_api(self, node, on=True):
        """For less time than Kubernetes takes to miss the Node. Its PostgreSQL serves on."""
        self._api_lost_at.setdefault(node, self._stage.clock()) if on else self._api_lost_at.pop(node, None)

    def stop_kubelet(self, node):
        """An orderly stop begins so, while the primary still renews its Lease."""
        self._kubelet_gone_at[node] = self._stage.clock()
        self.block(node)

    def unheard_for(self, node):
        """The seconds in which nothing on the VM has renewed a Lease."""
        return self._stage.clock() - self._last_heard(node)

    async def hold(self, address, connected):
        if address[1] == STATUS_PORT:
            await self._hold_status_port(connected)
        node = self._nodes[address[0]]
        if not self.reachable:
            await asyncio.Future()  # as good as trying for ever, and far cheaper
        if not self._answers(node):
            await asyncio.sleep(CONNECT_SECONDS)
            raise TimeoutError
        connected()
        while self._answers(node):
            await self._changed[node].wait()
        await asyncio.sleep(KEEPALIVE_SECONDS)

    async def _hold_status_port(self, connected):
        if not self._stage.process.status_port_blocked:
            connected()
        await asyncio.Future()

    def renew(self, namespace, name):
        """Before a read of that Lease."""
        if namespace == LEASE_NAMESPACE:
            if self._store.get(NODES, "", name):
                last = min(self._last_heard(name), self._kubelet_gone_at.get(name, inf))
                self._write(namespace, name, name, last, _NODE_RENEWAL_SECONDS, leaseDurationSeconds=40)
        elif self.has_primary_lease and self._store.get(CLUSTERS, namespace, name):
            holder = self._stage.postgres.lease_holder((namespace, name))
            pod = self._store.get(PODS, namespace, holder)
            self._write(
                namespace, name, holder, pod and self._last_heard(node_of(pod)), _PRIMARY_RENEWAL_SECONDS
            )

    def _last_heard(self, node):
        ends = (self._silent_since.get(node), self._api_lost_at.get(node), self.stalled_at)
        return min(filter(None, (self._stage.clock(), *ends)))

    def _write(self, namespace, name, holder, last, period, **more):
        renewed = {"renewTime": format_time(last // period * period)} if last else {}
        spec = {"holderIdentity": holder, **renewed, **more}
        if not (lease := self._store.get(LEASES, namespace, name)):
            self._store.create(LEASES, {"metadata": {"namespace": namespace, "name": name}, "spec": spec})
        elif not spec.items() <= lease["spec"].items():
            self._store.patch(LEASES, namespace, name, {"spec": spec})

    def _answers(self, node):
        return node not in self._blocked and node not in self._stage.world.silent

    def _endpoints(self, vm):
        address = f"127.1.{vm.number >> 8}.{vm.number & 255}"
        self._nodes[address] = vm.hostname
        return {
            "addresses": [{"type": "InternalIP", "address": address}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        }

    def _note_state(self, node):
        if node in self._stage.world.silent:
            self._silent_since.setdefault(node, self._stage.clock())
        else:
            self._silent_since.pop(node, None)
        with suppress(KeyError):
            self._changed.pop(node).set()

    def _note_emptying(self, kind, old, new):
        if kind == kind_of(LEASES) and old and new and "holderIdentity" not in new["spec"]:
            pod = self._store.get(PODS, key_of(old)[0], old["spec"]["holderIdentity"])
            vm, referee = pod and self._stage.cloud.behind(node_of(pod)), self._stage.referee
            if not pod or (vm and not vm.off and not referee.is_cut_off(pod)):
                referee.early_failover(f"the Lease of {key_of(old)[1]} was taken from a live primary")
            self._stage.postgres.empty_lease(key_of(old))
