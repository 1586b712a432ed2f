"""Checks of what the cloud, its storage and its images mean for the VMs that run."""

from collections import Counter
from collections.abc import Iterator

from cnpg_nstance.cnpg.objects import INSTANCE_LABEL
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, ok, warning
from cnpg_nstance.kube.meta import labels_of
from cnpg_nstance.kube.nodes import read_node
from cnpg_nstance.kube.replicas import CATALOGS
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.volumes import read_node_drivers, read_volume
from cnpg_nstance.nstance.clouds import Cloud
from cnpg_nstance.postgres.record import Record, read_record
from cnpg_nstance.text.wording import listed


def check_cloud(facts: Facts) -> Iterator[Finding]:
    if facts.records is None:
        return
    records = [read_record(obj, None) for obj in facts.records]
    live = [record for record in records if not (record.spec.gone or record.meta.deleting)]
    problems = [*_unaccounted(records), *_zones(facts, live), *_proxmox(live), *_pulls(facts, live)]
    yield from problems or [ok("Nothing is amiss with the VMs' zones, hosts or images.")]


def check_storage(facts: Facts) -> Iterator[Finding]:
    if facts.volumes is None or facts.records is None or facts.config is None:
        return
    drivers = {driver for volume in map(read_volume, facts.volumes) for driver in volume.roaming_drivers}
    ours = {read_record(obj, None).spec.node_name for obj in facts.records}
    running = {
        d for each in map(read_node_drivers, facts.csi_nodes or ()) if each.node in ours for d in each.drivers
    }
    on_vms = sorted(filter(facts.config.storage.is_on_vms, drivers & running))
    for driver in on_vms:
        can_be_asked = any(catalog.driver == driver for catalog in CATALOGS)
        outcome = (
            "A VM is not released while it does." if can_be_asked else "So none of them is ever released."
        )
        yield warning(
            f"{driver} runs on our VMs, and may keep data on their disks. {outcome}",
            "Keep its storage off our Nodes, and list it under storage.not_on_vms (docs/storage.md).",
        )
    if not on_vms:
        yield ok("No storage system that we know of keeps data on our VMs.")


def _unaccounted(records: list[Record]) -> Iterator[Finding]:
    for record in records:
        if record.notes.unaccounted:
            yield warning(
                f"The failed create of {_name(record)} may have left a VM that its shard does not know.",
                f"Look in the cloud for the name or tag {record.spec.instance_id}, and delete that VM.",
            )


def _zones(facts: Facts, live: list[Record]) -> Iterator[Finding]:
    if facts.config is None:
        return
    zones = {node.meta.name: node.zone for node in map(read_node, facts.nodes or ())}
    found = {(r.spec.shard, zones[r.spec.node_name]) for r in live if r.spec.node_name in zones}
    for shard, zone in sorted(found):
        if zone != (expected := facts.config.zone_of(shard)):
            yield warning(
                f"A Node of shard {shard} is in zone {zone or '(none)'}, not {expected}, "
                "so its instance's next VM may not reach its volumes.",
                f"Correct shards.{shard}.zone, or the template's zone label. "
                "Proxmox CSI calls each hypervisor a zone, so it needs one shard for each.",
            )


def _proxmox(live: list[Record]) -> Iterator[Finding]:
    records = [record for record in live if record.spec.cloud is Cloud.PROXMOX]
    homes = {(_cluster(r), r.spec.shard, r.spec.instance) for r in records if r.spec.instance}
    for (cluster, shard), count in sorted(Counter(home[:2] for home in homes).items()):
        if count > 1:
            yield warning(
                f"{count} instances of Cluster {cluster} are in shard {shard}, and may share a hypervisor.",
                "Run one shard for each hypervisor (docs/templates.md).",
            )
    asking = {_cluster(r) for r in records if r.spec.requested.instance_type or r.spec.requested.subnet_pool}
    if asking:
        yield warning(
            f"Proxmox ignores the instanceType or subnetPool of {listed(sorted(asking))}.",
            "Remove them, and name a template that has the size and network that you want.",
        )
    for shard in sorted({r.spec.shard for r in records if r.spec.mode == "groups" and not r.spec.node_name}):
        yield warning(
            f"A VM of shard {shard} has no Node yet. In mode groups, it is found only by its providerID.",
            f"Upgrade the shard and remove shards.{shard}.mode, or run a cloud controller for Proxmox.",
        )


def _pulls(facts: Facts, live: list[Record]) -> Iterator[Finding]:
    """Events last an hour, so this speaks only after a move."""
    moved = {(r.meta.namespace, r.spec.instance) for r in live if r.notes.role in ("primary", "replica")}
    pods = {pod["metadata"]["uid"] for pod in facts.pods or () if _instance(pod) in moved}
    for event in facts.pulls or ():
        about = event["involvedObject"]
        pulled = event.get("message", "").startswith("Successfully pulled")
        if pulled and about.get("uid") in pods and about.get("fieldPath") == "spec.containers{postgres}":
            yield warning(
                f"{about['namespace']}/{about['name']} was down while its new VM fetched PostgreSQL's image.",
                "Have the template pull the image as the VM boots (docs/templates.md).",
            )
            return


def _instance(pod: Json) -> tuple[str, str]:
    return pod["metadata"]["namespace"], labels_of(pod).get(INSTANCE_LABEL, "")


def _cluster(record: Record) -> str:
    return f"{record.meta.namespace}/{record.cluster}"


def _name(record: Record) -> str:
    return f"{record.meta.namespace}/{record.meta.name}"
