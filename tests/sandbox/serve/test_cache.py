import asyncio

from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.resources import CONFIG_MAPS
from cnpg_nstance.kube.transport import connect
from tests.harness.shards import in_loop


@in_loop
async def test_one_unreadable_object_stops_no_other(control_plane, caplog):
    namespace = control_plane.kube.new_namespace()
    for name, number in (("bad", "one"), ("good", "2")):
        metadata = {"namespace": namespace, "name": name}
        control_plane.kube.create(CONFIG_MAPS, {"metadata": metadata, "data": {"number": number}})

    async with connect(control_plane.kubeconfig) as api:
        cache = Cache(api, CONFIG_MAPS, lambda obj: int(obj["data"]["number"]), namespace=namespace)
        running = asyncio.create_task(cache.run())
        await cache.synced.wait()
        running.cancel()
    assert cache.values() == [2]
    assert f"cannot read ConfigMap {namespace}/bad" in caplog.text
