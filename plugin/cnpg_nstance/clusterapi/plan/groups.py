"""Sizes and settings of groups. A shard deletes VMs undrained when either changes, so we change little."""

from collections.abc import Collection, Mapping

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.nstance.types import Group, GroupSettings

SETTINGS = ("template", "instanceType", "subnetPool", "vars")


def spread(total: int, shards: Collection[str], current: Mapping[str, int]) -> dict[str, int]:
    """Even, with the remainder going to the first names.

    If the group is on all these shards already, no VM moves: growth goes to the smallest, and the
    largest shrink first.
    """
    order = sorted(set(shards))
    sizes = {name: max(current.get(name, 0), 0) for name in order}
    if not current.keys() >= set(order):
        share, rest = divmod(total, len(order))
        return {name: share + (place < rest) for place, name in enumerate(order)}
    limit = max if total >= sum(sizes.values()) else min
    # The highest level to which the shards can be raised, or cut, within the total.
    low, high = 0, total
    while low < high:
        level = (low + high + 1) // 2
        if sum(limit(size, level) for size in sizes.values()) <= total:
            low = level
        else:
            high = level - 1
    result = {name: limit(size, low) for name, size in sizes.items()}
    open_ = [name for name in order if limit(sizes[name], low + 1) > result[name]]
    for name in open_[: total - sum(result.values())]:
        result[name] += 1
    return result


def cover_for(
    newcomers: Collection[str], sizes: Mapping[str, int], current: Mapping[str, int]
) -> dict[str, int]:
    """Until some shards have accepted the group, the others keep the VMs that are to move there."""
    running = {name: current.get(name, 0) for name in sizes if name not in newcomers}
    if not running:
        return dict(sizes)
    kept = spread(min(sum(sizes.values()), sum(running.values())), running, running)
    return {name: max(size, kept.get(name, 0)) for name, size in sizes.items()}


def describe(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{size} in {shard}" for shard, size in sorted(sizes.items()))


def moves_vms(before: Mapping[str, int], after: Mapping[str, int]) -> bool:
    differences = [after.get(shard, 0) - before.get(shard, 0) for shard in {*before, *after}]
    return min(differences) < 0 < max(differences)


def settings_of(group: Group) -> Json:
    values = (group.template, group.instance_type, group.subnet_pool, dict(group.vars))
    return {name: value for name, value in zip(SETTINGS, values, strict=True) if value}


def imported_spec(key: str, groups: Mapping[str, Group]) -> Json:
    """Only what all shards agree on: anything else would be pushed to the others, and rotate their VMs."""
    first, *others = map(settings_of, groups.values())
    common = {name: value for name, value in first.items() if all(o.get(name) == value for o in others)}
    variables = {
        name: value
        for name, value in first.get("vars", {}).items()
        if all(other.get("vars", {}).get(name) == value for other in others)
    }
    return {"group": key, "shards": sorted(groups), **common, **({"vars": variables} if variables else {})}


def needed_upsert(spec: Json, group: Group | None) -> GroupSettings | None:
    """Only the settings that differ. A needless upsert can delete a VM that is being replaced."""
    held = settings_of(group) if group else {}
    fixed = fixed_settings(spec, group)
    template, instance_type, subnet_pool = (
        "" if name in fixed or spec.get(name) == held.get(name) else spec.get(name, "")
        for name in SETTINGS[:3]
    )
    variables = {k: v for k, v in spec.get("vars", {}).items() if held.get("vars", {}).get(k) != v}
    change = GroupSettings(template, spec["size"], instance_type, subnet_pool, variables)
    return None if group and change == GroupSettings(size=group.size) else change


def fixed_settings(spec: Json, group: Group | None) -> list[str]:
    """What the spec asks of a static group that only the shard's own config can change."""
    if not (group and group.is_static):
        return []
    held = settings_of(group)
    return [name for name in ("template", "subnetPool") if spec.get(name) and spec[name] != held.get(name)]
