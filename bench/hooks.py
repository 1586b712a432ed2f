"""The hook server: its start, and a call against the transport's floor and against a Go plugin."""

import asyncio
import os
from statistics import median

from bench import payloads
from bench.figures import Figure, resident_mb
from bench.loadgen import HOOK, PROBE, Target, saturate
from bench.rig import Rig, answers, until
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.errors import NotFound
from cnpg_nstance.sandbox.processes import free_ports

ROUNDS = 8
ROUND_SECONDS = 0.5
BARMAN = "barman-cloud.cloudnative-pg.io"
OBJECT_STORES = resources.Resource("barmancloud.cnpg.io/v1", "ObjectStore", "objectstores")

Side = tuple[Target, str, bytes]


async def measure(rig: Rig) -> list[Figure]:
    starts = []
    for _ in range(5):
        starts.append(await rig.start_plugin())
        await rig.stop_plugin()
    await rig.start_plugin()
    await rig.until_plugin_acts()
    idle = resident_mb(rig.plugin.process.pid)
    figures = [
        Figure("Process start to first Probe", f"{median(starts):.2f} s", "1 s", median(starts) <= 1),
        Figure("Resident memory, idle", f"{idle:.0f} MB", "110 MB", idle <= 110),
    ]

    cluster = await rig.add_cluster("hooked")
    await rig.run_pods(cluster)
    request = payloads.pod_create(cluster)
    # Probe's handler returns a constant, whatever it is sent.
    ours, empty = (rig.target, HOOK, request), (rig.target, PROBE, request)
    hook, floor = await _alternate(ours, empty, connections=5)
    slower = median(hook) / median(floor)
    figures += [
        Figure(
            f"Pod CREATE ({len(request) / 1000:.0f} KB) at 5 connections: p50, against an empty handler",
            f"{median(hook) * 1000:.2f} ms, {median(floor) * 1000:.2f} ms: {slower:.2f}x",
        ),
    ]
    if program := os.environ.get("BARMAN_MANAGER"):
        hook, theirs = await _alternate(ours, await _start_barman(rig, program), connections=1)
        rig.plane.children.kill("barman")
        result = f"{median(hook) * 1000:.2f} ms, {median(theirs) * 1000:.2f} ms"
        met = median(hook) <= median(theirs)
        figures.append(
            Figure("Pod CREATE at 1 connection: p50, against Barman Cloud", result, "no slower", met)
        )
    return figures


async def _alternate(one: Side, other: Side, connections: int) -> tuple[list[float], list[float]]:
    durations: tuple[list[float], list[float]] = ([], [])
    for _ in range(ROUNDS):
        for side, found in zip((one, other), durations, strict=True):
            found += await asyncio.to_thread(saturate, *side, connections, ROUND_SECONDS)
    return durations


async def _start_barman(rig: Rig, program: str) -> Side:
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "barmancloud.cnpg.io",
        "scope": "Namespaced",
        "names": {"kind": OBJECT_STORES.kind, "plural": OBJECT_STORES.plural},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    await rig.api.create(
        resources.CRDS, {"metadata": {"name": "objectstores.barmancloud.cnpg.io"}, "spec": definition}
    )
    store = {
        "metadata": {"namespace": "default", "name": "store"},
        "spec": {"configuration": {"destinationPath": "s3://b"}},
    }
    while True:
        try:
            await rig.api.create(OBJECT_STORES, store)
            break
        except NotFound:
            await asyncio.sleep(0.1)
    target = Target(free_ports(1)[0], rig.target.certificates)
    argv = [
        program,
        "operator",
        "--log-level=error",
        "--health-probe-bind-address=0",
        *rig.listener_flags(target.port),
    ]
    rig.plane.children.start(
        "barman", argv, env={"KUBECONFIG": str(rig.plane.kubeconfig), "SIDECAR_IMAGE": "sidecar"}
    )
    await until(lambda: answers(target), "the server to answer", 0.1)
    stanza = {"name": BARMAN, "isWALArchiver": True, "parameters": {"barmanObjectName": "store"}}
    return target, HOOK, payloads.pod_create(payloads.cluster("default", "archived", stanza))
