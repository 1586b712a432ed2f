"""Stands in for the controller's caches until they exist, so that the hooks can listen first."""

from collections.abc import Callable

from cnpg_nstance.cnpg.placement import Placement, Placements, RestartHold
from cnpg_nstance.cnpg.sizing import Share
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.resources import Json


class Relay:
    def __init__(self) -> None:
        self.placements: Placements | None = None
        self.observer: Callable[[str, float], None] | None = None

    def placement(self, namespace: str, cluster: str, cluster_uid: str, instance: str) -> Placement:
        if placements := self.placements:
            return placements.placement(namespace, cluster, cluster_uid, instance)
        return Placement.WAITING

    def wake(self, namespace: str, cluster: str) -> None:
        if placements := self.placements:
            placements.wake(namespace, cluster)

    def observe(self, rpc: str, seconds: float) -> None:
        if observer := self.observer:
            observer(rpc, seconds)

    def share(self, namespace: str, cluster: str, instance: str) -> Share | None:
        return self.placements.share(namespace, cluster, instance) if self.placements else None

    def hold_pass(self, config: Config, cluster: Json) -> int:
        return self.placements.hold_pass(config, cluster) if self.placements else 0

    def hold_restart(self, config: Config, cluster: Json, pod: Json) -> RestartHold | None:
        return self.placements.hold_restart(config, cluster, pod) if self.placements else None
