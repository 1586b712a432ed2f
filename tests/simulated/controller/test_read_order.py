"""A fresh read is several requests, and CloudNativePG goes on working between their answers."""

import asyncio

from cnpg_nstance.kube.resources import CLAIMS, PODS
from cnpg_nstance.postgres.controller.caches import Caches
from cnpg_nstance.postgres.controller.reader import Reader
from tests.harness.virtual.faults import resource_of
from tests.harness.virtual.story import story

LABELS = {"cnpg.io/cluster": "db", "cnpg.io/instanceName": "db-1"}


@story()
async def test_it_never_finds_a_new_pod_without_its_claim(stage):
    """Such a pod would be taken for one whose claims are gone, and deleted."""
    metadata = {"namespace": "default", "name": "db-1", "labels": LABELS}
    answer = stage.server.request

    async def request(method, path, *rest):
        if resource_of(path) == "pods":
            await asyncio.sleep(1)
            if not stage.store.get(PODS, "default", "db-1"):
                stage.store.create(CLAIMS, {"metadata": dict(metadata), "spec": {}})
                stage.store.create(
                    PODS, {"metadata": dict(metadata), "spec": {"containers": [{"name": "c"}]}}
                )
        return await answer(method, path, *rest)

    api = type(stage.api)(type("SlowForPods", (), {"request": staticmethod(request)}))
    found = await Reader(api, Caches(api)).fresh(("default", "db"), deletes_vm=False)
    assert (len(found.pods), len(found.claims)) == (1, 1)
