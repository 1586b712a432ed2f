"""The plugin between a real API server and the embedded shards, with nothing else running.

The stand-in operator and the scheduler would take both cores at a thousand Clusters. So we make each
Cluster's volumes and pods ourselves, and bind a pod when the plugin lifts its gate.
"""

import asyncio
import json
import os
import resource
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import jsonpatch
import yaml

from bench import payloads
from bench.loadgen import PROBE, Connection, Target
from cnpg_nstance import names
from cnpg_nstance.certificates import generate_certificates
from cnpg_nstance.cnpg.cluster import HEALTHY
from cnpg_nstance.cnpg.patch import build_patch
from cnpg_nstance.cnpg.payloads import decode_cluster, decode_workload
from cnpg_nstance.cnpg.placement import Placement
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.cache import Cache
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.nodes import read_node
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import ZONE_LABEL
from cnpg_nstance.kube.transport import connect
from cnpg_nstance.sandbox.controlplane import ControlPlane, control_plane
from cnpg_nstance.sandbox.processes import Child, free_ports
from cnpg_nstance.sandbox.shards import Shards
from cnpg_nstance.sandbox.simulated.cloud import ZONES, Cloud
from cnpg_nstance.sandbox.standin import specs
from cnpg_nstance.sandbox.world import World

PATIENCE = 300


class Stalled(UserError):
    """Something that the benchmark waits for did not happen."""


