"""A Cluster as rows: one for each VM, and for each instance that is on none of ours."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.postgres.pod_notes import RowPhase, wait_of
from cnpg_nstance.postgres.record import Phase, Record
from cnpg_nstance.postgres.standing.listing import Listing
from cnpg_nstance.postgres.standing.outdated import why_outdated
from cnpg_nstance.text.values import format_time

NO_VM, NO_STANZA = "NoVM", "NoStanza"
SERVING, UNREADY = "serving", "unready"


class Row(Struct, frozen=True, rename="camel"):
    """The field names are those of `status -o json`."""

    namespace: str
    cluster: str
    instance: str = ""
    role: str = ""
    machine: str = ""
    vm: str = ""
    type: str = ""
    shard: str = ""
    zone: str = ""
    node: str = ""
    created: str = ""
    phase: str = RowPhase.PENDING
    reason: str = ""
    message: str = ""
    pod: str = ""  # SERVING or UNREADY, if the instance's pod is on this row's Node
    runs_on: str = ""  # the Node that it is on
    revision: str = ""
    template_revision: str = ""
    outdated: str = ""
    fallback: bool = False
    instead_of: str = ""  # the wanted type, which is empty if that is the template's own
    sizing: Mapping[str, str] = {}  # under `sizing: auto`, the requests and settings of that pod


def rows_of(listing: Listing, zones: Mapping[str, str]) -> list[Row]:
    """`zones` is by Node name."""
    rows = [_of_record(listing, record, zones) for record in listing.records]
    rows += [_of_pod(listing, pod, zones) for pod in _pods_to_show(listing)]
    if listing.enabled and not any(row.machine or row.reason for row in rows):
        rows.append(_without_vm(listing))
    if listing.cluster and listing.cluster.stanza is Stanza.ABSENT and not listing.cluster.meta.deleting:
        rows = [_without_stanza(row) if row.machine and row.pod and not row.reason else row for row in rows]
    return sorted(rows, key=lambda row: (not row.instance, row.instance, row.created))


def _of_record(listing: Listing, record: Record, zones: Mapping[str, str]) -> Row:
    spec, status = record.spec, record.status
    pod, is_home = listing.pod_of(spec.instance), listing.home_of(spec.instance) is record
    runs_on = pod.node if pod else ""
    phase = status.phase or Phase.PROVISIONING
    if phase == Phase.READY and spec.instance and not (runs_on and is_home):
        phase = RowPhase.PREPARED if runs_on else RowPhase.NO_POD
    return Row(
        listing.namespace,
        listing.name,
        spec.instance,
        _role(listing, spec.instance),
        record.meta.name,
        spec.instance_id,
        spec.settings.instance_type,
        spec.shard,
        zones.get(status.node_name) or spec.shard,
        status.node_name,
        format_time(record.meta.created),
        phase,
        status.reason,
        status.message,
        # A dead kubelet cannot report its pods, so a pod serves only on a Node that is Ready.
        pod=(SERVING if pod.ready and record.ready else UNREADY) if pod and runs_on and is_home else "",
        runs_on=runs_on,
        revision=spec.requested.revision,
        template_revision=spec.template_revision,
        outdated=why_outdated(listing, record) if is_home else status.outdated,
        fallback=record.notes.instead_of is not None,
        instead_of=record.notes.instead_of or "",
    )


def _pods_to_show(listing: Listing) -> Iterator[Pod]:
    """Those that say why they wait, and those whose place no record's row tells."""
    noted = [pod for pod in listing.pods if pod.wait_note and not pod.finished]
    yield from noted
    if not (listing.enabled or listing.records):
        return
    with_record = {record.spec.instance for record in listing.own_records}
    for pod in listing.instance_pods:
        is_told = listing.record_on(pod.node) if pod.node else pod.instance in with_record
        if not is_told and pod not in noted:
            yield pod


def _of_pod(listing: Listing, pod: Pod, zones: Mapping[str, str]) -> Row:
    phase, reason, message = wait_of(pod)
    is_foreign = bool(pod.node) and listing.record_on(pod.node) is None
    return Row(
        listing.namespace,
        listing.name,
        pod.instance,
        _role(listing, pod.instance),
        zone=zones.get(pod.node, ""),
        node=pod.node,
        phase=RowPhase.PENDING if phase == RowPhase.ELSEWHERE and not is_foreign else phase,
        reason=reason,
        message=message,
        pod=(SERVING if pod.ready and not pod.of_job else UNREADY) if pod.node else "",
        runs_on=pod.node,
        outdated=f"Node {pod.node} is not a VM of its own" if is_foreign and listing.enabled else "",
    )


def _without_stanza(row: Row) -> Row:
    message = (
        f"The Cluster no longer lists {names.PLUGIN}, so this VM is not replaced if it is lost, and is "
        f"released once its instance has left it. Put the stanza back, or "
        f"{'switch over and then ' if row.role == 'primary' else ''}run "
        f"`kubectl delete pod {row.instance} -n {row.namespace}`. An instance on a local volume returns here"
    )
    return replace(row, reason=NO_STANZA, message=message)


def _role(listing: Listing, instance: str) -> str:
    return listing.cluster.role_of(instance) if listing.cluster else ""


def _without_vm(listing: Listing) -> Row:
    assert listing.cluster is not None
    if listing.cluster.hibernated:
        return Row(listing.namespace, listing.name, phase=RowPhase.HIBERNATED)
    message = listing.cluster.phase_reason or "See the Cluster's Events"
    return Row(listing.namespace, listing.name, reason=NO_VM, message=message)
