"""A `Transport` for KubeApi, over the in-memory store."""

import asyncio
import base64
import bisect
import re
from collections import defaultdict
from functools import cache
from urllib.parse import unquote

import msgspec

from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.resources import Resource
from cnpg_nstance.text.values import format_time
from tests.harness.virtual.store import kind_of, selector

LATENCY = 0.001

_PATH = re.compile(r"/(?:api/(v1)|apis/([^/]+/[^/]+))(?:/namespaces/([^/]+)(?=/))?/([^/]+)/?([^/]*)/?(.*)")
# What a list can be narrowed by. A VolumeAttachment's Node, for one, is not among them.
_MORE_FIELDS = {"pods": ("spec.nodeName", "status.phase"), "secrets": ("type",)}
_encode = msgspec.json.encode


@cache
def route(path):
    """The resource, namespace, name and subresource."""
    core, grouped, namespace, plural, name, subresource = _PATH.fullmatch(path).groups("")
    return Resource(core or grouped, "", plural), unquote(namespace), unquote(name), subresource


def is_dry_run(method, query, body):
    return "dryRun" in query or (method == "DELETE" and b'"dryRun"' in (body or b""))


class ApiServer:
    """As a transport it has no faults, and its watches never end. Lists come in one page."""

    server = "memory"

    def __init__(self, store):
        self.store = store
        self._changed = defaultdict(asyncio.Event)
        store.listeners.append(self._wake_watches)

    async def request(self, method, path, query, body, content_type):
        await asyncio.sleep(LATENCY)
        return self.answer(method, path, query, body, content_type)

    async def stream(self, path, query):
        async for event in self.events(path, query):
            yield _encode(event)

    def answer(self, method, path, query, body, content_type, *, by_plugin=False):
        try:
            with self.store.request(by_plugin=by_plugin, dry_run=is_dry_run(method, query, body)):
                return 200, _encode(self._serve(method, path, query, body, content_type))
        except KubeError as error:
            return error.status, _encode({"message": str(error), "details": {"name": route(path)[2]}})

    async def events(self, path, query, seconds=None):
        """A watch that is given `seconds` ends with a bookmark."""
        resource, namespace, _, _ = route(path)
        wanted, history = _filter(resource, namespace, query), self.store.history[kind_of(resource)]
        position = bisect.bisect_right(history, int(query["resourceVersion"]), key=lambda change: change[0])
        until = seconds and asyncio.get_running_loop().time() + seconds
        while True:
            if position == len(history):
                try:
                    async with asyncio.timeout_at(until):
                        await self._changed[kind_of(resource)].wait()
                except TimeoutError:
                    if position == len(history):
                        yield {"type": "BOOKMARK", "object": _stamped({}, self.store.version)}
                        return
            version, old, new = history[position]
            position += 1
            if wanted(new):
                yield {"type": "MODIFIED" if wanted(old) else "ADDED", "object": new}
            elif wanted(old):
                yield {"type": "DELETED", "object": _stamped(old, version)}

    def _wake_watches(self, kind, old, new):
        if changed := self._changed.pop(kind, None):
            changed.set()

    def _serve(self, method, path, query, body, content_type):
        store, (resource, namespace, name, subresource) = self.store, route(path)
        sent = msgspec.json.decode(body) if body else {}
        if secrets := sent.pop("stringData", None):
            sent["data"] = {key: base64.b64encode(text.encode()).decode() for key, text in secrets.items()}
        match method, subresource:
            case "GET", "" if name:
                return store.need(resource, namespace, name)
            case "GET", "":
                items = filter(_filter(resource, namespace, query), store.all(resource))
                return _stamped({"items": sorted(items, key=lambda o: o["metadata"]["name"])}, store.version)
            case "POST", "":
                return store.create(resource, sent)
            case "POST", "eviction":
                return store.evict(namespace, name, sent.get("deleteOptions"))
            case "POST", "token":
                store.need(resource, namespace, name)
                expiry = format_time(store.clock() + sent["spec"]["expirationSeconds"])
                return {**sent, "status": {"token": "simulated", "expirationTimestamp": expiry}}
            case "PUT", "" | "status":
                return store.replace(resource, sent, subresource)
            case "PATCH", "" if "apply" in content_type and not store.get(resource, namespace, name):
                return store.create(resource, sent)
            case "PATCH", "" | "status":
                return store.patch(resource, namespace, name, sent, subresource)
            case "PATCH", "scale":
                return store.scale(resource, namespace, name, sent)
            case "DELETE", "":
                return store.delete(resource, namespace, name, sent)
        raise NotImplementedError(f"{method} {path}")


def _filter(resource, namespace, query):
    for field in re.findall(r"([\w.]+)!?=", query.get("fieldSelector", "")):
        if field not in ("metadata.name", "metadata.namespace", *_MORE_FIELDS.get(resource.plural, ())):
            raise KubeError(f"field label not supported: {field}", 400)
    fields = query.get("fieldSelector", "") + (f",metadata.namespace={namespace}" if namespace else "")
    return selector(query.get("labelSelector", ""), fields)


def _stamped(obj, version):
    return {**obj, "metadata": {**obj.get("metadata", {}), "resourceVersion": str(version)}}
