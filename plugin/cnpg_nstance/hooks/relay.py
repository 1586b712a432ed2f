"""Stands in for the controller's caches until they exist, so that the hooks can listen first."""

from collections.abc import Callable

from cnpg_nstance.cnpg.placement import Placement, Placements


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
