"""Learning whether Kubernetes would admit an instance's next pod, by a dry run of the one that it has."""

import re

import msgspec

from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Conflict, KubeError
from cnpg_nstance.kube.meta import Meta, annotations_of
from cnpg_nstance.kube.resources import PODS, Json
from cnpg_nstance.text.values import parse_quantity
from cnpg_nstance.text.wording import printable

# CloudNativePG keeps the spec there as it built it, before any webhook has added to it.
_BUILT_SPEC = "cnpg.io/podSpec"
# Kubernetes sets these, and refuses a new pod that has them.
_ASSIGNED = ("nodeName", "priority", "preemptionPolicy", "overhead", "ephemeralContainers")
# Our own patch comes after CloudNativePG has stored the spec.
_PATCHED = ("nodeSelector", "tolerations")
_EXCEEDED_QUOTA = re.compile(r"exceeded quota: .*, used: (\S+), limited: (\S+)$")


async def why_refused(api: KubeApi, pod: Meta) -> str:
    """Empty if the pod would be admitted."""
    try:
        for found in await api.list(PODS, pod.namespace, fields=f"metadata.name={pod.name}"):
            await api.create(PODS, _successor(found), dry_run=True)
    except Conflict:
        pass  # that the name is taken is only found after admission
    except KubeError as error:
        if not _fits_once_stopped(str(error)):
            return printable(str(error))
    return ""


def _successor(pod: Json) -> Json:
    metadata, live = pod["metadata"], pod["spec"]
    try:
        built = msgspec.json.decode(annotations_of(pod).get(_BUILT_SPEC, ""), type=Json)
    except msgspec.DecodeError:
        built = {key: value for key, value in live.items() if key not in _ASSIGNED}
    kept = {key: metadata[key] for key in ("name", "namespace", "labels", "annotations") if key in metadata}
    # Blocking an owner's deletion takes a permission on that owner.
    owners = [each | {"blockOwnerDeletion": False} for each in metadata.get("ownerReferences", ())]
    return {
        "metadata": kept | {"ownerReferences": owners},
        "spec": built | {key: live[key] for key in _PATCHED if key in live},
    }


def _fits_once_stopped(refusal: str) -> bool:
    """A quota counts the running pod too, whose share the next one takes over."""
    if not (exceeded := _EXCEEDED_QUOTA.search(refusal)):
        return False
    used, limited = (dict(each.split("=") for each in part.split(",")) for part in exceeded.groups())
    return all(parse_quantity(amount) <= parse_quantity(limited[name]) for name, amount in used.items())
