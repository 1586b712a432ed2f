"""HTTP to the API server. The kubernetes package only supplies the address and the credentials."""

import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes.aio import config as kube_config
from kubernetes.aio.client.configuration import Configuration

from cnpg_nstance import __version__
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import WATCH_SILENCE_LIMIT, KubeApi, raise_for
from cnpg_nstance.kube.errors import Unavailable
from cnpg_nstance.text.wording import listed, quoted

File = str | os.PathLike[str]

REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=15, sock_connect=5)
WATCH_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=15, sock_read=WATCH_SILENCE_LIMIT)
OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class HttpTransport:
    def __init__(self, kubeconfig: str | None, context: str | None, settings: Any) -> None:
        self._kubeconfig, self._context = kubeconfig, context
        self._settings = settings
        self.server: str = settings.host.rstrip("/")
        tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' CAs lack key identifiers
        if settings.cert_file:
            tls.load_cert_chain(settings.cert_file, settings.key_file)
        if not settings.verify_ssl:
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        self._session = aiohttp.ClientSession(
            # No pool limit: a Lease renewal must never queue behind other requests.
            connector=aiohttp.TCPConnector(ssl=tls, limit=0),
            headers={"User-Agent": f"cnpg-nstance/{__version__}"},
            skip_auto_headers=["Accept-Encoding"],
        )

    async def close(self) -> None:
        await self._session.close()

    async def request(
        self, method: str, path: str, query: Mapping[str, str], body: bytes | None, content_type: str
    ) -> tuple[int, bytes]:
        async with self._exchange(method, path, query, body, content_type, REQUEST_TIMEOUT) as response:
            return response.status, await response.read()

    async def stream(self, path: str, query: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
        async with self._exchange("GET", path, query, None, "application/json", WATCH_TIMEOUT) as response:
            if response.status != 200:
                raise_for(response.status, await response.read())
            partial = b""
            async for chunk in response.content.iter_any():
                *lines, partial = (partial + chunk).split(b"\n")
                for line in lines:
                    yield line

    @asynccontextmanager
    async def _exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: bytes | None,
        content_type: str,
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            headers = {"Content-Type": content_type, "Accept": "application/json"}
            for credential in (await self._settings.auth_settings()).values():
                headers[credential["key"]] = credential["value"].strip()
            async with self._session.request(
                method,
                self.server + path,
                params=query,
                data=body,
                headers=headers,
                timeout=timeout,
                proxy=self._settings.proxy,
                server_hostname=self._settings.tls_server_name,
            ) as response:
                if response.status == 401:
                    # The token was rotated. The caller's retry carries the new one.
                    self._settings = await _load_settings(self._kubeconfig, self._context)
                yield response
        except (aiohttp.ClientError, OSError, UserError, kube_config.ConfigException) as error:
            cause = str(error) or "no answer in time"
            raise Unavailable(f"cannot reach Kubernetes at {self.server}: {cause}") from error


@asynccontextmanager
async def connect(kubeconfig: File | None = None, context: str | None = None) -> AsyncIterator[KubeApi]:
    """Use the given file, else KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    source = _source(kubeconfig, context)
    try:
        transport = HttpTransport(source, context, await _load_settings(source, context))
    except OSError as error:  # a certificate or key that TLS cannot use
        raise _unusable(source, error) from error
    try:
        yield KubeApi(transport)
    finally:
        await transport.close()


def default_namespace(kubeconfig: File | None = None, context: str | None = None) -> str:
    """The namespace that kubectl would use."""
    source = _source(kubeconfig, context)
    if source is None:
        return OWN_NAMESPACE.read_text().strip() if OWN_NAMESPACE.exists() else "default"
    return str(_context(source, context).get("namespace") or "default")


def context_names(kubeconfig: File | None = None) -> list[str]:
    source = _source(kubeconfig, None)
    return list(_contexts(source)[0]) if source else []


def _contexts(source: str) -> tuple[dict[str, dict[str, Any]], str]:
    """Each by its name, and the name of the current one. The library's own list fails if there is none."""
    try:
        merged = kube_config.kube_config.KubeConfigMerger(source).config.value
        contexts = {each["name"]: each["context"].value for each in merged["contexts"]}
        return contexts, merged.get("current-context") or ""
    except Exception as error:
        raise _unusable(source, error) from error


def _context(source: str, wanted: str | None) -> dict[str, Any]:
    contexts, current = _contexts(source)
    if (name := wanted or current) in contexts:
        return contexts[name]
    if not contexts:
        raise _unusable(source, LookupError("it has no context"))
    problem = f"has no context {quoted(name)}" if name else "has no current context"
    raise UserError(f"{source} {problem}. Name one with --context: there are {listed(contexts)}.")


def _source(kubeconfig: File | None, context: str | None) -> str | None:
    named = kubeconfig or os.environ.get("KUBECONFIG")
    if not (named or context) and "KUBERNETES_SERVICE_HOST" in os.environ:
        return None
    source = os.fspath(named) if named else os.path.expanduser("~/.kube/config")
    if not any(map(os.path.exists, source.split(os.pathsep))):
        raise _unusable(source, FileNotFoundError("no such file"))
    return source


async def _load_settings(source: str | None, context: str | None) -> Any:
    settings = Configuration()
    if source:
        _context(source, context)  # for its message, which lists the contexts
    try:
        if source is None:
            kube_config.load_incluster_config(settings)
        else:
            await kube_config.load_kube_config(source, context or None, settings, persist_config=False)
    except Exception as error:  # the loader lets through whatever a malformed file trips
        raise _unusable(source, error) from error
    return settings


def _unusable(source: str | None, error: Exception) -> UserError:
    # A YAML error quotes the offending line, which may hold a token.
    cause = (str(error).splitlines() or [type(error).__name__])[0]
    return UserError(
        f"cannot load Kubernetes credentials from {source or 'the service account'} ({cause}). "
        "Name a working kubeconfig with --kubeconfig or KUBECONFIG."
    )
