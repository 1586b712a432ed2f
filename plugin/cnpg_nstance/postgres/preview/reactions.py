"""What CloudNativePG itself does about an edit. The planner then sees the result."""

from collections.abc import Iterator

from msgspec.structs import replace

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.kube.scheduling import read_quantities
from cnpg_nstance.postgres.plan.model.snapshot import Snapshot
from cnpg_nstance.postgres.plan.observe import extra
from cnpg_nstance.postgres.plan.observe.build import observe
from cnpg_nstance.wording import listed

# The fields that most often make it restart the pods.
_OF_THE_POD = ("imageName", "imageCatalogRef", "affinity", "topologySpreadConstraints", "env", "envFrom")


def hibernated(snapshot: Snapshot) -> Snapshot:
    cluster = snapshot.cluster
    if cluster is None or not cluster.hibernating:
        return snapshot
    machines = tuple(replace(machine, pods=()) for machine in snapshot.machines)
    return replace(snapshot, cluster=replace(cluster, hibernated=True), pods=(), machines=machines)


def scaled_down(snapshot: Snapshot) -> tuple[Snapshot, list[str]]:
    """Also the replicas that it removes, which are those with the highest numbers."""
    view = observe(snapshot)
    present = extra.members(view)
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


def rollout_notes(live: Json, edited: Json, *, moves: bool) -> Iterator[str]:
    old, new = live["spec"], edited["spec"]
    changed = [key for key in _OF_THE_POD if (old.get(key) or None) != (new.get(key) or None)]
    if resized := _resources(old) != _resources(new):
        changed.append("resources")
    if changed:
        yield f"CloudNativePG itself also restarts every instance, for the change of {listed(changed)}"
    if resized and moves:
        yield "A pod that outgrows its VM is down until the new one is Ready, so change the type first"


def _resources(spec: Json) -> list[object]:
    return [read_quantities(spec.get("resources", {}).get(key, {})) for key in ("requests", "limits")]
