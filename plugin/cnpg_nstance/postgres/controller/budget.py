"""What all Clusters share: the limits on VMs, the slots for moves, and the brake on a failing rollout.

Each is derived from the records, so a new leader takes them over.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from cnpg_nstance.config.model import Config
from cnpg_nstance.postgres.controller.caches import Caches, Key, patch_key, settings_key
from cnpg_nstance.postgres.plan.model.snapshot import Brake
from cnpg_nstance.postgres.plan.model.timers import STAGE_TIMERS
from cnpg_nstance.postgres.record import Failed, Phase, Record, Settings

# Settings are given up once moves to them have failed in this many Clusters. One is enough if its instance
# did not start, and none runs on them anywhere.
BRAKE_CLUSTERS = 3


class Budget:
    def __init__(self, config: Config, caches: Caches) -> None:
        self.config, self._caches = config, caches
        self.moving: set[Key] = set()
        self._line: dict[Key, None] = {}  # the Clusters that wait for a slot, first come first
        self._called: Key | None = None  # the one whose turn has come, until its next plan
        self.creating: Counter[Key] = Counter()  # records that may be stored, but are not counted yet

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
                timed = any(STAGE_TIMERS & record.notes.timers.keys() for record in records)
                held = not timed and any(record.status.phase == Phase.MOVING for record in records)
                under_way.append((held, not any(record.notes.planned for record in records), key))
        self.moving = set()
        for _, _, key in sorted(under_way):
            if not self.slot_rule(key):
                self.moving.add(key)

    def note_plan(self, key: Key, *, moving: bool, waiting: bool) -> Key | None:
        """Returns the Cluster whose turn has come, if this one has given up a slot or its place in line.

        That Cluster's next plan brings the next one's turn, whether it takes the slot or not.
        """
        frees = (
            (key in self.moving and not moving) or (key in self._line and not waiting) or key == self._called
        )
        (self.moving.add if moving else self.moving.discard)(key)
        if waiting:
            self._line.setdefault(key)
        else:
            self._line.pop(key, None)
        if frees:
            self._called = self._next_in_line()
        return self._called if frees else None

    def _next_in_line(self) -> Key | None:
        if len(self.moving) >= self.config.limits.concurrent_moves:
            return None
        return next((key for key in self._line if not self.slot_rule(key)), None)

    def slot_rule(self, key: Key) -> str:
        """The limit that leaves this Cluster no slot. Empty if one is free."""
        for rule, limit, covers in self._limits(key[0], "concurrent_moves"):
            if sum(covers(namespace) for namespace, _ in self.moving) >= limit:
                return f"{rule} is {limit}"
        return ""

    def room(self, key: Key) -> tuple[int | None, str]:
        """How many more VMs this Cluster may have, and the limit that says so."""
        limits = [*self._limits(key[0], "machines"), *self._limits(key[0], "machines_per_namespace")]
        if not limits:
            return None, ""
        usage = self._caches.usage.copy()
        for other, count in self.creating.items():
            usage[other[0]] += count * (other != key)
        usage.subtract(namespace for namespace, _ in filter(self._has_extra_vm, self.moving))
        return min(
            (
                limit - sum(count for namespace, count in usage.items() if covers(namespace)),
                f"{rule} is {limit}",
            )
            for rule, limit, covers in limits
        )

    def _limits(self, namespace: str, name: str) -> Iterator[tuple[str, int, Callable[[str], bool]]]:
        """Each with its key in the config, and which namespaces count towards it.

        A team's limit for each namespace replaces the top level's. Its other two hold beside the fleet's.
        """
        config, team = self.config, self.config.team_of(namespace)
        of_fleet, of_team = getattr(config.limits, name), team.limits.get(name)
        if name == "machines_per_namespace":
            if (limit := of_fleet if of_team is None else of_team) is not None:
                yield team.key("limits", name), limit, namespace.__eq__
            return
        if of_team is not None:
            yield team.key("limits", name), of_team, lambda other: config.team_of(other) is team
        if of_fleet is not None:
            yield f"limits.{name}", of_fleet, lambda other: True

    def facts(self, key: Key) -> dict[str, Any]:
        """The fields of that Cluster's snapshot that come from here."""
        (room, room_rule), slot_rule = self.room(key), self.slot_rule(key)
        return {
            "brakes": self.brakes(),
            "room": room,
            "room_rule": room_rule,
            "holds_move_slot": key in self.moving,
            "move_slot_free": not slot_rule,
            "slot_rule": slot_rule,
        }

    def _has_extra_vm(self, key: Key) -> bool:
        """That of a surge. It is no instance's second VM, so the caches count it."""
        records = self._caches.records.by("cluster", key)
        live = [r for r in records if r.genuine and not (r.spec.gone or r.spec.failure or r.meta.deleting)]
        if any(record.notes.planned and not record.spec.instance for record in live):
            return True
        cluster, places = self._caches.clusters.get(*key), {record.spec.instance for record in live}
        return cluster is not None and cluster.surge is not None and len(places) > cluster.surge.instances

    def brakes(self) -> tuple[Brake, ...]:
        """On each set of settings; and on each patch, which brings a template to Clusters of every size."""
        failed = self._caches.records.by("failed move", True)
        renewals = [record for record in failed if record.notes.renewal]
        return (
            *(Brake(r.spec.settings, clusters) for r, clusters in self._given_up(failed, settings_key)),
            *(
                Brake(Settings(r.spec.settings.template, revision=r.spec.template_revision), clusters, True)
                for r, clusters in self._given_up(renewals, patch_key)
            ),
        )

    def _given_up(
        self, records: list[Record], key_of: Callable[[Record], Hashable]
    ) -> Iterator[tuple[Record, tuple[str, ...]]]:
        alike: dict[Hashable, list[Record]] = {}
        for record in records:
            alike.setdefault(key_of(record), []).append(record)
        for key, failed in alike.items():
            clusters = sorted({f"{record.meta.namespace}/{record.cluster}" for record in failed})
            did_not_start = any(r.spec.failed in ("", Failed.NEVER_READY) for r in failed)
            if len(clusters) >= BRAKE_CLUSTERS or (
                did_not_start and not self._caches.records.count("proven", key)
            ):
                yield failed[0], tuple(clusters)
