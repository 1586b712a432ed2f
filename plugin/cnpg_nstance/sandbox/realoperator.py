"""CloudNativePG's own `manager` program, and the status port that it expects on each instance."""

import asyncio
import base64
import os
import platform
import socket
import ssl
import zlib
from pathlib import Path

from aiohttp import web

from cnpg_nstance import names
from cnpg_nstance.kube.errors import NotFound
from cnpg_nstance.kube.resources import SECRETS, Json
from cnpg_nstance.sandbox import pki
from cnpg_nstance.sandbox.controlplane import NAMESPACE, ControlPlane
from cnpg_nstance.sandbox.folder import Folder
from cnpg_nstance.sandbox.objects import CLUSTER_LABEL, Key, key_of, label
from cnpg_nstance.sandbox.processes import Child, free_ports
from cnpg_nstance.sandbox.simulation import Simulation

STATUS_PORT = 8000
_ARCHITECTURE = "arm64" if platform.machine() in ("aarch64", "arm64") else "amd64"


def start_manager(program: Path, plane: ControlPlane, folder: Folder, extra_plugins: list[Path]) -> Child:
    home = folder.state / "manager"
    (home / "operator").mkdir(parents=True)
    # It only hashes this file, to tell whether instances need a newer instance manager.
    (home / "operator" / f"manager_{_ARCHITECTURE}").write_text("simulated")
    pki.write_server_pair(home / "apiserver.crt", home / "apiserver.key")
    # It learns the plugins' names from this folder once, so they must be there before any plugin is.
    if not (ours := folder.plugin_sockets / names.PLUGIN).exists():
        with socket.socket(socket.AF_UNIX) as placeholder:
            placeholder.bind(os.fspath(ours))
    for path in extra_plugins:
        (folder.plugin_sockets / path.name).symlink_to(path)
    env = {
        "KUBECONFIG": os.fspath(plane.kubeconfig),
        "OPERATOR_NAMESPACE": NAMESPACE,
        "WEBHOOK_CERT_DIR": os.fspath(home),
        "PLUGIN_SOCKET_DIR": os.fspath(folder.plugin_sockets),
    }
    flags = ["--metrics-bind-address=0", f"--webhook-port={free_ports(1)[0]}"]
    return plane.children.start("operator", [program, "controller", *flags], env=env, cwd=home)


def manager_ready(manager: Child) -> bool:
    lines = manager.output().splitlines()
    return any("Starting workers" in line and '"controller":"cluster"' in line for line in lines)


class StatusPorts:
    """Serves /pg/status on the address of each instance's pod, with its Cluster's certificate."""

    def __init__(self, simulation: Simulation, scratch: Path) -> None:
        self._world = simulation.world
        self._postgres = simulation.postgres
        self._scratch = scratch
        self._servers: dict[Key, asyncio.Server] = {}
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
        if not (cluster := self._postgres.cluster_of(pod)):
            return
        name = cluster.get("status", {}).get("certificates", {}).get("serverTLSSecret")
        secret = await self._world.api.get(SECRETS, key[0], name) if name else None
        if not secret:
            raise NotFound(f"the server certificate of {key[1]} does not exist yet")
        pair = self._scratch / "instance.pem"
        pair.write_bytes(
            b"\n".join(base64.b64decode(secret["data"][part]) for part in ("tls.crt", "tls.key"))
        )
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pair)

        async def handle(request: web.BaseRequest) -> web.Response:
            now = self._world.pods.get(*key)
            status = self._status(now) if now and now["metadata"]["uid"] == uid else None
            if status and request.path == "/pg/status":
                return web.json_response(status)
            return web.Response(status=503)

        if earlier := self._servers.pop(key, None):
            earlier.close()
        loop = asyncio.get_running_loop()
        self._servers[key] = await loop.create_server(web.Server(handle), address, STATUS_PORT, ssl=tls)

    def _status(self, pod: Json) -> Json | None:
        if not (report := self._postgres.report(pod)):
            return None
        position = f"{report.lsn >> 32:X}/{report.lsn & 0xFFFFFFFF:X}"
        return {
            "isPrimary": report.is_primary,
            "isWalReceiverActive": report.streaming,
            "mightBeUnavailable": report.fenced,
            **dict.fromkeys(["currentLsn"] if report.is_primary else ["receivedLsn", "replayLsn"], position),
            "systemID": str(zlib.crc32(label(pod, CLUSTER_LABEL).encode())),
            "timeLineID": report.timeline,
            "executableHash": "simulated",
            "instanceArch": _ARCHITECTURE,
        }
