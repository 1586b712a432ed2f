"""The hooks' decisions on a rollout: whether CloudNativePG's pass goes on, and whether a pod is restarted.

A rollout needs every instance Ready, and a failover a primary that is not. So holding only the passes that
could reach a rollout delays no failover.
"""

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.cnpg.placement import RestartHold
from cnpg_nstance.cnpg.pod_spec import Built
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.postgres.plan.model.snapshot import Snapshot
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe import restarts
from cnpg_nstance.postgres.plan.observe.wanted import wanted_by

# When CloudNativePG is to ask again, if no event makes it.
RECHECK_SECONDS = 10
# A pass that has yet to see the primary's cordon would restart the primary, instead of switching over.
CORDON_SECONDS = 0.5
# A move that has waited for the window begins first, and then carries the restart.
WINDOW_DELAY_SECONDS = 30
# The longest wait to ask for, since the wall clock and the config can change meanwhile.
LONGEST_SECONDS = 3600
_DRAIN_TAINTS = frozenset(
    {"ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted", "karpenter.sh/disruption"}
)


def is_draining(node: Node) -> bool:
    """As CloudNativePG sees it."""
    return node.cordoned or any(taint.key in _DRAIN_TAINTS for taint in node.taints)


def hold_pass(snapshot: Snapshot, primary_draining_for: float) -> int:
    """For a pass that could reach a rollout: the seconds until the next one, or zero if it goes on."""
    cluster, residents = snapshot.cluster, _residents(snapshot)
    if cluster is None or not any(restarts.due(cluster, *each) for each in residents):
        return 0
    for_moves = not restarts.gives_way(cluster, residents)
    if not restarts.holds_passes(cluster, wanted_by(snapshot), residents, for_moves=for_moves):
        return 0
    if any(Timer.PRIMARY_HANGS in vm.notes.timers for _, vm in residents):
        return 0
    pods = _instance_pods(snapshot)
    primary = next((pod for pod in pods if pod.instance == cluster.current_primary), None)
    # The pass labels a new primary, notes that it answers, and discards an instance that is given up.
    if primary is None or not primary.takes_writes or primary.ip != cluster.primary_ip:
        return 0
    if any(pod.given_up and pod is not primary for pod in pods):
        return 0
    draining = {pod.instance for pod in pods if (node := snapshot.nodes.get(pod.node)) and is_draining(node)}
    if primary.instance in draining and len(draining) < len(pods):
        return 1 if primary_draining_for < CORDON_SECONDS else 0  # that pass switches over
    return RECHECK_SECONDS


def hold_restart(snapshot: Snapshot, instance: str, fresh: Built, *, in_place: bool) -> RestartHold | None:
    """For a Ready instance whose pod CloudNativePG would now build as `fresh`.

    With `in_place`, an upgrade of the operator restarts no pod.
    """
    cluster, residents = snapshot.cluster, _residents(snapshot)
    pod, vm = next((each for each in residents if each[0].instance == instance), (None, None))
    if not (cluster and cluster.stanza is Stanza.ENABLED and pod and vm and pod.built):
        return None
    # A move may have stopped the pod since the pass began, and the pass would then start a rollout for it.
    if not (pod.ready or pod.meta.deleting):
        return None
    built = pod.built
    upgraded = built.operator_image != fresh.operator_image and not in_place
    if not (upgraded or (built.resources, built.rest) != (fresh.resources, fresh.rest)):
        return None
    found, wanted = restarts.due(cluster, pod, vm), wanted_by(snapshot)
    # If CloudNativePG restarts it anyway, a refusal could keep it from switching over.
    if found.image or built.mounts != fresh.mounts or cluster.restarted_at not in ("", pod.restarted_at):
        return None
    if found.resources and found.outgrown:
        return RestartHold(f"the Cluster {found.outgrown}", LONGEST_SECONDS)
    if not fresh.parts <= built.parts:
        return None
    if restarts.is_leaving(wanted, vm) and not restarts.gives_way(cluster, residents):
        return RestartHold("its move to a new VM restarts it", RECHECK_SECONDS)
    if wanted.window is None or (found.settings and vm.notes.started_with):
        return None
    opens, _ = wanted.window.span(snapshot.now)
    if (left := opens + WINDOW_DELAY_SECONDS - snapshot.now) <= 0:
        return None
    why = f"its maintenanceWindow {wanted.window.say_opening(opens)}"
    return RestartHold(why, min(int(left) + 1, LONGEST_SECONDS))


def _instance_pods(snapshot: Snapshot) -> list[Pod]:
    return [pod for pod in snapshot.pods if pod.meta.name == pod.instance and pod.node]


def _residents(snapshot: Snapshot) -> list[restarts.Resident]:
    homes = {machine.node_name: machine for machine in snapshot.machines if not machine.spec.gone}
    return [(pod, homes[pod.node]) for pod in _instance_pods(snapshot) if pod.node in homes]
