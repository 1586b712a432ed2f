"""The Kubernetes verbs, over plain dictionaries."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from typing import NoReturn, Protocol, TypeVar

import msgspec

from cnpg_nstance.kube.errors import NotFound, Unavailable, error_for
from cnpg_nstance.kube.meta import key_of
from cnpg_nstance.kube.resources import Json, Resource

T = TypeVar("T")

# The server ends each watch after WATCH_SECONDS, so one that says nothing for longer is dead.
WATCH_SECONDS = 30
WATCH_SILENCE_LIMIT = WATCH_SECONDS + 10
# Small pages bound memory.
PAGE_SIZE = 100


class Transport(Protocol):
    """Both methods raise Unavailable when there is no answer."""

    server: str

    async def request(
        self, method: str, path: str, query: Mapping[str, str], body: bytes | None, content_type: str
    ) -> tuple[int, bytes]: ...

    def stream(self, path: str, query: Mapping[str, str]) -> AsyncGenerator[bytes, None]: ...


def raise_for(status: int, body: bytes) -> NoReturn:
    try:
        message = str(msgspec.json.decode(body)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        message = f"HTTP {status}: {body[:200].decode(errors='replace').strip()}"
    raise error_for(status, message)


class Page(msgspec.Struct):
    metadata: Json
    items: list[msgspec.Raw] | None = None

    def __iter__(self) -> Iterator[Json]:
        """Decodes one object at a time: no hook thread can run during a decode."""
        return map(_decode, self.items or ())


def _decode(body: bytes | msgspec.Raw) -> Json:
    return _decode_as(Json, body)


def _decode_as(kind: type[T], body: bytes | msgspec.Raw) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise Unavailable(f"unreadable answer from Kubernetes: {error}") from error


class KubeApi:
    """Every read is a consistent one. Cluster-scoped kinds take "" as their namespace."""

    def __init__(self, transport: Transport, may_write: Callable[[], bool] = lambda: True) -> None:
        self.transport = transport
        self._may_write = may_write

    def fenced(self, may_write: Callable[[], bool]) -> "KubeApi":
        """The same connection, but each write first asks whether we still hold our Lease."""
        return KubeApi(self.transport, may_write)

    async def get(self, resource: Resource, namespace: str, name: str) -> Json | None:
        """None only when the server says that this object does not exist; a missing kind raises."""
        status, body = await self.transport.request(
            "GET", resource.path(namespace, name), {}, None, "application/json"
        )
        if status == 404 and body.startswith(b"{") and _decode(body).get("details", {}).get("name"):
            return None
        return _decode(body) if status < 300 else raise_for(status, body)

    async def pages(
        self, resource: Resource, namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> AsyncIterator[Page]:
        query = {"limit": str(PAGE_SIZE), **_selectors(labels, fields)}
        while True:
            path = resource.path(namespace)
            status, body = await self.transport.request("GET", path, query, None, "application/json")
            page = _decode_as(Page, body) if status < 300 else raise_for(status, body)
            yield page
            if not (rest := page.metadata.get("continue")):
                return
            query = {**query, "continue": rest}

    async def list(
        self, resource: Resource, namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> list[Json]:
        pages = self.pages(resource, namespace, labels=labels, fields=fields)
        return [item async for page in pages for item in page]

    async def watch(
        self, resource: Resource, namespace: str, version: str, *, labels: str = ""
    ) -> AsyncGenerator[tuple[str, Json], None]:
        """Yield (event type, object) until the server ends the watch."""
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(WATCH_SECONDS),
            **_selectors(labels),
        }
        async with aclosing(self.transport.stream(resource.path(namespace), query)) as lines:
            async for line in lines:
                event = _decode(line)
                if event["type"] == "ERROR":
                    raise error_for(event["object"].get("code", 500), event["object"].get("message", ""))
                yield event["type"], event["object"]

    async def create(self, resource: Resource, body: Json, *, dry_run: bool = False) -> Json:
        path = resource.path(body.get("metadata", {}).get("namespace", ""))
        return await self._write("POST", path, {"dryRun": "All"} if dry_run else {}, _typed(resource, body))

    async def post(self, resource: Resource, namespace: str, name: str, subresource: str, body: Json) -> Json:
        return await self._write("POST", resource.path(namespace, name, subresource), {}, body)

    async def replace(self, resource: Resource, body: Json) -> Json:
        path = resource.path(*key_of(body))
        return await self._write("PUT", path, {}, _typed(resource, body))

    async def patch(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        changes: Json,
        *,
        subresource: str = "",
        version: str = "",
    ) -> Json:
        """A JSON merge patch. With `version` it raises Conflict if the object has changed."""
        if version:
            changes = {**changes, "metadata": {**changes.get("metadata", {}), "resourceVersion": version}}
        path = resource.path(namespace, name, subresource)
        return await self._write("PATCH", path, {}, changes, "application/merge-patch+json")

    async def delete(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        *,
        uid: str = "",
        version: str = "",
        grace: int | None = None,
        propagation: str = "Background",
        dry_run: bool = False,
    ) -> None:
        """Delete the object if it exists. Raises Conflict if `uid` or `version` no longer match."""
        options: Json = {"propagationPolicy": propagation, "preconditions": preconditions(uid, version)}
        if grace is not None:
            options["gracePeriodSeconds"] = grace
        if dry_run:
            options["dryRun"] = ["All"]
        with suppress(NotFound):
            await self._write("DELETE", resource.path(namespace, name), {}, options)

    async def _write(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Json,
        content_type: str = "application/json",
    ) -> Json:
        if not self._may_write():
            raise Unavailable("this process no longer holds its Lease")
        payload = msgspec.json.encode(body)
        status, answer = await self.transport.request(method, path, query, payload, content_type)
        return _decode(answer) if status < 300 else raise_for(status, answer)


def preconditions(uid: str, version: str) -> Json:
    return {key: value for key, value in (("uid", uid), ("resourceVersion", version)) if value}


def _selectors(labels: str, fields: str = "") -> dict[str, str]:
    return {key: value for key, value in (("labelSelector", labels), ("fieldSelector", fields)) if value}


def _typed(resource: Resource, body: Json) -> Json:
    return {"apiVersion": resource.api_version, "kind": resource.kind, **body}
