"""Random sequences. A seed and a number always give the same one."""

import random

from msgspec.structs import replace

from tests.harness.chaos.explorer.sequence import (
    EVERY_CLUSTER,
    LOCAL_STORAGE,
    PREVIEWS,
    REFUSALS,
    RESTARTS,
    Fleet,
    Sequence,
    Shape,
    Step,
)

# This many sequences in a row share a fleet, so that it is built only once for them all.
PER_FLEET = 20

# Each table gives weights. A sequence may open with trouble in the background and with something that
# starts a move, and then piles anything on top.
_BACKGROUND = {"never_join": 3, "bad_image": 2, "sold_out": 2, "amnesia": 2, "shard_down": 1, "limit": 1}
_BACKGROUND |= {"refuse_pods": 4, "refuse_writes": 2, "reset_fences": 1, "reset_pause": 0.5, "oversize": 1}
_BACKGROUND |= {"lag": 2, "no_streaming": 2, "slow_start": 2, "slow_clone": 1, "slow_boot": 1}
_OPENING = {"resize": 5, "notice": 4, "revision": 2, "loss": 2, "hibernate": 2, "scale": 2, "replace": 1}
_OVERLAP = {
    **{"notice": 9, "loss": 6, "hang": 4, "crash": 3, "backup": 2, "pause": 2, "scale": 2, "replace": 2},
    **{"resize": 2, "hibernate": 1, "typo": 1, "disable": 1, "limit": 1, "shard_down": 1, "sold_out": 1},
    **dict.fromkeys(("remove_stanza", "fence", "cordon", "bystander", "amnesia", "delete"), 0.6),
    **{"power_off": 2, "lag": 1, "no_streaming": 1},
    **dict.fromkeys(("refuse_pods", "refuse_writes", "oversize", "slow_start"), 0.5),
}
# Some sequences are a storm: VMs are scarce or replicas are behind, and then one VM after another goes.
_STORM_SHARE = 0.3
# The share of storms that have each.
_SCARCITY = {"sold_out": 0.55, "slow_boot": 0.5, "no_streaming": 0.3, "lag": 0.15, "never_join": 0.2}
_BLOWS = {"notice": 6, "loss": 2, "power_off": 0.5, "hang": 0.5}
# What the administrator of a fleet does.
_UPKEEP = {"evacuate": 5, "patch": 3, "window": 3, "drain": 3, "age": 1, "urge": 1, "sold_out": 1}
# What makes a live primary look dead. Only where the plugin reaches the kubelets.
_DECOYS = {"block_probe": 3, "slow_api": 3, "amnesia": 2, "hang": 2}
# Beside a primary that goes silent, each of these must keep a failover from coming early, or not cause one.
_DOUBTS = {"lose_api": 2, "block_probe": 2, "slow_api": 1, "block_status": 2, "prefer": 2}
_CUES = {"": 8, "stopping": 3, "stopped": 2, "starting": 2, "launch": 1, "cordon": 1, "election": 1}
_CUES |= {"not_ready": 1, "job": 1}
_ONE_INSTANCE = {"primary": 3, "replica": 2, "last_replica": 1}
_WHO = {
    "notice": _ONE_INSTANCE | {"primary": 5, "newest": 1, "cluster": 1, "zone": 0.3},
    "loss": _ONE_INSTANCE | {"primary": 5, "newest": 1, "cluster": 0.3, "zone": 0.3},
    "hang": _ONE_INSTANCE | {"newest": 1, "zone": 1, "everything": 3},
    **dict.fromkeys(("replace", "fence", "cordon", "bystander", "drain", "urge", "evacuate"), _ONE_INSTANCE),
    "block_probe": {"primary": 2, "everything": 1},
    **dict.fromkeys(("power_off", "sold_out"), _ONE_INSTANCE),
    **{fault: {"replica": 3, "last_replica": 1} for fault in ("lag", "no_streaming", "block_status")},
    **{fault: {"zone": 1, "everything": 2} for fault in ("shard_down", "amnesia")},
}
_VALUES = {
    "notice": (120, 120, 120, 30, 300, 300),
    "loss": ("", "", "", "stopped", "vanished"),
    "scale": (1, 2, 2, 3, 3, 5),
    "sold_out": ("large", "zone", "zone", "everything"),
    "limit": (0, 1),
    "window": ("closed", "opening", "closing"),
    **dict.fromkeys(("reset_instances", "reset_fences", "reset_pause"), (0, 5, 30)),
    "refuse_writes": REFUSALS,
    "oversize": (16, 16, 48),  # GiB: for the large type only, and for neither
    "lag": (5, 60),
    "slow_start": (60, 400),
    "slow_clone": (120, 600),
    "slow_boot": (90, 150),
    "bystander": ("", "with_budget"),
    "crash": ("", "crash-before", "crash-after", "lost-reply"),
}
_SECONDS = {
    **dict.fromkeys(("pause", "backup", "typo", "limit", "sold_out", "shard_down"), (25, 150, 400, 0)),
    **dict.fromkeys(("disable", "remove_stanza", "fence", "cordon"), (25, 150, 400)),
    "hang": (25, 75, 75, 400, 0),
    "hibernate": (100, 400, 400, 0),
    "age": (150, 400),
    "evacuate": (0, 0, 0, 40, 150),
    "drain": (150, 400),
    "amnesia": (150, 400),
    "block_probe": (25, 150, 0),
    **dict.fromkeys(("slow_api", "lose_api"), (10, 40)),
    **dict.fromkeys(("block_status", "prefer"), (25, 75)),
    **dict.fromkeys(("reset_instances", "reset_fences", "reset_pause"), (25, 400, 0)),
    **dict.fromkeys(("refuse_pods", "oversize", "lag", "no_streaming"), (150, 400, 0)),
    **dict.fromkeys(("slow_start", "slow_clone", "slow_boot"), (400, 0)),
    "refuse_writes": (25, 150, 400),
    "power_off": (10, 25, 25, 150),
    "never_join": (150, 900, 0),
    "bad_image": (150, 0),
}


