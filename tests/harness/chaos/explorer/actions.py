"""What each step does. An action with a lasting effect returns the function that ends it."""

import asyncio
import itertools
import json
from contextvars import Context
from dataclasses import replace

from cnpg_nstance import names
from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.config.model import Team, Template
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import BACKUPS, CLUSTERS, DISRUPTION_BUDGETS, NODES, PODS, POOLERS
from cnpg_nstance.sandbox.faults import EVERYTHING, Fault
from cnpg_nstance.sandbox.objects import (
    CLUSTER_LABEL,
    FENCE_ANNOTATION,
    fenced,
    fences,
    is_instance,
    label,
    name_of,
)
from cnpg_nstance.sandbox.simulated.cloud import ZONES
from tests.harness.chaos.explorer.subject import HIBERNATION
from tests.harness.virtual import fleet
from tests.harness.virtual.store import kind_of

# A fault of the plugin's process strikes at one of its next few writes.
_WRITES_AHEAD = 7


# Wishes


async def resize(db, step):
    db.set_parameters(db.next_spec(step.value), **db.next_size())


async def revision(db, step):
    db.set_parameters(**db.next_revision())


async def scale(db, step):
    # CloudNativePG refuses a synchronous Cluster without a replica.
    db.scale(max(step.value, 2 if db.shape.synchronous else 1))


async def ask_to_replace(db, instance):
    """Whether the command took the request."""
    vm = db.home(instance)
    try:
        await ask_for_replacement(db.stage.api, db.key[0], instance, assume_lost=False)
    except UserError:
        return False
    if vm and vm not in db.unwanted:
        db.unwanted.append(vm)
    return True


async def replace_instance(db, step):
    if instance := db.instance(step.who):
        await ask_to_replace(db, instance)


async def urge(db, step):
    vm = db.home(instance := db.instance(step.who))
    if vm and db.node(instance) and db.record_of(vm) and await ask_to_replace(db, instance):
        db.urged.append(vm)
        fleet.urge(db, instance)


async def patch(db, step):
    templates = db.stage.config.templates.get("postgres", Template())
    fleet.renew(db.stage, f"{templates.revision}+", templates.max_age)


async def age(db, step):
    """Every VM that the fleet began with comes of age."""

    def set_to(seconds):
        fleet.renew(db.stage, db.stage.config.templates.get("postgres", Template()).revision, seconds)

    set_to(db.stage.now() - 30)
    return lambda: set_to(None)


async def evacuate(db, step):
    """Its end is `evacuate --cancel`."""
    if not (vm := db.home(db.instance(step.who))) or db.evacuating:
        return None
    db.annotate(names.EVACUATE_ANNOTATION, vm.shard or None)
    return lambda: db.annotate(names.EVACUATE_ANNOTATION, None)


async def drain(db, step):
    """An eviction is a smart shutdown, which can cost commits with or without the plugin."""
    if not (uncordon := await cordon(db, step)):
        return None
    task = asyncio.create_task(fleet.kubectl_drain(db, db.node(db.instance(step.who))), context=Context())

    def end():
        task.cancel()
        uncordon()

    return end


async def window(db, step):
    opens_in, lasts = {"opening": (3, 600), "closing": (-2, 3)}.get(step.value, (1440, 60))
    text, *db.window = fleet.window(db.stage, opens_in, lasts)
    db.set_parameters(maintenanceWindow=text)
    db.stage.referee.note_window(db)

    def end():
        db.window = None
        db.set_parameters(maintenanceWindow=None)

    return end


async def hibernate(db, step):
    db.annotate(HIBERNATION, "on")
    return lambda: db.annotate(HIBERNATION, "off")


async def delete(db, step):
    db.store.delete(CLUSTERS, *db.key)


# Holds, and other people's doings


async def pause(db, step):
    db.annotate(names.PAUSE_ANNOTATION, "true")
    return lambda: db.annotate(names.PAUSE_ANNOTATION, None)


