"""Our own delays, and what grows with the number of Clusters."""

import asyncio
import multiprocessing
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager

from bench import loadgen, payloads
from bench.figures import Figure, cpu_seconds, percentile, resident_mb, softirq_seconds
from bench.rig import PATIENCE, Rig, Stalled, instances_of, until
from cnpg_nstance.kube import resources
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.record import read_record

SAMPLES = 20
CLUSTERS_IN_FLIGHT = 8


async def measure_delays(rig: Rig) -> list[Figure]:
    launches, lifts, cordons = [], [], []
    rig.cloud.boot_seconds = 0.6  # so that the pods wait for their Nodes
    for number in range(SAMPLES):
        launched = len(rig.cloud.ledger())
        cluster = await rig.add_cluster(f"timed{number}")
        seen = time.time()
        at = await until(lambda n=launched: len(rig.cloud.ledger()) >= n + 3, "three VMs")  # type: ignore[misc]
        launches.append(at - seen)
        await rig.add_pods(cluster)
        instances = instances_of(cluster)
        lifted = await asyncio.gather(*(rig.lifted(cluster, instance) for instance in instances))
        await rig.run_pods(cluster, added=True)
        for instance, at in zip(instances, lifted, strict=True):
            vm = rig.cloud.behind(rig.node_of(instance))
            assert vm is not None
            lifts.append(at - (vm.joined_at or 0))
    rig.cloud.boot_seconds = 10**6  # the moves stay open, and so cost nothing later
    cordons = [await rig.notice_to_cordon(f"timed{number}-2") for number in range(SAMPLES)]
    return [
        Figure(f"{step}, p95", f"{p95 * 1000:.0f} ms", "250 ms", p95 <= 0.25)
        for step, samples in (
            ("Cluster stored to all three VMs launched", launches),
            ("Node Ready to gate lifted", lifts),
            ("Notice to cordon", cordons),
        )
        for p95 in [percentile(samples, 0.95)]
    ]


async def measure(rig: Rig, clusters: int, settled_seconds: float) -> list[Figure]:
    await rig.start_plugin()
    await rig.until_plugin_acts()
    figures: list[Figure] = []
    tenth = clusters // 10
    first = await _cost_per_cluster(rig, range(tenth))
    async with _sampling_hooks(rig, f"while {clusters:,} Clusters are created", figures):
        await _create(rig, range(tenth, clusters - tenth))
    last = await _cost_per_cluster(rig, range(clusters - tenth, clusters))
    for name, early, late in zip(("CPU ms", "API requests"), first, last, strict=True):
        measure = f"{name} for each new Cluster: the last {tenth}, against the first"
        figures.append(
            Figure(measure, f"{late:.0f}, {early:.0f}: {late / early:.2f}x", "1.3x", late <= 1.3 * early)
        )

    pid = rig.plugin.process.pid
    full = resident_mb(pid)
    spec = {"containers": [{"name": "app", "image": "app"}]}
    await _each(
        range(10 * clusters),
        lambda n: rig.api.create(
            resources.PODS, {"metadata": {"namespace": "default", "name": f"app-{n}"}, "spec": spec}
        ),
    )
    crowded = resident_mb(pid)
    figures += [
        Figure(
            f"Resident memory at {clusters:,} Clusters, {3 * clusters:,} VMs",
            f"{full:.0f} MB",
            "200 MB",
            full <= 200,
        ),
        Figure(
            f"The same, with {10 * clusters:,} unrelated pods",
            f"{crowded:.0f} MB",
            "unmoved",
            crowded < full + 2,
        ),
        *await _settled(rig, settled_seconds),
    ]

    await rig.stop_plugin()
    await rig.start_plugin()
    async with _sampling_hooks(rig, "during a restart's full relist", figures):
        await rig.until_plugin_acts()

    # A StorageClass concerns every Cluster, so a new one queues them all.
    await rig.api.create(
        resources.STORAGE_CLASSES, {"metadata": {"name": "new"}, "provisioner": "disk.example"}
    )
    delay = await rig.notice_to_cordon(f"c{clusters - 1}-2")
    return [
        *figures,
        Figure(f"Notice to cordon behind {clusters:,} queued Clusters", f"{delay:.2f} s", "1 s", delay <= 1),
        await _queued_for_a_patch(rig, clusters, settled_seconds / 2),
    ]


