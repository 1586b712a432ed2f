"""One embedded shard for each zone, over the simulated cloud."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import Self

from cnpg_nstance.config.model import Environment
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.resources import CONFIG_MAPS, SECRETS, Json
from cnpg_nstance.nstance.types import Generation
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.faults import Fault, Faults
from cnpg_nstance.sandbox.simulated.cloud import TEMPLATES, ZONES, Cloud, Vm
from cnpg_nstance.sandbox.simulated.providers import Habits
from cnpg_nstance.shardserver.core import ShardCore
from cnpg_nstance.shardserver.embedded import EmbeddedShard
from cnpg_nstance.shardserver.pki import Authority
from cnpg_nstance.shardserver.settings import ShardSettings, Template

CLUSTER_ID = "sandbox"
TENANT = "default"
_DISCONNECT_SECONDS = 1
_NONCE_SECONDS = 30 * 24 * 3600


def templates() -> dict[str, Template]:
    return {name: Template(instance_type=kind) for name, kind in TEMPLATES.items()}


def heed_amnesia(faults: Faults, cores: Mapping[str, ShardCore]) -> None:
    """Has each shard lose its rows when that fault goes on, and find them again when it goes off."""
    struck: set[str] = set()

    def apply() -> None:
        for name, core in cores.items():
            if not faults.hits(Fault.SHARD_AMNESIA, [name]):
                struck.discard(name)
                core.recover_instances()
            elif name not in struck:
                struck.add(name)
                core.lose_instances()

    faults.on_change(apply)


class Shards:
    def __init__(self, cloud: Cloud, generation: Generation) -> None:
        self._authority = Authority.create(CLUSTER_ID)
        self._generation = generation
        # The sandbox's own cloud, which the plugin takes for AWS, waits for the shard's deadline.
        self._keeps_deadlines = type(cloud.habits) is Habits
        self._losses: set[asyncio.Task[None]] = set()
        self._stack = AsyncExitStack()
        self.by_name: dict[str, EmbeddedShard] = {}
        for zone in ZONES:
            settings = ShardSettings(
                shard=zone,
                cluster_id=CLUSTER_ID,
                generation=generation,
                cluster_leader=zone == ZONES[0],
                templates=templates(),
            )
            self.by_name[zone] = EmbeddedShard(settings, cloud, self._authority)
        cloud.on_loss = self._on_loss
        heed_amnesia(cloud.faults, {name: shard.core for name, shard in self.by_name.items()})

    async def __aenter__(self) -> Self:
        for shard in self.by_name.values():
            self._stack.push_async_callback(shard.close)
            await shard.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._losses:
            task.cancel()
        await self._stack.aclose()

    def plugin_config(self) -> Json:
        optional = {"mode": "groups"} if self._generation == "old" else {}
        if self._keeps_deadlines:
            optional["spot_notice"] = "24h"
        return {
            "cluster_id": CLUSTER_ID,
            "tenant": TENANT,
            "shards": {
                name: {
                    "registration_addr": shard.registration_addr,
                    "operator_addr": shard.operator_addr,
                    **optional,
                }
                for name, shard in self.by_name.items()
            },
            "defaults": {"template": "postgres", "instanceType": "small"},
        }

    async def publish_credentials(self, api: KubeApi) -> None:
        stock = Environment()
        nonce = self._authority.mint_nonce(TENANT, _NONCE_SECONDS)
        for resource, name, content in (
            (CONFIG_MAPS, stock.ca_configmap, {"data": {"ca.crt": self._authority.ca_pem}}),
            # Where an install keeps it, and so where `doctor` looks.
            (CONFIG_MAPS, "cnpg-nstance-config", {"data": {"config.yaml": json.dumps(self.plugin_config())}}),
            (SECRETS, stock.nonce_secret, {"stringData": {"nonce.jwt": nonce}}),
        ):
            await api.create(resource, {"metadata": {"namespace": NAMESPACE, "name": name}, **content})

    def _on_loss(self, vm: Vm) -> None:
        if vm.instance_id:
            task = asyncio.create_task(self._miss_agent(vm))
            self._losses.add(task)
            task.add_done_callback(self._losses.discard)

    async def _miss_agent(self, vm: Vm) -> None:
        shard = self.by_name[vm.shard]
        while True:
            await asyncio.sleep(_DISCONNECT_SECONDS)
            if shard.running:
                with suppress(KeyError):  # it has deleted the VM since
                    await shard.core.agent_disconnected(vm.instance_id)
                return
