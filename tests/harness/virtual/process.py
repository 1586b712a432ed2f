"""One life of the plugin: its own parts, wired as in `serve`, without sockets or a Lease."""

import asyncio
import logging
from contextvars import Context

import msgspec

from cnpg_nstance.clusterapi.manager import Manager
from cnpg_nstance.hooks.services import Hooks, RestartHeld
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.resources import PODS
from cnpg_nstance.nstance.shard import Shard
from cnpg_nstance.nstance.streams import Streams
from cnpg_nstance.postgres.controller.caches import Caches
from cnpg_nstance.postgres.controller.lookups import Lookups
from cnpg_nstance.postgres.controller.loop import Controller
from cnpg_nstance.postgres.controller.surveys import TIMEOUT
from cnpg_nstance.sandbox.objects import condition, name_of, node_of, primaries
from cnpg_nstance.sandbox.standin.plugins import PluginError
from tests.harness.virtual.apiserver import LATENCY
from tests.harness.virtual.faults import RESTART_SECONDS, KubeWire, ShardWire
from tests.harness.virtual.loop import TASKS

log = logging.getLogger(__name__)


class Process:
    kube_wire = KubeWire
    shard_wire = ShardWire
    status_port_blocked = False

    def __init__(self, stage):
        self.stage = stage
        self.dead = False
        self.hooks = {}
        self._configured = None
        self._tasks = {}
        context = Context()
        context.run(TASKS.set, self._tasks)
        asyncio.get_running_loop().create_task(self._run(), context=context)

    def crash(self):
        """Every task ends, shielded or not. Soon another process starts, which knows nothing."""
        if self.dead:
            return
        self.dead = True
        for task in list(self._tasks):
            task.cancel()
        asyncio.get_running_loop().call_later(RESTART_SECONDS, self.stage.start_plugin, context=Context())

    def reload(self):
        """Takes up the stage's config. A process that has yet to start reads it then."""
        if self._configured and not self.dead:
            hooks, controller = self._configured
            hooks.config = self.stage.config
            controller.use(self.stage.config)

    async def die(self):
        self.crash()
        await self.halt_if_dead()

    async def halt_if_dead(self):
        """SIGKILL runs no clean-up code, so nothing that a cancelled task still sends may arrive."""
        if self.dead:
            raise asyncio.CancelledError

    async def fetch_status(self, address):
        stage = self.stage
        pod = next((p for p in stage.store.all(PODS) if p["status"].get("podIP") == address), None)
        blocked = self.status_port_blocked or (pod and name_of(pod) in stage.cannot_be_asked)
        if not pod or not stage.world.alive(node_of(pod)) or blocked:
            await asyncio.sleep(TIMEOUT.connect)
            raise OSError("its port 8000 cannot be reached")
        await asyncio.sleep(2 * LATENCY)
        if not (status := stage.postgres.status(pod)):
            raise OSError("it answers HTTP 503")
        return msgspec.json.encode(status)

    async def scrape(self, address):
        await asyncio.sleep(2 * LATENCY)
        return self.stage.pgbouncers[address]()

    async def _run(self):
        stage, config = self.stage, self.stage.config
        api = KubeApi(self.kube_wire(self))
        shards = {
            name: Shard(name, self.shard_wire(self, core, config.tenant))
            for name, core in stage.cores.items()
        }
        streams = Streams(shards, config.tenant)
        try:
            async with asyncio.TaskGroup() as group:
                for part in (*self._parts(api, shards, streams), streams):
                    group.create_task(part.run())
        except Exception:
            log.exception("the plugin exited")

    def _parts(self, api, shards, streams):
        stage, config = self.stage, self.stage.config
        if stage.cluster_api:
            return [Manager(api, config, shards, streams, clock=stage.clock)]
        caches = Caches(api)
        controller = Controller(
            api,
            config,
            caches,
            shards,
            clock=stage.clock,
            hold=stage.heartbeats.hold,
            fetch=self.fetch_status,
            scrape=self.scrape,
        )
        streams.on_notice(controller.on_notice)
        streams.on_fault(controller.on_fault)
        hooks = Hooks(config, Lookups(caches, stage.clock))
        self._configured = hooks, controller
        for service, answers in hooks.services().items():
            self.hooks |= {f"/{service}/{method}": answer for method, answer in answers.items()}
        return [caches, controller]


class HookChannel:
    """Takes the place of a gRPC channel from the operator to whichever process is alive."""

    def __init__(self, stage):
        self._stage = stage

    def unary_unary(self, method, request_serializer, response_deserializer, **_):
        async def call(request, timeout):
            if (hanging := self._stage.hooks_hang_until - self._stage.clock()) > 0:
                await asyncio.sleep(hanging)
                raise PluginError("deadline exceeded")
            process = self._stage.process
            if process.dead or not process.hooks:
                raise PluginError("connection refused")
            try:
                reply = response_deserializer(process.hooks[method](request_serializer(request)))
            except RestartHeld as error:
                self._judge_held_restart(request)
                raise PluginError(str(error)) from error
            except Exception as error:
                self._stage.referee.violation(f"{method} failed with {error!r}")
                raise PluginError(str(error)) from error
            if method.endswith("/Pre") and reply.behavior != reply.BEHAVIOR_CONTINUE:
                self._judge_held_pass(msgspec.json.decode(request.cluster_definition), reply)
            return reply

        return call

    def _judge_held_pass(self, cluster, reply):
        """No hold may delay a failover, a repair or hibernation."""
        world, metadata = self._stage.world, cluster["metadata"]
        up = set(cluster["status"].get("instancesStatus", {}).get("healthy", ()))
        current, target = primaries(cluster)
        self._stage.held_passes.append(((metadata["namespace"], metadata["name"]), self._stage.clock()))
        asleep = metadata.get("annotations", {}).get("cnpg.io/hibernation") == "on"
        # Until the Cluster is healthy, all that a pass would do towards it is the rollout.
        asleep = asleep and condition(cluster, "cnpg.io/hibernation").get("reason") != "WaitingForHealthy"
        urgent = current != target or current not in up or len(up) < cluster["spec"]["instances"] or asleep
        if urgent or reply.behavior != reply.BEHAVIOR_REQUEUE or world.operator_version < "1.29.1":
            self._wrong_hold("Pre stopped the operator, which had more to do than a rollout")

    def _judge_held_restart(self, request):
        metadata = msgspec.json.decode(request.object_definition)["metadata"]
        healthy = msgspec.json.decode(request.cluster_definition)["status"]["instancesStatus"]["healthy"]
        if metadata["name"] not in healthy:
            self._wrong_hold(f"EVALUATE failed for {metadata['name']}, which needs a new pod")

    def _wrong_hold(self, text):
        self._stage.wrong_holds.append(text)
        self._stage.referee.violation(text)