async def _queued_for_a_patch(rig: Rig, clusters: int, seconds: float) -> Figure:
    """The first Clusters' new VMs never boot, so all the others keep waiting for a slot."""
    rig.cloud.boot_seconds = 10**6
    await rig.stop_plugin()
    rig.write_config(templates={"postgres": {"revision": "patched"}})
    await rig.start_plugin()
    waiting, deadline = 0, time.monotonic() + PATIENCE
    while waiting < clusters - 4:  # three move, and one is under notice
        if time.monotonic() > deadline:
            raise Stalled(f"Only {waiting} Clusters wait for a slot after {PATIENCE} s.")
        await asyncio.sleep(5)
        records = [read_record(each, None) for each in await rig.api.list(resources.POSTGRES_MACHINES)]
        waiting = len({each.cluster for each in records if each.status.reason == Reason.TOO_MANY_MOVES})
    await _quiet(rig)
    pid = rig.plugin.process.pid
    cpu = cpu_seconds(pid)
    await asyncio.sleep(seconds)
    share = (cpu_seconds(pid) - cpu) / seconds
    measure = (
        f"A patch of {clusters:,} Clusters: share of a core while they wait for a slot, over {seconds:g} s"
    )
    return Figure(measure, f"{share:.1%}", "5%", share < 0.05)


async def _each(numbers: Iterable[int], work: Callable[[int], Awaitable[object]]) -> None:
    pending = iter(numbers)

    async def worker() -> None:
        for number in pending:
            await work(number)

    await asyncio.gather(*(worker() for _ in range(CLUSTERS_IN_FLIGHT)))


async def _create(rig: Rig, numbers: range) -> None:
    async def create(number: int) -> None:
        await rig.run_pods(await rig.add_cluster(f"c{number}"))

    await _each(numbers, create)


async def _cost_per_cluster(rig: Rig, numbers: range) -> tuple[float, float]:
    pid = rig.plugin.process.pid
    await _quiet(rig)
    cpu, requests = cpu_seconds(pid), len(rig.requests())
    await _create(rig, numbers)
    await _quiet(rig)
    return (cpu_seconds(pid) - cpu) * 1000 / len(numbers), (len(rig.requests()) - requests) / len(numbers)


async def _quiet(rig: Rig) -> None:
    """Until the plugin has sent its backlog of Events."""
    before = -1.0
    while (now := cpu_seconds(rig.plugin.process.pid)) - before > 0.03:
        before = now
        await asyncio.sleep(1)


async def _settled(rig: Rig, seconds: float) -> list[Figure]:
    def status_calls() -> int:
        return sum(
            call.rpc == "GetInstanceStatus"
            for each in rig.shards.by_name.values()
            for call in each.core.calls
        )

    pid = rig.plugin.process.pid
    requests, calls, cpu = len(rig.requests()), status_calls(), cpu_seconds(pid)
    kernel = softirq_seconds()
    await asyncio.sleep(seconds)
    kernel = (softirq_seconds() - kernel) / seconds
    share, calls = (cpu_seconds(pid) - cpu) / seconds, status_calls() - calls
    writes = sum(
        each["verb"] not in ("get", "list") and each["objectRef"]["resource"] != "leases"
        for each in rig.requests()[requests:]
    )
    return [
        Figure(f"Settled, over {seconds:g} s: writes besides the Lease", str(writes), "0", not writes),
        Figure(
            f"The same: share of a core, ours and the kernel's for {len(rig.probes):,} connections",
            f"{share:.1%}, {kernel:.1%}",
            "2% in all",
            share + kernel < 0.02,
        ),
        Figure("The same: cloud-backed status calls", str(calls), "0", not calls),
    ]


@asynccontextmanager
async def _sampling_hooks(rig: Rig, when: str, figures: list[Figure]) -> AsyncIterator[None]:
    """From a process of its own, which this one's work cannot delay."""
    context = multiprocessing.get_context("spawn")
    request = payloads.pod_create(payloads.cluster("default", "sampled"))
    with context.Manager() as manager, ProcessPoolExecutor(1, context) as pool:
        stop = manager.Event()
        sampling = asyncio.wrap_future(pool.submit(loadgen.sample, rig.target, request, stop))
        try:
            yield
        finally:
            stop.set()
        durations, failed = await sampling
    p99 = percentile(durations, 0.99)
    result = f"{p99 * 1000:.0f} ms; {failed} of {len(durations):,} failed"
    figures.append(Figure(f"Hook p99 {when}", result, "50 ms, none failed", p99 < 0.05 and not failed))