async def backup(db, step):
    metadata = {"namespace": db.key[0], "generateName": "backup-"}
    made = db.store.create(BACKUPS, {"metadata": metadata, "spec": {"cluster": {"name": db.name}}})
    return lambda: db.store.delete(BACKUPS, db.key[0], made["metadata"]["name"])


async def typo(db, step):
    db.set_parameters(shardz="a")
    return lambda: db.set_parameters(shardz=None)


async def disable(db, step):
    db.set_stanza("disabled" if step.do == "disable" else "removed")
    return lambda: db.set_stanza("enabled")


async def fence(db, step):
    if not (instance := db.instance(step.who)) or fenced(db.cluster, instance):
        return None
    db.fence(instance, True)
    return lambda: db.fence(instance, False)


async def cordon(db, step):
    name, cordons = db.node(db.instance(step.who)), db.stage.referee.persons_cordons
    if not (node := db.store.get(NODES, "", name)) or node["spec"].get("unschedulable"):
        return None

    def switch(on):
        (cordons.add if on else cordons.discard)(name)
        if db.store.get(NODES, "", name):
            db.store.patch(NODES, "", name, {"spec": {"unschedulable": on or None}})

    switch(True)
    return lambda: switch(False)


async def bystander(db, step):
    """Someone else's pod beside the instance, perhaps under a budget that never lets it go."""
    if not (node := db.node(db.instance(step.who))):
        return
    name = f"bystander-{db.store.version}"
    metadata = {"namespace": db.key[0], "name": name, "labels": {"app": name}}
    spec = {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}
    db.store.create(PODS, {"metadata": metadata, "spec": spec | {"tolerations": [{"operator": "Exists"}]}})
    if step.value:
        budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": name}}}
        db.store.create(DISRUPTION_BUDGETS, {"metadata": metadata, "spec": budget})


async def reset_instances(db, step):
    """A GitOps tool takes `instances` back, `value` seconds after each change."""

    def sync():
        if db.size != db.instances:
            db.stage.referee.note_reset(db)
            db.change(instances=db.instances)

    return _keep_syncing(db, step, CLUSTERS, lambda cluster: cluster["spec"], sync)


async def reset_fences(db, step):
    """The same, for a manifest that lists the fenced instances."""

    def sync():
        if fences(db.cluster) != db.persons_fences:
            db.annotate(FENCE_ANNOTATION, json.dumps(sorted(db.persons_fences)))

    return _keep_syncing(db, step, CLUSTERS, fences, sync)


async def reset_pause(db, step):
    """The same, for a manifest that says that the Pooler is not paused."""

    def sync():
        if db.shape.pooled:
            db.store.patch(POOLERS, *db.key, {"spec": {"pgbouncer": {"paused": False}}})

    return _keep_syncing(db, step, POOLERS, lambda pooler: pooler["spec"], sync)


async def refuse_pods(db, step):
    """A quota, which lets running pods stay."""

    def check(write):
        refused = (write.verb, write.plural) == ("create", "pods") and label(
            write.new, CLUSTER_LABEL
        ) == db.name
        return refused and (403, f'pods "{name_of(write.new)}" is forbidden: exceeded quota: team')

    return _admit_by(db, check)


async def refuse_writes(db, step):
    """A policy that refuses the plugin one kind of write, for this Cluster."""

    def is_refused(write):
        match step.value, write.verb, write.plural:
            case "cordons", "update", "nodes":
                cordons = write.new["spec"].get("unschedulable") and not write.old["spec"].get(
                    "unschedulable"
                )
                return cordons and any(vm.node == name_of(write.old) for vm in db.launched)
            case "clusters", "update", "clusters":
                return name_of(write.old) == db.name
            case "evictions", "delete", "pods":
                return is_instance(write.old) and label(write.old, CLUSTER_LABEL) == db.name
        return False

    return _admit_by(db, lambda write: write.by_plugin and is_refused(write) and (403, "denied by a policy"))


