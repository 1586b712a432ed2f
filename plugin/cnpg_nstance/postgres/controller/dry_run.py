"""Learning whether Kubernetes would admit an instance's next pod, by a dry run of the one that it has."""

import re
from collections.abc import Mapping

import msgspec

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.cnpg.pod_spec import BOOTSTRAP, BUILT_SPEC, Resources, main_container
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Conflict, KubeError
from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import PODS, Json
from cnpg_nstance.text.values import parse_quantity
from cnpg_nstance.text.wording import printable

# Kubernetes sets these, and refuses a new pod that has them.
_ASSIGNED = ("nodeName", "priority", "preemptionPolicy", "overhead", "ephemeralContainers")
# Our own patch comes after CloudNativePG has stored the spec.
_PATCHED = ("nodeSelector", "tolerations")
_EXCEEDED_QUOTA = re.compile(r"exceeded quota: .*, used: (\S+), limited: (\S+)$")


async def why_refused(api: KubeApi, pod: Pod, cluster: Cluster | None) -> str:
    """Empty if the pod would be admitted, with the Cluster's present image and resources."""
    changed = cluster and pod.built and pod.built.resources != cluster.resources
    resources = cluster.resources if cluster and changed else None
    try:
        for found in await api.list(PODS, pod.meta.namespace, fields=f"metadata.name={pod.meta.name}"):
            successor = _successor(found)
            _update(successor["spec"], cluster.image if cluster else "", resources)
            await api.create(PODS, successor, dry_run=True)
    except Conflict:
        pass  # that the name is taken is only found after admission
    except KubeError as error:
        if not _fits_once_stopped(str(error), _growth(pod.resources, resources) if resources else {}):
            return printable(str(error))
    return ""


def _update(spec: Json, image: str, resources: Resources | None) -> None:
    main = main_container(spec)
    if image:
        main["image"] = image
    starters = (each for each in spec.get("initContainers") or () if each["name"].startswith(BOOTSTRAP))
    if resources:
        for container in (main, *starters):
            container["resources"] = resources.as_json()


def _growth(old: Resources, new: Resources) -> dict[str, int]:
    """By the names that a quota has for each amount."""
    growth: dict[str, int] = {}
    for prefixes, before, after in (
        (("", "requests."), old.reserved, new.reserved),
        (("limits.",), dict(old.limits), dict(new.limits)),
    ):
        growth |= {p + name: amount - before.get(name, 0) for p in prefixes for name, amount in after.items()}
    return growth


def _successor(pod: Json) -> Json:
    metadata, live = pod["metadata"], pod["spec"]
    try:
        built = msgspec.json.decode(annotations_of(pod).get(BUILT_SPEC, ""), type=Json)
    except msgspec.DecodeError:
        built = {key: value for key, value in live.items() if key not in _ASSIGNED}
    kept = {key: metadata[key] for key in ("name", "namespace", "labels", "annotations") if key in metadata}
    # Blocking an owner's deletion takes a permission on that owner.
    owners = [each | {"blockOwnerDeletion": False} for each in metadata.get("ownerReferences", ())]
    return {
        "metadata": kept | {"ownerReferences": owners},
        "spec": built | {key: live[key] for key in _PATCHED if key in live},
    }


def _fits_once_stopped(refusal: str, growth: Mapping[str, int]) -> bool:
    """A quota counts the running pod too, whose share the next one takes over."""
    if not (exceeded := _EXCEEDED_QUOTA.search(refusal)):
        return False
    used, limited = (dict(each.split("=") for each in part.split(",")) for part in exceeded.groups())
    return all(
        parse_quantity(amount) + growth.get(name, 0) <= parse_quantity(limited[name])
        for name, amount in used.items()
    )
