"""The restarts that CloudNativePG is due to make, and whether the hooks hold them. docs/resize.md says why.

The hooks and the planner both decide by this file, so most of it takes no view.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from cnpg_nstance.cnpg.cluster import HEALTHY, Cluster, Stanza
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.cnpg.pod_spec import HOLDS_SAFELY
from cnpg_nstance.cnpg.settings import buffer_bytes
from cnpg_nstance.kube.scheduling import is_extended
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe import fit, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance, new_requests
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.observe.wanted import Wanted

# An instance's pod, and the VM that it runs on.
Resident = tuple[Pod, Machine]


class Due(Struct, frozen=True):
    """Why CloudNativePG would restart an instance."""

    image: bool = False
    settings: bool = False  # perhaps: only the instance knows whether it runs with them
    resources: bool = False
    outgrown: str = ""  # why it could not start again on its VM

    def __bool__(self) -> bool:
        return self.at_once or self.resources

    @property
    def at_once(self) -> bool:
        """Only the Pre hook can hold it, which holds the rest of CloudNativePG's pass too."""
        return self.image or self.settings


def due(cluster: Cluster, pod: Pod, vm: Machine) -> Due:
    if cluster.changes_major:
        return Due()
    requests = new_requests(cluster, pod)
    settings = vm.notes.started_with != cluster.start_settings and not vm.notes.untried
    return Due(
        image="" not in (pod.image, cluster.image) and pod.image != cluster.image,
        settings=settings,
        resources=requests is not None and cluster.restarts_for_spec,
        outgrown=why_too_small(cluster, vm, requests or {}, buffers=settings),
    )


def why_too_small(cluster: Cluster, vm: Machine, requests: Mapping[str, int], *, buffers: bool = True) -> str:
    """With the remedy. Only by the VM's whole size, since the hooks do not know its other pods."""
    offers = vm.node.allocatable if vm.node else {}
    needs = [(f"requests {fit.in_words(key, n)} of {key}", key, n) for key, n in requests.items()]
    if buffers and (size := cluster.size_settings.get("shared_buffers")) and not _has_huge_pages(offers):
        needs.append((f"has shared_buffers of {size}", "memory", buffer_bytes(size) * 1000))
    for what, resource, amount in needs if offers else ():
        if amount > offers.get(resource, 0) and not is_extended(resource):
            offered = fit.in_words(resource, offers.get(resource, 0))
            return f"{what}, and the VM offers {offered}. {fit.remedy(resource, vm)}"
    return ""


def _has_huge_pages(offers: Mapping[str, int]) -> bool:
    return any(amount and name.startswith("hugepages-") for name, amount in offers.items())


def is_leaving(wanted: Wanted, vm: Machine) -> bool:
    """The record tells of a patch or a request. An edit counts before the planner has seen it."""
    return bool(vm.record.status.outdated) or not wanted.accepts(vm.spec)


def may_hold_passes(cluster: Cluster, residents: Sequence[Resident]) -> bool:
    """A held pass would keep hibernation back, and before `HOLDS_SAFELY` a failover too."""
    safe = any(pod.operator >= HOLDS_SAFELY for pod, _ in residents)
    return safe and cluster.stanza is Stanza.ENABLED and not cluster.hibernating


def gives_way(cluster: Cluster, residents: Sequence[Resident]) -> bool:
    """The planner has found that no move is coming for the Cluster's present spec."""
    return any(f"{Timer.GIVES_WAY}/{cluster.generation}" in vm.notes.timers for _, vm in residents)


def holds_passes(cluster: Cluster, wanted: Wanted, residents: Sequence[Resident], *, for_moves: bool) -> bool:
    """Whether a restart is held by the Pre hook: for a move to carry it, or as it would not end."""
    dues = [(found, vm) for pod, vm in residents if (found := due(cluster, pod, vm))]
    # Hibernation waits for the restarts, so they are held then only if they would never end.
    for_moves = for_moves and not cluster.hibernation_waits
    held = ((each.at_once and each.outgrown) or (for_moves and is_leaving(wanted, vm)) for each, vm in dues)
    return any(held) and may_hold_passes(cluster, residents)


def residents_of(view: View) -> list[Resident]:
    return [(each.pod, each.home) for each in view.members if each.pod and each.pod.node and each.home]


def due_of(view: View, instance: Instance) -> Due:
    pod, vm = instance.pod, instance.home
    return due(view.cluster, pod, vm) if pod and pod.node and vm else Due()


def is_held(view: View) -> bool:
    """Or will be, as soon as the moves go on."""
    return holds_passes(view.cluster, view.wanted, residents_of(view), for_moves=True)


def is_healthy(view: View) -> bool:
    """By its phase, which a held pass leaves as it was."""
    return view.cluster.phase == HEALTHY or (is_held(view) and not view.cluster.restarts_in_place)


def needs_a_restart_now(view: View, instance: Instance) -> bool:
    """For its image, or for settings by its own answer. That answer counts until it is taken back."""
    found, vm = due_of(view, instance), instance.home
    if vm is None or not found.settings or found.image or wal.is_preview(view):
        return found.at_once
    said = Timer.RESTART in vm.notes.timers or (is_held(view) and _has_a_restart_pending(view, instance))
    if said:
        view.clock.started(vm, Timer.RESTART)
    return said


def _has_a_restart_pending(view: View, instance: Instance) -> bool:
    return (answer := wal.answer(view, instance)) is not None and answer.pending_restart


def is_carried(view: View, instance: Instance) -> bool:
    """CloudNativePG would restart it anyway, and leaves that to its move."""
    return (due_of(view, instance).resources or needs_a_restart_now(view, instance)) and is_held(view)


def why_not_restarted(view: View, instance: Instance) -> Wait | None:
    """For an instance that has no move."""
    found, cluster = due_of(view, instance), view.cluster
    if not found or cluster.stanza is not Stanza.ENABLED:
        return None
    if found.outgrown and (is_held(view) or not found.at_once):
        return Wait(Reason.DOES_NOT_FIT, f"{instance.name} is not restarted: the Cluster {found.outgrown}")
    return None
