"""Live copies of the objects that the stack and its tests look at. Any thread may read them."""

import asyncio
import logging
import time

from cnpg_nstance.kube import resources
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.sandbox.objects import CLUSTER_LABEL, INSTANCE_LABEL, finished, label, name_of, node_of

# A stack without the plugin never gets its CRD, and the warnings about that would bury a failure's timeline.
logging.getLogger(Cache.__module__).addFilter(lambda record: "HTTP 404" not in record.getMessage())


class Watches:
    def __init__(self, api):
        def watch(resource):
            return Cache(api, resource, lambda obj: obj)

        self.nodes = watch(resources.NODES)
        self.pods = watch(resources.PODS)
        self.claims = watch(resources.CLAIMS)
        self.volumes = watch(resources.VOLUMES)
        self.attachments = watch(resources.VOLUME_ATTACHMENTS)
        self.events = watch(resources.EVENTS)
        # These two wait for their CRDs.
        self.clusters = watch(resources.CLUSTERS)
        self.records = watch(resources.POSTGRES_MACHINES)

        self._caches = list(vars(self).values())
        # By Cluster, when it or a pod of its last changed, on the monotonic clock.
        self.changed_at = {}
        self.clusters.on_change(lambda old, new: self._note(name_of(new or old)))
        self.pods.on_change(lambda old, new: self._note(label(new or old, CLUSTER_LABEL)))

    async def run(self):
        await asyncio.gather(*(cache.run() for cache in self._caches))

    def _note(self, cluster):
        self.changed_at[cluster] = time.monotonic()

    def is_attached(self, volume, node):
        specs = (each["spec"] for each in self.attachments.values())
        return any((s["source"]["persistentVolumeName"], s["nodeName"]) == (volume, node) for s in specs)

    def database_pods_on(self, node):
        pods = (pod for pod in self.pods.values() if node_of(pod) == node and not finished(pod))
        return tuple(name_of(pod) for pod in pods if label(pod, INSTANCE_LABEL))
