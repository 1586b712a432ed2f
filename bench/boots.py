"""Time to a Ready Cluster in the whole sandbox, against starting each VM only when its pod appears."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import chart
from bench.figures import Figure
from cnpg_nstance.kube.meta import labels_of
from cnpg_nstance.kube.resources import NODES, PODS
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, ZONE_LABEL
from tests.harness.database import Database
from tests.harness.sandbox import Sandbox
from tests.harness.wait import wait_for

BOOT_SECONDS = 20
# Seconds to Ready, by situation and then by side.
Times = dict[str, dict[str, float]]
OURS, BASELINE = "cnpg-nstance", "A VM when its pod appears"


class Autoscaler:
    """An ideal general autoscaler: it starts a Node the instant that an instance's first pod exists."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._booting: set[str] = set()
        self.stopping = threading.Event()

    def run(self) -> None:
        while not self.stopping.wait(0.05):
            for pod in self._db.all(PODS).values():
                instance = labels_of(pod)["cnpg.io/instanceName"]
                if not pod["spec"].get("nodeName") and instance not in self._booting:
                    self._booting.add(instance)
                    threading.Timer(BOOT_SECONDS, self._join, [instance]).start()

    def scale_to_zero(self) -> None:
        for instance in self._booting:
            self._db.kube.delete(NODES, "", f"scaled-{instance}")
        self._booting.clear()

    def _join(self, instance: str) -> None:
        name = f"scaled-{instance}"
        labels = {"pool": "scaled", HOSTNAME_LABEL: name, ZONE_LABEL: f"zone-{'abc'[int(instance[-1]) - 1]}"}
        status = {"allocatable": {"pods": "110"}, "conditions": [{"type": "Ready", "status": "True"}]}
        self._db.kube.create(NODES, {"metadata": {"name": name, "labels": labels}, "status": status})


def measure(folder: Path) -> tuple[list[Figure], Times]:
    times: Times = {"New Cluster": {}, "Waking": {}}
    with (
        Sandbox(folder, f"--boot-seconds={BOOT_SECONDS}", with_plugin=True) as sandbox,
        ThreadPoolExecutor() as pool,
    ):
        # Only the boot is simulated: these made-up delays would add the same time to both sides.
        sandbox.skip_delays("job", "clone", "readiness", "unmount", "detach")
        ours, theirs = (Database(sandbox, sandbox.kube.new_namespace()) for _ in range(2))
        autoscaler = Autoscaler(theirs)
        pool.submit(autoscaler.run)
        try:
            affinity = {"nodeSelector": {"pool": "scaled"}, "podAntiAffinityType": "required"}
            # Side by side, so that both meet the same machine.
            baseline = pool.submit(
                _seconds_to_ready, theirs, lambda: theirs.create(plugins=[], affinity=affinity)
            )
            times["New Cluster"] = {OURS: _seconds_to_ready(ours, ours.create), BASELINE: baseline.result()}

            for db in (ours, theirs):
                db.hibernate()
            ours.wait(lambda: not ours.records(), "the VMs to go")
            autoscaler.scale_to_zero()
            baseline = pool.submit(_seconds_to_ready, theirs, theirs.wake)
            times["Waking"] = {OURS: _seconds_to_ready(ours, ours.wake), BASELINE: baseline.result()}
        finally:
            autoscaler.stopping.set()

    figures = []
    for situation, sides in times.items():
        boots, gain = sides[OURS] / BOOT_SECONDS, sides[BASELINE] / sides[OURS]
        result = f"{sides[OURS]:.1f} s, {sides[BASELINE]:.1f} s: {boots:.2f} boots, {gain:.2f}x faster"
        measure = f"{situation} to three Ready instances, against a VM for each pod as it appears"
        figures.append(Figure(measure, result, "1.25 boots, 2.3x", boots <= 1.25 and gain >= 2.3))
    return figures, times


def _seconds_to_ready(db: Database, start: Callable[[], object]) -> float:
    started = time.monotonic()
    start()
    wait_for(db.is_healthy, "a healthy Cluster", longest_pause=0.2)
    return time.monotonic() - started


def draw(times: Times) -> str:
    groups = [
        (situation, [(side, s, chart.OURS if side == OURS else chart.THEIRS) for side, s in sides.items()])
        for situation, sides in times.items()
    ]
    return chart.bars(f"Seconds to three Ready instances, with {BOOT_SECONDS} s boots", groups)
