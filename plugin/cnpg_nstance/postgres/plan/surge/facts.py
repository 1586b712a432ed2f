"""What is true of a surge: which replica is the extra one, how far it has come, and whether it is of use."""

import dataclasses

from msgspec.structs import replace

from cnpg_nstance.cnpg.surge_record import Progress, Surge
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe import copies, quorum, wal
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.record import Failed

# A join that clones in an init container is restarted for ever. After this many tries it has failed.
JOIN_TRIES = 3


def with_extra_marked(view: View) -> View:
    if (new := replica(view)) is None:
        return view
    marked = (replace(each, extra=True) if each is new else each for each in view.instances)
    return dataclasses.replace(view, instances=tuple(marked))


def would_help(view: View, instance: Instance) -> bool:
    """The Cluster asks for surges, and cannot take writes while this instance restarts."""
    return view.wanted.surge and (view.cluster.own_instances == 1 or quorum.is_needed(view, instance))


def is_rescue(view: View) -> bool:
    """The surge is saving a copy that ends with its VM, so nothing that holds a planned move holds it."""
    old = leaving(view)
    return old is not None and copies.ends_with_its_vm(old)


def due_primary(view: View) -> Instance | None:
    """Of a synchronous Cluster, if one surge in its place can serve every move.

    The replicas keep their volumes, and the extra one keeps the quorum meanwhile. With failure domains it
    could not, since it is in the primary's.
    """
    cluster, primary = view.cluster, view.primary
    vm = primary.home if primary else None
    needs_all = (
        cluster.synchronous_replicas > 0 and view.cluster.own_instances - 1 == cluster.synchronous_replicas
    )
    if not (view.wanted.surge and needs_all and vm and view.why_leave(vm)) or cluster.failure_domains:
        return None
    approved = vm.spec.replace or not cluster.supervised
    return primary if approved and not (vm.spec.notice or _has_volumes_that_stay(view)) else None


def covers_for(view: View, instance: Instance) -> bool:
    """Whether the extra replica is there to keep the quorum while this one takes its volumes elsewhere."""
    surge, primary = raised(view), due_primary(view)
    if not (surge and primary and surge.leaving == primary.name and instance.name in surge.staying):
        return False
    return has_arrived(view) and not why_give_up(view)


def _has_volumes_that_stay(view: View) -> bool:
    """Local ones, or a replica's in a zone that is being evacuated."""
    replicas = (each.vm for each in view.members if each.vm and not view.is_primary(each))
    return any(instance.hosts for instance in view.members) or any(map(view.is_evacuated, replicas))


def raised(view: View) -> Surge | None:
    """The surge, while `instances` is one higher by the plugin's doing."""
    surge = view.cluster.surge
    if surge is None or surge.progress is Progress.RESET or view.cluster.instances != surge.instances + 1:
        return None
    if view.cluster.instances_edited:
        return None  # someone asked for that number before we raised it, or after we lowered it
    # A quorum that was raised since needs the extra replica for good.
    return surge if view.cluster.fewest_instances <= surge.instances else None


def was_reset(view: View) -> bool:
    cluster, surge = view.cluster, view.cluster.surge
    if surge is None or cluster.instances != surge.instances:
        return False
    if surge.progress is Progress.RAISING:
        return cluster.generation >= surge.generation + 2  # the plugin's change, and the one that undid it
    # Once the old instance has gone, the lower number is our own doing.
    return surge.progress is Progress.RESET or (surge.progress is Progress.RAISED and bool(leaving(view)))


def leaving(view: View) -> Instance | None:
    surge = view.cluster.surge
    return next((each for each in view.members if surge and each.name == surge.leaving), None)


def replica(view: View) -> Instance | None:
    """None unless there are more instances than the Cluster's own number."""
    surge, present = view.cluster.surge, view.members
    if surge is None or len(present) <= surge.instances:
        return None
    # If as many stay as the Cluster has by itself, the one that leaves is the extra one.
    own = surge.staying if len(surge.staying) >= surge.instances else (surge.leaving, *surge.staying)
    new = [each for each in present if each.name not in own]
    return min(new, key=lambda each: (each.ready, each.complete), default=None)


def has_arrived(view: View) -> bool:
    """The extra replica is, or has been, Ready on its VM."""
    extra = replica(view)
    return extra is not None and (extra.ready or bool(extra.vm and not extra.vm.notes.untried))


