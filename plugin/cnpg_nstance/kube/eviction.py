"""Evicting pods, for both controllers."""

from cnpg_nstance.kube.api import KubeApi, preconditions
from cnpg_nstance.kube.errors import NotFound, Throttled
from cnpg_nstance.kube.resources import PODS, Json


async def evict(api: KubeApi, namespace: str, name: str, *, uid: str, version: str = "") -> bool:
    """Ask once. False means that a disruption budget refused, and the caller asks again later."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name, "namespace": namespace},
        "deleteOptions": {"preconditions": preconditions(uid, version)},
    }
    try:
        await api.post(PODS, namespace, name, "eviction", eviction)
    except NotFound:
        pass
    except Throttled:
        return False
    return True


def leaves_on_drain(pod: Json) -> bool:
    """Whether a Node is not yet drained while this pod is on it."""
    metadata = pod["metadata"]
    return not (
        pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
        or "kubernetes.io/config.mirror" in metadata.get("annotations", {})
        or any(owner["kind"] == "DaemonSet" for owner in metadata.get("ownerReferences", ()))
    )


async def pods_to_drain(api: KubeApi, node: str) -> list[Json]:
    """A fresh list of the pods, terminating ones included, that have yet to leave the Node."""
    return [pod for pod in await api.list(PODS, fields=f"spec.nodeName={node}") if leaves_on_drain(pod)]
