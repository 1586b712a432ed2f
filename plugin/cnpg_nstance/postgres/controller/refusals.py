"""Writes that Kubernetes refuses, or that someone keeps undoing. For a while, plans then do without them."""

from collections import Counter
from collections.abc import Callable

from cnpg_nstance.cnpg.fences import FENCED_INSTANCES
from cnpg_nstance.kube.errors import KubeError, Permission, Refused
from cnpg_nstance.postgres.controller.caches import Key
from cnpg_nstance.postgres.plan.model.actions import (
    Action,
    EditNode,
    PausePooler,
    Scale,
    SetFences,
    SetSurge,
    Why,
)

REFUSED_SECONDS = 60
REVERTED_SECONDS = 600
# Each one interrupts the database, so we set no more fences than this on one pod.
FENCE_TRIES = 3


class Refusals:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._no_fence_until: dict[Key, float] = {}
        self._no_cordon_until: dict[Key, float] = {}
        self._missing: dict[Key, Permission] = {}
        self._missing_until: dict[Key, float] = {}
        self._fences: dict[Key, Counter[str]] = {}  # by the UID of a pod, since we last lifted one

    def can_fence(self, key: Key) -> bool:
        return self._has_passed(self._no_fence_until, key)

    def can_cordon(self, key: Key) -> bool:
        return self._has_passed(self._no_cordon_until, key)

    def missing_permissions(self, key: Key) -> tuple[Permission, ...]:
        if self._has_passed(self._missing_until, key):
            self._missing.pop(key, None)
        return (self._missing[key],) if key in self._missing else ()

    def note_error(self, key: Key, action: Action, error: KubeError) -> None:
        until = self._clock() + REFUSED_SECONDS
        if error.missing_permission and isinstance(action, SetFences | SetSurge | Scale | PausePooler):
            self._missing[key], self._missing_until[key] = error.missing_permission, until
        # A fence is too valuable to be given up for an error that may pass.
        if isinstance(action, SetFences) and action.added and isinstance(error, Refused):
            self._no_fence_until[key] = until
        # Only a cordon under a notice is not marked as disturbing, and only that one cannot wait.
        if isinstance(action, EditNode) and action.cordon and not action.disturbs:
            self._no_cordon_until[key] = until

    def note_fences(self, key: Key, action: SetFences) -> Why | None:
        """Returns a Warning once we stop fencing."""
        if not action.added:
            before = action.cluster.fences
            if any(name in before.instances for name in before.own):
                self._fences.pop(key, None)  # it stood until we lifted it
            return None
        tries = self._fences.setdefault(key, Counter())
        tries.update(action.fences.own[name].pod for name in action.added)
        if max(tries.values()) < FENCE_TRIES:
            return None
        del self._fences[key]
        self._no_fence_until[key] = self._clock() + REVERTED_SECONDS
        message = (
            f"Something keeps lifting the fence on {action.added[0]}, so it gets a slower shutdown without "
            f"one. If a tool syncs the Cluster, take the annotation {FENCED_INSTANCES} out of its manifest"
        )
        return Why("FenceReverted", message, warning=True)

    def _has_passed(self, deadlines: dict[Key, float], key: Key) -> bool:
        if key in deadlines and deadlines[key] < self._clock():
            del deadlines[key]
        return key not in deadlines
