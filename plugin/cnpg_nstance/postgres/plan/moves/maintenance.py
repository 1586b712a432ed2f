"""The maintenance window: when a planned move may begin to disturb its instance."""

from cnpg_nstance.config.window import Window
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.moves.move import Cause, Move, Stage
from cnpg_nstance.postgres.plan.observe import restarts
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View

# The first VM is created this long before the window opens.
LEAD_SECONDS = 300
# The wall clock can be set while we wait.
RECHECK_SECONDS = 600


def is_closed(view: View) -> bool:
    return _next_opening(view) is not None


def wait_for_window(view: View, move: Move, *, lead: float = 0) -> Wait | None:
    """None if it is open, or opens within `lead`. A move that has begun to disturb is finished."""
    window, source = view.wanted.window, move.source
    if window is None or move.urged or move.terms.committed or (source and source.cordoned_by_us):
        return None
    if move.cause is Cause.OUTDATED and _cannot_wait(view):
        return None
    opens = _next_opening(view, needed=_boot_seconds(move) if move.stage is Stage.NEED_VM else 0)
    if opens is None or view.clock.reached(opens - lead - view.snapshot.wall_offset):
        return None
    view.clock.look_again(RECHECK_SECONDS)
    return closed_until(window, opens, move.instance.name, view.snapshot.namespace)


def _cannot_wait(view: View) -> bool:
    """CloudNativePG would restart the instances now, and no hook can hold that for days."""
    return any(restarts.needs_a_restart_now(view, each) for each in view.members) and restarts.is_held(view)


def restart_waits(view: View, instance: Instance) -> Wait | None:
    """For an instance that has no move, and new resources."""
    found, window = restarts.due_of(view, instance), view.wanted.window
    if not (window and found.resources) or found.image or (opens := _next_opening(view)) is None:
        return None
    meta = view.cluster.meta
    return Wait(
        Reason.OUTSIDE_WINDOW,
        f"{instance.name} restarts with its new resources in the maintenanceWindow, which "
        f"{window.say_opening(opens)}. `kubectl cnpg restart {meta.name} -n {meta.namespace}` does not wait",
    )


def closed_until(window: Window, opens: float, name: str, namespace: str) -> Wait:
    return Wait(
        Reason.OUTSIDE_WINDOW,
        f"{name} moves in the maintenanceWindow, which {window.say_opening(opens)}. "
        f"`cnpg-nstance replace {name} -n {namespace} --now` does not wait",
    )


def _next_opening(view: View, needed: float = 0) -> float | None:
    """By the wall clock. None while the window is open, and stays so for the seconds that are needed."""
    window, offset = view.wanted.window, view.snapshot.wall_offset
    if window is None:
        return None
    opens, closes = window.span(view.clock.now + offset)
    if opens > view.clock.now + offset:
        return opens
    if not view.clock.reached(closes - needed - offset):
        return None
    reopens, _ = window.span(closes)
    return reopens if reopens > closes else None


def _boot_seconds(move: Move) -> float:
    """As the old VM took, so that none is created too late to be used. Zero if that is not known."""
    record = move.source.record if move.source else None
    took = record.ready_since - record.meta.created if record else 0
    return took if 0 < took < LEAD_SECONDS else 0
