"""The history of VMs that failed, apart from what is wanted just now. Failed records hold it."""

from collections.abc import Iterator

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.postgres.plan.model.actions import Edit
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Brake, Machine
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.observe.wanted import Candidate
from cnpg_nstance.postgres.record import Failed, Settings
from cnpg_nstance.text.values import parse_time

BACKOFF = Backoff(10, 300)
# The longest time from one try to the next, if the first has failed by then. Just under five minutes.
RETRY_SECONDS = 285
# Tries that may cost a VM in vain, for each one wanted, before they slow down.
JOIN_ATTEMPTS = 3
# The pace from then on for a planned move, whose instance serves meanwhile.
PLANNED_RETRY_SECONDS = 3600
# Of such tries, how many Failed records are kept for each instance. The Events name them all.
KEPT_FAILURES = 12
# How long a refusal makes a fallback type the first choice.
REFUSAL_SECONDS = 300


def gave_up(view: View, kind: Candidate, wanted: int, created: int, *, planned: bool) -> Wait | None:
    """Paces the tries that cost a VM. `created` is how many of the `wanted` VMs this plan has asked for."""
    kinds = [each.settings for each in (kind, *view.wanted.fallbacks(kind))]  # they share the count
    wasted = [machine for each in kinds for machine in _failed(view, each) if _cost_a_vm(machine)]
    if len(wasted) + created < JOIN_ATTEMPTS * wanted:
        return None
    pause = PLANNED_RETRY_SECONDS if planned else RETRY_SECONDS
    braked = planned and any(_is_under(brake, view, each) for brake in view.snapshot.brakes for each in kinds)
    recent = [machine for machine in wasted if not view.clock.elapsed(pause, machine.record.meta.created)]
    if not braked and len(recent) + created < wanted:
        return None
    last = max(wasted, key=lambda machine: machine.record.meta.created).spec.failure
    assert last is not None
    if not planned:
        return Wait(last.reason, f"{last.message.rstrip('.')}. The plugin tries again every 5 minutes")
    if braked:
        view.clock.look_again(10)  # nothing tells us when another Cluster's failure is dismissed
    cause = (
        "creates failed or never led to a Node. The Failed PostgresMachines name the VMs to look for"
        if any(machine.notes.unaccounted for machine in wasted)
        else "VMs never became a Node: check the template"
    )
    pace = "stopped, as moves to these settings keep failing" if braked else "tried once an hour"
    return Wait(
        Reason.GAVE_UP,
        f"{len(wasted)} {cause}. The move is {pace}. To try now, delete the Failed PostgresMachines or "
        "change `revision`",
    )


def _is_under(brake: Brake, view: View, settings: Settings) -> bool:
    if not brake.of_template:
        return brake.settings == settings
    patch = (settings.template, view.wanted.template_of(settings).revision)
    return patch == (brake.settings.template, brake.settings.revision)


def trouble(view: View, shard: str, settings: Settings) -> Wait | None:
    """Why this shard is not worth asking for such a VM right now."""
    if shard in view.snapshot.shards_down:
        view.clock.look_again(2)
        return Wait(
            Reason.SHARD_UNAVAILABLE, f"Shard {shard} is unavailable: {view.snapshot.shards_down[shard]}"
        )
    failed = _failed(view, settings, shard)
    # A VM that never joined costs money until it is gone, so the next try waits for that. If the shard
    # cannot delete it, the wait ends, but only a few such VMs may pile up.
    lingering = [m for m in failed if m.spec.failed == Failed.NEVER_JOINED and not m.spec.gone]
    for machine in failed:
        failure = machine.spec.failure
        assert failure is not None
        failed_at = parse_time(failure.at) or 0
        left = max(RETRY_SECONDS - max(failed_at - machine.record.meta.created, 0), BACKOFF.first)
        pause = RETRY_SECONDS if machine in lingering else min(BACKOFF.delay(machine.spec.attempt), left)
        piled_up = machine in lingering and len(lingering) >= JOIN_ATTEMPTS * view.cluster.instances
        if piled_up or not view.clock.elapsed(pause, failed_at):
            return Wait(failure.reason, failure.message)
    return None


