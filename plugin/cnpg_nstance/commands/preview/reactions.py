"""What CloudNativePG itself does about an edit. The planner then sees the result."""

import re

from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe.build import observe

_IMAGE_FIELDS = ("imageName", "imageCatalogRef")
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


def with_next_pods(cluster: Cluster, live: Json | None, edited: Json) -> Cluster:
    """CloudNativePG puts the image that it resolves in the status, and first upgrades to a new major."""
    old, new = ([(each or {}).get("spec", {}).get(key) for key in _IMAGE_FIELDS] for each in (live, edited))
    image = cluster.image if old == new or not live else str(new[0] or "another image")
    major = bool(upgraded_to(live, edited))
    return replace(
        cluster,
        image=image,
        upgrading=cluster.upgrading or major,
        changes_major=cluster.changes_major or major,
    )


def with_settings_applied(snapshot: Snapshot, live: Cluster | None) -> Snapshot:
    """No instance is asked, so each is taken to run with the live settings, unless it has said otherwise."""

    def noted(machine: Machine) -> Machine:
        if live is None or Timer.RESTART in machine.notes.timers:
            return machine
        notes = replace(machine.notes, started_with=live.start_settings)
        return replace(machine, record=replace(machine.record, notes=notes))

    return replace(snapshot, machines=tuple(map(noted, snapshot.machines)))


def upgraded_to(live: Json | None, edited: Json) -> int:
    """The new major version of PostgreSQL, or zero if it stays."""
    spec, running = (
        edited["spec"],
        (live or {}).get("status", {}).get("pgDataImageInfo", {}).get("majorVersion"),
    )
    tag = _IMAGE_TAG.search(str(spec.get("imageName", "")).partition("@")[0])
    wanted = (spec.get("imageCatalogRef") or {}).get("major") or (int(tag[1]) if tag else 0)
    return wanted if running and isinstance(wanted, int) and wanted > running else 0
