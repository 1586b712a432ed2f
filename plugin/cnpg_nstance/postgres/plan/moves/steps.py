"""The steps that moves of every cause have in common. Each takes the step so far, and adds to it."""

from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.nstance.sighting import Seen
from cnpg_nstance.postgres.plan.model.actions import AnnotatePod, Call, DeleteClaim, DeleteJob, Edit, Why
from cnpg_nstance.postgres.plan.model.calls import ask
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves.move import PLANNED, Cause, Demand, Move, Step, Strategy
from cnpg_nstance.postgres.plan.observe import copies, extra, fit
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.text.values import format_time

NUDGE_SECONDS = 5


def prepare_target(view: View, step: Step) -> Step:
    """Gets the instance a new VM. The step has no wait once its Node is Ready, large enough and labelled."""
    instance, target = step.move.instance, step.move.target
    if step.move.strategy is Strategy.SURGE:
        return step  # the extra replica has taken its place
    if step.move.strategy is Strategy.RELOCATE:
        return prepare_spare(view, step)
    if target is None:
        cause = step.move.cause
        planned = cause in PLANNED and not step.move.repairs
        demand = Demand(instance, planned, evacuates=cause is Cause.EVACUATED)
        return replace(step, demand=demand, wait=Wait(Reason.NEW_VM, "Waiting for a new VM"))
    if obstacle := fit.obstacle(view, instance, target) or fit.still_starting(view, instance, target):
        view.clock.look_again(10)  # nothing tells us when other pods leave that Node
        return replace(step, wait=obstacle)
    labelled = fit.is_labelled(target, instance)
    wait = None if labelled else Wait(Reason.NEW_VM, f"Waiting for {target.name} to join")
    return replace(step, opens_target=True, wait=wait)


def prepare_spare(view: View, step: Step, newcomer: Instance | None = None) -> Step:
    """The same for the replica that is to take the instance's place, on new volumes."""
    move = step.move
    newcomer = newcomer or extra.like(view, move.instance)
    if move.target is None:
        demand = Demand(move.instance, move.cause in PLANNED, newcomer, move.cause is Cause.EVACUATED)
        return replace(step, demand=demand, wait=Wait(Reason.NEW_VM, "Waiting for a new VM"))
    if obstacle := fit.obstacle(view, newcomer, move.target) or fit.still_starting(
        view, newcomer, move.target
    ):
        view.clock.look_again(10)  # nothing tells us when other pods leave that Node
        return replace(step, wait=obstacle)
    return step


def is_cordoned(step: Step) -> bool:
    """By whomever. A Node that is not ours is never cordoned, and counts as such."""
    source = step.move.source
    return source is None or source.node is None or source.node.cordoned


def await_switchover(view: View, step: Step) -> Step:
    """CloudNativePG does not retry a refused switchover by itself."""
    instance, nodes = step.move.instance, view.snapshot.nodes
    wait = Wait(Reason.SWITCHOVER, f"Waiting for CloudNativePG to switch over from {instance.name}")
    if view.cluster.switching:
        return replace(step, wait=_held_switchover(view, step.move) or wait)
    if not any(
        each.ready and each.pod and not nodes[each.pod.node].cordoned for each in view.others(instance)
    ):
        message = f"No Ready replica on an uncordoned Node can take over from {instance.name}"
        return replace(step, wait=Wait(Reason.SWITCHOVER, message))
    return replace(nudge(view, step), wait=wait)


def nudge(view: View, step: Step) -> Step:
    """Any change to a pod makes CloudNativePG look at the instances again."""
    pod = step.move.instance.pod
    if pod is None or not view.clock.elapsed(NUDGE_SECONDS, pod.nudged_at):
        return step
    change = AnnotatePod(pod, names.NUDGE_ANNOTATION, format_time(view.clock.now))
    return replace(step, effects=(*step.effects, change))


