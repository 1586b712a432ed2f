"""Where the instances' WAL is, by their own answers. `controller/surveys.py` asks them.

A replica is Ready however far behind it is, even with no connection to its primary. So Ready never counts
as having the primary's commits, and an instance that gives no answer is never taken to have them.
"""

from cnpg_nstance.cnpg.fences import OwnFence
from cnpg_nstance.cnpg.status import STATUS_PORT, Answer, Survey
from cnpg_nstance.postgres.plan.model.actions import Questions
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# How often the instances are asked while a plan depends on their answers.
POLL_SECONDS = 10
# An older survey says nothing.
KNOWN_SECONDS = 60
# How old the survey may be on which an instance is disturbed.
FRESH_SECONDS = 3
# How often they are asked while the next step waits for nothing else.
HURRIED_SECONDS = 1
# A primary that shuts down sends this much to a replica in a moment.
NEAR_BYTES = 16 << 20
_NOTHING = Survey()


def is_preview(view: View) -> bool:
    """A preview asks no instance, and shows what happens if all is well."""
    return view.snapshot.survey is None


def survey(view: View, every: float = POLL_SECONDS) -> Survey:
    """The latest, and another is asked for once it is that old."""
    latest = view.snapshot.survey or _NOTHING
    if not is_preview(view) and view.clock.reached(latest.at + every):
        view.clock.survey_due = True
    current = view.clock.now - latest.at <= KNOWN_SECONDS and latest.primary == view.cluster.current_primary
    return latest if current else _NOTHING


def have_answered(view: View, *, within: float = KNOWN_SECONDS, since: float = 0) -> bool:
    """Whether every Ready instance was asked that lately, and after that time. If not, they are asked."""
    if is_preview(view):
        return True
    latest = survey(view, min(within / 3, POLL_SECONDS))
    recent = latest.began >= since and view.clock.now - latest.at <= within
    unasked = any(each.ready and not answer(view, each) for each in _to_ask(view))
    view.clock.survey_due |= unasked or not recent
    return recent and not unasked


def answer(view: View, instance: Instance) -> Answer | None:
    """None if its present pod has not been asked, or only before it became Ready."""
    found, pod = survey(view).answers.get(instance.name), instance.pod
    if pod and is_out_of_reach(instance) and not is_preview(view):
        return Answer(pod.meta.uid, error="its VM is silent")
    if found is None or pod is None or found.pod != pod.meta.uid or pod.ready > found.was_ready:
        return None
    return found


def questions(view: View) -> Questions | None:
    """For the survey that this plan has called for, if it has."""
    if not view.clock.survey_due:
        return None
    view.clock.look_again(POLL_SECONDS)
    pods, leader = [each.pod for each in _to_ask(view) if each.pod], view.cluster.current_primary
    return Questions(
        leader,
        next((pod for pod in pods if pod.instance == leader), None),
        tuple(pod for pod in pods if pod.instance != leader),
        tuple(each.pod for each in view.instances if each.pod and each.name in view.clock.rehearsals),
        view.cluster,
    )


def _to_ask(view: View) -> list[Instance]:
    """One out of reach would only cost a time-out. A single instance has only its settings to tell of."""
    return [
        each
        for each in view.instances
        if view.others(each) or (each.home and each.home.notes.has_timer(Timer.NEW_SETTINGS))
        if each.pod and each.pod.ip and not each.pod.finished
        if not is_out_of_reach(each)
    ]


def is_out_of_reach(instance: Instance) -> bool:
    home = instance.home
    return home is not None and (not home.ready or bool(home.contact.suspected_at))


def _positions(view: View, replica: Instance) -> tuple[Answer | None, Answer | None]:
    """The primary's answer, and the replica's."""
    return answer(view, view.primary) if view.primary else None, answer(view, replica)


