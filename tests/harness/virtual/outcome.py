"""How a run ended, in terms that do not depend on ids or on the order of events."""

from collections import Counter

from cnpg_nstance.kube.nodes import read_node
from cnpg_nstance.kube.resources import CLAIMS, JOBS, NODES, PODS, POSTGRES_MACHINES
from cnpg_nstance.postgres.plan.vms.strays import is_unclaimed
from cnpg_nstance.postgres.record import read_record
from cnpg_nstance.sandbox.objects import condition, deleting, is_instance, name_of, node_of, ready
from tests.harness.virtual.referee import NSTANCE_MACHINES


class Ledger:
    """Compares the world with what it was when this was made."""

    def __init__(self, stage):
        self._stage = stage
        self._earlier = {vm.instance_id for vm in stage.cloud.ledger()}
        self._kept = {vm.instance_id for vm in stage.cloud.live()}
        self._claims = {claim["metadata"]["uid"] for claim in stage.store.all(CLAIMS)}
        self._pods = {pod["metadata"]["uid"] for pod in stage.store.all(PODS)}
        self._promotions = stage.referee.promotions

    def cut_off(self):
        """Live VMs whose launch the shard gave up waiting for, so that it has no handle on them."""
        return [vm for vm in self._stage.cloud.live() if vm.instance_id in self._stage.provider.slow]

    def leaked(self):
        """Live VMs that nothing will delete. A record that names a cut-off VM cannot reach it."""
        return [*self.cut_off(), *(vm for vm in self._vms() if not self._stage.referee.on_record(vm))]

    def named(self):
        """The Nodes that the alert for unclaimed VMs would name."""
        store = self._stage.store
        records = [read_record(each, None) for each in store.all(POSTGRES_MACHINES)]
        return {node.meta.name for node in map(read_node, store.all(NODES)) if is_unclaimed(node, records)}

    def dead_nodes(self):
        return [name_of(node) for node in self._stage.store.all(NODES) if not ready(node)]

    def outcome(self):
        stage, store = self._stage, self._stage.store
        strays = {vm.node for vm in self.cut_off()}
        bought = [vm for vm in stage.cloud.ledger() if vm.instance_id not in self._earlier]
        machines = store.all(NSTANCE_MACHINES)
        instances = [pod for pod in store.all(PODS) if is_instance(pod)]
        return {
            "types": " ".join(sorted(vm.instance_type for vm in self._vms())),
            "ready": sum(ready(pod) and not deleting(pod) for pod in instances)
            + sum(bool(each.get("status", {}).get("ready")) for each in machines),
            "bought": sum(stage.referee.ours(vm) and vm not in self.cut_off() for vm in bought),
            "promotions": stage.referee.promotions - self._promotions,
            "kept": sorted(vm.hostname for vm in self._vms() if vm.instance_id in self._kept),
            "zones": sorted(Counter(vm.shard for vm in self._vms()).values()),
            "instances": {name_of(pod): self._instance(pod) for pod in instances},
            "claims": {name_of(each): each["metadata"]["uid"] in self._claims for each in store.all(CLAIMS)},
            "records": sorted(map(_record, store.all(POSTGRES_MACHINES))) + list(map(deleting, machines)),
            "nodes": sorted(_node(node) for node in store.all(NODES) if name_of(node) not in strays),
            "groups": sum(len(core.all_groups()) for core in stage.cores.values()),
            "jobs": len(store.all(JOBS)),
        }

    def _vms(self):
        return [vm for vm in self._stage.cloud.live() if vm not in self.cut_off()]

    def _instance(self, pod):
        vm = self._stage.cloud.behind(node_of(pod))
        restarted = pod["metadata"]["uid"] not in self._pods
        return "new pod" if restarted else "old pod", bool(vm and self._stage.referee.ours(vm))


def _record(record):
    waiting = condition(record, "Waiting")
    reason = waiting.get("reason", "") if waiting.get("status") == "True" else ""
    return record["spec"].get("instance", ""), record.get("status", {}).get("phase", ""), reason


def _node(node):
    taints = sorted(taint["key"] for taint in node["spec"].get("taints", ()))
    return ready(node), taints, len(node["metadata"]["labels"])
