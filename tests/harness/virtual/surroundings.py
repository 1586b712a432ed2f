"""What a command meets beside the Cluster: a Lease, a plugin that is down, and few rights."""

import asyncio

from cnpg_nstance import names
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.lease import Lease, new_identity
from tests.harness.virtual.faults import resource_of


class Beat:
    """Renews the plugin's Lease, which the processes on the virtual clock do not keep."""

    def __init__(self, stage):
        self._alive = True
        api = stage.api.fenced(lambda: self._alive)
        self._lease = Lease(api, "default", names.LEASE, new_identity(elected=False), stage.clock)
        self._task = asyncio.create_task(self._lease.announce())

    def report(self, report):
        self._lease.note = report.encode

    def kill(self):
        """The Lease is not handed over."""
        self._alive = False
        self._task.cancel()


def stop_plugin(stage):
    """For good."""
    stage.start_plugin = lambda: None
    stage.process.crash()


def as_a_team(stage):
    """The API as a namespace's own user has it."""

    class Restricted:
        async def request(self, method, path, *rest):
            if resource_of(path) in ("nodes", "leases", "configmaps") or "/namespaces/default/" not in path:
                return 403, b'{"message": "forbidden"}'
            return await stage.server.request(method, path, *rest)

    return KubeApi(Restricted())
