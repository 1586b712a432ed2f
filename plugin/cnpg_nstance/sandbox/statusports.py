"""The status port of each simulated instance, which the plugin and the real operator ask."""

import asyncio
import base64
import platform
import ssl
from pathlib import Path

from aiohttp import web

from cnpg_nstance.cnpg.status import STATUS_PATH, STATUS_PORT
from cnpg_nstance.kube.errors import NotFound
from cnpg_nstance.kube.resources import SECRETS, Json
from cnpg_nstance.sandbox import pki
from cnpg_nstance.sandbox.objects import Key, key_of
from cnpg_nstance.sandbox.simulation import Simulation

ARCHITECTURE = "arm64" if platform.machine() in ("aarch64", "arm64") else "amd64"
_MANAGER = {"executableHash": "simulated", "instanceArch": ARCHITECTURE}


class StatusPorts:
    """Serves /pg/status on the address of each instance's pod."""

    def __init__(self, simulation: Simulation, scratch: Path) -> None:
        self._world = simulation.world
        self._postgres = simulation.postgres
        self._scratch = scratch
        self._servers: dict[Key, asyncio.Server] = {}
        # The stand-in makes no certificates, so all its instances share one.
        self._shared_tls = self._self_signed() if simulation.operator else None
        simulation.kubelet.before_start = self._open
        self._world.pods.on_change(self._pod_changed)

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        if old and not new and (server := self._servers.pop(key_of(old), None)):
            server.close()

    async def _open(self, pod: Json, address: str) -> None:
        key, uid = key_of(pod), pod["metadata"]["uid"]
        # A restored pod has no owner, and runs before the Cluster has a certificate.
        if not pod["metadata"].get("ownerReferences") or not (cluster := self._postgres.cluster_of(pod)):
            return
        tls = self._shared_tls or await self._certificate_of(cluster)

        async def handle(request: web.BaseRequest) -> web.Response:
            now = self._world.pods.get(*key)
            status = self._postgres.status(now) if now and now["metadata"]["uid"] == uid else None
            if status and request.path == STATUS_PATH:
                return web.json_response(status | _MANAGER)
            return web.Response(status=503)

        if earlier := self._servers.pop(key, None):
            earlier.close()
        loop = asyncio.get_running_loop()
        self._servers[key] = await loop.create_server(web.Server(handle), address, STATUS_PORT, ssl=tls)

    def _self_signed(self) -> ssl.SSLContext:
        pair = self._scratch / "instance.crt", self._scratch / "instance.key"
        pki.write_server_pair(*pair)
        return _server_context(*pair)

    async def _certificate_of(self, cluster: Json) -> ssl.SSLContext:
        namespace, name = key_of(cluster)
        secret_name = cluster.get("status", {}).get("certificates", {}).get("serverTLSSecret")
        secret = await self._world.api.get(SECRETS, namespace, secret_name) if secret_name else None
        if not secret:
            raise NotFound(f"the server certificate of {name} does not exist yet")
        pair = self._scratch / "instance.pem"
        pair.write_bytes(
            b"\n".join(base64.b64decode(secret["data"][part]) for part in ("tls.crt", "tls.key"))
        )
        return _server_context(pair)


def _server_context(certificate: Path, key: Path | None = None) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls
