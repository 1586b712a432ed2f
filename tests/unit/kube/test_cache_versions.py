"""Which copy of an object a cache believes, when they arrive out of order or etcd is restored."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.errors import Expired, Unavailable
from cnpg_nstance.kube.resources import CONFIG_MAPS
from tests.harness.shards import in_loop


def obj(name, version, value):
    return {"metadata": {"name": name, "resourceVersion": str(version)}, "value": f"{name}={value}"}


class Server:
    """A transport whose every answer the test gives."""

    server = "scripted"

    def __init__(self):
        self.lists, self.events = asyncio.Queue(), asyncio.Queue()
        self.calls = asyncio.Queue()

    async def request(self, method, path, query, body, content_type):
        self.calls.put_nowait("list")
        return 200, json.dumps(await self.lists.get()).encode()

    async def stream(self, path, query):
        while True:
            self.calls.put_nowait("watch")
            if isinstance(event := await self.events.get(), Exception):
                raise event
            yield json.dumps(event).encode()

    async def send(self, event):
        """Returns what the cache does next."""
        self.events.put_nowait(event)
        return await self.calls.get()

    async def answer_list(self, version, *items):
        self.lists.put_nowait({"metadata": {"resourceVersion": str(version)}, "items": items})
        assert await self.calls.get() == "watch"


@asynccontextmanager
async def cache_of(version, *items):
    server = Server()
    cache = Cache(KubeApi(server), CONFIG_MAPS, lambda each: each["value"], indexes={"all": lambda _: [0]})
    running = asyncio.create_task(cache.run())
    try:
        assert await server.calls.get() == "list"
        await server.answer_list(version, *items)
        yield server, cache
    finally:
        running.cancel()


def modified(*fields):
    return {"type": "MODIFIED", "object": obj(*fields)}


@pytest.mark.parametrize(
    "sign",
    [
        Expired("too old"),
        Unavailable("connection refused"),
        {"type": "ERROR", "object": {"code": 504, "message": "Too large resource version"}},
        {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "50"}}},
        modified("older", 39, "stale"),
    ],
    ids=["expired", "restarted", "too large", "earlier bookmark", "earlier event"],
)
@pytest.mark.parametrize("listed_at", [50, 500])
@in_loop
async def test_after_a_restore_the_list_is_the_truth(sign, listed_at):
    before = obj("older", 90, "lost"), obj("reused", 45, "lost"), obj("unborn", 95, "lost")
    async with cache_of(100, *before) as (server, cache):
        cache.observe(obj("written", 600, "lost"))
        heard = []
        cache.on_change(lambda old, new: heard.append(new))
        assert await server.send(sign) == "list"
        restored = obj("older", 40, "kept"), obj("reused", 45, "kept"), obj("revived", 30, "kept")
        await server.answer_list(listed_at, *restored)
        assert sorted(cache.by("all", 0)) == ["older=kept", "reused=kept", "revived=kept"]
        assert heard == ["older=kept", "reused=kept", "revived=kept", None, None]

        await server.send(modified("older", listed_at + 1, "next"))
        assert cache.get("", "older") == "older=next"


@in_loop
async def test_a_write_outranks_the_list_and_the_events_that_it_overtook():
    async with cache_of(100, obj("a", 90, "old")) as (server, cache):
        assert await server.send(Expired("too old")) == "list"
        cache.observe(obj("a", 120, "written"))
        cache.observe(obj("b", 121, "written"))
        await server.answer_list(110, obj("a", 90, "old"))
        assert await server.send(modified("a", 115, "late")) == "watch"
        cache.observe(obj("a", 116, "late"))
        assert sorted(cache.values()) == ["a=written", "b=written"]


@in_loop
async def test_an_object_that_is_restored_unreadable_follows_its_next_change():
    async with cache_of(100, obj("a", 90, "old")) as (server, cache):
        await server.send(Expired("too old"))
        await server.answer_list(50, {"metadata": obj("a", 40, "")["metadata"]})
        await server.send(modified("a", 51, "mended"))
        assert cache.values() == ["a=mended"]
