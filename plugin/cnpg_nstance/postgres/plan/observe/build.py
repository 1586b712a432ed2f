"""Building the view: amended records, then instances, then which VM is whose."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.scheduling import with_zone_names
from cnpg_nstance.postgres.plan.model.actions import Edit, Effect, Reissue, Why
from cnpg_nstance.postgres.plan.model.clock import Clock
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.plan.observe import fit, records
from cnpg_nstance.postgres.plan.observe.instances import Instance, gather, zone_ids
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.observe.wanted import wanted_by
from cnpg_nstance.postgres.record import sealed


def observe(snapshot: Snapshot) -> View:
    clock, wanted, cluster = Clock(snapshot.now), wanted_by(snapshot), snapshot.cluster
    machines, effects = records.own_machines(snapshot, clock)
    if cluster is None or cluster.meta.deleting:
        nothing = Cluster(Meta(snapshot.name, snapshot.namespace), Stanza.ABSENT, instances=0)
        return View(snapshot, clock, nothing, False, wanted, tuple(machines), effects=tuple(effects))

    cluster = structs.replace(cluster, node_terms=with_zone_names(cluster.node_terms, zone_ids(snapshot)))
    instances = gather(snapshot, cluster, machines)
    # Orphans are ours, and so are an earlier Cluster's VMs that hold this one's data.
    holders = {instance.home.name for instance in instances if instance.home and instance.hosts}
    ours = [m for m in machines if m.record.meta.owner_uid in ("", cluster.meta.uid) or m.name in holders]
    usable = tuple(machine for machine in ours if not machine.lost and not machine.spec.failure)
    view = View(snapshot, clock, cluster, True, wanted, tuple(machines), usable, tuple(instances))

    unclaimed = _unclaimed(view)
    instances = [structs.replace(each, vm=each.home or _next_vm(view, each, unclaimed)) for each in instances]
    view = replace(view, instances=tuple(instances))
    # A VM that its instance has turned down for a spare becomes a spare itself.
    declined = [
        m for each in instances if not each.vm and _seeks_a_vm(view, each) for m in view.assigned(each)
    ]
    free = (*unclaimed, *(machine for machine in declined if _could_be_a_spare(view, machine)))
    return replace(view, free=free, effects=(*effects, *_adopt(view, ours), *_note_instances(view)))


def needs_a_vm(view: View, instance: Instance) -> bool:
    return instance.vm is None and _seeks_a_vm(view, instance)


def has_pinned_job(instance: Instance) -> bool:
    """Without the stanza, a pod can be made again unpinned. A Job cannot."""
    return any(job.pinned for job in instance.unfinished_jobs)


def _seeks_a_vm(view: View, instance: Instance) -> bool:
    if instance.home or instance.elsewhere or instance.stranded_on or instance.departing:
        return False
    if view.cluster.stanza is Stanza.ENABLED:
        return not view.cluster.hibernated or bool(instance.pods)
    return any(pod.pinned_to for pod in instance.pending) or has_pinned_job(instance)


def _next_vm(view: View, instance: Instance, unclaimed: list[Machine]) -> Machine | None:
    """For an instance that is running nowhere: the best of its own, unless only a spare would take it."""
    if not _seeks_a_vm(view, instance):
        return None

    def works_now(machine: Machine) -> bool:
        # With no pod to measure, only a Node that passed the check before is known to be large enough.
        known = fit.next_pod(instance) is not None or fit.is_labelled(machine, instance)
        return known and not fit.obstacle(view, instance, machine)

    # An outdated VM that is still booting is not worth the wait, unless it was created as a stopgap.
    wanted_fails = any(m.spec.failure and view.wanted.would_create_again(m) for m in view.machines)
    own = [
        m
        for m in view.assigned(instance)
        if m.joined or m.notes.stopgap or wanted_fails or not view.why_leave(m)
    ]
    if not (instance.complete or instance.bound_to_zone):
        # A rebuilt replica can have the name of the old one, and must return neither to its zone nor its VM.
        has_a_new_vm = any(m.ready and not view.why_leave(m) for m in (*own, *unclaimed))
        own = [m for m in own if not (view.is_evacuated(m) or (has_a_new_vm and view.why_leave(m)))]
    if working := list(filter(works_now, own)):
        # A held move's target has no label, so the instance returns to where it was.
        return min(working, key=lambda m: (not fit.is_labelled(m, instance), bool(view.why_leave(m))))
    fitting = (m for m in unclaimed if view.in_reach(instance, m) and works_now(m))
    if not own or (all(fit.misfits(view, instance, m) for m in own) and next(fitting, None)):
        return None
    return own[0]


def _unclaimed(view: View) -> list[Machine]:
    claimed = {instance.name for instance in view.instances if not instance.departing}
    homes = {instance.home.name for instance in view.instances if instance.home}
    return [
        machine
        for machine in view.usable
        if machine.spec.instance not in claimed
        and machine.name not in homes
        and _could_be_a_spare(view, machine)
    ]


def _could_be_a_spare(view: View, machine: Machine) -> bool:
    # A disk with data that someone has kept is not free for another instance.
    kept = machine.keeps_released or any(
        claim.volume in machine.local_volumes and not claim.meta.deleting for claim in view.snapshot.claims
    )
    return (
        not (machine.pods or kept or _is_unwanted(view, machine)) and machine.spec.shard in view.wanted.shards
    )


def _is_unwanted(view: View, machine: Machine) -> bool:
    """Not a spare that a repair has created on the Cluster's earlier settings, on purpose."""
    spec, notes = machine.spec, machine.notes
    of_a_repair = notes.stopgap and notes.planned and notes.untried and not spec.instance
    ending = spec.notice or spec.replace or spec.assume_lost or machine.deleting
    return bool(view.why_leave(machine)) and not (of_a_repair and not ending)


