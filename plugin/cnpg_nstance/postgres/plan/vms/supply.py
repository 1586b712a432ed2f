"""Meeting the demand for VMs: from the spares first, then by creating. Spares are made ahead of need."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from cnpg_nstance.backoff import Backoff
from cnpg_nstance.postgres.plan.agenda import Agenda
from cnpg_nstance.postgres.plan.model.actions import CreateVm, Edit, Effect, Why
from cnpg_nstance.postgres.plan.model.reasons import Reason, Wait
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.moves import holds
from cnpg_nstance.postgres.plan.moves.move import Demand, Strategy
from cnpg_nstance.postgres.plan.observe import fit
from cnpg_nstance.postgres.plan.observe.records import free_names
from cnpg_nstance.postgres.plan.observe.view import View
from cnpg_nstance.postgres.plan.vms import idle, orders, zones
from cnpg_nstance.postgres.plan.vms.orders import Order
from cnpg_nstance.postgres.record import Notes

# Above this, a Cluster's `instances` is taken for a typo, and no VM is created for a new instance.
MAX_INSTANCES = 100
EXCESS = Backoff(60, float("inf"))


class Supply(Struct, frozen=True):
    given: Mapping[str, Machine]  # by instance, the spare that is now its own
    spares: tuple[Machine, ...]
    unmet: int  # VMs that are wanted and have no record yet
    waits: Mapping[str, Wait]  # by instance, why it gets none
    cluster_waits: tuple[Wait, ...]
    effects: tuple[Effect, ...]


def provide(view: View, agenda: Agenda) -> Supply:
    demanding = {demand.instance.name for demand in agenda.demands if not demand.clone}
    targets = {s.move.instance.name: s.move.target for s in agenda.steps if s.move.target and s.keeps_target}
    placed = [each for each in view.instances if each.vm or each.name in targets or each.elsewhere]
    crowd = Counter(
        view.zone(targets[each.name]) if each.name in targets else zones.present_zone(view, each)
        for each in placed
        if each.name not in demanding
    )
    served = demanding | {each.name for each in view.instances if each in placed or each.stranded_on}
    served |= {step.move.instance.name for step in agenda.steps if step.move.strategy is Strategy.SURGE}
    free, given = list(view.free), dict[str, Machine]()
    effects: list[Effect] = []
    to_create: list[Demand | None] = []

    # Those tied to a zone choose first.
    for demand in sorted(agenda.demands, key=lambda each: -sum(map(bool, each.instance.network_terms))):
        if not demand.clone and (spare := _best_spare(view, demand, free, crowd)):
            free.remove(spare)
            crowd[view.zone(spare)] += 1
            given[demand.instance.name] = spare
            effects.append(
                Edit(
                    spare.name,
                    {"instance": demand.instance.name},
                    {"planned": True} if demand.planned else {},
                )
            )
        else:
            to_create.append(demand)

    spares_wanted = max(agenda.sizing.size - len(served), 0) if view.wants_vms else 0
    spares_wanted, stalled = idle.spares_worth_having(view, agenda.sizing.size, spares_wanted)
    spares = list(agenda.sizing.spares[:spares_wanted])
    while free and len(spares) < spares_wanted:
        spares.append(spare := min(free, key=lambda machine: (crowd[view.zone(machine)], not machine.ready)))
        free.remove(spare)
        crowd[view.zone(spare)] += 1
        effects.append(Edit(spare.name, {"instance": ""}))
    # Under a stopped rollout a new instance gets the earlier kind, which would be released as a spare.
    if view.cluster.instances <= MAX_INSTANCES and not holds.stopped_rollout(view):
        to_create += [None] * (spares_wanted - len(spares))

    waits: dict[str, Wait] = {}
    cluster_waits = [wait] if view.wants_vms and (wait := _too_many_instances(view)) else []
    cluster_waits += stalled
    names, counted = free_names(view.snapshot.name, view.snapshot.machines), 0
    for each in to_create:
        purpose = each.instance.name if each else ""
        # An instance's second VM takes the place that it has already.
        counts = not (purpose and any(machine.spec.instance == purpose for machine in view.machines))
        created = sum(isinstance(effect, CreateVm) for effect in effects)
        refusal = (counts and _no_room(view, each, counted)) or _too_many_vms(view, each, created)
        found = refusal or orders.choose(view, each, crowd, len(to_create), created)
        if isinstance(found, Order):
            counted += counts
            crowd[view.config.zone_of(found.spec.shard)] += 1
            effects.append(_create(view, next(names), found, each, counts=counts))
        elif purpose:
            waits[purpose] = found
        elif found not in cluster_waits:
            cluster_waits.append(found)
    return Supply(given, tuple(spares), len(to_create), waits, tuple(cluster_waits), tuple(effects))


def _best_spare(view: View, demand: Demand, free: list[Machine], crowd: Counter[str]) -> Machine | None:
    instance = demand.instance
    reachable = [machine for machine in free if view.in_reach(instance, machine)]
    if demand.evacuates:
        reachable = [machine for machine in reachable if not view.in_evacuated_zone(machine)]
    if reachable and not instance.bound_to_zone:
        # The constraints, or the other instances' places, may have changed since the spare was created.
        allowed = zones.ranked_shards(view, instance, crowd)
        reachable = [m for m in reachable if not isinstance(allowed, Wait) and m.spec.shard in allowed]
    return min(
        reachable,
        key=lambda m: (
            fit.misfits(view, instance, m),
            view.in_evacuated_zone(m),
            not m.ready,
            crowd[view.zone(m)],
        ),
        default=None,
    )


def _too_many_instances(view: View) -> Wait | None:
    if view.cluster.instances <= MAX_INSTANCES:
        return None
    message = (
        f"The Cluster has instances: {view.cluster.instances}. Above {MAX_INSTANCES}, it gets no more VMs"
    )
    return Wait(Reason.TOO_MANY_INSTANCES, message)


def _too_many_vms(view: View, demand: Demand | None, created: int) -> Wait | None:
    """A last bound, whatever the cause: an old VM and a new one for each instance, and one for a surge.

    An instance that needs a VM still gets one, but each further one takes twice as long to come.
    """
    # Data that a person or a storage system keeps there accounts for a VM too.
    live = [m for m in view.machines if not (m.spec.gone or m.keeps_released or m.storage_systems)]
    most = 2 * max(view.cluster.instances, len(view.instances)) + 1
    if (excess := len(live) + created - most) < 0:
        return None
    newest = max((machine.record.meta.created for machine in live), default=0)
    if demand and not (demand.planned or created) and view.clock.elapsed(EXCESS.delay(excess), newest):
        return None
    message = f"The Cluster has more VMs than its instances account for, {most}. See why the others stay"
    return Wait(Reason.TOO_MANY_VMS, message)


def _no_room(view: View, demand: Demand | None, counted: int) -> Wait | None:
    if not (demand and demand.instance.complete) and (wait := _too_many_instances(view)):
        return wait
    if view.snapshot.room is None or view.snapshot.room > counted:
        return None
    view.clock.look_again(5)
    return Wait(Reason.LIMIT_REACHED, f"No more VMs are allowed: {view.snapshot.room_rule}")


def _create(view: View, name: str, order: Order, demand: Demand | None, *, counts: bool) -> CreateVm:
    spec = replace(order.spec, instance=demand.instance.name) if demand and not demand.clone else order.spec
    notes = Notes(
        untried=True,
        planned=bool(demand and (demand.planned or demand.clone)),
        stopgap=not view.wanted.accepts(spec),
        role=view.cluster.role_of(spec.instance),
        instead_of=order.instead_of,
        renewal=order.renewal,
    )
    message = f"Asking shard {spec.shard} for {name}" + (f", for {spec.instance}" if spec.instance else "")
    if order.instead_of is not None:
        wanted = order.instead_of or "the template's own"
        message += f", of the fallback type {spec.settings.instance_type} in place of {wanted}"
    return CreateVm(name, spec, counts, notes, why=Why("VMRequested", message))
