"""Waiting for CloudNativePG to switch over from a primary whose Node is cordoned."""

from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.postgres.plan.model.actions import AnnotatePod
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves.move import Move, Step
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.text.values import format_time

NUDGE_SECONDS = 5


def wait(view: View, step: Step) -> Step:
    instance, nodes = step.move.instance, view.snapshot.nodes
    if person := needs_promotion(view, step.move) or never_ends(view, step.move):
        return replace(step, wait=person, stalled=True)
    waiting = under_way(instance.name)
    if view.cluster.switching:
        return replace(step, wait=waiting)
    if not any(
        each.ready and each.pod and not nodes[each.pod.node].cordoned for each in view.others(instance)
    ):
        message = f"No Ready replica on an uncordoned Node can take over from {instance.name}"
        return replace(step, wait=Wait(Reason.SWITCHOVER, message))
    # CloudNativePG does not retry a switchover that it has refused.
    return replace(nudge(view, step), wait=waiting)


def under_way(primary: str) -> Wait:
    return Wait(Reason.SWITCHOVER, f"Waiting for CloudNativePG to switch over from {primary}")


def nudge(view: View, step: Step) -> Step:
    """Any change to a pod makes CloudNativePG look at the instances again."""
    pod = step.move.instance.pod
    if pod is None or not view.clock.elapsed(NUDGE_SECONDS, pod.nudged_at):
        return step
    change = AnnotatePod(pod, names.NUDGE_ANNOTATION, format_time(view.clock.now))
    return replace(step, effects=(*step.effects, change))


def needs_promotion(view: View, move: Move) -> Wait | None:
    """For a primary that is being adopted. Only a person can switch over from a Node that is not ours."""
    if move.source:
        return None
    meta = view.cluster.meta
    replica = next((other.name for other in view.others(move.instance)), f"{meta.name}-2")
    return Wait(
        Reason.NEEDS_PROMOTION,
        f"The primary is on Node {move.instance.elsewhere}, which the plugin does not cordon. Once its new "
        f"VM is Ready, run `kubectl cnpg promote {meta.name} {replica} -n {meta.namespace}`",
    )


def never_ends(view: View, move: Move) -> Wait | None:
    """CloudNativePG can wait without limit for the replica that it has chosen to get the last WAL."""
    cluster, limit = view.cluster, view.config.timeouts.instance_start
    if not (cluster.switching and move.source and view.clock.waited(move.source, Timer.PROMOTION, limit)):
        return None
    return Wait(
        Reason.NEEDS_PROMOTION,
        f"CloudNativePG has not finished promoting {cluster.target_primary}, which may lack WAL: see its "
        f"log. `kubectl cnpg promote {cluster.meta.name} {cluster.current_primary} -n "
        f"{cluster.meta.namespace}` calls the switchover off, and loses no commit",
    )
