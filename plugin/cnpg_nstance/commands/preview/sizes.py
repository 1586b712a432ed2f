"""What follows from the size of each instance's next VM, where the fleet has a VM of that kind already."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from cnpg_nstance.cnpg import sizing
from cnpg_nstance.commands.preview.model import ClusterPreview, Vm
from cnpg_nstance.postgres.controller.caches import Caches
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe import restarts
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.text.wording import listed

# By template and instance type, a VM that has a Node.
Samples = dict[tuple[str, str], Machine]


def samples_in(caches: Caches) -> Samples:
    return {
        (record.spec.settings.template, record.spec.settings.instance_type): Machine(record, node=node)
        for record in caches.records.values()
        if record.genuine and not record.spec.gone and (node := caches.nodes.get("", record.spec.node_name))
    }


def with_sizes(preview: ClusterPreview, view: View, samples: Samples) -> ClusterPreview:
    cluster = view.cluster
    if not view.wants_vms or preview.problem:
        return preview
    places = dict(_places(preview, view, lambda vm: samples.get((vm.template, vm.instance_type))))
    new_requests = {each.name: each.new_requests for each in view.members}
    moving = {move.instance for move in preview.moves}
    cannot_start = []
    for name, vm in places.items():
        instance = next((each for each in view.members if each.name == name), None)
        if instance and name not in moving:
            why = restarts.due_of(view, instance).outgrown
        else:
            requests = new_requests.get(name) or cluster.resources.reserved
            why = restarts.why_too_small(cluster, vm, requests) if vm else ""
        cannot_start += [f"{name}: the Cluster {why}"] if why else []
    notes = []
    if None in places.values() and (cluster.resources.reserved or view.wanted.auto_sizing):
        notes.append(
            "No VM of the new kind exists yet, so its size is not known. The old VMs stay if it is too small"
        )
    values = None
    if view.wanted.auto_sizing:
        node = next((vm.node for vm in places.values() if vm and None not in places.values()), None)
        limits = dict(cluster.resources.limits)
        values = sizing.settings_for(node.allocatable, limits, cluster.size_settings) if node else {}
        if unsized := [i.name for i in view.members if i.pod and not i.pod.sized and i.name not in moving]:
            notes.append(f"sizing: auto applies from the next pod of {listed(unsized)} on")
    return replace(preview, cannot_start=tuple(cannot_start), sizing=values, notes=(*preview.notes, *notes))


def _places(
    preview: ClusterPreview, view: View, sample: Callable[[Vm], Machine | None]
) -> Iterator[tuple[str, Machine | None]]:
    """By instance, a VM of the size that it ends up on. None if that is not known."""
    bought = {move.instance: move.buys for move in preview.moves}
    for instance in view.members:
        if instance.name not in bought:
            yield from [(instance.name, instance.home)] if instance.home else ()
        elif vm := bought[instance.name]:
            yield instance.name, sample(vm)
        else:
            own = (m for m in view.assigned(instance) if m.node and not view.why_leave(m))
            yield instance.name, next(own, None)
    for vm in preview.buys:
        yield vm.instance or "a new instance", sample(vm)
