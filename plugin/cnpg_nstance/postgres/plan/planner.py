"""The order of the planning steps.

Nothing is remembered between plans. Each is made from the stored facts alone, so any step can be cut
short, and the next plan picks up from whatever was done.
"""

from cnpg_nstance.cnpg.cluster import Cluster, Stanza
from cnpg_nstance.postgres.plan import (
    assign,
    boot,
    capacity,
    drain,
    gates,
    instances,
    loss,
    move,
    nodes,
    records,
    release,
    report,
)
from cnpg_nstance.postgres.plan.actions import Action, AskShard, Call, EditNode, Plan, Reissue
from cnpg_nstance.postgres.plan.draft import Draft
from cnpg_nstance.postgres.plan.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.snapshot import Snapshot
from cnpg_nstance.postgres.record import Phase


def plan(snapshot: Snapshot) -> Plan:
    draft = Draft(snapshot)
    records.sort_out(draft)
    boot.learn_provider_ids(draft)
    if cluster := draft.cluster:
        draft.instances = instances.gather(snapshot, cluster, draft.machines)
        records.adopt(draft)
        if reissues := [action for action in draft.actions if isinstance(action, Reissue)]:
            return Plan(tuple(reissues))  # all else would take the old record for a wish to move
        _place_instances(draft, cluster)

    kept = {m.name for each in draft.instances for m in (each.current, each.successor) if m}
    kept |= {machine.name for machine in draft.spares}
    for machine in draft.machines:
        if machine.name in kept:
            boot.advance(draft, machine)
        else:
            release.release(draft, machine)
        loss.watch(draft, machine)
        nodes.shape(draft, machine)
    if cluster:
        gates.plan_pending(draft, cluster)
    report.report(draft)

    cordons = _deadline_cordons(draft)
    doubts_room = any(m.record.status.reason == Reason.DOES_NOT_FIT for m in draft.machines) or any(
        pod.unschedulable and pod.pinned_to for pod in snapshot.pods
    )
    return Plan(
        actions=cordons or _in_order(draft),
        waits=tuple(draft.cluster_waits),
        recheck=draft.recheck,
        moving=draft.moving,
        urgent=any(draft.notice(m) or (m.joined and not m.ready and not m.deleting) for m in draft.machines),
        doubts_room=doubts_room and not cordons,
    )


def _deadline_cordons(draft: Draft) -> tuple[Action, ...]:
    """They start the switchover, so they get a plan of their own that waits for no read or other write."""
    cordons = [a for a in draft.actions if isinstance(a, EditNode) and a.cordon and not a.disturbs]
    if not cordons:
        return ()
    # The primary's goes last, or CloudNativePG could switch over to a replica that is leaving too.
    leading = {pod.node for each in draft.instances if draft.is_primary(each) for pod in each.running}
    cordons.sort(key=lambda cordon: cordon.node.meta.name in leading)
    return (*cordons, *(each for each in draft.amendments.values() if not each.needs_fresh_read))


def _in_order(draft: Draft) -> tuple[Action, ...]:
    # Records first: whatever follows may rely on what they say. Then the groups that go: a launch waits for
    # a drop that has begun, but a later drop would take the new VM with it.
    return (*draft.amendments.values(), *sorted(draft.actions, key=lambda action: not _drops_group(action)))


def _drops_group(action: Action) -> bool:
    return isinstance(action, AskShard) and action.call is Call.DROP_GROUP


def _place_instances(draft: Draft, cluster: Cluster) -> None:
    if draft.wanted.problem:
        draft.cluster_waits.append(Wait(Reason.BAD_PARAMETERS, draft.wanted.problem))
    assign.assign(draft, cluster)
    loss.rebuild_stranded(draft, cluster)
    if draft.stanza is not Stanza.DISABLED:
        drain.plan_drains(draft, cluster)
    if draft.stanza is Stanza.ENABLED and not cluster.hibernated:
        move.plan_moves(draft, cluster)
    capacity.provide(draft, cluster)

    for instance in draft.instances:
        machine = instance.current
        if machine is None or machine.name in draft.phases:
            continue
        if draft.stanza is Stanza.DISABLED and draft.why_leave(machine):
            draft.wait(instance, Reason.PLUGIN_DISABLED, "Nothing moves while the stanza has enabled: false")
        elif cluster.hibernated and instance.hosts:
            draft.phases[machine.name] = Phase.RETAINED
            draft.wait(
                instance, Reason.VOLUME_RETAINED, f"The VM holds the node-local volume of {instance.name}"
            )