async def oversize(db, step):
    """The owner asks for `value` GiB of memory, and takes that back in the end."""
    db.change(resources={"requests": {"memory": f"{step.value}Gi"}})
    return lambda: db.cluster and db.change(resources=None)


def set_limits(stage, **limits):
    fleet.reconfigure(stage, limits=replace(stage.config.limits, **limits))


async def limit(db, step):
    """Room for `value` more VMs than the Clusters ask for now."""
    wanted = sum(each.instances for each in db.stage.referee.subjects.values() if each.cluster)
    if step.who == "cluster":  # the same limit, as that of a team
        config, most = db.stage.config, {"machines": wanted + int(step.value or 0)}
        fleet.reconfigure(db.stage, teams=(Team("def*", config.defaults, config.allow, most),))
        return lambda: fleet.reconfigure(db.stage, teams=())
    set_limits(db.stage, machines=wanted + int(step.value or 0))
    return lambda: set_limits(db.stage, machines=None)


# Faults


async def notice(db, step):
    stage = db.stage
    for vm in _vms(db, step):
        heard = stage.referee.can_be_warned(vm)
        if vm.deadline is None:
            stage.referee.strike(vm, warned=heard and stage.world.alive(vm.node))
        elif stage.clock() + step.value < vm.deadline:
            stage.referee.strike(vm)  # a shard passes on only a VM's first notice
        if heard and not stage.process.dead:
            stage.referee.noticed_at.setdefault(vm.number, stage.now())
        await stage.give_notice(vm, step.value)


async def loss(db, step):
    for vm in _vms(db, step):
        db.stage.referee.strike(vm)
        db.stage.cloud.kill(vm, state={"stopped": "stopped", "vanished": ""}.get(step.value))


async def hang(db, step):
    return _switch_on(db, Fault.HANG, [vm.hostname for vm in _silenced(db, step)])


async def power_off(db, step):
    """The VM is started again in the end, unless it has been deleted by then."""
    starts = [db.stage.stop_vm(vm) for vm in _silenced(db, step)]
    return lambda: [start() for start in starts]


async def lag(db, step):
    if (instance := db.instance(step.who)) in ("", db.primary()):
        return None
    db.set_lag(instance, step.value)
    return lambda: db.set_lag(instance, db.stage.timings.replication_lag)


async def no_streaming(db, step):
    if (instance := db.instance(step.who)) in ("", db.primary()):
        return None
    return _switch_on(db, Fault.NO_STREAMING, [f"{db.key[0]}/{instance}"])


async def slow_start(db, step):
    db.slow_start(step.value)
    return lambda: db.slow_start(0)


async def slow_clone(db, step):
    db.slow_clone(step.value)
    return lambda: db.slow_clone(0)


async def slow_boot(db, step):
    cloud = db.stage.cloud
    cloud.boot_seconds = step.value
    return lambda: setattr(cloud, "boot_seconds", db.stage.fleet.boot_seconds)


async def sold_out(db, step):
    scope = {"zone": _zone(db, step.who), "large": "large"}.get(step.value, EVERYTHING)
    return _switch_on(db, Fault.SOLD_OUT, [scope])


async def bad_template(db, step):
    return _switch_on(db, Fault(step.do), [EVERYTHING])


async def shard_down(db, step):
    shards = set(_shards(db, step))
    db.stage.shards_down |= shards
    return lambda: db.stage.shards_down.difference_update(shards)


async def amnesia(db, step):
    shards = _shards(db, step)
    db.stage.referee.forgotten |= {vm.number for vm in db.stage.cloud.live() if vm.shard in shards}
    return _switch_on(db, Fault.SHARD_AMNESIA, shards)


async def block_probe(db, step):
    nodes, heartbeats = [vm.hostname for vm in _vms(db, step)], db.stage.heartbeats

    def switch(on):
        for node in nodes:
            heartbeats.block(node, on)

    switch(True)
    return lambda: switch(False)