def is_cloning(instance: Instance) -> bool:
    if instance.joining:
        return bool(instance.running) and not has_failed_to_join(instance)
    return any(pod.node and not pod.initialising for pod in instance.job_pods)


def has_failed_to_join(instance: Instance) -> bool:
    retried = instance.joining and instance.pod is not None and instance.pod.restarts >= JOIN_TRIES
    return retried or any(job.failed for job in instance.jobs)


def others_are_safe(view: View, instance: Instance) -> bool:
    """There are as many as the Cluster has by itself, so its quorum is met too."""
    surge, others = view.cluster.surge, view.others(instance)
    return surge is not None and len(others) >= surge.instances and all(map(copies.is_safe, others))


def has_replaced(view: View, instance: Instance) -> bool:
    """Whether the extra replica can stand in for this instance. The discard waits for fresh answers."""
    return others_are_safe(view, instance) and not wal.why_others_are_behind(view, instance)


def is_half_discarded(instance: Instance) -> bool:
    """It has lost some of its claims, so it can never start again."""
    needed = {name for pod in instance.pending for name in pod.claims if name.startswith(instance.name)}
    whole = {instance.name, *needed} <= {claim.meta.name for claim in instance.claims}
    return instance.complete and not (whole or instance.running or instance.unfinished_jobs)


def placeholder(view: View) -> str:
    """The old instance, once it is replaced. Until `instances` is lowered, its pod must stay Pending."""
    surge = raised(view)
    staying = [each for each in view.members if surge and each.name != surge.leaving]
    return (
        surge.leaving if surge and len(staying) == surge.instances and all(e.ready for e in staying) else ""
    )


def vacated(view: View) -> tuple[Machine, ...]:
    """The extra replica's VM, while an abandoned join has a pod there. The next join goes to it again."""
    if not raised(view) or replica(view) or not leaving(view):
        return ()
    taken = {instance.name for instance in view.members}
    created = (each for each in view.usable if each.notes.planned and each.spec.instance not in taken)
    return tuple(each for each in created if each.pods and not view.why_leave(each))


def machine(view: View) -> Machine | None:
    extra = replica(view)
    return (extra.vm if extra else None) or view.spare_for_a_clone


def why_give_up(view: View) -> str:
    """Why the raised surge cannot go on, apart from its move being over. Empty if it can."""
    surge, cluster, extra, old = raised(view), view.cluster, replica(view), leaving(view)
    if surge is None:
        return ""
    if surge.progress is Progress.LOWERING:
        return "it was given up"
    if is_rescue(view):
        failed = extra is not None and extra.vm is not None and extra.vm.spec.failure is not None
        return "the extra replica has failed on its VM" if failed else _why_in_the_way(view)
    if view.wanted.problem:
        return ""  # parameters that cannot be read cancel nothing
    if not view.wanted.surge and not (extra and view.is_primary(extra)):
        return "the Cluster no longer asks for it"
    if old and old.elsewhere and not view.is_primary(old):
        return f"{old.name} is no longer the primary"  # its Node is not ours, so CloudNativePG removes it
    if extra and view.is_primary(extra):
        return ""
    if view.failures(Failed.NEVER_READY):
        return "an instance has failed on a new VM"
    if extra and extra.vm and (why := view.why_leave(extra.vm)):
        return f"{extra.name} would have to move too, as {why}"
    if has_arrived(view):
        return ""
    if cause := _why_in_the_way(view):
        return cause
    if cluster.hibernating or cluster.hibernation_waits:
        return "the Cluster is to hibernate"
    return "the extra replica has no VM" if _has_lacked_a_vm(view) else ""


def _why_in_the_way(view: View) -> str:
    if not delays_a_switchover(view):
        return ""
    return "the primary is under notice, and CloudNativePG switches over only once no replica is missing"


def delays_a_switchover(view: View) -> bool:
    """It has no data yet, and a safe replica could take over from a primary under notice."""
    extra = replica(view)
    return not (extra and extra.complete) and any(map(copies.is_safe, copies.takers(view)))


def _has_lacked_a_vm(view: View) -> bool:
    vm, old = machine(view), leaving(view)
    if vm and vm.ready:
        return False
    anchor = (old.vm if old else None) or next(iter(view.machines), None)
    return anchor is None or view.clock.waited(anchor, Timer.EXTRA_VM, view.config.timeouts.node_join)
