"""What an administrator does to a fleet, for the stories and the explorer."""

import asyncio
import time
from dataclasses import replace

from cnpg_nstance import names
from cnpg_nstance.config.model import Template
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.resources import NODES, PODS, POSTGRES_MACHINES
from cnpg_nstance.sandbox.objects import key_of, name_of, node_of
from cnpg_nstance.sandbox.simulated.cloud import TEMPLATES
from tests.harness.virtual.store import kind_of

DRAIN_RETRY_SECONDS = 5


def reconfigure(stage, **settings):
    stage.config = replace(stage.config, **settings)
    stage.process.reload()


def renew(stage, revision="", max_age=None, **settings):
    reconfigure(stage, templates=dict.fromkeys(TEMPLATES, Template(revision, max_age)), **settings)


def window(stage, opens_in, lasts):
    """In minutes, from the next whole one. Returns the parameter, and when it opens and closes."""
    opens = (stage.clock() // 60 + 1 + opens_in) * 60
    closes = opens + lasts * 60
    start, end = (time.strftime("%H:%M", time.gmtime(each)) for each in (opens, closes))
    return f"{time.strftime('%a', time.gmtime(opens))} {start}-{end}", opens, closes


def urge(db, instance):
    """What `replace --now` stores."""
    record = next(
        r for r in db.store.all(POSTGRES_MACHINES) if r["spec"].get("nodeName") == db.node(instance)
    )
    now = {"annotations": {names.REPLACE_ANNOTATION: names.REPLACE_NOW}}
    db.store.patch(POSTGRES_MACHINES, *key_of(record), {"metadata": now, "spec": {"replace": True}})


async def kubectl_drain(db, node):
    """As kubectl does: by name, again and again, and then it waits for the pod that it first saw to go."""
    store = db.store
    store.patch(NODES, "", node, {"spec": {"unschedulable": True}})
    for pod in [each for each in db.pods().values() if node_of(each) == node]:
        while store.get(PODS, *key_of(pod)):
            try:
                store.evict(*key_of(pod), None)
                break
            except KubeError:
                await asyncio.sleep(DRAIN_RETRY_SECONDS)
        while (now := db.pod(name_of(pod))) and now["metadata"]["uid"] == pod["metadata"]["uid"]:
            await asyncio.sleep(1)


def cordons(stage):
    """A list that grows by (time, namespace, Cluster) with each cordon, which is how a move begins."""
    found = []

    def changed(kind, old, new):
        if kind == kind_of(NODES) and old and new and new["spec"].get("unschedulable"):
            labels = new["metadata"]["labels"]
            if not old["spec"].get("unschedulable"):
                owner = labels[names.NODE_NAMESPACE_LABEL], labels[names.NODE_CLUSTER_NAME_LABEL]
                found.append((stage.clock(), *owner))

    stage.store.listeners.append(changed)
    return found
