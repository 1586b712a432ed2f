"""Makes a failing sequence as small and plain as it can be while it still breaks the same rule."""

from contextlib import ExitStack

from msgspec.structs import fields, replace

from tests.harness.chaos.explorer.runner import fleet_of
from tests.harness.chaos.explorer.sequence import EVERY_CLUSTER


def shrink(sequence, rule, **options):
    with ExitStack() as built:
        fleet, play, tried = None, None, set()

        def breaks(candidate):
            nonlocal fleet, play
            if candidate in tried:
                return False
            tried.add(candidate)
            if candidate.fleet != fleet:
                built.close()
                fleet, play = candidate.fleet, built.enter_context(fleet_of(candidate.fleet, **options))
            return rule in play(candidate.steps, rule).broken

        before = None
        while sequence != before:
            before = sequence
            for simpler in (_without_a_cluster, _without_a_step, _plainer_steps, _plainer_fleets):
                while found := next(filter(breaks, simpler(sequence)), None):
                    sequence = found
    return replace(sequence, broke=rule)


def _without_a_cluster(sequence):
    for shape in sequence.fleet.clusters:
        if others := tuple(each for each in sequence.fleet.clusters if each is not shape):
            kept = {EVERY_CLUSTER, *(each.name for each in others)}
            fleet = replace(sequence.fleet, clusters=others)
            yield replace(sequence, fleet=fleet, steps=tuple(s for s in sequence.steps if s.cluster in kept))
            # Or its steps go to another Cluster, since some strike the whole fleet.
            steps = tuple(
                s if s.cluster in kept else replace(s, cluster=others[0].name) for s in sequence.steps
            )
            yield replace(sequence, fleet=fleet, steps=steps)


def _without_a_step(sequence):
    steps = sequence.steps
    for index in reversed(range(len(steps))):
        yield replace(sequence, steps=steps[:index] + steps[index + 1 :])


def _plainer_steps(sequence):
    for index, step in enumerate(sequence.steps):
        for plainer in _with_a_default(step, ("cue", "after", "who")):
            yield replace(sequence, steps=_put(sequence.steps, index, plainer))


def _plainer_fleets(sequence):
    fleet = sequence.fleet
    for index, shape in enumerate(fleet.clusters):
        counts = range(2 if shape.synchronous else 1, min(shape.instances, 4))
        smaller = [replace(shape, instances=count) for count in counts]
        for plainer in (
            *smaller,
            *_with_a_default(shape, [field.name for field in fields(shape)][2:]),
        ):
            yield replace(sequence, fleet=replace(fleet, clusters=_put(fleet.clusters, index, plainer)))
    for plainer in _with_a_default(fleet, [field.name for field in fields(fleet)][1:]):
        yield replace(sequence, fleet=plainer)


def _with_a_default(part, names):
    for field in fields(part):
        if field.name in names and getattr(part, field.name) != field.default:
            yield replace(part, **{field.name: field.default})


def _put(items, index, item):
    return (*items[:index], item, *items[index + 1 :])
