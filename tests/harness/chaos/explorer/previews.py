"""What `plan` says of an edit must be what then happens, whatever the Cluster has been through."""

import asyncio
import logging

from cnpg_nstance import names
from cnpg_nstance.commands.preview.fleet import preview
from cnpg_nstance.kube.resources import PODS
from tests.harness.chaos.explorer.actions import ACTIONS
from tests.harness.chaos.explorer.sequence import Step
from tests.harness.virtual.edits import History
from tests.harness.virtual.store import kind_of

log = logging.getLogger(__name__)

# Longer than a smart shutdown, in which nothing is written.
QUIET_SECONDS = 200
LIMIT_SECONDS = 3600


async def check_preview(db, step):
    """For a fleet at rest. The edit is previewed, then made, and no remedy is applied."""
    stage = db.stage
    if not db.cluster or db.hibernating:
        return
    log.warning("STEP %s", step)
    said = await _say(db, step)
    moves = [move for move in said.moves if not move.held]
    known, live = len(stage.cloud.ledger()), stage.cloud.live()
    pods, primaries, stopped = (
        {pod["metadata"]["uid"]: name for name, pod in db.pods().items()},
        [db.primary()],
        [],
    )

    def note(kind, old, new):
        if kind == kind_of(PODS) and not new and old["metadata"]["uid"] in pods:
            stopped.append(pods[old["metadata"]["uid"]])
        if db.primary() != primaries[-1]:
            primaries.append(db.primary())

    stage.store.listeners.append(note)
    history, one_edit = History(db), step.value == "one_edit"
    edit = Step("resize", db.name, value="all") if one_edit else Step(step.value, db.name, who=step.who)
    await ACTIONS[edit.do](db, edit)
    await asyncio.sleep(1)
    await stage.quiet_for(QUIET_SECONDS, stage.now() + LIMIT_SECONDS)
    restarts = [each for each in said.restarts if each.when == "now"]
    # CloudNativePG restarts the replicas in the order of their lag.
    order = sorted if restarts else list
    compared = {
        "stopped pods": (order(each.instance for each in (*moves, *restarts)), order(stopped)),
        "CloudNativePG's own restarts": (bool(restarts), bool(history.rollouts)),
        "switchovers": (sum(each.switchover for each in (*moves, *restarts)), len(primaries) - 1),
        "VMs bought": (_shards(move.buys for move in moves), _shards(stage.cloud.ledger()[known:])),
        "VMs released": (_shards(move.releases for move in moves), _shards(vm for vm in live if vm.ended_by)),
    }
    for what, (expected, found) in compared.items():
        if expected != found:
            stage.referee.report(
                "false-preview", f"{what} of {db.name}: it said {expected}, and we saw {found}"
            )


async def _say(db, step):
    parameters, annotations = dict(db.parameters), {}
    if step.value == "evacuate":
        annotations[names.EVACUATE_ANNOTATION] = db.home(db.instance(step.who)).shard
    else:
        parameters |= db.next_revision() if step.value == "revision" else db.next_size()
    metadata = {"namespace": db.key[0], "name": db.name, "annotations": annotations}
    spec = db.next_spec("all" if step.value == "one_edit" else "")
    manifest = {
        "metadata": metadata,
        "spec": spec | {"plugins": [{"name": names.PLUGIN, "parameters": parameters}]},
    }
    (said,) = await preview(db.stage.api, db.stage.config, db.stage.clock(), [manifest])
    return said


def _shards(vms):
    return sorted(vm.shard for vm in vms if vm)
