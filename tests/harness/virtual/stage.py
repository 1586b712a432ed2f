"""One world in memory: Kubernetes, the sandbox's simulated parts, three shards and the plugin."""

import asyncio
import logging
from contextlib import suppress

from cnpg_nstance import names
from cnpg_nstance.config.model import Config, Defaults, ShardConfig
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.resources import CONFIG_MAPS, CRDS, NAMESPACES, SERVICE_ACCOUNTS
from cnpg_nstance.sandbox.hookclient import GrpcPlugin
from cnpg_nstance.sandbox.shards import heed_amnesia, templates
from cnpg_nstance.sandbox.simulated.cloud import ZONES
from cnpg_nstance.sandbox.simulated.volumes import MORE_CLASSES
from cnpg_nstance.sandbox.simulation import Simulation
from cnpg_nstance.sandbox.world import World
from cnpg_nstance.shardserver.core import ShardCore
from cnpg_nstance.shardserver.provider import NOT_RUNNING
from cnpg_nstance.shardserver.settings import ShardSettings, StaticGroup
from tests.harness.commits import UsedPostgres
from tests.harness.timings import realistic_timings
from tests.harness.virtual.apiserver import ApiServer
from tests.harness.virtual.builtin import BuiltinControllers
from tests.harness.virtual.heartbeats import Heartbeats
from tests.harness.virtual.process import HookChannel, Process
from tests.harness.virtual.referee import Referee, WatchedProvider
from tests.harness.virtual.store import Store

log = logging.getLogger(__name__)

NAMESPACE = "default"
TENANT = "default"
BOOT_SECONDS = 5
# On the shards of a Cluster API scenario.
STATIC_GROUP = "workers"


