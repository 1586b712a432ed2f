"""The simulated parts and the stand-in, put together. They need a KubeApi and nothing else."""

import asyncio
from collections.abc import Mapping

from cnpg_nstance.sandbox.simulated.cloud import Cloud
from cnpg_nstance.sandbox.simulated.kubelet import Kubelet
from cnpg_nstance.sandbox.simulated.nodes import NodeLifecycle
from cnpg_nstance.sandbox.simulated.postgres import Postgres
from cnpg_nstance.sandbox.simulated.volumes import Volumes
from cnpg_nstance.sandbox.standin.operator import StandIn
from cnpg_nstance.sandbox.standin.plugins import Plugin
from cnpg_nstance.sandbox.world import World


class Simulation:
    def __init__(
        self,
        world: World,
        boot_seconds: float,
        plugins: Mapping[str, Plugin] | None,
        cloud: str | None = None,
        postgres: type[Postgres] = Postgres,
    ) -> None:
        """With None for `plugins` there is no stand-in: the real operator runs."""
        self.world = world
        self.cloud = Cloud(world, boot_seconds, cloud)
        self.nodes = NodeLifecycle(world, deletes_dead_nodes=self.cloud.habits.deletes_dead_nodes)
        self.volumes = Volumes(world)
        self.postgres = postgres(world)
        self.kubelet = Kubelet(world, self.volumes, self.postgres)
        self.operator = None if plugins is None else StandIn(world, plugins, self.postgres.report)
        self.started = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for cache in self.world.caches:
                group.create_task(cache.run())
            for cache in self.world.caches:
                await cache.synced.wait()
            await self.volumes.add_classes()
            await self.cloud.add_ordinary_nodes()
            for part in (self.cloud, self.nodes, self.volumes, self.postgres, self.kubelet, self.operator):
                if part:
                    group.create_task(part.run())
            self.started.set()