def was_refused(view: View, shard: str, settings: Settings) -> bool:
    """Lately, and at no cost, as when the type is sold out."""
    failed = (m.spec.failure for m in _failed(view, settings, shard) if not m.notes.unaccounted)
    times = (parse_time(each.at) or 0 for each in failed if each and each.reason == Failed.CREATE_FAILED)
    return any(view.clock.now - at < REFUSAL_SECONDS for at in times)


def was_too_small(view: View, settings: Settings) -> bool:
    return any(machine.spec.failed == Failed.DOES_NOT_FIT for machine in _failed(view, settings))


def next_attempt(view: View, shard: str, settings: Settings) -> int:
    return max((machine.spec.attempt + 1 for machine in _failed(view, settings, shard)), default=0)


def still_counts(view: View, failed: Machine, *, outstanding: bool) -> bool:
    """`outstanding` is whether any VM is wanted: now, or once a hold has passed."""
    spec = failed.spec
    if view.wanted.problem and view.wants_vms:
        return True  # parameters that cannot be read cancel nothing
    # Or the whole Cluster would wake on the settings that failed.
    asleep = view.cluster.hibernated and failed.spec.failed == Failed.NEVER_READY
    if not (outstanding or asleep) and all(machine.joined for machine in view.usable):
        return False
    alike = [machine for machine in view.machines if machine.spec.settings == spec.settings]
    unwanted = not view.wanted.accepts(spec) or view.wanted.is_unpatched(spec)
    proven = any(m.joined and not m.spec.failure for m in alike)
    if unwanted and not (proven or _could_be_a_stopgap(view, failed)):
        return False
    if failed.spec.failed == Failed.NEVER_READY:
        return True  # until a person dismisses it
    retries = [m for m in alike if m.spec.shard == spec.shard and m.spec.attempt > spec.attempt]
    if _cost_a_vm(failed):
        later = [m for m in alike if m.record.meta.created > failed.record.meta.created and _cost_a_vm(m)]
        if len(later) >= KEPT_FAILURES * view.cluster.instances:
            return False
        # These add up, until one that came after them has joined.
        joined = (m for m in retries if m.joined and m.spec.failed != Failed.NEVER_JOINED)
        return not any(m.record.meta.created >= failed.record.meta.created for m in joined)
    return not any(m.record.meta.created >= failed.record.meta.created for m in retries)


def _could_be_a_stopgap(view: View, failed: Machine) -> bool:
    """Forgetting such a failure would have us ask again without a pause."""
    earlier = view.wanted.earlier(view.machines, failed.spec.instance)
    kinds = (earlier, *view.wanted.fallbacks(earlier)) if earlier else ()
    return any(kind.settings == failed.spec.settings for kind in kinds)


def reconsider(view: View, failed: Machine) -> Iterator[Edit]:
    """A database that starts on its old VM no better says nothing of the new one's settings."""
    instance = next((each for each in view.instances if each.name == failed.spec.instance), None)
    if failed.spec.failed != Failed.NEVER_READY or instance is None or failed.notes.blameless:
        return
    if not (failed.notes.fallback_vm or failed.notes.fallback_node):
        return
    if instance.ready:
        yield Edit(failed.name, notes={"fallback_vm": ""})  # it is back, which settles the matter
    elif instance.running and view.clock.waited(
        failed, Timer.ROLLED_BACK, view.config.timeouts.instance_start
    ):
        yield Edit(failed.name, notes={"blameless": True})


def _cost_a_vm(failed: Machine) -> bool:
    return failed.spec.failed == Failed.NEVER_JOINED or failed.notes.unaccounted


def _failed(view: View, settings: Settings, shard: str | None = None) -> list[Machine]:
    return [
        machine
        for machine in view.machines
        if machine.spec.failure
        and machine.spec.settings == settings
        and shard in (None, machine.spec.shard)
        and not (machine.deleting and machine.spec.gone)
    ]
