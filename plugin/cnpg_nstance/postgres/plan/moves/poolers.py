"""Pausing a Cluster's Poolers while a step of ours interrupts its primary, so that their clients only wait.

The step that would begin the interruption is held until PgBouncer has finished the transactions that are
under way, or has had its time for that. The pause ends once a primary serves, or at its time limit.
"""

from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.postgres.plan.model.actions import PausePooler, ResumePooler, StopPod, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.moves import stop
from cnpg_nstance.postgres.plan.moves.move import Step
from cnpg_nstance.postgres.plan.observe import copies
from cnpg_nstance.postgres.plan.observe.view import View

# The longest that PgBouncer gets to finish its transactions.
LEAD_SECONDS = 2
# The longest that a step waits for a pause that Kubernetes does not take.
REFUSED_SECONDS = 10
# A VM with less time left than this cannot spare the lead.
SPARE_SECONDS = 20
# For the Nodes to route the Service to the new primary. After a failed try, PgBouncer waits 15 s.
ROUTING_SECONDS = 2
# Until the second try of a switchover that CloudNativePG did not begin. When a replica of the plugin dies
# under one of its passes, that pass waits 30 s for each of its remaining hook calls.
RETRY_SECONDS = 120


def pause_around(view: View, steps: list[Step]) -> tuple[list[Step], list[PausePooler | ResumePooler]]:
    """The steps as they may go ahead now, and the writes to the Poolers."""
    if not view.snapshot.poolers:
        return steps, []
    steps = [_put_off_if_unanswered(view, each) for each in steps]
    step = next((each for each in steps if view.wanted.pause_poolers and _interrupts(view, each)), None)
    resumptions = _resume(view, needed=step is not None)
    anchor = (step.move.source or step.move.target) if step else None
    if step is None or anchor is None or view.clock.waited(anchor, Timer.PAUSE, REFUSED_SECONDS):
        return steps, [*resumptions]

    poolers, now = view.snapshot.poolers, view.clock.now
    pauses = [
        PausePooler(each, now, why=Why("PoolerPaused", f"Pausing Pooler {each.meta.name}: {step.move.why}"))
        for each in poolers
        if each.pausable and not each.paused and each.our_pause is None
    ]
    busy = (each for each in poolers if each.paused and each.meta.name not in view.snapshot.queueing_poolers)
    since = [each.our_pause for each in busy if each.our_pause is not None]
    if pauses or (since and not view.clock.elapsed(LEAD_SECONDS, max(since))):
        steps = [_held(each) if each is step else each for each in steps]
    return steps, [*resumptions, *pauses]


def _put_off_if_unanswered(view: View, step: Step) -> Step:
    """Lifts a planned move's cordon when its pause runs out, or the switchover would come later with none.

    It does so once, since each try can keep clients waiting for a whole pause.
    """
    move, source = step.move, step.move.source
    if not (source and move.policy.planned and move.switches_over and view.wanted.pause_poolers):
        return step
    if view.cluster.switching or not move.instance.ready:
        return step
    if Timer.UNANSWERED not in source.notes.timers:
        pauses = (each.our_pause for each in view.snapshot.poolers if each.our_pause is not None)
        has_run_out = any(view.clock.elapsed(view.config.timeouts.pooler_pause, since) for since in pauses)
        if not (has_run_out and source.cordoned_by_us and step.cordons_source):
            return step
    if view.clock.waited(source, Timer.UNANSWERED, RETRY_SECONDS):
        return step
    message = f"CloudNativePG did not switch over from {move.instance.name} within timeouts.pooler_pause"
    wait = step.wait if move.held else Wait(Reason.SWITCHOVER, f"{message}. The plugin tries again shortly")
    return replace(step, cordons_source=False, wait=wait)


def _interrupts(view: View, step: Step) -> bool:
    """Whether the step begins to switch over from, or to stop, a primary that serves."""
    move, instance = step.move, step.move.instance
    if view.primary is None or instance.name != view.primary.name:
        return False
    if not instance.ready or stop.is_stopping(view, instance):
        return False
    if move.deadline is not None and move.deadline - view.clock.now < SPARE_SECONDS:
        return False
    node = move.source.node if move.source else None
    cordons = step.cordons_source and node is not None and not node.cordoned
    switches = cordons and any(other.ready for other in view.others(instance))
    return switches or step.fences or any(isinstance(effect, StopPod) for effect in step.effects)


def _held(step: Step) -> Step:
    source = step.move.source
    return replace(
        step,
        wait=Wait(Reason.STOPPING, f"Pausing the Poolers of {step.move.instance.name}"),
        effects=tuple(effect for effect in step.effects if not isinstance(effect, StopPod)),
        cordons_source=source is not None and source.cordoned_by_us,
        fences=False,
    )


def _resume(view: View, *, needed: bool) -> list[ResumePooler]:
    ours = [(each, each.our_pause) for each in view.snapshot.poolers if each.our_pause is not None]
    if not ours:
        return []
    if not needed and not _is_interrupted(view, min(since for _, since in ours)):
        return [
            ResumePooler(each, why=Why("PoolerResumed", f"Resuming Pooler {each.meta.name}"))
            for each, _ in ours
        ]
    late = "no primary serves after timeouts.pooler_pause, so its clients may see errors"
    return [
        ResumePooler(
            each, why=Why("PoolerResumed", f"Resuming Pooler {each.meta.name}: {late}", warning=True)
        )
        for each, since in ours
        if view.clock.elapsed(view.config.timeouts.pooler_pause, since)
    ]


def _is_interrupted(view: View, paused_at: float) -> bool:
    """Or about to be, by a switchover that we have asked for."""
    primary = view.primary
    if view.cluster.stanza is not Stanza.ENABLED:
        return False
    if primary is None or primary.pod is None or stop.is_stopping(view, primary):
        return True
    # CloudNativePG notes only seconds after a promotion that the new primary answers.
    is_up = view.cluster.promoted_at > paused_at or copies.answers(view, primary)
    if not (primary.ready and primary.pod.takes_writes and is_up):
        return True
    if primary.home is None:
        return False
    # CloudNativePG acts on a cordon at any time. It is late while a replica of a plugin does not answer.
    if primary.home.cordoned_by_us and any(other.ready for other in view.others(primary)):
        return True
    return not view.clock.waited(primary.home, Timer.ROUTING, ROUTING_SECONDS)
