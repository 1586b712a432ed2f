"""Whether the plugin manages VMs, and by which config, as a command can tell it from the plugin's Lease."""

from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.config.loader import CONFIGMAP, CONFIGMAP_KEY
from cnpg_nstance.config.templates import misspelling
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.lease import held_by_this_program, looks_held, note_on
from cnpg_nstance.kube.resources import CONFIG_MAPS, LEASES, Json
from cnpg_nstance.serve.lease_note import Report, report_on
from cnpg_nstance.text.documents import digest, parse_documents
from cnpg_nstance.text.values import parse_time

USUAL_NAMESPACE = "cnpg-system"
NOT_LEADING = (
    "No replica of the plugin is leading, so no VM is managed, and phases and reasons may be stale. "
    "Run `cnpg-nstance doctor`"
)


UNREAD_CONFIG = (
    "The plugin's config has changed since the plugin read it, so more may be outdated than is shown. "
    "A changed ConfigMap reaches the plugin within about two minutes"
)


class Leader(Struct, frozen=True):
    """The times are by its own clock."""

    leads: bool = False  # by comparing them with ours
    since: float = 0
    renewed: float = 0  # zero while no one holds the Lease
    namespace: str = ""
    report: Report = Report()

    @property
    def trouble(self) -> str:
        """Why no VM is managed. Empty if they are."""
        if self.report.problem:
            return f"No VM is managed: {self.report.problem.rstrip('.')}. Run `cnpg-nstance doctor`"
        return "" if self.leads else NOT_LEADING

    @property
    def refusal(self) -> str:
        """Empty unless the plugin has refused its changed config."""
        problem = self.report.refused.rstrip(".")
        return (
            problem and f"The plugin has refused its changed config, and keeps the last good one: {problem}"
        )

    def doubts(self, templates: Collection[str] | None = None) -> Iterator[str]:
        """Why the plugin may not be doing what its config was meant to say, for VMs of those templates."""
        if self.leads and self.report.unread:
            yield UNREAD_CONFIG
        for name, meant in self.report.misspelt.items():
            if templates is None or meant in templates:
                yield misspelling(name, meant)


async def read_leader(api: KubeApi, now: float) -> Leader | None:
    """None without the permission to read Leases."""
    if (leases := await _find_leases(api)) is None:
        return None
    # A Cluster of the plugin's name has a Lease of that name too.
    found = (_leader(lease, now) for lease in leases if held_by_this_program(lease) or note_on(lease))
    leader = max(found, key=lambda leader: leader.renewed, default=Leader())
    # The plugin sees a changed ConfigMap only once the kubelet has delivered it.
    in_use = "" if leader.report.refused else leader.report.config
    if in_use and await _stored_digest(api, leader.namespace) not in (None, in_use):
        return replace(leader, report=replace(leader.report, unread=True))
    return leader


def _leader(lease: Json, now: float) -> Leader:
    since, renewed = (
        _time(lease, "acquireTime"),
        _time(lease, "renewTime") if held_by_this_program(lease) else 0,
    )
    return Leader(looks_held(lease, now), since, renewed, lease["metadata"]["namespace"], report_on(lease))


async def _stored_digest(api: KubeApi, namespace: str) -> str | None:
    try:
        found = await api.get(CONFIG_MAPS, namespace, CONFIGMAP) or {}
        text = found.get("data", {}).get(CONFIGMAP_KEY)
        return None if text is None else digest(parse_documents(text.encode(), CONFIGMAP))
    except Refused:
        return None
    except UserError:
        return ""  # the plugin cannot be running on a config that does not parse


async def _find_leases(api: KubeApi) -> list[Json] | None:
    try:
        return await api.list(LEASES, fields=f"metadata.name={names.LEASE}")
    except Refused:
        pass
    try:
        lease = await api.get(LEASES, USUAL_NAMESPACE, names.LEASE)
    except Refused:
        return None
    return [lease] if lease else None


def _time(lease: Json, key: str) -> float:
    return parse_time(lease["spec"].get(key)) or 0
