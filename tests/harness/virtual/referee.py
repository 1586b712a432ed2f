"""The invariants, judged from the world's side at the instant of each write, launch and termination."""

import asyncio
import json
from contextlib import contextmanager

import msgspec

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import PRIMARY_RESTART
from cnpg_nstance.kube.resources import (
    CLAIMS,
    CLUSTERS,
    NODES,
    PODS,
    POSTGRES_MACHINES,
    VOLUME_ATTACHMENTS,
    VOLUMES,
    Resource,
)
from cnpg_nstance.sandbox.objects import (
    FENCE_ANNOTATION,
    INSTANCE_LABEL,
    annotation,
    deleting,
    finished,
    is_instance,
    key_of,
    label,
    local_host,
    name_of,
    node_of,
    out_of_service,
    phase,
    primaries,
    ready,
    synchronous,
)
from cnpg_nstance.sandbox.world import cluster_keys
from tests.harness.invariants import is_scratch
from tests.harness.virtual.store import kind_of, merged

CUT_OFF_SECONDS = 15
NSTANCE_MACHINES = Resource("infrastructure.cluster.x-k8s.io/v1beta1", "NstanceMachine", "nstancemachines")


class Referee:
    def __init__(self, stage):
        self.violations = []
        self.wrongly_deleted = set()
        self.promotions = 0
        # Whether the scenario gives the plugin no reason to disturb more than one instance, or to hurry.
        self.planned = False
        self._stage = stage
        self._store = stage.store
        self._by_plugin = False
        stage.store.listeners.append(self._changed)

    def violation(self, text):
        self.violations.append(f"at {asyncio.get_running_loop().time():.3f} s: {text}")

    def early_failover(self, text):
        self.violation(text)

    def is_cut_off(self, pod):
        """Whether a primary whose VM may be alive has long been unheard, and can acknowledge no commit."""
        (cluster,), stage = self._clusters_of(pod), self._stage
        wanted = synchronous(cluster)
        waits = wanted and wanted.get("dataDurability") != "preferred"
        unheard = stage.heartbeats.unheard_for(node_of(pod)) >= CUT_OFF_SECONDS
        return bool(waits) and unheard and stage.postgres.no_replica_receives(key_of(cluster))

    @contextmanager
    def plugin_writing(self):
        self._by_plugin = True
        try:
            yield
        finally:
            self._by_plugin = False

    def on_record(self, vm):
        """Whether something stored in Kubernetes would lead a new process to this VM, or launch request."""
        name = (vm.instance_id if vm.on_demand else vm.group).encode()
        records = self._store.all(POSTGRES_MACHINES) + self._store.all(NSTANCE_MACHINES)
        return name in msgspec.json.encode(records)

    def ours(self, vm):
        """False for the replacement that a shard starts by itself beside an on-demand VM."""
        return vm.on_demand or self._stage.mode == "groups"

    def lost_commits(self):
        """Acknowledged to a client of any Cluster, and now missing."""
        return sum(tally.lost for tally in self._stage.postgres.tallies().values())

    def diverged(self):
        tallies = self._stage.postgres.tallies().items()
        return [f"{namespace}/{name}" for (namespace, _), tally in tallies for name in tally.diverged]

    def launching(self, request):
        if self.ours(request) and not self.on_record(request):
            self.violation(f"{request.instance_id} was launched before its record was stored")

    def launched(self, vm):
        """The cloud has taken the request."""

    def terminating(self, vm):
        """At a deadline too: every notice here leaves ample time to move away."""
        if harm := next(self._reasons_to_keep(vm), None):
            self.wrongly_deleted.add(vm.instance_id)
            self.violation(f"the VM of {vm.node} was deleted while {harm}")

    def _attachments(self, vm):
        return [each for each in self._store.all(VOLUME_ATTACHMENTS) if each["spec"]["nodeName"] == vm.node]

    def _reasons_to_keep(self, vm):
        store = self._store
        if not store.get(NODES, "", vm.node):
            return
        for pod in store.all(PODS):
            if node_of(pod) == vm.node and not finished(pod):
                yield f"pod {name_of(pod)} ran on it"
        # No scenario holds a detach up, so the bounded wait never runs out.
        if self._attachments(vm):
            yield "a volume was attached"
        for volume in store.all(VOLUMES):
            if local_host(volume) == vm.node and phase(volume) != "Released" and not self._is_scratch(volume):
                yield "it held a local volume"

    def _is_scratch(self, volume):
        reference = volume["spec"]["claimRef"]
        claim = self._store.get(CLAIMS, reference["namespace"], reference["name"])
        return bool(claim) and any(is_scratch(claim, each) for each in self._clusters_of(claim))

    def _changed(self, kind, old, new):
        if not old:
            return
        if kind == kind_of(CLUSTERS) and new:
            self.promotions += primaries(old)[0] not in ("", primaries(new)[0])
        if not new and kind in (kind_of(POSTGRES_MACHINES), kind_of(NSTANCE_MACHINES)):
            for vm in self._stage.cloud.live():
                reachable = vm.on_demand and vm.instance_id not in self._stage.provider.slow
                if reachable and vm.instance_id.encode() in msgspec.json.encode(old):
                    self.violation(f"record {name_of(old)} went before its VM")
        if self._by_plugin:
            self._judge_write(kind, old, new)

    def _judge_write(self, kind, old, new):
        removed = not deleting(old) and (not new or deleting(new))
        if kind == kind_of(CLUSTERS):
            if not any(each(old, new) for each in (is_fencing, is_surging, ends_a_restart, tells_its_state)):
                self.violation("the plugin changed more of the Cluster than its fences and its surge")
        elif kind == kind_of(NODES):
            vm = self._stage.cloud.behind(name_of(old))
            # A shard's own replacement loses its Node just before it is removed.
            stray = vm and vm.instance_id and not self.ours(vm)
            if vm and not stray and (removed or out_of_service(new)):
                self.violation(f"Node {name_of(old)} was written off while its VM ran")
        elif kind == kind_of(CLAIMS) and removed and self._is_primary(old):
            if not any(is_scratch(old, each) for each in self._clusters_of(old)):
                self.violation(f"the primary's claim {name_of(old)} was deleted")
        elif kind == kind_of(PODS) and removed and is_instance(old) and ready(old):
            self._judge_stop(old)

    def _judge_stop(self, pod):
        name, vm = name_of(pod), self._stage.cloud.behind(node_of(pod))
        if not vm or (self._is_primary(pod) and self.is_cut_off(pod)):
            return
        instances = list(filter(is_instance, self._store.all(PODS)))
        others = [
            each for each in instances if cluster_keys(each) == cluster_keys(pod) and name_of(each) != name
        ]
        up = sum(ready(each) and not deleting(each) for each in others)
        if up and self._is_primary(pod):
            self.violation(f"the primary {name} was stopped without a switchover")
        if self.planned:
            if any(up < cluster["spec"]["instances"] - 1 for cluster in self._clusters_of(pod)):
                self.violation(f"{name} was stopped while another instance was down")
            busy = set(map(node_of, [pod, *instances]))
            free = [each for each in self._stage.cloud.live() if each.on_demand and each.node not in busy]
            replaced = any(leaves_by_surge(cluster, name) for cluster in self._clusters_of(pod))
            if not replaced and not any(each.node and each.launched_at > vm.launched_at for each in free):
                self.violation(f"{name} was stopped before its new VM was ready")

    def _is_primary(self, obj):
        return any(label(obj, INSTANCE_LABEL) in primaries(cluster) for cluster in self._clusters_of(obj))

    def _clusters_of(self, obj):
        return list(filter(None, (self._store.get(CLUSTERS, *key) for key in cluster_keys(obj))))


