"""CloudNativePG's own restarts after an edit: why, when, and what clients see of them and of the moves."""

from collections.abc import Iterator

from msgspec.structs import replace

from cnpg_nstance.cnpg import settings
from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.pod_spec import RESTARTED_AT
from cnpg_nstance.commands.preview.model import ClusterPreview, PlannedMove, Restart, When, Writes
from cnpg_nstance.commands.preview.reactions import upgraded_to
from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.plan.moves import maintenance
from cnpg_nstance.postgres.plan.observe import quorum, restarts
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.text.wording import listed

# A change of one of these restarts the pods. The hooks hold the first kind as they hold new resources.
_OF_THE_POD = (
    *("affinity", "topologySpreadConstraints", "env", "envFrom", "probes", "schedulerName", "stopDelay"),
    *("startDelay", "seccompProfile", "securityContext", "podSecurityContext", "serviceAccountName"),
)
_NEVER_HELD = ("projectedVolumeTemplate", "ephemeralVolumeSource", "ephemeralVolumesSizeLimit")


def with_rollout(preview: ClusterPreview, view: View, live: Json, edited: Json) -> ClusterPreview:
    if view.cluster.hibernating:
        asleep = annotations_of(live).get("cnpg.io/hibernation") == "on"
        return preview if asleep else replace(preview, downtime=("The Cluster hibernates",))
    if major := upgraded_to(live, edited):
        upgrade = (
            f"CloudNativePG stops every instance for the upgrade to PostgreSQL {major}. It then discards the "
            "replicas' volumes, and clones them again"
        )
        return replace(preview, downtime=(upgrade,), rollout=True)
    downtime = []
    if (lowered := settings.lowered(live["spec"], edited["spec"])) and not view.cluster.supervised:
        downtime.append(
            f"The primary restarts in place, at once, for a lower {listed(lowered)}. "
            "With primaryUpdateStrategy: supervised it would wait for a switchover"
        )
    moves = {move.instance: move for move in preview.moves}
    found = [
        restart
        for each in sorted(view.members, key=view.is_primary)
        if each.pod and (restart := _restart(view, each, moves.get(each.name), live, edited))
    ]
    own = bool(downtime) or any(each.when in (When.NOW, When.WINDOW, When.APPROVAL) for each in found)
    return replace(preview, restarts=tuple(found), downtime=tuple(downtime), rollout=own)


def with_writes(preview: ClusterPreview) -> ClusterPreview:
    steps: tuple[PlannedMove | Restart, ...] = (*preview.moves, *preview.restarts)
    if preview.downtime or any(step.stops_writes for step in steps):
        return replace(preview, writes=Writes.DOWN)
    return replace(preview, writes=Writes.SWITCHOVER) if any(s.switchover for s in steps) else preview


def _restart(
    view: View, instance: Instance, move: PlannedMove | None, live: Json, edited: Json
) -> Restart | None:
    old, new, cluster, pod = live["spec"], edited["spec"], view.cluster, instance.pod
    assert pod is not None
    before, after = settings.read_at_start(old), settings.read_at_start(new)
    due = restarts.due_of(view, instance)
    changed = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    changed = changed or ["settings"] * due.settings
    image = ["image"] * ("" not in (pod.image, cluster.image) and pod.image != cluster.image)
    unheld = list(_never_held(live, edited))
    drift = ["resources"] * (instance.new_requests is not None) + _changed(old, new, _OF_THE_POD)
    drift = drift if cluster.restarts_for_spec else []
    if not (causes := (*image, *changed, *unheld, *drift)):
        return None
    slips = unheld and ("new volumes" in unheld or not restarts.is_held(view))
    when = When.NOW if slips else _when(view, instance, move, at_once=bool(image or changed))
    if when not in (When.NOW, When.WINDOW):
        return Restart(instance.name, causes, when)
    others, needed = view.others(instance), quorum.is_needed(view, instance)
    if not view.is_primary(instance):
        return Restart(instance.name, causes, when, stops_writes=needed)
    switches = bool(others) and (cluster.supervised or new.get("primaryUpdateMethod") == "switchover")
    when = When.APPROVAL if cluster.supervised else when
    return Restart(instance.name, causes, when, switches, stops_writes=needed or not switches)


def _when(view: View, instance: Instance, move: PlannedMove | None, *, at_once: bool) -> When:
    """As `pods/rollout_hold.py` answers, once the planner has seen the edit."""
    cluster, residents = view.cluster, restarts.residents_of(view)
    if cluster.stanza is not Stanza.ENABLED or instance.home is None:
        return When.NOW
    if at_once and not restarts.may_hold_passes(cluster, residents):
        return When.NOW
    lasting = {hold.reason for hold in move.holds if hold.lasts} if move else set()
    waits_for_window = Reason.OUTSIDE_WINDOW in lasting and lasting <= {
        Reason.OUTSIDE_WINDOW,
        Reason.NOT_ITS_TURN,
    }
    if move and (not lasting or (waits_for_window and not at_once)):
        queues = move.cause != "outdated" and any(hold.reason == Reason.TOO_MANY_MOVES for hold in move.holds)
        if not (at_once and queues):
            return When.MOVE
    if restarts.due_of(view, instance).outgrown or restarts.holds_passes(
        cluster, view.wanted, residents, for_moves=False
    ):
        return When.MOVE if move else When.NEVER
    return When.WINDOW if maintenance.is_closed(view) and not at_once else When.NOW


def _changed(old: Json, new: Json, fields: tuple[str, ...]) -> list[str]:
    return [key for key in fields if (old.get(key) or None) != (new.get(key) or None)]


def _never_held(live: Json, edited: Json) -> Iterator[str]:
    old, new = live["spec"], edited["spec"]
    yield from _changed(old, new, _NEVER_HELD)
    yield from _changed(old.get("postgresql", {}), new.get("postgresql", {}), ("extensions",))
    if _mounts(new) - _mounts(old):
        yield "new volumes"
    if annotations_of(edited).get(RESTARTED_AT) not in (
        None,
        annotations_of(live).get(RESTARTED_AT),
    ):
        yield RESTARTED_AT


def _mounts(spec: Json) -> set[tuple[str, str]]:
    tablespaces = {("tablespace", each["name"]) for each in spec.get("tablespaces") or ()}
    return tablespaces | ({("wal", "")} if spec.get("walStorage") else set())
