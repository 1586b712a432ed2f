"""What all Clusters share: the limits on VMs, the slots for moves, and the brake on a failing rollout.

Each is derived from the records, so a new leader takes them over.
"""

from collections import Counter

from cnpg_nstance.config import Limits
from cnpg_nstance.postgres.caches import Caches, Key, settings_key
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.plan.model.snapshot import Brake
from cnpg_nstance.postgres.record import Phase, Record

# Settings are given up once moves to them have failed in this many Clusters. One is enough if its instance
# did not start, and none runs on them anywhere.
BRAKE_CLUSTERS = 3
_IN_MOTION = (
    Reason.NEW_VM,
    Reason.SURGING,
    Reason.SWITCHOVER,
    Reason.STOPPING,
    Reason.CLUSTER_UNHEALTHY,
    Reason.INSTANCE_NOT_READY,
)


class Budget:
    def __init__(self, limits: Limits, caches: Caches) -> None:
        self._limits, self._caches = limits, caches
        self.moving: set[Key] = set()
        self.buying: Counter[Key] = Counter()  # records that may be stored, but are not counted yet

    def resume(self) -> None:
        """A move that is under way keeps its slot. Its Cluster's first plan frees it if that was wrong."""
        under_way = []
        for key in sorted(self._caches.keys()):
            records = [r for r in self._caches.records.by("cluster", key) if r.genuine and not r.spec.gone]
            assigned = [record.spec.instance for record in records if record.spec.instance]
            if (
                len(set(assigned)) < len(assigned)
                or self._has_extra_vm(key)
                or any(record.notes.planned for record in records)
            ):
                held = any(
                    r.status.phase == Phase.MOVING and r.status.reason not in _IN_MOTION for r in records
                )
                under_way.append((held, not any(record.notes.planned for record in records), key))
        self.moving = {key for _, _, key in sorted(under_way)[: self._limits.concurrent_moves]}

    def has_free_slot(self) -> bool:
        return len(self.moving) < self._limits.concurrent_moves

    def room(self, key: Key) -> int | None:
        """How many more VMs this Cluster may have."""
        limits, usage = self._limits, self._caches.usage
        if limits.machines is None and limits.machines_per_namespace is None:
            return None
        buying = Counter({other: count for other, count in self.buying.items() if other != key})
        buying.subtract(filter(self._has_extra_vm, self.moving))
        rooms = []
        if limits.machines is not None:
            rooms.append(limits.machines - usage.total() - sum(buying.values()))
        if limits.machines_per_namespace is not None:
            nearby = sum(count for other, count in buying.items() if other[0] == key[0])
            rooms.append(limits.machines_per_namespace - usage[key[0]] - nearby)
        return min(rooms, default=None)

    def _has_extra_vm(self, key: Key) -> bool:
        """That of a surge. It is no instance's second VM, so the caches count it."""
        records = self._caches.records.by("cluster", key)
        live = [r for r in records if r.genuine and not (r.spec.gone or r.spec.failure or r.meta.deleting)]
        if any(record.notes.planned and not record.spec.instance for record in live):
            return True
        cluster, places = self._caches.clusters.get(*key), {record.spec.instance for record in live}
        return cluster is not None and cluster.surge is not None and len(places) > cluster.surge.instances

    def brakes(self) -> tuple[Brake, ...]:
        by_settings: dict[bytes, list[Record]] = {}
        for record in self._caches.records.by("failed move", True):
            by_settings.setdefault(settings_key(record), []).append(record)
        brakes = []
        for key, failed in by_settings.items():
            clusters = sorted({f"{record.meta.namespace}/{record.cluster}" for record in failed})
            did_not_start = any(
                not r.spec.failure or r.spec.failure.reason == Reason.NEVER_READY for r in failed
            )
            if len(clusters) >= BRAKE_CLUSTERS or (
                did_not_start and not self._caches.records.count("proven", key)
            ):
                brakes.append(Brake(failed[0].spec.settings, tuple(clusters)))
        return tuple(brakes)