def _adopt(view: View, ours: list[Machine]) -> Iterator[Effect]:
    snapshot, wanted = view.snapshot, view.wanted
    names = records.free_names(snapshot.name, snapshot.machines)
    for machine in ours:
        owner, spec = machine.record.meta.owner_uid, machine.spec
        if owner != view.cluster.meta.uid:
            why = Why("Adopted", f"Adopted VM {spec.instance_id} of {machine.name}")
            if not machine.deleting:
                yield Edit(machine.name, adopt=True, why=why)
            elif owner:
                name = next(names)
                yield Reissue(
                    name,
                    sealed(snapshot.installation, snapshot.namespace, snapshot.name, name, spec),
                    machine.notes,
                    why=why,
                )
        # A parameter that only repeats what the VM has still decides what a later change moves.
        best = wanted.best if wanted.from_parameters and machine in view.usable else None
        if best and spec.requested != best.requested and wanted.accepts(spec):
            yield Edit(machine.name, {"requested": best.requested})
        if (
            best
            and machine.notes.instead_of is not None
            and spec.settings.instance_type == best.settings.instance_type
        ):
            yield Edit(machine.name, notes={"instead_of": None})  # its type has become the wanted one


def _note_instances(view: View) -> Iterator[Edit]:
    for instance in view.instances:
        if (vm := instance.vm) is None:
            continue
        if vm.spec.instance != instance.name:
            yield Edit(vm.name, {"instance": instance.name})
        notes = vm.notes
        arriving = notes.untried or notes.planned or notes.fallback_vm or notes.fallback_node
        if instance.ready and arriving and not vm.spec.failure:
            arrived = {
                "untried": False,
                "planned": False,
                "stopgap": False,
                "fallback_vm": "",
                "fallback_node": "",
            }
            started = {"started_with": view.cluster.start_settings} if notes.untried else {}
            yield Edit(vm.name, notes={**arrived, **started})
