"""Which VM each instance is on, or goes to next. What no instance takes is a spare or is released."""

from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.postgres.plan import fit
from cnpg_nstance.postgres.plan.draft import Demand, Draft
from cnpg_nstance.postgres.plan.instances import Instance
from cnpg_nstance.postgres.plan.reasons import Reason
from cnpg_nstance.postgres.plan.snapshot import Machine


def assign(draft: Draft, cluster: Cluster) -> None:
    for instance in draft.instances:
        if instance.home:
            take(draft, instance, instance.home)
        elif _looks_for_a_vm(draft, cluster, instance):
            if best := _best_of_its_own(draft, instance):
                take(draft, instance, best)
            elif instance.placeable and _may_buy_for(draft, instance):
                draft.demands.append(Demand(instance))
            elif instance.pending and instance.claims and not instance.placeable:
                draft.wait(instance, Reason.CLAIM_UNBOUND, f"The claims of {instance.name} are not bound yet")

    claimed = {instance.name for instance in draft.instances if not instance.departing}
    taken = {instance.current.name for instance in draft.instances if instance.current}
    # A disk with data that someone has kept is not free for another instance.
    kept = {claim.volume for claim in draft.snapshot.claims if not claim.meta.deleting}
    draft.spares = [
        machine
        for machine in draft.usable
        if machine.spec.instance not in claimed
        and machine.name not in taken
        and not machine.pods
        and not (machine.keeps_released or kept.intersection(machine.local_volumes))
        and not draft.why_leave(machine)
        and machine.spec.shard in draft.wanted.shards
    ]


def take(draft: Draft, instance: Instance, machine: Machine) -> None:
    instance.current = machine
    draft.open_to[machine.name] = instance.name
    if machine.spec.instance != instance.name:
        draft.amend(machine, instance=instance.name)


def candidates(draft: Draft, instance: Instance) -> list[Machine]:
    """The VMs that are assigned to the instance and could still receive it, oldest first."""
    own = [
        machine
        for machine in draft.usable
        if machine.spec.instance == instance.name
        and not machine.deleting
        and not draft.notice(machine)
        and in_reach(draft, instance, machine)
    ]
    return sorted(own, key=lambda machine: (machine.record.meta.created, machine.name))


def in_reach(draft: Draft, instance: Instance, machine: Machine) -> bool:
    # Either will do. Dropping a VM whose Node disagrees with the config would buy the same again for ever.
    node_zone = machine.node.zone if machine.node else ""
    return instance.can_live_in(draft.zone(machine)) or (bool(node_zone) and instance.can_live_in(node_zone))


def _looks_for_a_vm(draft: Draft, cluster: Cluster, instance: Instance) -> bool:
    if instance.elsewhere or instance.stranded_on or instance.departing:
        return False
    if draft.stanza is Stanza.ENABLED:
        return not cluster.hibernated or bool(instance.pods)
    return any(pod.pinned_to for pod in instance.pending) or _has_pinned_job(instance)


def _may_buy_for(draft: Draft, instance: Instance) -> bool:
    # Without the stanza, a pod can be made again unpinned. A Job cannot.
    return draft.stanza is Stanza.ENABLED or _has_pinned_job(instance)


def _has_pinned_job(instance: Instance) -> bool:
    return any(job.pinned for job in instance.unfinished_jobs)


def _best_of_its_own(draft: Draft, instance: Instance) -> Machine | None:
    pod = fit.next_pod(instance)

    def works_now(machine: Machine) -> bool:
        # With no pod to measure, only a Node that passed the check before is known to be large enough.
        return not fit.obstacle(instance, machine, pod) and (
            pod is not None or fit.is_labelled(machine, instance)
        )

    # An outdated VM that is still booting is not worth the wait, unless the wanted kind cannot be had.
    wanted_fails = any(m.spec.failure and m.spec.settings == draft.wanted.settings for m in draft.machines)
    own = [m for m in candidates(draft, instance) if m.joined or wanted_fails or not draft.why_leave(m)]
    working = [machine for machine in own if works_now(machine)]
    return min(working, key=lambda machine: bool(draft.why_leave(machine)), default=own[0] if own else None)
