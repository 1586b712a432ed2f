"""What CloudNativePG builds an instance's pod from. It restarts a pod that it would now build otherwise."""

import re
from functools import lru_cache

import msgspec
from msgspec import Struct

from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import read_quantities

MAIN_CONTAINER = "postgres"
# CloudNativePG's own init containers, and ours, are named so. They have the Cluster's resources too.
BOOTSTRAP = "bootstrap-"
# CloudNativePG keeps the spec there as it built it, before any webhook has added to it.
BUILT_SPEC = "cnpg.io/podSpec"
# `kubectl cnpg restart` sets it on the Cluster. A pod has it once it has been restarted.
RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"
_OPERATOR_VERSION = "cnpg.io/operatorVersion"
# From this release on, CloudNativePG fails nothing over while the primary's pod is Ready.
HOLDS_SAFELY = (1, 29, 1)

_OF_THE_CONTAINER = ("env", "envFrom", "securityContext", "startupProbe", "readinessProbe", "livenessProbe")
_OF_THE_POD = (
    *("affinity", "nodeSelector", "tolerations", "topologySpreadConstraints", "schedulerName"),
    *("securityContext", "serviceAccountName", "terminationGracePeriodSeconds"),
)


class Resources(Struct, frozen=True, gc=False):
    """In thousandths."""

    requests: tuple[tuple[str, int], ...] = ()
    limits: tuple[tuple[str, int], ...] = ()

    @property
    def reserved(self) -> dict[str, int]:
        """A limit without a request counts as one."""
        return dict((*self.limits, *self.requests))

    def as_json(self) -> Json:
        parts = {"requests": self.requests, "limits": self.limits}
        return {key: {name: f"{amount}m" for name, amount in part} for key, part in parts.items() if part}


class Built(Struct, frozen=True, gc=False):
    resources: Resources = Resources()
    operator_image: str = ""
    # The names of its containers and extension images. The database can depend on a new one at once.
    parts: frozenset[str] = frozenset()
    mounts: int = 0  # a hash of its claims and projected volume. No hook holds a restart for those
    rest: int = 0  # a hash of what else CloudNativePG compares and other plugins leave alone


def read_resources(holder: Json) -> Resources:
    found = holder.get("resources") or {}
    parts = (tuple(sorted(read_quantities(found.get(key) or {}).items())) for key in ("requests", "limits"))
    return _shared_resources(Resources(*parts))


def main_container(pod_spec: Json) -> Json:
    return next((each for each in pod_spec.get("containers") or () if each["name"] == MAIN_CONTAINER), {})


def read_built(pod_spec: Json) -> Built:
    main, starters = main_container(pod_spec), pod_spec.get("initContainers") or ()
    images = (volume for volume in pod_spec.get("volumes") or () if "image" in volume)
    volumes = pod_spec.get("volumes") or ()
    mounts = [each.get("persistentVolumeClaim") or each.get("projected") for each in volumes]
    rest = [*map(main.get, _OF_THE_CONTAINER), *map(pod_spec.get, _OF_THE_POD)]
    return Built(
        read_resources(main),
        next((each.get("image", "") for each in starters if each["name"] == f"{BOOTSTRAP}controller"), ""),
        _shared_parts(frozenset(each["name"] for each in (*pod_spec["containers"], *starters, *images))),
        *(hash(msgspec.json.encode(each, order="sorted")) for each in (list(filter(None, mounts)), rest)),
    )


def built_of(pod: Json) -> Built | None:
    """None for a pod without a readable annotation, which anyone who may patch pods can change."""
    try:
        return read_built(msgspec.json.decode(annotations_of(pod)[BUILT_SPEC], type=Json))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def operator_version(pod: Json) -> tuple[int, ...]:
    """Of the CloudNativePG that created the pod. Empty if that is not known."""
    return _version(annotations_of(pod).get(_OPERATOR_VERSION, ""))


@lru_cache(maxsize=16)
def _version(text: str) -> tuple[int, ...]:
    found = re.match(r"v?([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", text)
    return tuple(map(int, found.groups())) if found else ()


# Most pods are built alike, so these two keep one copy.
@lru_cache(maxsize=256)
def _shared_resources(resources: Resources) -> Resources:
    return resources


@lru_cache(maxsize=256)
def _shared_parts(parts: frozenset[str]) -> frozenset[str]:
    return parts
