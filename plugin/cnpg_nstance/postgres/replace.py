"""Recording a person's word that an instance may, or must, leave its VM."""

from cnpg_nstance import names
from cnpg_nstance.cnpg import objects
from cnpg_nstance.cnpg.cluster import Stanza, read_cluster
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.postgres.overview import list_installed
from cnpg_nstance.postgres.record import Phase, Record, read_record
from cnpg_nstance.wording import listed, printable, quoted


async def ask_for_replacement(api: KubeApi, namespace: str, instance: str, *, assume_lost: bool) -> str:
    """Returns what was done, for the user."""
    found = await list_installed(api, resources.POSTGRES_MACHINES, namespace)
    records = [r for r in (read_record(obj, None) for obj in found) if r.status.phase != Phase.FOREIGN]
    pods = [
        objects.read_pod(obj)
        for obj in await api.list(resources.PODS, namespace, labels=objects.OF_AN_INSTANCE)
    ]
    # A spare or an old VM is no instance's, so it goes by its record's name.
    if assume_lost and (named := next((r for r in records if r.meta.name == instance), None)):
        return await _assume_lost(api, instance, named)
    pod = next((each for each in pods if each.meta.name == instance), None)
    own = [r for r in records if r.spec.instance == instance and not r.spec.gone and not r.spec.failure]
    if not instance or not (pod or own):
        known = sorted({each.instance for each in pods} | {record.spec.instance for record in records} - {""})
        raise UserError(
            f"There is no instance {quoted(instance)} in namespace {namespace}. "
            + (f"Its instances are {listed(known)}." if known else "Name the right namespace with -n.")
        )
    name = pod.cluster if pod else own[0].cluster
    cluster = await api.get(resources.CLUSTERS, namespace, name)
    if not assume_lost and (cluster is None or read_cluster(cluster).stanza is not Stanza.ENABLED):
        raise UserError(f"Cluster {name} does not use {names.PLUGIN}: add or enable its stanza first.")

    # During a move the instance has two records, and the older is the one to leave.
    hosts = [record for record in own if not (pod and pod.node) or record.spec.node_name == pod.node]
    record = min(hosts, key=lambda each: (each.meta.deleting, each.meta.created), default=None)
    if assume_lost:
        return await _assume_lost(api, instance, record)
    if record:
        await api.patch(resources.POSTGRES_MACHINES, namespace, record.meta.name, {"spec": {"replace": True}})
    elif pod and pod.node:
        await api.patch(
            resources.PODS,
            namespace,
            instance,
            {"metadata": {"annotations": {names.REPLACE_ANNOTATION: "true"}}},
        )
    else:
        raise UserError(f"{instance} has no VM to leave yet. `cnpg-nstance status -n {namespace}` says why.")
    return f"{instance} will move to a fresh VM. Follow it with: cnpg-nstance status -n {namespace}"


async def _assume_lost(api: KubeApi, instance: str, record: Record | None) -> str:
    if record is None:
        raise UserError(f"{instance} is on no VM of ours, so there is none to give up.")
    if record.ready:
        raise UserError(
            f"Node {printable(record.spec.node_name)} is Ready, so the VM of {instance} is not lost. "
            "Leave out --assume-lost to move it in good order."
        )
    meta = record.meta
    await api.patch(resources.POSTGRES_MACHINES, meta.namespace, meta.name, {"spec": {"assumeLost": True}})
    return (
        f"VM {printable(record.spec.instance_id)} counts as lost. "
        f"{meta.name} stays until its shard confirms that."
    )
