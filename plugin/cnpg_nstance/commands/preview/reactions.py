"""What CloudNativePG itself does about an edit. The planner then sees the result."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from cnpg_nstance.commands.preview.model import ClusterPreview, PlannedMove
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import read_quantities
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.plan.model.snapshot import Snapshot
from cnpg_nstance.postgres.plan.observe.build import observe
from cnpg_nstance.text.wording import listed

# The fields that most often make it restart the pods.
_OF_THE_POD = ("imageName", "imageCatalogRef", "affinity", "topologySpreadConstraints", "env", "envFrom")
_IMAGE_TAG = re.compile(r":(\d+)[^/]*$")


def hibernated(snapshot: Snapshot) -> Snapshot:
    cluster = snapshot.cluster
    if cluster is None or not cluster.hibernating:
        return snapshot
    machines = tuple(replace(machine, pods=()) for machine in snapshot.machines)
    return replace(snapshot, cluster=replace(cluster, hibernated=True), pods=(), machines=machines)


def scaled_down(snapshot: Snapshot) -> tuple[Snapshot, list[str]]:
    """Also the replicas that it removes, which are those with the highest numbers."""
    view = observe(snapshot)
    present = view.members
    excess = 0 if view.cluster.hibernating else max(len(present) - view.cluster.instances, 0)
    leaving = [each for each in reversed(present) if not view.is_primary(each)][:excess]
    names = [each.name for each in leaving]
    volumes = [view.snapshot.volumes.get(claim.volume) for each in leaving for claim in each.claims]
    deleted = {volume.name for volume in volumes if volume and not volume.retained}
    machines = tuple(
        replace(
            machine,
            pods=tuple(pod for pod in machine.pods if pod not in names),
            local_volumes=tuple(set(machine.local_volumes) - deleted),
        )
        for machine in snapshot.machines
    )
    after = replace(
        snapshot,
        machines=machines,
        pods=tuple(each for each in snapshot.pods if each.instance not in names),
        jobs=tuple(each for each in snapshot.jobs if each.instance not in names),
        claims=tuple(each for each in snapshot.claims if each.instance not in names),
    )
    return after, names


def upgraded_to(live: Json | None, edited: Json) -> int:
    """The new major version of PostgreSQL, or zero if it stays."""
    spec, running = (
        edited["spec"],
        (live or {}).get("status", {}).get("pgDataImageInfo", {}).get("majorVersion"),
    )
    tag = _IMAGE_TAG.search(str(spec.get("imageName", "")).partition("@")[0])
    wanted = (spec.get("imageCatalogRef") or {}).get("major") or (int(tag[1]) if tag else 0)
    return wanted if running and isinstance(wanted, int) and wanted > running else 0


def with_rollout(preview: ClusterPreview, snapshot: Snapshot, live: Json, edited: Json) -> ClusterPreview:
    """Adds what CloudNativePG does to the pods, which waits for no move, window or pause."""
    old, new = live["spec"], edited["spec"]
    if snapshot.cluster is None or snapshot.cluster.hibernating:
        return preview
    changed = [key for key in _OF_THE_POD if (old.get(key) or None) != (new.get(key) or None)]
    changed += ["resources"] * (_resources(old) != _resources(new))
    notes = []
    if major := upgraded_to(live, edited):
        notes.append(
            f"CloudNativePG stops every instance for the upgrade to PostgreSQL {major}, so writes stop until "
            "that is done. It then discards the replicas' volumes, and clones them again"
        )
    elif changed:
        notes.append(
            f"CloudNativePG itself restarts every instance, for the change of {listed(changed)}. "
            "No window or pause of the plugin's holds that"
        )
    outgrown = _outgrown(snapshot, _requests(new)) if "resources" in changed else []
    resizes = any(move.changes.keys() & {"instanceType", "template"} for move in preview.moves)
    if outgrown:
        outcome = (
            "until its new VM is Ready, in whatever order CloudNativePG restarts them"
            if resizes
            else "until the type or the requests are changed again"
        )
        notes.append(
            f"The requests do not fit the present VM of {listed(outgrown)}, so a restart leaves such an "
            f"instance down {outcome}. Change the type first, and the requests once that is done"
        )
    elif resizes and any(_requests(new).get(key, 0) < amount for key, amount in _requests(old).items()):
        notes.append("A smaller VM may not hold a pod with the old requests, so lower the requests first")
    moves = tuple(_as_a_repair(move) if move.instance in outgrown else move for move in preview.moves)
    return replace(preview, moves=moves, notes=(*preview.notes, *notes), rollout=bool(major or changed))


def _outgrown(snapshot: Snapshot, requests: Mapping[str, int]) -> list[str]:
    pods = (pod for pod in snapshot.pods if pod.meta.name == pod.instance and pod.node in snapshot.nodes)
    return sorted(
        pod.instance
        for pod in pods
        if any(
            amount > snapshot.nodes[pod.node].allocatable.get(key, amount) for key, amount in requests.items()
        )
    )


def _as_a_repair(move: PlannedMove) -> PlannedMove:
    """The move of an instance that is down waits for no window, and cannot begin with a switchover."""
    holds = tuple(hold for hold in move.holds if hold.reason != Reason.OUTSIDE_WINDOW)
    return replace(
        move,
        holds=holds,
        held=any(hold.lasts for hold in holds),
        switchover=False,
        stops_writes=move.stops_writes or move.role == "primary",
    )


def _requests(spec: Json) -> dict[str, int]:
    """A limit without a request counts as one."""
    requests, limits = _resources(spec)
    return limits | requests


def _resources(spec: Json) -> list[dict[str, int]]:
    return [read_quantities(spec.get("resources", {}).get(key, {})) for key in ("requests", "limits")]