def why_behind(view: View, replica: Instance) -> Wait | None:
    """Why this replica must not be relied on. None if it has caught up, or has not been asked yet."""
    primary = view.primary
    if primary is None or replica.name == primary.name:
        return None
    written, received = _positions(view, replica)
    if written is None or received is None:
        return None
    if unknown := _why_unknown(replica, received) or _why_unknown(primary, written):
        return unknown
    if received.receiving and received.lsn >= written.lsn:
        return None
    cut_off = "is Ready, but gets no WAL from" if replica.ready else "gets no WAL from"
    trouble = "stays more than a second behind" if received.receiving else cut_off
    return Wait(
        Reason.REPLICA_BEHIND,
        f"{replica.name} {trouble} the primary, {primary.name}. See its log, or have it cloned again with "
        f"`{destroy_command(view, replica)}`",
    )


def why_primary_is_silent(view: View) -> Wait | None:
    said = answer(view, view.primary) if view.primary else None
    return _why_unknown(view.primary, said) if view.primary and said else None


def tells_its_position(view: View, instance: Instance) -> bool:
    return bool((said := answer(view, instance)) and said.lsn)


def _why_unknown(instance: Instance, said: Answer) -> Wait | None:
    if said.lsn:
        return None
    return Wait(
        Reason.WAL_UNKNOWN,
        f"{instance.name} does not tell where its WAL is: {said.error or 'PostgreSQL does not run'}. "
        f"If it is up, let the plugin's pods reach port {STATUS_PORT} of the instances",
    )


def destroy_command(view: View, instance: Instance) -> str:
    meta = view.cluster.meta
    return f"kubectl cnpg destroy {meta.name} {instance.name} -n {meta.namespace}"


def why_others_are_behind(view: View, instance: Instance) -> Wait | None:
    """Of the Ready replicas that would be left, one of which CloudNativePG would promote."""
    waits = (why_behind(view, each) for each in view.others(instance) if each.ready)
    return next(filter(None, waits), None)


def has_caught_up(view: View, instance: Instance) -> bool:
    """It is the primary, or it streams and has what the primary had written a moment before."""
    primary = view.primary
    if is_preview(view) or (primary and primary.name == instance.name):
        return True
    asked = have_answered(view) and primary and answer(view, primary) and answer(view, instance)
    return bool(asked) and not why_behind(view, instance)


def gets_no_wal(view: View, replica: Instance) -> bool:
    """By its own answer, while the primary runs."""
    if view.is_primary(replica):
        return False
    written, received = _positions(view, replica)
    return bool(written and written.lsn and received and received.lsn and not received.receiving)


def is_near(view: View, replica: Instance) -> bool:
    """It is known to stream, and to lack so little that a switchover to it ends in a moment."""
    written, received = _positions(view, replica)
    if not (written and written.lsn and received and received.receiving):
        return is_preview(view)
    return written.lsn - received.lsn <= NEAR_BYTES and not has_stalled(view, replica)


def has_stalled(view: View, replica: Instance) -> bool:
    """It is behind and gets no further, but counts as connected until `wal_receiver_timeout` has passed."""
    written, received = _positions(view, replica)
    if not (written and received and received.receiving):
        return False
    return received.lsn < written.lsn and not received.advancing


def has_last_wal(view: View, replica: Instance, fence: OwnFence) -> bool:
    """Whether it has received the checkpoint that the primary wrote as this fence shut it down."""
    said = answer(view, replica)
    return said is not None and 0 < fence.lsn < said.lsn and said.ends_with_a_shutdown


def refusal(view: View, instance: Instance) -> Wait | None:
    """Why Kubernetes would not admit the instance's next pod. None if it would, or has not been asked yet."""
    if instance.pod is None or not instance.ready:
        return None
    view.clock.rehearsals.add(instance.name)
    if not (cause := survey(view).refusals.get(instance.pod.meta.uid)):
        return None
    return Wait(
        Reason.POD_REFUSED, f"{instance.name} keeps running, as its next pod would be refused: {cause}"
    )


def is_cleared_to_go(view: View, instance: Instance, *, within: float, since: float = 0) -> bool:
    """Whether a survey covers all that the instance's stop depends on. If not, one is asked for."""
    view.clock.rehearsals.add(instance.name)
    rehearsed = is_preview(view) or not instance.ready or _is_rehearsed(view, instance)
    view.clock.survey_due |= not rehearsed
    return have_answered(view, within=within, since=since) and rehearsed


def _is_rehearsed(view: View, instance: Instance) -> bool:
    return instance.pod is not None and instance.pod.meta.uid in survey(view).refusals