def sequence(seed, number):
    """Half of the resizes also restart the pods, and a quarter of the Clusters size themselves."""
    plain = _sequence(seed, number)
    dice, of_fleet = (
        random.Random(f"{seed}/{number}/edits"),
        random.Random(f"{seed}/sizing/{number // PER_FLEET}"),
    )

    def edited(step):
        if step.do == "resize" and dice.random() < 0.5:
            return replace(step, value=dice.choice(RESTARTS))
        previews_a_resize = (step.do, step.value) == ("preview", "resize")
        return replace(step, value="one_edit") if previews_a_resize and dice.random() < 0.5 else step

    shapes = tuple(replace(shape, auto_sizing=of_fleet.random() < 0.25) for shape in plain.fleet.clusters)
    steps = [*map(edited, plain.steps)]
    if plain.fleet.probes:
        _add_a_scare(random.Random(f"{seed}/{number}/scare"), shapes, steps)
    return replace(plain, fleet=replace(plain.fleet, clusters=shapes), steps=tuple(steps))


def _add_a_scare(dice, shapes, steps):
    """The primary of a synchronous Cluster freezes, is cut off, or only seems so."""
    eligible = [shape for shape in shapes if shape.synchronous and shape.instances > 2]
    if not eligible or dice.random() < 0.6:
        return
    shape, place = dice.choice(eligible), dice.randrange(len(steps) + 1)
    scare = [_step(dice, _pick(dice, _DOUBTS), shape) for _ in range(dice.choice((0, 0, 1, 2)))]
    if not scare or dice.random() < 0.7:
        scare.append(Step("hang", shape.name, seconds=dice.choice((12, 25, 25, 75, 0))))
    steps[place:place] = scare


def _sequence(seed, number):
    fleet = _fleet(random.Random(f"{seed}/fleet/{number // PER_FLEET}"))
    dice = random.Random(f"{seed}/{number}")
    # Moves cost time in proportion, so the largest Clusters get fewer turns.
    focus = _pick(dice, {shape: 1 if shape.instances < 5 else 0.4 for shape in fleet.clusters})
    note = f"Seed {seed}, sequence {number}"
    if dice.random() < _STORM_SHARE:
        return Sequence(fleet, _storm(dice, focus), note=note)
    tables = [_BACKGROUND] * (dice.random() < 0.5) + [_OPENING] + [_OVERLAP] * dice.choice((1, 1, 2, 2, 3, 5))
    steps = []
    for table in tables:
        shape = focus if dice.random() < 0.85 else dice.choice(fleet.clusters)
        step = _step(dice, _pick(dice, table), shape)
        steps.append(_timed(dice, step) if table is _OVERLAP else step)
    if focus.surge and dice.random() < 0.25:
        reset = _timed(dice, _step(dice, "reset_instances", focus))
        steps.insert(dice.randrange(len(steps) + 1), reset)
    if fleet.probes and dice.random() < 0.3:
        decoys = [_step(dice, _pick(dice, _DECOYS), focus) for _ in range(dice.choice((1, 2, 3, 4)))]
        place = dice.randrange(len(steps) + 1)
        steps[place:place] = decoys
    if dice.random() < 0.45:
        for _ in range(dice.choice((1, 1, 2))):
            step = _step(dice, _pick(dice, _UPKEEP), focus)
            place = dice.choice((0, 0, dice.randrange(len(steps) + 1)))
            if step.do in ("evacuate", "patch", "age") and place == 0 and steps[0].do in _OPENING:
                steps[0] = step  # it starts a move itself
            else:
                steps.insert(place, _timed(dice, step) if place else step)
    if any(step.do == "limit" for step in steps) and dice.random() < 0.5:
        steps = [replace(step, who="cluster") if step.do == "limit" else step for step in steps]
    if dice.random() < 0.15:
        steps.append(Step("preview", focus.name, who=_pick(dice, _ONE_INSTANCE), value=dice.choice(PREVIEWS)))
    return Sequence(fleet, tuple(steps), note=note)


