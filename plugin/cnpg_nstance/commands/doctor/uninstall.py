"""What still needs the plugin, and would be stuck or leaked without it."""

import re
from collections.abc import Iterator

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Stanza, read_cluster
from cnpg_nstance.cnpg.objects import read_pod
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, failure, ok, warning
from cnpg_nstance.postgres.record import read_record

_OUR_GROUP = re.compile(rf"{names.GROUP_PREFIX}[0-9a-f]{{24}}")
_CNPG_FINALIZER = "cnpg.io/cleanupPlugin"


def check_reads(facts: Facts) -> Iterator[Finding]:
    """What could not be seen may still be there."""
    for cause in facts.unread:
        yield failure(f"Left unchecked: {cause}", "Run doctor as a user who may read that.")


def check_clusters(facts: Facts) -> Iterator[Finding]:
    ours = [each for each in map(read_cluster, facts.clusters or ()) if each.stanza is not Stanza.ABSENT]
    for cluster in ours:
        yield failure(
            f"Cluster {cluster.meta.namespace}/{cluster.meta.name} lists the plugin.",
            f"Remove {names.PLUGIN} from its spec.plugins, or delete the Cluster.",
        )
    pinned = [pod for pod in map(read_pod, facts.pods or ()) if pod.pinned_to and not pod.finished]
    listing = {(cluster.meta.namespace, cluster.meta.name) for cluster in ours}
    for pod in pinned:
        if (pod.meta.namespace, pod.cluster) not in listing:
            yield failure(
                f"Pod {pod.meta.namespace}/{pod.meta.name} is still tied to a VM of ours.",
                "Delete the pod, so that it returns elsewhere. Switch over from a primary first.",
            )
    if facts.clusters is not None and facts.pods is not None and not (ours or pinned):
        yield ok("No Cluster or pod uses the plugin.")


def check_records(facts: Facts) -> Iterator[Finding]:
    for record in (read_record(obj, facts.installation) for obj in facts.records or ()):
        yield failure(
            f"PostgresMachine {record.meta.namespace}/{record.meta.name} remains "
            f"({record.status.phase or 'Provisioning'}). {record.status.message}".strip(),
            "Keep the plugin running: it releases the VM once no Cluster, pod or local volume needs it. "
            "Removing the finalizer would leak the VM."
            if record.genuine
            else "It is Foreign: delete it while the plugin runs.",
        )
    if facts.records == []:
        yield ok("No PostgresMachine remains.")


def check_groups(facts: Facts) -> Iterator[Finding]:
    if (nstance := facts.nstance) is None:
        return
    if nstance.problem:
        yield warning(
            f"The shards are left unchecked: {nstance.problem}.", "Nothing, if the plugin never ran."
        )
        return
    for name, shard in nstance.shards.items():
        if shard.error:
            yield failure(
                f"Cannot tell what shard {name} still has: {shard.error}", "Try again once it answers."
            )
        elif groups := [key for key in shard.groups if _OUR_GROUP.fullmatch(key)]:
            yield failure(
                f"Shard {name} still has the groups {', '.join(groups)}.",
                "Each goes after its last PostgresMachine. One that stays then is a leftover, or another "
                "installation's on this tenant: see `cnpg-nstance shard groups` and `delete-group`.",
            )
        else:
            yield ok(f"Shard {name} has no group of ours.")


def check_service(facts: Facts) -> Iterator[Finding]:
    for metadata in (service["metadata"] for service in facts.services or ()):
        if _CNPG_FINALIZER in metadata.get("finalizers", ()):
            yield warning(
                f"Service {metadata['namespace']}/{metadata['name']} has CloudNativePG's finalizer.",
                "Uninstall the plugin before the operator, which has to remove it.",
            )
