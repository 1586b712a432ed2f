"""As much of kube-scheduler and kube-controller-manager as the scenarios need."""

import asyncio

from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.resources import CLAIMS, EVENTS, JOBS, NODES, PODS, STORAGE_CLASSES, VOLUMES, Resource
from cnpg_nstance.kube.scheduling import add_requests, read_quantities
from cnpg_nstance.sandbox.objects import (
    annotation,
    claim_names,
    condition,
    deleting,
    finished,
    key_of,
    name_of,
    node_of,
    owner,
    phase,
    ready,
    taint_keys,
)
from cnpg_nstance.sandbox.world import claim_keys
from tests.harness.virtual.store import CLAIM_PROTECTION, finalizers, kind_of, labels

REACTION_SECONDS = 0.02
_RETRY_SECONDS = 10
_SELECTED_NODE = "volume.kubernetes.io/selected-node"
_CORDON_TAINT = "node.kubernetes.io/unschedulable"


class BuiltinControllers:
    def __init__(self, store):
        self._store = store
        self._due = False
        self._retry = None
        store.listeners.append(self._changed)

    def _changed(self, kind, old, new):
        if not self._due and kind != kind_of(EVENTS):
            self._due = True
            asyncio.get_running_loop().call_later(REACTION_SECONDS, self._pass)

    def _pass(self):
        self._due = False
        self._collect_garbage()
        for resource, step in (
            (NODES, self._taint_if_cordoned),
            (JOBS, self._run_job),
            (CLAIMS, self._unprotect),
            (VOLUMES, self._bind),
            (PODS, self._schedule),
        ):
            for obj in self._store.all(resource):
                step(obj)

    def _patch(self, resource, obj, **changes):
        self._store.patch(resource, *key_of(obj), changes, "status" if "status" in changes else "")

    def _drop_finalizer(self, resource, obj, name):
        self._patch(
            resource, obj, metadata={"finalizers": [each for each in finalizers(obj) if each != name]}
        )

    def _collect_garbage(self):
        everything = {
            obj["metadata"]["uid"]: (kind, obj)
            for kind, objects in self._store.objects.items()
            if kind != kind_of(EVENTS)
            for obj in objects.values()
        }
        waiting = {uid for uid, (_, obj) in everything.items() if "foregroundDeletion" in finalizers(obj)}
        blocked = set()
        for (api_version, plural), obj in everything.values():
            if not (owners := obj["metadata"].get("ownerReferences")):
                continue
            blocked |= {each["uid"] for each in owners if each.get("blockOwnerDeletion")}
            if not deleting(obj) and all(o["uid"] not in everything or o["uid"] in waiting for o in owners):
                self._store.delete(Resource(api_version, "", plural), *key_of(obj))
        for uid in sorted(waiting - blocked):
            (api_version, plural), obj = everything[uid]
            self._drop_finalizer(Resource(api_version, "", plural), obj, "foregroundDeletion")

    def _taint_if_cordoned(self, node):
        if (cordoned := bool(node["spec"].get("unschedulable"))) != (_CORDON_TAINT in taint_keys(node)):
            others = [taint for taint in node["spec"].get("taints", ()) if taint["key"] != _CORDON_TAINT]
            added = [{"key": _CORDON_TAINT, "effect": "NoSchedule"}] if cordoned else []
            self._patch(NODES, node, spec={"taints": others + added})

    def _run_job(self, job):
        if deleting(job) or job.get("status", {}).get("succeeded"):
            return
        uid, (namespace, name) = job["metadata"]["uid"], key_of(job)
        pods = [pod for pod in self._store.all(PODS) if (owner(pod, "Job") or {}).get("uid") == uid]
        if any(phase(pod) == "Succeeded" for pod in pods):
            self._patch(
                JOBS, job, status={"succeeded": 1, "conditions": [{"type": "Complete", "status": "True"}]}
            )
        elif all(map(deleting, pods)):
            template = job["spec"]["template"]
            reference = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
            metadata = {
                **template["metadata"],
                "namespace": namespace,
                "generateName": f"{name}-",
                "ownerReferences": [{**reference, "controller": True, "blockOwnerDeletion": True}],
            }
            try:
                with self._store.request():
                    self._store.create(PODS, {"metadata": metadata, "spec": template["spec"]})
            except KubeError:
                if self._retry:
                    self._retry.cancel()
                self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._pass)

    def _unprotect(self, claim):
        if deleting(claim) and CLAIM_PROTECTION in finalizers(claim):
            users = (pod for pod in self._store.all(PODS) if key_of(claim) in claim_keys(pod))
            if not any(map(node_of, users)):
                self._drop_finalizer(CLAIMS, claim, CLAIM_PROTECTION)

    def _bind(self, volume):
        reference = volume["spec"]["claimRef"]
        claim = self._store.get(CLAIMS, reference["namespace"], reference["name"])
        if not claim or claim["metadata"]["uid"] != reference["uid"]:
            self._patch(VOLUMES, volume, status={"phase": "Released"})
        elif phase(volume) != "Bound":
            self._patch(VOLUMES, volume, status={"phase": "Bound"})
            self._patch(CLAIMS, claim, spec={"volumeName": name_of(volume)})
            self._patch(CLAIMS, claim, status={"phase": "Bound"})

    def _schedule(self, pod):
        if node_of(pod) or deleting(pod) or finished(pod) or pod["spec"].get("schedulingGates"):
            return
        store = self._store
        claims = [store.get(CLAIMS, key_of(pod)[0], name) for name in claim_names(pod["spec"])]
        usable = all(claim and not deleting(claim) for claim in claims)
        nodes = [node for node in store.all(NODES) if usable and self._fits(pod, claims, node)]
        if not nodes:
            if condition(pod, "PodScheduled").get("reason") != "Unschedulable":
                stuck = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
                self._patch(PODS, pod, status={"conditions": [stuck]})
            return
        load = [node_of(each) for each in store.all(PODS) if not finished(each)]
        node = min(map(name_of, nodes), key=load.count)
        if unbound := [claim for claim in claims if phase(claim) != "Bound"]:
            for claim in unbound:
                driver = store.get(STORAGE_CLASSES, "", claim["spec"]["storageClassName"])["provisioner"]
                wish = {_SELECTED_NODE: node, "volume.kubernetes.io/storage-provisioner": driver}
                self._patch(CLAIMS, claim, metadata={"annotations": wish})
        else:
            self._patch(PODS, pod, spec={"nodeName": node})
            self._patch(PODS, pod, status={"conditions": [{"type": "PodScheduled", "status": "True"}]})

    def _fits(self, pod, claims, node):
        spec = pod["spec"]
        others = [
            each for each in self._store.all(PODS) if node_of(each) == name_of(node) and not finished(each)
        ]
        tolerated = {each.get("key") for each in spec.get("tolerations", ())}
        return (
            ready(node)
            and not node["spec"].get("unschedulable")
            and spec.get("nodeSelector", {}).items() <= labels(node).items()
            and taint_keys(node) <= tolerated
            and has_room(
                node, *(each["spec"]["containers"][0].get("resources", {}) for each in (pod, *others))
            )
            and all(self._reaches(claim, node) for claim in claims)
        )

    def _reaches(self, claim, node):
        if volume := self._store.get(VOLUMES, "", claim["spec"].get("volumeName", "")):
            return admits(volume, node)
        return annotation(claim, _SELECTED_NODE) in ("", name_of(node))


def has_room(node, *resources):
    free = read_quantities(node["status"].get("allocatable", {}))
    requests = add_requests(read_quantities(each.get("requests", {})) for each in resources)
    return all(amount <= free[name] for name, amount in requests.items() if name in free)


def admits(volume, node):
    if "nodeAffinity" not in volume["spec"]:
        return True
    (term,) = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
    return all(labels(node).get(rule["key"]) in rule["values"] for rule in term["matchExpressions"])
