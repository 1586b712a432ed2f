"""The stand-in's triggers, and the order of its steps."""

from collections.abc import Callable, Mapping

from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import ROLE_LABEL, Key, annotation, deleting, key_of, label, name_of, owner
from cnpg_nstance.sandbox.simulated.postgres import Report
from cnpg_nstance.sandbox.standin import instances, primary, status
from cnpg_nstance.sandbox.standin.plugins import Chain, Plugin, PluginError, UnknownPlugin
from cnpg_nstance.sandbox.standin.visit import RECHECK_SECONDS, Phase, Stop, Visit
from cnpg_nstance.sandbox.world import World, cluster_keys, on_event

PLUGIN_RETRY_SECONDS = 1.0


class StandIn:
    def __init__(
        self, world: World, plugins: Mapping[str, Plugin], ask: Callable[[Json], Report | None]
    ) -> None:
        self._world = world
        self._plugins = plugins
        self._ask = ask
        self._queue = WorkQueue[Key]()
        on_event(world.clusters, lambda cluster: self._queue.add(key_of(cluster)))
        for cache in (world.pods, world.jobs, world.claims, world.budgets):
            on_event(cache, self._wake_owner)
        world.nodes.on_change(self._node_changed)

    async def run(self) -> None:
        await self._queue.run(self._reconcile, self._world.workers)

    def _wake_owner(self, obj: Json) -> None:
        if not owner(obj, "Job"):
            for key in cluster_keys(obj):
                self._queue.add(key)

    def _node_changed(self, old: Json | None, new: Json | None) -> None:
        if old and new and primary.drain_marks(new) not in (set(), primary.drain_marks(old)):
            for pod in self._world.pods.by("node", name_of(new)):
                if label(pod, ROLE_LABEL) == "primary":
                    self._wake_owner(pod)

    async def _reconcile(self, key: Key) -> float | None:
        cluster = self._world.clusters.get(*key)
        if not cluster or deleting(cluster):
            return None
        visit = Visit(self._world, cluster)
        try:
            visit.chain = Chain(self._plugins, cluster)
            await visit.chain.probe()
            return await self._steps(visit)
        except Stop as stop:
            return stop.again_in
        except UnknownPlugin as error:
            await visit.set_phase(Phase.UNKNOWN_PLUGIN, f"Unknown plugin: '{error}'")
            return RECHECK_SECONDS
        except PluginError as error:
            await visit.set_phase(Phase.PLUGIN_ERROR, f"A plugin failed: {error}")
            return PLUGIN_RETRY_SECONDS

    async def _steps(self, visit: Visit) -> float | None:
        if annotation(visit.cluster, "cnpg.io/reconciliationLoop") == "disabled":
            return None
        await status.record_image(visit)
        await status.adopt_orphans(visit)
        await status.keep_budgets(visit)
        await status.keep_quorum(visit)
        await status.refresh(visit)
        if not (verdict := await visit.chain.reconcile("Pre", visit.cluster)).proceed:
            return verdict.requeue_after
        await primary.await_promotion(visit)
        await primary.poll(visit, self._ask)
        await instances.hibernate(visit)
        await primary.elect(visit)
        await instances.upgrade_major_version(visit)
        await instances.await_jobs_and_pods(visit)
        await instances.create_missing_claims(visit)
        await instances.create_missing_pod(visit)
        await instances.scale(visit)
        await instances.roll_out(visit)
        await visit.delete(self._world.jobs, *visit.jobs)
        verdict = await visit.chain.reconcile("Post", visit.cluster)
        await visit.set_phase(Phase.HEALTHY)
        return verdict.requeue_after
