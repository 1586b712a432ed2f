"""The labels of the metrics about single VMs and Clusters, read from the caches at every scrape."""

from collections.abc import Iterator, Mapping, Sequence

from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.config.model import Config
from cnpg_nstance.nstance.nodes import node_keys
from cnpg_nstance.postgres.controller.caches import Caches, Key
from cnpg_nstance.postgres.plan.model.reasons import Wait
from cnpg_nstance.postgres.plan.vms.strays import is_unclaimed
from cnpg_nstance.postgres.pod_notes import RowPhase, wait_of
from cnpg_nstance.postgres.record import Phase, Record, joint_revision
from cnpg_nstance.telemetry.metrics import MachineInfo

# CloudNativePG gives a new Cluster its first phase within this time of making its first claim.
FIRST_STATUS_SECONDS = 5


def inventory(caches: Caches, config: Config, waits: Mapping[Key, Sequence[Wait]]) -> Iterator[MachineInfo]:
    """`waits` are those of each Cluster as a whole. It runs on the thread of the scrape."""
    for record in caches.records.values():
        yield _of_record(record, config)
    # A Job's pod and the instance's own can carry the same note.
    waiting = {
        ((pod.meta.namespace, pod.cluster), pod.instance, wait_of(pod)[1]): pod
        for pod in caches.pods.values()
        if pod.wait_note and not pod.finished
    }
    for (key, instance, reason), pod in waiting.items():
        node = caches.nodes.get("", pod.node)
        yield _wished(caches, config, key)._replace(
            pg_instance=instance, zone=node.zone if node else "", phase=wait_of(pod)[0], reason=reason
        )
    shown = {(key, reason) for key, _, reason in waiting}
    for key, of_cluster in waits.items():
        on_records = {record.status.reason for record in caches.records.by("cluster", key)}
        for reason in {wait.reason for wait in of_cluster} - on_records:
            if (key, reason) not in shown:
                yield _wished(caches, config, key)._replace(phase=RowPhase.PENDING, reason=reason)


def unwritable(caches: Caches) -> Iterator[tuple[str, str, str]]:
    """The namespace, name and cause of each Cluster that should take writes, and cannot."""
    for cluster in caches.clusters.values():
        key = (cluster.meta.namespace, cluster.meta.name)
        if cluster.stanza is Stanza.ABSENT and not caches.records.count("cluster", key):
            continue
        if cluster.meta.deleting or cluster.hibernating or not cluster.current_primary:
            continue
        ready = {pod.instance for pod in caches.pods.by("cluster", key) if _serves(caches, pod)}
        if cluster.current_primary not in ready:
            yield *key, "NoPrimary"
        elif len(ready) <= cluster.synchronous_replicas and not _was_never_whole(caches, cluster):
            yield *key, "NoQuorum"


def _serves(caches: Caches, pod: Pod) -> bool:
    """A dead kubelet cannot report its pods, so its Node has to be Ready too."""
    if not (pod.ready and pod.meta.name == pod.instance):
        return False
    node = caches.nodes.get("", pod.node)
    return node is not None and node.ready


def _was_never_whole(caches: Caches, cluster: Cluster) -> bool:
    """It has not been Ready since its first claim was made, so its first replicas are still to come."""
    claims = caches.claims.by("cluster", (cluster.meta.namespace, cluster.meta.name))
    first = min((claim.meta.created for claim in claims), default=0)
    return 0 < cluster.unready_since <= first + FIRST_STATUS_SECONDS


def unclaimed_nodes(caches: Caches) -> Iterator[tuple[str, str]]:
    """Each with what its cloud knows the VM by."""
    for node in caches.nodes.by("stray", True):
        records = (record for key in node_keys(node) for record in caches.records.by("vm", key))
        if is_unclaimed(node, records):
            yield node.meta.name, node.provider_id or node.meta.name


def _of_record(record: Record, config: Config) -> MachineInfo:
    spec, status = record.spec, record.status
    return MachineInfo(
        record.meta.namespace,
        record.cluster,
        spec.instance,
        record.meta.name,
        spec.instance_id,
        spec.settings.instance_type,
        config.zone_of(spec.shard),
        spec.settings.revision,
        status.phase or Phase.PROVISIONING,
        status.reason,
        billed=_flag(record.genuine and bool(spec.provider_id) and not spec.gone),
        outdated=_flag(bool(status.outdated)),
        fallback=_flag(record.notes.instead_of is not None),
    )


def _wished(caches: Caches, config: Config, key: Key) -> MachineInfo:
    """With the type and revision of the VM that is waited for."""
    cluster, defaults = caches.clusters.get(*key), config.team_of(key[0]).defaults
    asked = cluster.parameters if cluster else {}
    template = config.templates.get(asked.get("template") or defaults.template)
    return MachineInfo(
        *key,
        type=asked.get("instanceType") or defaults.instance_type,
        revision=joint_revision(asked.get("revision", ""), template.revision if template else ""),
    )


def _flag(value: bool) -> str:
    return "true" if value else "false"