async def until(condition: Callable[[], object], what: str, every: float = 0.005) -> float:
    """When it came true."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise Stalled(f"Waited {PATIENCE} s in vain for {what}.")
        await asyncio.sleep(every)
    return time.time()


class Rig:
    plugin: Child

    def __init__(self, folder: Path, plane: ControlPlane, api: KubeApi, cloud: Cloud, shards: Shards) -> None:
        self.folder, self.plane, self.api, self.cloud, self.shards = folder, plane, api, cloud, shards
        self.target = Target(free_ports(1)[0], generate_certificates(folder / "certs"))
        self.nodes = Cache(
            api,
            resources.NODES,
            read_node,
            indexes={"instance": lambda node: [node.labels.get(names.NODE_INSTANCE_LABEL)]},
        )
        self.gated = Cache(
            api,
            resources.PODS,
            lambda pod: bool(pod["spec"].get("schedulingGates")),
            labels="cnpg.io/cluster",
        )
        self.probes: set[asyncio.StreamWriter] = set()
        self.write_config()

    def write_config(self, **settings: object) -> None:
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self.shards.plugin_config() | settings))

    def listener_flags(self, port: int) -> list[str]:
        files = self.target.certificates
        flags = {
            "server-cert": files.server_cert,
            "server-key": files.server_key,
            "client-cert": files.client_cert,
        }
        return [f"--server-address=127.0.0.1:{port}", *(f"--{flag}={value}" for flag, value in flags.items())]

    async def start_plugin(self) -> float:
        """Returns the seconds to its first answered Probe."""
        argv = [sys.executable, "-m", "cnpg_nstance", "serve", f"--config={self.folder / 'config.yaml'}"]
        argv += [f"--kubeconfig={self.plane.plugin_kubeconfig}", "--leader-elect"]
        argv += [
            f"--metrics-bind-address=127.0.0.1:{free_ports(1)[0]}",
            *self.listener_flags(self.target.port),
        ]
        started = time.time()
        self.plugin = self.plane.children.start(
            "plugin", argv, env={"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        )
        return await until(lambda: answers(self.target), "the plugin to answer", 0.01) - started

    async def stop_plugin(self) -> None:
        self.plugin.process.terminate()
        await until(lambda: self.plugin.process.poll() is not None, "the plugin to exit")

    async def until_plugin_acts(self) -> None:
        """It subscribes to the shards once it leads; a Cluster of ours shows that its caches are full."""
        await self.run_pods(await self.add_cluster(f"canary{time.time_ns() % 10**9}"))

    def requests(self) -> list[Json]:
        lines = self.plane.audit_log.read_text().split("\n")[:-1]
        return [each for each in map(json.loads, lines) if each["verb"] != "watch"]

    async def add_cluster(self, name: str) -> Json:
        """In a namespace that it shares with a few others, as tenants do."""
        namespace = f"tenant-{sum(name.encode()) % 50}"
        return await self.api.create(resources.CLUSTERS, payloads.cluster(namespace, name))

    async def add_pods(self, cluster: Json) -> None:
        for instance, zone in zip(instances_of(cluster), ZONES, strict=True):
            claim = specs.claims(cluster, instance)[0]
            claim["spec"] |= {"volumeName": instance, "storageClassName": "zonal"}
            in_zone = {"matchExpressions": [{"key": ZONE_LABEL, "operator": "In", "values": [zone]}]}
            volume = {
                "capacity": {"storage": "1Gi"},
                "accessModes": ["ReadWriteOnce"],
                "csi": {"driver": "disk.example", "volumeHandle": instance},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [in_zone]}},
            }
            await self.api.create(resources.VOLUMES, {"metadata": {"name": instance}, "spec": volume})
            await self.api.create(resources.CLAIMS, claim)
            pod = payloads.pod(cluster, instance)
            workload = decode_workload(json.dumps(pod).encode())
            assert workload is not None
            patch = build_patch(decode_cluster(json.dumps(cluster).encode()), workload, Placement.WAITING)
            self.gated.observe(await self.api.create(resources.PODS, jsonpatch.apply_patch(pod, patch)))

    async def lifted(self, cluster: Json, instance: str) -> float:
        key = (cluster["metadata"]["namespace"], instance)
        at = await until(lambda: not self.gated.get(*key), f"the gate of pod {'/'.join(key)} to be lifted")
        if self.gated.get(*key) is None:
            # No operator runs here to make it again.
            raise Stalled(f"Pod {'/'.join(key)} was deleted while it waited at its gate.")
        return at

    async def run_pods(self, cluster: Json, *, added: bool = False) -> None:
        namespace, name = cluster["metadata"]["namespace"], cluster["metadata"]["name"]
        if not added:
            await self.add_pods(cluster)
        for instance in instances_of(cluster):
            await self.lifted(cluster, instance)
            await until(lambda i=instance: self.nodes.by("instance", i), f"a Node for {instance}")  # type: ignore[misc]
            binding = {"metadata": {"name": instance}, "target": {"name": self.node_of(instance)}}
            await self.api.post(resources.PODS, namespace, instance, "binding", binding)
            ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
            await self.api.patch(resources.PODS, namespace, instance, ready, subresource="status")
        healthy = {"phase": HEALTHY, "currentPrimary": f"{name}-1", "targetPrimary": f"{name}-1"}
        await self.api.patch(resources.CLUSTERS, namespace, name, {"status": healthy}, subresource="status")

    async def serve_kubelets(self) -> None:
        """One port stands for every kubelet. It holds the plugin's connections, as they do."""

        async def hold(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self.probes.add(writer)
            with (
                suppress(OSError, asyncio.CancelledError),
                closing(writer),
            ):  # or asyncio logs each at the end
                await reader.read()
            self.probes.discard(writer)

        server = await asyncio.start_server(hold, "127.0.0.1", 0, backlog=4096)
        self.cloud.endpoints = lambda vm: {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.sockets[0].getsockname()[1]}},
        }

    async def save_state(self) -> None:
        """The logs are in the same folder already."""
        kinds = (
            resources.CLUSTERS,
            resources.POSTGRES_MACHINES,
            resources.PODS,
            resources.CLAIMS,
            resources.NODES,
            resources.EVENTS,
        )
        for kind in kinds:
            with suppress(KubeError):
                (self.folder / f"{kind.plural}.json").write_text(json.dumps(await self.api.list(kind)))

    def node_of(self, instance: str) -> str:
        return self.nodes.by("instance", instance)[0].meta.name

    async def notice_to_cordon(self, instance: str) -> float:
        node = self.node_of(instance)
        vm = self.cloud.behind(node)
        assert vm is not None
        started = time.time()
        await self.shards.by_name[vm.shard].core.spot_notice(vm.instance_id, 7200)
        return (
            await until(lambda: getattr(self.nodes.get("", node), "cordoned", False), f"a cordon on {node}")
            - started
        )


def instances_of(cluster: Json) -> list[str]:
    return [f"{cluster['metadata']['name']}-{serial}" for serial in (1, 2, 3)]


def answers(target: Target) -> bool:
    with suppress(OSError), closing(Connection(target)) as connection:
        connection.call(PROBE, b"")
        return True
    return False


@asynccontextmanager
async def rig_in(folder: Path) -> AsyncIterator[Rig]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # for the kubelets' connections
    with control_plane(folder, folder) as plane:
        plane.children.kill("kube-scheduler", "kube-controller-manager")
        async with connect(plane.kubeconfig) as api:
            for number in range(50):
                await api.create(resources.NAMESPACES, {"metadata": {"name": f"tenant-{number}"}})
            cloud = Cloud(World(api), boot_seconds=0)
            async with Shards(cloud, "new") as shards, asyncio.TaskGroup() as group:
                await shards.publish_credentials(api)
                rig = Rig(folder, plane, api, cloud, shards)
                await rig.serve_kubelets()
                tasks = [group.create_task(part.run()) for part in (cloud, rig.nodes, rig.gated)]
                try:
                    yield rig
                except Exception:
                    await rig.save_state()
                    raise
                for task in tasks:
                    task.cancel()
