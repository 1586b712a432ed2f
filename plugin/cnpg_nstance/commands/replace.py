"""Recording a person's request that an instance may, or must, leave its VM, and taking it back."""

from cnpg_nstance import names
from cnpg_nstance.commands.cluster_objects import read_listings
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.postgres.record import Record
from cnpg_nstance.postgres.standing.listing import Listing
from cnpg_nstance.text.wording import listed, printable, quoted


async def ask_for_replacement(
    api: KubeApi, namespace: str, instance: str, *, assume_lost: bool, now: bool = False
) -> str:
    """Returns what was done, for the user."""
    listings = await read_listings(api, namespace)
    # A spare or an old VM is no instance's, so it goes by its record's name.
    records = (record for listing in listings for record in listing.own_records)
    if assume_lost and (named := next((r for r in records if r.meta.name == instance), None)):
        return await _assume_lost(api, instance, named)
    listing = listing_with(listings, namespace, instance)
    pod, record = listing.pod_of(instance), listing.home_of(instance)
    if record and (record.spec.gone or record.spec.failure):
        record = None
    if assume_lost:
        return await _assume_lost(api, instance, record)
    if not listing.enabled:
        raise UserError(
            f"Cluster {listing.name} does not use {names.PLUGIN}: add or enable its stanza first."
        )

    # Asking again takes no `--now` back.
    if record:
        request = _annotation(names.REPLACE_NOW if now or record.urged else None) | {
            "spec": {"replace": True}
        }
        await api.patch(resources.POSTGRES_MACHINES, namespace, record.meta.name, request)
    elif pod and pod.node:
        request = _annotation(names.REPLACE_NOW if now or pod.urged else "true")
        await api.patch(resources.PODS, namespace, instance, request)
    else:
        raise UserError(f"{instance} has no VM to leave yet. `cnpg-nstance status -n {namespace}` says why.")
    return f"Asked for a fresh VM for {instance}."


async def cancel_replacement(api: KubeApi, listing: Listing, instance: str) -> bool:
    """False if there was no request. Raises UserError if the instance has moved already."""
    pod, home = listing.pod_of(instance), listing.home_of(instance)
    asked = [r for r in listing.own_records if r.spec.instance == instance and r.spec.replace]
    if asked and home and home not in asked:
        raise UserError(
            f"Too late: {instance} has left {asked[0].meta.name}, and is on {home.meta.name} "
            f"(VM {home.spec.instance_id})."
        )
    for record in asked:
        withdrawal = _annotation(None) | {"spec": {"replace": None}}
        await api.patch(resources.POSTGRES_MACHINES, listing.namespace, record.meta.name, withdrawal)
    if pod and pod.replace_asked:
        await api.patch(resources.PODS, listing.namespace, instance, _annotation(None))
    return bool(asked or (pod and pod.replace_asked))


def listing_with(listings: list[Listing], namespace: str, instance: str) -> Listing:
    """That of the instance's Cluster."""
    for listing in listings:
        if listing.pod_of(instance) or listing.home_of(instance):
            return listing
    known = {pod.instance for each in listings for pod in each.pods}
    known |= {record.spec.instance for each in listings for record in each.own_records} - {""}
    if instance in known:
        raise UserError(f"{instance} has no VM to leave yet. `cnpg-nstance status -n {namespace}` says why.")
    raise UserError(
        f"There is no instance {quoted(instance)} in namespace {namespace}. "
        + (f"Its instances are {listed(sorted(known))}." if known else "Name the right namespace with -n.")
    )


async def find_on_node(
    api: KubeApi, node: str, namespace: str, *, everywhere: bool, any_vm: bool
) -> list[tuple[str, str]]:
    """The namespace and name of each instance there. With `any_vm`, of the Node's record."""
    try:
        listings = await read_listings(api, "" if everywhere else namespace)
    except Refused:
        listings, everywhere = await read_listings(api, namespace), False
    found = []
    for listing in listings:
        if (record := listing.record_on(node)) is None:
            pods = [pod for pod in listing.instance_pods if node and pod.node == node and listing.enabled]
            found += [(listing.namespace, pod.instance) for pod in pods]
        elif any_vm or listing.home_of(record.spec.instance) is record:
            found.append((listing.namespace, record.meta.name if any_vm else record.spec.instance))
        else:
            raise UserError(
                f"No instance is on Node {node}, the VM of {record.meta.name}. "
                f"`cnpg-nstance status {listing.name} -n {listing.namespace}` says what it is kept for."
            )
    if not found:
        where = "" if everywhere else f" in namespace {namespace}"
        raise UserError(
            f"No instance that uses the plugin{where} is on Node {quoted(node)}. "
            f"`cnpg-nstance status {'-A' if everywhere else f'-n {namespace}'}` lists each instance's Node."
        )
    return found


def _annotation(value: str | None) -> Json:
    return {"metadata": {"annotations": {names.REPLACE_ANNOTATION: value}}}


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