def _held_switchover(view: View, move: Move) -> Wait | None:
    """CloudNativePG can wait without limit for the replica that it has chosen to get the last WAL."""
    cluster, limit = view.cluster, view.config.timeouts.instance_start
    if move.source is None or not view.clock.waited(move.source, "promotion", limit):
        return None
    return Wait(
        Reason.NEEDS_PROMOTION,
        f"CloudNativePG has not finished promoting {cluster.target_primary}, which may lack WAL: see its "
        f"log. `kubectl cnpg promote {cluster.meta.name} {cluster.current_primary} -n "
        f"{cluster.meta.namespace}` calls the switchover off, and loses no commit",
    )


def await_safe_primary(view: View, step: Step, since: float = 0) -> Step | None:
    """None once the instance's copy can be done without. A Ready Node is not enough: the cloud is asked."""
    instance = step.move.instance
    if wait := copies.why_keep(view, instance):
        return replace(step, wait=wait)
    host = view.primary.home if view.primary else None
    if host is None or copies.is_seen_running(view, host, since):
        return None
    asking = ask(view.clock, host, Call.OBSERVE, at_once=not primary_is_in_doubt(view))
    wait = Wait(Reason.STOPPING, f"Asking shard {host.spec.shard} whether the primary's VM is running")
    if primary_is_in_doubt(view):
        message = f"{instance.name} keeps its data until shard {host.spec.shard} says that {host.name} runs"
        unreachable = host.contact.sighting.seen is Seen.UNREACHABLE
        wait = Wait(Reason.SHARD_UNAVAILABLE if unreachable else Reason.NO_HEALTHY_PRIMARY, message)
    return replace(step, wait=wait, effects=(*step.effects, *asking))


def primary_is_in_doubt(view: View) -> bool:
    """Its shard's last word on its VM was anything but that it runs."""
    sighting = view.primary.home.contact.sighting if view.primary and view.primary.home else None
    if sighting is None or sighting.seen is Seen.UNASKED or not sighting.is_recent(view.clock.now):
        return False
    return sighting.seen is not Seen.ALIVE or (sighting.detail not in ("running", "") and sighting.count > 1)


def discard_began(view: View, move: Move) -> float:
    anchor = move.target or move.source
    return view.clock.started(anchor, "discard") if anchor else 0


def discard_when_safe(view: View, step: Step) -> Step:
    """For a replica whose pod has gone. If the primary is not safe, the cordon goes and the pod returns."""
    if waiting := await_safe_primary(view, step, discard_began(view, step.move)):
        return replace(
            waiting, cordons_source=waiting.wait is not None and waiting.wait.reason == Reason.STOPPING
        )
    step = replace(step, cordons_source=True)
    # The cloud calls a hung VM running. But CloudNativePG makes the next pod only if the primary answers it.
    if not step.move.instance.pending:
        message = f"{step.move.instance.name} keeps its data until CloudNativePG has made its next pod"
        return replace(step, wait=Wait(Reason.STOPPING, message))
    return discard(view, step) if is_cordoned(step) else step


def discard(view: View, step: Step) -> Step:
    """Deletes the instance's claims, so that CloudNativePG clones a new replica.

    Its pod must have stopped: a running replica could be promoted with its claims half deleted. The pod that
    CloudNativePG has made since goes afterwards, by the rule for pods without claims.
    """
    instance = step.move.instance
    why = Why("Rebuilding", f"Discarding the volumes of {instance.name}: {step.move.why}", warning=True)
    # The local claims go last: they are what brings us back here after a crash.
    claims = sorted(
        instance.claims, key=lambda claim: (claim.meta.name in instance.local_claims, claim.meta.name)
    )
    deletions = (*map(DeleteJob, instance.jobs), *(DeleteClaim(claim, why=why) for claim in claims))
    source, uids = step.move.source, tuple(claim.meta.uid for claim in claims)
    intent = [Edit(source.name, notes={"discarding": uids})] if source and len(claims) > 1 else []
    return replace(step, wait=None, effects=(*step.effects, *intent, *deletions))