def ends_a_restart(old, new):
    """Whether this write did nothing but end the phase in which CloudNativePG fails nothing over."""
    before, after = old.get("status", {}), new.get("status", {})
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    only_phase = old["spec"] == new["spec"] and changed == {"phase", "phaseReason"}
    return only_phase and before.get("phase") == PRIMARY_RESTART


def tells_its_state(old, new):
    """Whether this write to a Cluster changed nothing but the plugin's own condition."""

    def rest(cluster):
        status = cluster.get("status", {})
        others = [each for each in status.get("conditions", ()) if each["type"] != names.SETTLED_CONDITION]
        metadata = {**cluster["metadata"], "resourceVersion": "", "managedFields": []}
        return {**cluster, "metadata": metadata, "status": {**status, "conditions": others}}

    return new is not None and rest(old) == rest(new)


def is_fencing(old, new):
    """Whether this write to a Cluster changed nothing but the fence, and annotations of the plugin's own."""

    def rest(cluster):
        metadata = cluster["metadata"]
        annotations = {
            key: value
            for key, value in metadata.get("annotations", {}).items()
            if key == names.PAUSE_ANNOTATION or not key.startswith((FENCE_ANNOTATION, f"{names.PLUGIN}/"))
        }
        ignored = {"resourceVersion": "", "managedFields": []}
        return {**cluster, "metadata": {**metadata, "annotations": annotations, **ignored}}

    return new is not None and rest(old) == rest(new)


def surge_of(cluster):
    return json.loads(annotation(cluster, names.SURGE_ANNOTATION) or "{}")


def leaves_by_surge(cluster, instance):
    """Whether the Cluster has one instance more, to take this one's place."""
    surge = surge_of(cluster)
    return surge.get("leaving") == instance and cluster["spec"]["instances"] == surge["instances"] + 1


def is_surging(old, new):
    """Whether this write only took `instances` one above the number on record, or back from there."""
    own = surge_of(old).get("instances")
    if not (new and own) or {old["spec"]["instances"], new["spec"]["instances"]} != {own, own + 1}:
        return False
    by_the_server = dict.fromkeys(("resourceVersion", "generation", "managedFields"))
    ignored = {"metadata": by_the_server, "spec": {"instances": None}}
    return merged(old, ignored) == merged(new, ignored)


class WatchedProvider:
    """The simulated cloud as the shards see it. A launch takes no time unless its id is in `slow`."""

    def __init__(self, cloud, referee):
        self.slow = {}
        self.status = cloud.status
        self._cloud = cloud
        self._referee = referee

    async def launch(self, request):
        self._referee.launching(request)
        if seconds := self.slow.get(request.instance_id):
            await asyncio.sleep(seconds)
        launched = await self._cloud.launch(request)
        self._referee.launched(self._cloud.find(launched.provider_id))
        return launched

    async def terminate(self, provider_id):
        if (vm := self._cloud.find(provider_id)) and not vm.ended_by:
            self._referee.terminating(vm)
        await self._cloud.terminate(provider_id)