def _storm(dice, shape):
    victims = dice.sample(
        list(_ONE_INSTANCE)[: shape.instances], min(shape.instances, dice.choice((1, 2, 2, 3)))
    )
    steps = []
    for action in (each for each, share in _SCARCITY.items() if dice.random() < share):
        step = replace(_step(dice, action, shape), seconds=dice.choice((240, 900, 0)))
        if action == "sold_out" and dice.random() < 0.8:
            step = replace(step, value="zone", who=dice.choice(victims))
        steps.append(step)
    for who in victims:
        step = _step(dice, _pick(dice, _BLOWS), shape)
        steps.append(replace(step, who=who, after=float(dice.choice((2, 20, 20, 100)))))
    return tuple(steps)


def _fleet(dice):
    fleet = Fleet(
        tuple(_shape(dice, name) for name in "abc"[: dice.choice((2, 2, 3))]),
        mode=_pick(dice, {"instances": 3, "groups": 1}),
        cloud=_pick(dice, {None: 4, "aws": 1, "gcp": 1, "proxmox": 1}),
        boot_seconds=_pick(dice, {20: 3, 60: 1}),
        concurrent_moves=dice.choice((1, 3)),
    )
    shapes = (replace(shape, surge=dice.random() < _surge_share(shape)) for shape in fleet.clusters)
    fleet = replace(fleet, clusters=tuple(shapes))
    shapes = (replace(shape, pooled=dice.random() < 0.3) for shape in fleet.clusters)
    fleet = replace(fleet, clusters=tuple(shapes), probes=dice.random() < 0.7)
    fleet = replace(fleet, agent_timeout=dice.choice((1, 30)))
    shapes = (replace(shape, lag_probe=dice.random() < _probe_share(shape)) for shape in fleet.clusters)
    fleet = replace(fleet, clusters=tuple(shapes))
    shapes = (
        replace(shape, replace_on_drain=dice.random() < 0.5, fallback_types=dice.random() < 0.3)
        for shape in fleet.clusters
    )
    fleet = replace(fleet, clusters=tuple(shapes))
    # In groups mode nothing tells which Node is a Proxmox VM's.
    return replace(fleet, mode="instances") if fleet.cloud == "proxmox" else fleet


def _surge_share(shape):
    """Most where a surge helps. Any other Cluster can be scaled down to that."""
    return 0.5 if shape.instances == 1 + bool(shape.synchronous) else 0.15


def _probe_share(shape):
    return 0.3 if shape.surge and shape.synchronous else 0


def _shape(dice, name):
    instances = _pick(dice, {1: 3, 2: 4, 3: 3, 5: 0.7})
    storage = _pick(dice, {"zonal": 10, "mayastor": 2, "local": 4, "topolvm": 2, "host-path": 2})
    local = storage in LOCAL_STORAGE
    return Shape(
        name,
        instances,
        storage=storage,
        scratch=not local and dice.random() < 0.15,
        synchronous=_pick(dice, {"": 3, "any": 1, "quorum": 1}) if instances > 1 else "",
        rebuild_replicas=local and dice.random() < 0.7,
        open_to=_pick(dice, {"primary": 3, "all": 1, "nobody": 1}),
    )


def _step(dice, action, shape):
    everywhere = action in ("resize", "revision") and dice.random() < 0.15
    return Step(
        action,
        EVERY_CLUSTER if everywhere else shape.name,
        who=_pick(dice, _WHO.get(action, {"primary": 1})),
        value=dice.choice(_VALUES.get(action, [""])),
        seconds=dice.choice(_SECONDS.get(action, [0])),
    )


def _timed(dice, step):
    cue = _pick(dice, _CUES)
    after = dice.choice((0, 0, 0.5, 5) if cue else (0, 2, 15, 15, 40, 100, 250))
    return replace(step, cue=cue, after=float(after))


def _pick(dice, weights):
    return dice.choices(list(weights), list(weights.values()))[0]
