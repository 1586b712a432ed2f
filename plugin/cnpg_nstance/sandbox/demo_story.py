"""What the demo does to its Cluster, and what must be true after each step."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import HEALTHY, read_cluster
from cnpg_nstance.cnpg.objects import OF_AN_INSTANCE, read_pod
from cnpg_nstance.commands.status import overview
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.resources import CLUSTERS, PODS, Json
from cnpg_nstance.postgres.standing.rows import Row
from cnpg_nstance.sandbox.control import ask
from cnpg_nstance.sandbox.demo_display import Display

NAMESPACE = "default"
NAME = "orders"
STEP_SECONDS = 180
_POLL_SECONDS = 0.2
_HIBERNATION = "cnpg.io/hibernation"


@dataclass(frozen=True)
class _Scene:
    rows: list[Row]
    healthy: bool
    primary: str
    serving: dict[str, str]  # the Node of each Ready instance
    vms: list[Json]  # by the cloud's own list

    def runs(self, instances: int, instance_type: str) -> bool:
        """Each instance is Ready on a VM of its own, and the cloud has no other."""
        return (
            self.healthy
            and len(self.serving) == instances
            and [row.phase for row in self.rows] == ["Ready"] * instances
            and sorted((vm["node"], vm["instance_type"]) for vm in self.vms)
            == sorted((node, instance_type) for node in self.serving.values())
        )

    @property
    def zones(self) -> dict[str, str]:
        return {row.instance: row.zone for row in self.rows}


class Story:
    def __init__(self, api: KubeApi, folder: Path, display: Display) -> None:
        self._api, self._folder, self._display = api, folder, display

    async def tell(self) -> None:
        """Raises UserError if a step does not end as it should."""
        step, done = self._display.step, self._display.done

        with step("1. Create a Cluster of three instances. All their VMs start at once."):
            spec = {"instances": 3, "storage": {"size": "1Gi"}, "plugins": _stanza("small")}
            await self._api.create(
                CLUSTERS, {"metadata": {"namespace": NAMESPACE, "name": NAME}, "spec": spec}
            )
            scene = await self._until("3 instances on 3 VMs", lambda now: now.runs(3, "small"))
        done(f"{len(scene.vms)} VMs, in {', '.join(sorted(scene.zones.values()))}.")

        with step("2. Scale it to four instances, and back to three."):
            await self._change({"spec": {"instances": 4}})
            await self._until("4 instances on 4 VMs", lambda now: now.runs(4, "small"))
            await self._change({"spec": {"instances": 3}})
            before = await self._until("3 instances on 3 VMs", lambda now: now.runs(3, "small"))
        done("a fourth VM came and went.")

        with step("3. Resize it to instanceType: large. One instance moves at a time, the primary last."):
            await self._change({"spec": {"plugins": _stanza("large")}})
            scene = await self._until("3 large VMs", lambda now: now.runs(3, "large"))
        done(f"3 large VMs. The primary went from {before.primary} to {scene.primary}.")

        before, doomed = scene, scene.serving[scene.primary]
        with step(f"4. Drain the VM of the primary, {before.primary}, as a spot notice does."):
            ask(self._folder, "drain", nodes=[doomed], deadline=300)
            scene = await self._until(
                f"{doomed} to be replaced",
                lambda now: now.runs(3, "large") and doomed not in now.serving.values(),
            )
        done(f"the primary is {scene.primary}, and {before.primary} has a new VM.")

        with step("5. Hibernate it. The volumes stay, the VMs go."):
            await self._change({"metadata": {"annotations": {_HIBERNATION: "on"}}})
            await self._until(
                "every VM to go",
                lambda now: not now.vms and [row.phase for row in now.rows] == ["Hibernated"],
            )
        done("no VM is running.")

        with step("6. Wake it."):
            await self._change({"metadata": {"annotations": {_HIBERNATION: "off"}}})
            await self._until(
                "each instance in its old zone", lambda now: now.runs(3, "large") and now.zones == scene.zones
            )
        done("3 VMs, each in the zone of its instance's volume.")

        with step("7. Delete it."):
            await self._api.delete(CLUSTERS, NAMESPACE, NAME)
            scene = await self._until(
                "every VM and group to go",
                lambda now: not (now.rows or now.vms or ask(self._folder, "groups")),
            )
        launched = sum(bool(vm["instance_id"]) for vm in ask(self._folder, "ledger"))
        groups = ask(self._folder, "groups")
        done(
            f"the cloud launched {launched} VMs. "
            f"It lists {len(scene.vms)} now, and the shards {len(groups)} groups."
        )
        self._display.say("\nNo VM and no group is left.", "bold")

    async def _change(self, changes: Json) -> None:
        await self._api.patch(CLUSTERS, NAMESPACE, NAME, changes)

    async def _until(self, what: str, reached: Callable[[_Scene], bool]) -> _Scene:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + STEP_SECONDS
        while True:
            scene = await self._look()
            self._display.show(scene.rows)
            if reached(scene):
                return scene
            if loop.time() > deadline:
                waits = "".join(f"\n  {row.reason}: {row.message}" for row in scene.rows if row.reason)
                raise UserError(f"Waited {STEP_SECONDS} s in vain for {what}.{waits}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _look(self) -> _Scene:
        rows = await overview(self._api, NAMESPACE)
        found = await self._api.get(CLUSTERS, NAMESPACE, NAME)
        cluster = read_cluster(found) if found else None
        pods = map(read_pod, await self._api.list(PODS, NAMESPACE, labels=OF_AN_INSTANCE))
        return _Scene(
            rows=[row for row in rows if row.reason != "NoVM"],
            healthy=cluster is not None and cluster.phase == HEALTHY and not cluster.switching,
            primary=cluster.current_primary if cluster else "",
            serving={pod.instance: pod.node for pod in pods if pod.ready and not pod.of_job},
            vms=ask(self._folder, "vms"),
        )


def _stanza(instance_type: str) -> list[Json]:
    return [{"name": names.PLUGIN, "parameters": {"template": "postgres", "instanceType": instance_type}}]
