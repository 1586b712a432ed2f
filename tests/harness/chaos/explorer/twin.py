"""A sequence played again, with no plugin from the blow that is to explain a loss of commits.

CloudNativePG then has one of the ordinary node pools in POOLS. A zone has room unless the cloud has no VM
for it, and the Node of a dead VM is marked out of service. What the plugin did before the blow stays.
"""

import asyncio
import json
import logging
from math import inf
from typing import NamedTuple

from cnpg_nstance import names
from cnpg_nstance.cnpg.fences import FENCED_INSTANCES, read_fences
from cnpg_nstance.kube.resources import NODES, PODS, VOLUMES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import (
    CLUSTER_LABEL,
    deleting,
    fences,
    key_of,
    label,
    name_of,
    node_of,
    out_of_service,
    ready,
)
from cnpg_nstance.sandbox.simulated.cloud import ZONES
from cnpg_nstance.sandbox.standin.plugins import Verdict
from cnpg_nstance.text.values import parse_time

log = logging.getLogger(__name__)

LOOK_SECONDS = 2
# How much later than with the plugin the commits may be lost. Kubernetes alone can take 11 min over a VM.
PATIENCE_SECONDS = 900
DRAIN_GRACE_SECONDS = 5
# Two runs may round the same position differently.
ROUNDING = 1
# The steps that mean something without the plugin.
_BLOWS = {"notice", "loss", "hang", "power_off", "sold_out", "never_join", "lag", "no_streaming"}
_BLOWS |= {
    "slow_boot",
    "slow_start",
    "slow_clone",
    "refuse_pods",
    "oversize",
    "drain",
    "cordon",
    "fence",
    "hibernate",
    "scale",
    "prefer",
}


class Pool(NamedTuple):
    has_spare_nodes: bool  # or it boots one for a waiting pod
    drains: bool  # a replica from a VM under notice


POOLS = (Pool(True, drains=True), Pool(False, drains=True), Pool(False, drains=False))


async def objection_to(loss, arena, steps, pool):
    """Why the loss is not excused, in words. Empty if it is."""
    *before, blow = [step for step in steps if step.do != "preview"][: loss.blow + 1]
    for step in before:
        await arena.reach(step)
        await arena.take(step)
    await arena.reach(blow)
    log.warning("FROM HERE ON, THE SAME WITH NO PLUGIN")
    db = next(each for each in arena.subjects if each.name == loss.cluster)
    _remove_plugin(db)
    await arena.take(blow)
    later = asyncio.create_task(_take_later_blows(arena, loss))
    while arena.now() < loss.at + PATIENCE_SECONDS:
        if pool.drains:
            _drain_replicas(db)
        _tend_the_pool(db, pool.has_spare_nodes or _has_booted_a_node(db))
        for vm in db.vms():
            if arena.now() >= loss.deaths.get(vm.number, inf):
                arena.cloud.kill(vm)
        await asyncio.sleep(LOOK_SECONDS)
        tally = db.tally()
        as_many = tally.lost > loss.lost_before and tally.lost + ROUNDING >= loss.lost
        if as_many or not db.copies() or (tally.diverged and not loss.lost):
            return ""
    await later
    lost = tally.lost - loss.lost_before
    return f"at {loss.at:.1f} s: {loss.text}. With no plugin from `{blow}` on, {lost} are lost"


async def _take_later_blows(arena, loss):
    for at, step in loss.later_steps:
        if step.do in _BLOWS:
            await asyncio.sleep(at - arena.now())
            await arena.take(step)


class _NoPlugin:
    """In the plugin's place. To remove the stanza would be a write, which can upset the operator's own."""

    async def probe(self):
        pass

    async def reconcile(self, stage, cluster):
        return Verdict()

    async def lifecycle(self, verb, cluster, obj):
        return []


def _remove_plugin(db):
    db.stage.has_plugin = False
    db.stage.process.crash()
    db.stage.hooks[names.PLUGIN] = _NoPlugin()
    for node in db.nodes():
        taints = [each for each in node["spec"].get("taints", ()) if each["key"] != names.TAINT]
        db.store.patch(NODES, "", name_of(node), {"spec": {"taints": taints}})
    _let_replicas_return(db)


def _let_replicas_return(db):
    """A replica that the plugin has stopped would stay down, and with it the failover that loses commits."""
    ours = read_fences(db.cluster["metadata"].get("annotations", {})).own.keys() - {db.primary()}
    if ours & fences(db.cluster):
        db.annotate(FENCED_INSTANCES, json.dumps(sorted(fences(db.cluster) - ours)))
    for name in set(db.members()) - {db.primary()}:
        vm = db.home(name)
        node = db.store.get(NODES, "", vm.node) if vm and vm.deadline is None else None
        if node and names.NODE_CORDON_ANNOTATION in node["metadata"].get("annotations", {}):
            db.store.patch(NODES, "", vm.node, {"spec": {"unschedulable": None}})


def _has_booted_a_node(db):
    pods = [pod for pod in db.store.all(PODS) if label(pod, CLUSTER_LABEL) == db.name]
    waiting = (pod["metadata"]["creationTimestamp"] for pod in pods if not node_of(pod))
    return any(db.stage.clock() - parse_time(since) >= db.stage.cloud.boot_seconds for since in waiting)


def _drain_replicas(db):
    stage, store = db.stage, db.store
    for name in set(db.pods()) - {db.primary(), db.target()}:
        vm = stage.cloud.behind(db.node(name))
        is_warned = vm and vm.deadline is not None and stage.referee.can_be_warned(vm)
        if is_warned and not (db.local or deleting(db.pod(name))):
            store.patch(NODES, "", vm.node, {"spec": {"unschedulable": True}})
            db.delete_pod(name, DRAIN_GRACE_SECONDS)


def _tend_the_pool(db, has_room):
    stage, store = db.stage, db.store
    for zone in ZONES:
        full = any(stage.faults.hits(fault, [zone]) for fault in (Fault.SOLD_OUT, Fault.NEVER_JOIN))
        store.patch(NODES, "", f"worker-{zone}", {"spec": {"unschedulable": full or not has_room or None}})
    for node in db.nodes():
        if name_of(node) in stage.world.ended and not ready(node) and not out_of_service(node):
            taint = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}
            store.patch(
                NODES, "", name_of(node), {"spec": {"taints": [*node["spec"].get("taints", ()), taint]}}
            )
    # A temporary tablespace would keep its instance down until a person replaces it.
    for name in db.pods():
        if not db.node(name) and (volume := db.scratch_volume(name)):
            store.patch(VOLUMES, "", name_of(volume), {"spec": {"nodeAffinity": None}})
    for pod in store.all(PODS):
        if has_room and not node_of(pod):
            store.patch(PODS, *key_of(pod), {"spec": {"schedulingGates": None, "nodeSelector": None}})