class Stage:
    def __init__(
        self,
        *,
        mode="instances",
        cluster_api=False,
        cloud=None,
        probes=False,
        boot_seconds=BOOT_SECONDS,
        process=Process,
        referee=Referee,
        shard_settings=None,
    ):
        self._loop = asyncio.get_running_loop()
        self.clock = self._loop.date
        self.mode = mode
        self.cluster_api = cluster_api
        self.choose_fault = lambda what, faults: None
        self.shards_down = set()
        # The instance ids of the VMs that the plugin has asked a shard to end.
        self.asked_to_end = set()
        # How long a shard takes to miss a dead VM's agent. A real one may take 30 s.
        self.agent_timeout = 1
        # Added to each of the plugin's reads.
        self.api_delay = 0
        # The instances whose status port is blocked for the plugin alone.
        self.cannot_be_asked = set()
        # By the address of a Pooler's pod, the function that gives its metrics.
        self.pgbouncers = {}
        # Whether the plugin has to renew its watches, and so lists again now and then.
        self.watches_end = True
        # Until then the operator's hook calls get no answer, as from a replica whose VM has died.
        self.hooks_hang_until = 0
        self.active_at = 0
        # The Cluster and the time of each pass that the Pre hook has held.
        self.held_passes = []
        self.wrong_holds = []
        self.process = None
        self._new_process = process
        self._shard_settings = {"templates": templates(), **(shard_settings or {})}

        self.store = Store(self.clock)
        self.store.listeners.append(self._note_change)
        self.server = ApiServer(self.store)
        BuiltinControllers(self.store)
        self.hooks = {names.PLUGIN: GrpcPlugin(HookChannel(self))}
        self.api = KubeApi(self.server)
        world = self.world = World(self.api, self.clock, realistic_timings(), workers=1)
        self._simulation = Simulation(world, boot_seconds, self.hooks, cloud, UsedPostgres)
        self.timings, self.faults, self.postgres = world.timings, world.faults, self._simulation.postgres
        self.cloud, self.kubelet = self._simulation.cloud, self._simulation.kubelet
        self.cloud.on_loss = lambda vm: self._start(self._miss_agent(vm))
        self.referee = referee(self)
        self.heartbeats = Heartbeats(self, reachable=probes)
        self.provider = WatchedProvider(self.cloud, self.referee)
        self.cores = {
            zone: ShardCore(self._settings(zone), self.provider, clock=self.clock) for zone in ZONES
        }
        heed_amnesia(self.faults, self.cores)
        spot_notice = None if cloud else 24 * 3600  # as in the sandbox
        self.config = Config(
            cluster_id="sandbox",
            tenant=TENANT,
            shards={
                zone: ShardConfig("127.0.0.1:1", "127.0.0.1:1", zone, mode, spot_notice=spot_notice)
                for zone in ZONES
            },
            defaults=Defaults("postgres", "small"),
        )
        self._tasks = []

    async def start(self):
        for name in ("kube-system", NAMESPACE):
            self.store.create(NAMESPACES, {"metadata": {"name": name}})
        self.store.create(CRDS, {"metadata": {"name": "postgresmachines.cnpg.nstance.dev"}})
        for kind, name, content in (
            (CONFIG_MAPS, "kube-root-ca.crt", {"data": {"ca.crt": "simulated"}}),
            (SERVICE_ACCOUNTS, self.config.environment.capi_serviceaccount, {}),
        ):
            self.store.create(kind, {"metadata": {"namespace": NAMESPACE, "name": name}, **content})
        for part in (self._simulation, *self.cores.values()):
            self._start(part.run())
        await self._simulation.started.wait()
        await self._simulation.volumes.add_classes(MORE_CLASSES)

    def start_plugin(self):
        self.active_at = self._loop.time()
        self.process = self._new_process(self)

    def fault_at(self, what, faults):
        fault = self.choose_fault(what, faults)
        if not what.startswith("event"):
            self.active_at = self._loop.time()
            log.info("plugin: %s", what)
        if fault:
            log.warning("%s at %s", fault.upper(), what)
        return fault

    async def quiet_for(self, seconds, limit):
        """Waits until nothing has been written for that long. False if that takes until the time `limit`."""
        while (left := self.active_at + seconds - self._loop.time()) > 0.001:
            if self._loop.time() > limit:
                return False
            await asyncio.sleep(left)
        return True

    async def give_notice(self, vm, seconds):
        """A spot notice: the cloud takes the VM at the shard's deadline, or at its own."""
        self.cloud.reclaim_in(vm, seconds)
        with suppress(KeyError):  # the shard has forgotten it
            await self.cores[vm.shard].spot_notice(vm.instance_id, seconds)

    def stop_vm(self, vm):
        """Powers it off, and returns the function that starts it again.

        Once its shard has found it stopped it stays off, since the shard then deletes it even if it runs.
        """

        def start():
            row = self.cores[vm.shard].store.instance(vm.instance_id)
            if row is None or row.state not in NOT_RUNNING:
                self.cloud.power(vm, on=True)

        self.cloud.power(vm, on=False)
        self._start(self._miss_agent(vm))
        return start

    def _settings(self, zone):
        return ShardSettings(
            shard=zone,
            generation="old" if self.mode == "groups" else "new",
            groups={TENANT: {STATIC_GROUP: StaticGroup("postgres")}} if self.cluster_api else {},
            **self._shard_settings,
        )

    def _start(self, coroutine):
        def ended(task):
            if not task.cancelled() and task.exception():
                log.error("a part of the world failed", exc_info=task.exception())

        self._tasks.append(asyncio.create_task(coroutine))
        self._tasks[-1].add_done_callback(ended)

    def _note_change(self, kind, old, new):
        self.active_at = self._loop.time()
        log.debug("%s", _Change(kind, old, new))

    async def _miss_agent(self, vm):
        if vm.ended_by == "deadline":
            self.referee.terminating(vm)
        await asyncio.sleep(self.agent_timeout)
        if vm.ended_by or vm.off:
            with suppress(KeyError):  # the shard has deleted it since
                await self.cores[vm.shard].agent_disconnected(vm.instance_id)


class _Change:
    """Puts off comparing the two until a trace is printed."""

    def __init__(self, kind, old, new):
        self._plural, self._old, self._new = kind[1], old, new

    def __str__(self):
        old, new = self._old, self._new
        what = "gone" if not new else _difference(old, new) if old else new.get("message", "made")
        return f"  {self._plural} {(old or new)['metadata']['name']}: {str(what)[:400]}"


def _difference(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    changed = (key for key in old | new if old.get(key) != new.get(key) and key != "resourceVersion")
    return {key: part for key in changed if (part := _difference(old.get(key), new.get(key))) != {}}
