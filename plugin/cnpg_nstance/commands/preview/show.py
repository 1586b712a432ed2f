"""Previews as text, and as data for a program."""

from collections.abc import Iterator, Sequence

import msgspec

from cnpg_nstance.cnpg.sizing import in_words
from cnpg_nstance.commands.preview.model import ClusterPreview, Hold, PlannedMove, Restart, Vm, When, Writes
from cnpg_nstance.text.wording import listed, printable

_STRATEGIES = {
    "reattach": "restarts it on the new VM, with its volumes",
    "rebuild": "discards its local volumes, and clones a new replica",
    "relocate": "discards its volumes, and clones a new replica",
    "surge": "clones an extra replica first, which takes its place",
}
_WHEN = {
    When.NOW: "CloudNativePG restarts {} now",
    When.MOVE: "The move of {} also restarts it",
    When.WINDOW: "CloudNativePG restarts {} in the maintenanceWindow",
    When.APPROVAL: "CloudNativePG restarts {} once a person has switched over or restarted it",
    When.NEVER: "The plugin holds the restart of {}",
}
_WRITES = {
    Writes.UNAFFECTED: "Writes are not affected",
    Writes.SWITCHOVER: "Writes stop for a switchover",
    Writes.DOWN: "Writes stop for longer than a switchover",
}


def totals(previews: Sequence[ClusterPreview]) -> dict[str, int]:
    """Held moves count, with all that they will cost."""
    moves = [move for each in previews for move in each.moves]
    return {
        "moves": len(moves),
        "held": sum(move.held for move in moves),
        "bought": sum(len(each.bought) for each in previews),
        "released": sum(len(each.released) for each in previews),
        "switchovers": sum(move.switchover for move in moves),
        "restarts": sum(move.restart for move in moves),
    }


def as_data(previews: Sequence[ClusterPreview]) -> dict[str, object]:
    clusters = msgspec.to_builtins(previews)
    moves = [move for each in clusters for move in each.pop("moves")]
    return {"moves": moves, "clusters": clusters, "totals": totals(previews)}


def as_text(previews: Sequence[ClusterPreview]) -> str:
    lines: list[str] = []
    untouched = 0
    for each in previews:
        if body := list(_body(each)):
            title = f"Cluster {each.namespace}/{each.name}" + " (new)" * each.new
            lines += [title, *(f"  {line}" for line in body), ""]
        else:
            untouched += 1
    if untouched:
        lines.append(f"Nothing moves in {counted(untouched, 'other Cluster' if lines else 'Cluster')}.")
    sums = totals(previews)
    if any(sums.values()):
        held = f" ({sums['held']} held)" if sums["held"] else ""
        lines.append(
            f"{counted(sums['moves'], 'move')}{held}, {counted(sums['bought'], 'VM')} created, "
            f"{sums['released']} released, {counted(sums['switchovers'], 'switchover')}, "
            f"{counted(sums['restarts'], 'restart')}"
            + (", besides CloudNativePG's own." if any(each.rollout for each in previews) else ".")
        )
    elif any(each.rollout for each in previews):
        lines.append("The plugin moves no instance, but CloudNativePG restarts some.")
    elif not (untouched or any(each.fails for each in previews)):
        lines.append("Nothing moves." if previews else "Nothing moves: no Cluster uses the plugin.")
    return "\n".join(map(printable, lines))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def _body(preview: ClusterPreview) -> Iterator[str]:
    if preview.problem:
        yield "Has bad parameters, so nothing moves"
    for vm in preview.buys:
        yield f"Creates {_described(vm)}, for {vm.instance or 'a new instance'}"
    for vm in preview.releases:
        yield f"Releases {vm.name}, {_described(vm)}"
    yield from map(_hold, preview.holds)
    for number, move in enumerate(preview.moves, 1):
        yield f"{number}. {move.instance} ({move.role}): {move.why}"
        yield from (f"   {line}" for line in _details(move))
    yield from map(_restart, preview.restarts)
    yield from (f"Downtime: {cause}" for cause in preview.downtime)
    yield from (f"Cannot start {cause}" for cause in preview.cannot_start)
    if preview.sizing and (preview.moves or preview.buys or preview.notes or preview.restarts):
        yield f"Sizing: {in_words(preview.sizing)}"
    yield from (f"Note: {note}" for note in preview.notes)
    if preview.moves or preview.restarts or preview.downtime:
        yield _WRITES[preview.writes]


def _restart(restart: Restart) -> str:
    effect = (
        ", after a switchover" * restart.switchover + ". Writes stop until it is back" * restart.stops_writes
    )
    return f"{_WHEN[restart.when].format(restart.instance)}, for {listed(restart.causes)}{effect}"


def _details(move: PlannedMove) -> Iterator[str]:
    for key, change in move.changes.items():
        yield f"{key}: {change.old or '(none)'} -> {change.new or '(none)'}"
    vms = [f"creates {_described(move.buys)}"] if move.buys else []
    vms += [f"releases {move.releases.name}"] if move.releases else []
    steps = ["switches over"] * move.switchover + [_STRATEGIES[move.strategy]]
    if move.strategy == "surge":
        steps.reverse()
    for sentence in filter(None, (listed(vms) if vms else "", ", then ".join(steps))):
        yield sentence[0].upper() + sentence[1:]
    if move.stops_writes:
        yield "Writes stop until it is back"
    yield from map(_hold, move.holds)


def _hold(hold: Hold) -> str:
    return f"{'Held' if hold.lasts else 'Waits'}, {hold.reason}: {hold.message}"


def _described(vm: Vm) -> str:
    return f"a VM ({listed(filter(None, (vm.template, vm.instance_type)))}) in {vm.zone}"
