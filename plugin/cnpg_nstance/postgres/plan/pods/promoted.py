"""Which pod to label as the primary, ahead of CloudNativePG.

The -rw Service selects by that label. CloudNativePG sets it only after it has asked every instance for its
status, which takes seconds while the former primary is down.
"""

from collections.abc import Sequence

from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.cnpg.objects import Pod


def has_just_promoted(before: Cluster, after: Cluster) -> bool:
    """An instance writes its name into `currentPrimary` once it takes writes."""
    return before.current_primary not in ("", after.current_primary) and _has_a_primary(after)


def pod_to_label(cluster: Cluster, pods: Sequence[Pod]) -> Pod | None:
    """None while another pod has the label. A pod without a role is newer than the promotion."""
    if not _has_a_primary(cluster) or any(pod.takes_writes for pod in pods):
        return None
    pod = next((each for each in pods if each.meta.name == cluster.current_primary), None)
    return pod if pod and pod.ready and pod.has_role else None


def _has_a_primary(cluster: Cluster) -> bool:
    managed = cluster.stanza is Stanza.ENABLED and not cluster.reconciliation_disabled
    return managed and not cluster.switching