async def slow_api(db, step):
    """No Lease is renewed, and each of the plugin's reads takes longer."""
    stage = db.stage

    def end():
        stage.heartbeats.stalled_at, stage.api_delay = None, 0

    stage.heartbeats.stalled_at, stage.api_delay = stage.heartbeats.stalled_at or stage.clock(), 0.1
    return end


async def lose_api(db, step):
    nodes, heartbeats = [vm.hostname for vm in _vms(db, step)], db.stage.heartbeats
    for node in nodes:
        heartbeats.lose_api(node)
    return lambda: [heartbeats.lose_api(node, on=False) for node in nodes]


async def block_status(db, step):
    db.stage.cannot_be_asked.add(instance := db.instance(step.who))
    return lambda: db.stage.cannot_be_asked.discard(instance)


async def prefer(db, step):
    """Commits wait only for replicas that are Ready."""

    def set_to(durability):
        if db.cluster and db.shape.synchronous == "any":
            db.change(postgresql={"synchronous": {"dataDurability": durability}})

    set_to("preferred")
    return lambda: set_to(None)


async def crash(db, step):
    if not step.value:
        db.stage.process.crash()
        return
    countdown = itertools.count(db.store.version % _WRITES_AHEAD, -1)

    def choose(what, faults):
        fault = next((each for each in faults if each == step.value), None)
        return fault if fault and next(countdown) == 0 else None

    db.stage.choose_fault = choose


ACTIONS = {
    **{each.__name__: each for each in (resize, revision, scale, hibernate, delete, pause, backup, typo)},
    **{each.__name__: each for each in (disable, fence, cordon, bystander, limit, notice, loss, hang)},
    **{each.__name__: each for each in (sold_out, shard_down, amnesia, crash, reset_instances)},
    **{each.__name__: each for each in (block_probe, slow_api, urge, patch, age, evacuate, drain, window)},
    **{each.__name__: each for each in (reset_fences, reset_pause, refuse_pods, refuse_writes, oversize)},
    **{each.__name__: each for each in (power_off, lag, no_streaming, slow_start, slow_clone, slow_boot)},
    **{each.__name__: each for each in (lose_api, block_status, prefer)},
    "replace": replace_instance,
    "remove_stanza": disable,
    "never_join": bad_template,
    "bad_image": bad_template,
}


def _keep_syncing(db, step, resource, part, sync):
    """Calls `sync` now, and `step.value` seconds after each change to that part of such an object."""
    loop, syncing = asyncio.get_running_loop(), True

    def sync_if_due():
        if syncing and db.cluster:
            sync()

    def changed(kind, old, new):
        if kind == kind_of(resource) and old and new and part(old) != part(new):
            loop.call_later(step.value or 0, sync_if_due, context=Context())

    def end():
        nonlocal syncing
        syncing = False

    db.store.listeners.append(changed)
    sync_if_due()
    return end


def _admit_by(db, check):
    db.store.admission.append(check)
    return lambda: db.store.admission.remove(check)


def _silenced(db, step):
    vms = _vms(db, step)
    for vm in vms:
        db.stage.referee.strike(vm)
        db.stage.referee.hung.add(vm.number)
    return vms


def _switch_on(db, fault, scopes):
    def switch(on):
        for scope in scopes:
            db.stage.faults.switch(fault, scope, on)

    switch(True)
    return lambda: switch(False)


def _zone(db, who="primary"):
    vm = next(filter(None, map(db.home, [db.instance(who), *db.members()])), None)
    return vm.shard if vm else ZONES[0]


def _shards(db, step):
    return list(ZONES) if step.who == "everything" else [_zone(db)]


def _vms(db, step):
    """Only the shards' VMs: ordinary Nodes are left alone."""
    if step.who in ("zone", "everything"):
        shards = _shards(db, step)
        return [vm for vm in db.stage.cloud.live() if vm.shard in shards]
    if step.who == "cluster":
        return db.vms()
    if step.who == "newest":
        return db.vms()[-1:]
    vm = db.home(db.instance(step.who))
    return [vm] if vm and vm.instance_id else []
