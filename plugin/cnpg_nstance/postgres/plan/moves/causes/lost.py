"""An instance whose local volumes went with its VM is rebuilt. Deleting their claims discards nothing."""

from collections.abc import Sequence

from msgspec.structs import replace

from cnpg_nstance.postgres.plan.model.actions import Stop, StopPod
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves import target
from cnpg_nstance.postgres.plan.moves.move import Cause, Check, Hold, Keeps, Move, Policy, Stage, Step
from cnpg_nstance.postgres.plan.observe import copies
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View


def find(view: View, instance: Instance) -> Move | None:
    if not instance.stranded_on:
        return None
    move = target.to_own_vm(view, instance, Cause.LOST, POLICY, "its node-local volume went with its VM")
    move = replace(move, stage=Stage.SHUTDOWN if instance.running else Stage.DISCARD, down=True)
    return move if view.wants_vms else target.without_vm(move)


def _no_copy_is_left(view: View, move: Move, before: Sequence[Move]) -> Wait | None:
    return copies.total_loss(view, move.instance)


def _leave_alone(view: View, step: Step) -> Step | None:
    """A Cluster that hibernates, or has disabled the plugin, gets no new replica."""
    return None if view.wants_vms else step


def _await_healthy_primary(view: View, step: Step) -> Step | None:
    """Unless this instance's Pending pod, which can never start, keeps the others from getting theirs."""
    instance = step.move.instance
    intact = copies.intact_others(view, instance)
    shuts_out = all(other.lacks_a_pod and not view.is_primary(other) for other in intact)
    stuck = shuts_out and bool(instance.pending) and not view.cluster.hibernating
    # A PGDATA that has only lost its WAL or a tablespace is worth more than a copy that may be gone too.
    dispensable = instance.name in instance.local_claims or any(
        not other.hosts or (other.home and other.home.ready and copies.deadline(other) is None)
        for other in intact
    )
    if (stuck and dispensable) or copies.healthy_primary(view, instance):
        return None
    message = f"{instance.name} is rebuilt once another is a healthy primary"
    return replace(step, wait=Wait(Reason.NO_HEALTHY_PRIMARY, message))


def _stop(view: View, step: Step) -> Step:
    """The pods on the lost Node go with it. One on a new VM of the same host name finds no data there."""
    instance, source = step.move.instance, step.move.source
    astray = [pod for pod in instance.running if source and pod.node != source.node_name]
    stops = tuple(StopPod(pod, Stop.DELETE) for pod in astray if not (pod.ready or pod.meta.deleting))
    wait = Wait(Reason.STOPPING, f"Waiting for the pods of {instance.name} to go")
    return replace(step, effects=stops, wait=wait)


POLICY = Policy(
    hurried=True,
    holds=(Hold(_no_copy_is_left, Keeps.NOTHING, frozenset(Stage), even_if_down=True),),
    checks=(Check(_leave_alone, frozenset(Stage)), Check(_await_healthy_primary, frozenset({Stage.DISCARD}))),
    stop=_stop,
)
